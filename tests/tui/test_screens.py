import os
import shutil
import threading

import numpy as np
from screens import app_for, drive, live_app_for
from support import is_running, record, sql, write_program

from npudbg.tui.app import NpudbgApp

WIDE = 160, 45


def test_stepping_filtering_and_the_queues(demo):
    trace = demo("serve")
    order = [task_id for (task_id,) in sql(trace, "SELECT id FROM tasks ORDER BY end_ns, id")]
    products = [task_id for (task_id,) in sql(trace, "SELECT id FROM tasks WHERE op_type = 'MatMul'")]

    async def script(ui):
        assert "simulated" in ui.text and "Before the first task" in ui.text
        await ui.press("n", "n", "n", "N")
        assert ui.task_id == order[1]
        await ui.command("filter matmul")
        await ui.press("n")
        assert ui.task_id == products[0] and '▶46     launch("MatMul"' in ui.text and "mac" in ui.text
        assert "‖ stream 4    wait e2" in ui.text and "queued" in ui.text and "running" in ui.text
        await ui.press("j")
        assert "Stream 4 · blocked" in ui.text and "on event e2, task 10" in ui.text
        await ui.press("k", "m")
        assert ui.task_id == products[1]
        await ui.press("escape", "escape", "M", "right_square_bracket")
        assert ui.task_id == products[1] - 1 and "pyacl_kit.py" in ui.text

    drive(app_for(trace), script, WIDE)


def test_the_timeline_zooms_pans_and_takes_clicks(demo):
    async def script(ui):
        timeline = ui.app.screen.streams.timeline
        fitted = timeline.window
        await ui.press("w", "w")
        zoomed = timeline.window
        await ui.press("d")
        assert zoomed.span_ns < fitted.span_ns / 2 and timeline.window.start_ns > zoomed.start_ns
        await ui.press("f")
        assert timeline.window == fitted
        await ui.pilot.click(offset=ui.find("Gelu"))
        await ui.settle()
        assert "· Gelu" in ui.text
        await ui.press("escape")
        assert ui.task_id is None
        await ui.press("z")
        assert timeline.size.height > 30 and "Stream 2" not in ui.text

    drive(app_for(demo("serve")), script, WIDE)


def test_two_keys_lead_to_the_line_that_wrote_the_bad_index(demo):
    async def script(ui):
        await ui.press("c")
        assert "507035" in ui.text and "▶25" in ui.text
        await ui.press("o")
        assert "▶24     ids = upload(" in ui.text and "from byte 20" in ui.text
        await ui.press("escape", "x")
        assert ui.task_id == 9 and "[5] = 211" in ui.text

    drive(app_for(demo("bad-index")), script)


def test_the_crashes_tab_copies_replays_and_leads_to_lines(demo):
    async def script(ui):
        await ui.press("3", "y")
        assert "Gather failed: index in1[5] = 211" in ui.text and ui.app.clipboard.startswith("### Gather failed")
        await ui.pilot.click(offset=ui.find("bad_index.py:30"), times=2)
        await ui.settle()
        assert "▶30 ret = acl.rt.synchronize_stream" in ui.text
        await ui.press("escape", "r")
        await ui.until("Replayed identically up to just before the fault")
        await ui.press("n")
        assert ui.task_id == 9

    drive(app_for(demo("bad-index")), script)


def test_breakpoints_show_in_the_gutter_and_the_timeline(demo):
    async def script(ui):
        await ui.command("goto 5")
        await ui.press("b")
        assert "●▶26" in ui.text and next(row for row in ui.text.split("\n") if "stream 1" in row).count("●") >= 2
        await ui.press("c", "c")
        assert ui.task_id == 10
        await ui.press("b")
        assert "●" not in ui.text

    drive(app_for(demo("bad-index")), script, WIDE)


def test_the_prompt_completes_and_remembers(demo):
    async def script(ui):
        prompt = ui.app.screen.prompt
        await ui.press("colon", *"bre", "tab", *" op S", "tab")
        assert prompt.value == "break op Softmax"
        await ui.press("enter", "c", "colon", "up")
        assert "· Softmax" in ui.text and prompt.value == "break op Softmax"
        await ui.press("escape")
        await ui.command("stpe")
        assert "Did you mean step?" in ui.text

    drive(app_for(demo("bad-index")), script)


def test_the_tensor_inspector(tmp_path):
    source = """
        x = upload(np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 2)
        launch("Relu", [x], x, s1)
        launch("RealDiv", [x, x], x, s1)
    """

    async def script(ui):
        await ui.press("n", "n", "x")
        assert "out0 · float32[2, 3, 4]" in ui.text and ui.text.count("0*") == 2 and "1,2" in ui.text
        await ui.press("v")
        assert np.float32(1).tobytes().hex() in ui.text
        await ui.press("v")
        assert "▀" in ui.text and "heat map" in ui.text
        await ui.press("v", "n", "right", "exclamation_mark")
        assert "[0, 0, 2] = nan" in ui.text and ui.text.count("NaN*") == 3
        await ui.command("print in0[1, :, 2")
        await ui.press("right")
        assert "[1, 1, 2] = 16.0" in ui.text
        await ui.press("S", "enter")
        assert np.load("task3-in0.npy").tolist() == [12, 16, 20]
        await ui.press("o")
        assert ui.task_id == 2 and "Timeline" in ui.text

    drive(app_for(record(tmp_path, source)[0]), script)


def test_sql_pages_cancels_and_leads_to_tasks(demo):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n{}) SELECT {} FROM n"

    async def script(ui):
        async def run(statement, wait=True):
            view.editor.text = statement
            view.editor.focus()
            await ui.pilot.pause()
            await (ui.press("enter") if wait else ui.pilot.press("enter"))

        await ui.press("6")
        view = ui.app.screen.view
        await run("SELECT id, name FROM tasks WHERE op_type = 'Relu'")
        await ui.press("j", "enter")
        assert ui.task_id == 11 and "Timeline" in ui.text
        await ui.press("escape")
        await run(numbers.format(" WHERE i < 50000", "i"))
        assert "512+ rows" in ui.text
        await ui.press("G")
        assert "50,000 rows" in ui.text and "50000" in ui.text
        await run(numbers.format("", "count(*)"), wait=False)
        await ui.until("Running…")
        await ui.press("escape")
        assert "Cancelled." in ui.text
        await run("SELECT nope")
        assert "no such column" in ui.text
        view.library.focus()
        await ui.press("j", "j", "enter")
        assert "507035" in ui.text
        view.library.focus()
        await ui.press("right", "j", "enter")
        assert "id submission order" in ui.text
        await ui.press("right")
        assert "SELECT nope" in ui.text

    drive(app_for(demo("bad-index")), script)


def test_help_and_the_palette(demo):
    async def script(ui):
        await ui.press("question_mark")
        assert "Step back, on any stream" in ui.text
        await ui.press("escape", "ctrl+p", *"Continue to a".replace(" ", ""))
        await ui.until("Continue to a breakpoint")
        await ui.press("enter")
        await ui.until("Task 9")

    drive(app_for(demo("bad-index")), script)


def test_the_start_screen_opens_traces_and_demos(demo, tmp_path):
    shutil.copy(demo("nan"), "[b]名.db")
    (tmp_path / "other.db").write_text("no trace")

    async def script(ui):
        assert "[b]名.db" in ui.text and "other.db" not in ui.text
        await ui.press("enter")
        assert "[b]名.db" in ui.text and "Timeline" in ui.text
        await ui.press("escape", "tab", "j", "j", "enter")
        await ui.until("bad_index.py")

    drive(NpudbgApp(), script)


def test_a_live_run_steps_pauses_restarts_and_ends_with_the_interface(tmp_path):
    source = """
        import os
        print("pid", os.getpid())
        x = upload(np.ones(4, np.float32))
        while True:
            launch("Relu", [x], x, s1)
    """
    app = live_app_for(write_program(tmp_path, source))

    async def script(ui):
        live = ui.app.screen.session.live
        assert "paused" in ui.text and "Nothing has run yet" in ui.text
        await ui.press("n", "n", "N", "n", "n")
        assert ui.task_id == 3 and f"pid {live.run.child.pid}" in ui.text
        await ui.press("h", "c")
        assert "Only held streams can go on" in ui.text and "held" in ui.text
        await ui.press("h")
        ui.app.simulate_key("c")
        await ui.until("running")
        await ui.press("p")
        assert "Paused." in ui.text and ui.task_id > 3
        await ui.press("R")
        assert ui.task_id is None and "restarted" in ui.text
        await ui.press("n")
        ui.app.child = live.run.child.pid

    drive(app, script, WIDE)
    assert not is_running(app.child) and sql("prog.db", "SELECT name FROM tasks WHERE status = 'ok'") == [("H2D",)]
    assert sorted(os.listdir()) == ["prog.db", "prog.py"]


def test_the_memory_tab(demo):
    async def script(ui):
        await ui.press("3", "enter")
        assert "Map by state" in ui.text and "tiered.large" in ui.text and "90%" in ui.text
        await ui.press("enter")
        assert "12 MiB free" in ui.text and "Pinned above by 3 MiB from fragmentation.py:19" in ui.text
        await ui.press("escape", "g", "P", "t", "t", "t")
        assert "Growth since" in ui.text and "+12×" in ui.text and "Map by line" in ui.text
        await ui.press("comma", "full_stop", "w", "w", "s", "f", "i")
        assert "lower bound" in ui.text and "fits" in ui.text
        await ui.press("escape", "enter")
        assert "11 MiB requested, 12 MiB taken" in ui.text and "Freed at" in ui.text
        await ui.press("j", "j", "enter")
        assert "▶17" in ui.text

    drive(app_for(demo("fragmentation")), script, WIDE)


def test_a_chain_of_waits_is_walked_and_followed(demo):
    async def script(ui):
        await ui.press("4", "right", "right")
        assert "▶3 the last record" in ui.text and "4 reset · hang.py" in ui.text
        await ui.press("right", "enter")
        assert "Task 5 · reset e1" in ui.text
        await ui.press("escape")
        assert "▶4 the reset" in ui.text

    drive(app_for(demo("hang")), script)


def test_the_profile_of_a_very_large_trace_waits_to_be_asked(demo, monkeypatch):
    monkeypatch.setattr("npudbg.tui.views.profile._ASK_ABOVE_TASKS", 10)

    async def script(ui):
        await ui.press("5")
        assert "of memory" in ui.text and "MatMul" not in ui.text
        await ui.press("r")
        assert "of memory" not in ui.text and "MatMul" in ui.text

    drive(app_for(demo("serve")), script)


def test_a_slow_jump_leaves_people_on_the_tab_that_they_picked_meanwhile(demo):
    async def script(ui):
        gate = threading.Event()
        ui.app.screen.session.prepare(lambda: gate.wait(30))
        ui.app.screen.action_execute("goto 3")
        await ui.pilot.pause()
        await ui.app.screen.action_tab("memory")
        gate.set()
        await ui.settle()
        assert ui.task_id == 3 and ui.app.screen.view.id == "memory"

    drive(app_for(demo("serve")), script)
