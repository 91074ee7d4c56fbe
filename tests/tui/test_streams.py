import re

import pytest
from corpus import imported_run, needs_corpus
from screens import WIDE, app_for, drive
from support import line_of, sql
from textual.events import MouseMove

from npudbg.demos import DEMOS
from npudbg.text import duration


def ids_of(trace, where):
    return [task_id for (task_id,) in sql(trace, f"SELECT id FROM tasks WHERE {where} ORDER BY end_ns, id")]


def test_stepping_filtering_and_the_queues(demo):
    trace = demo("serve")
    products = ids_of(trace, "op_type = 'MatMul'")

    async def script(ui):
        ui.shows("simulated", "Before the first task")
        await ui.press("n", "n", "n", "N")
        assert ui.task_id == ids_of(trace, "1")[1]
        await ui.command("filter matmul")
        await ui.press("n")
        assert ui.task_id == products[0]
        ui.shows(f"▶{line_of(DEMOS['serve'].path, 'MatMul')} ", "mac", "‖ stream 4    wait e2")
        await ui.press("m")
        assert ui.task_id == products[1]
        await ui.press("escape", "M", "]")
        assert ui.task_id == products[1] - 1
        ui.shows("pyacl_kit.py")
        await ui.pilot.click(offset=ui.find("stream 4"))
        await ui.settle()
        ui.shows("Stream 4 · running")

    drive(app_for(trace), script, WIDE)


def test_the_timeline_zooms_pans_and_takes_clicks(demo):
    async def script(ui):
        timeline = ui.view.timeline
        fitted = timeline.window
        await ui.press("w", "w")
        zoomed = timeline.window
        assert zoomed.span_ns < fitted.span_ns / 2
        await ui.press("d")
        assert timeline.window.start_ns > zoomed.start_ns
        await ui.press("f")
        assert timeline.window == fitted
        await ui.pilot.click(offset=ui.find("Gelu"))
        await ui.settle()
        ui.shows("· Gelu")
        await ui.press("escape")
        assert ui.task_id is None
        await ui.press("z")
        assert timeline.size.height > 30

    drive(app_for(demo("serve")), script, WIDE)


def test_the_busiest_stream_is_on_top_and_host_threads_fold(demo):
    trace = demo("serve")
    busy = (
        "SELECT stream FROM tasks WHERE kind IN ('kernel', 'copy') AND stream NOT NULL GROUP BY 1 ORDER BY -sum(dur_ns)"
    )

    async def script(ui):
        rows = [ui.find(f"│stream {number} ")[1] for (number,) in sql(trace, busy)]
        assert rows == sorted(rows)
        assert ui.find("▸ host ×2")[1] > rows[-1]
        await ui.pilot.click(offset=ui.find("▸ host ×2"))
        await ui.settle()
        assert [lane.kind for lane in ui.view.timeline.lanes].count("host") == 2
        await ui.press("H")
        ui.shows("▸ host ×2")

    drive(app_for(trace), script, WIDE)


def test_arrows_lead_from_a_call_to_its_task_and_from_a_record_to_its_wait(demo):
    trace = demo("serve")

    async def script(ui):
        ui.shows("↓")
        ui.lacks("◉")
        await ui.command(f"goto {ids_of(trace, 'op_type = ' + repr('Softmax'))[-1]}")
        host_row = ui.row_with("▸ host")
        assert re.search("◉─+╯", host_row)
        assert any(row[host_row.index("╯")] == "↑" for row in ui.text.split("\n"))

    drive(app_for(trace), script, WIDE)


def test_a_search_goes_from_match_to_match(demo):
    trace = demo("serve")
    matches = ids_of(trace, "op_type = 'Gelu'")

    async def script(ui):
        await ui.press_quickly("/", *"gelu", "enter")
        assert ui.task_id == matches[0]
        await ui.press("n", "n", "N")
        assert ui.task_id == matches[1]
        await ui.press("escape")
        assert ui.task_id == matches[1]
        ui.lacks("/gelu")
        await ui.press_quickly("/", *"gleu", "enter")
        ui.shows("No task matches gleu. Did you mean Gelu?")

    drive(app_for(trace), script)


def test_a_selection_has_the_totals_that_sql_gives(demo):
    trace = demo("serve")
    first, _, last, _ = ids_of(trace, "op_type = 'MatMul'")
    [(total_ns,)] = sql(trace, f"SELECT sum(dur_ns) FROM tasks WHERE op_type = 'MatMul' AND id <= {last}")

    async def script(ui):
        await ui.command(f"goto {first}")
        await ui.press("v")
        await ui.command(f"goto {last}")
        ui.shows("Selection", "⟦", "⟧")
        assert re.search(rf"MatMul +3× +{duration(total_ns)}", ui.text)
        await ui.press("escape")
        ui.lacks("Selection")
        x, y = ui.find("╷")
        await ui.pilot.mouse_down(offset=(x, y))
        await ui.pilot._post_mouse_events([MouseMove], offset=(x + 40, y), button=1)
        await ui.settle()
        ui.shows("Selection")

    drive(app_for(trace), script, WIDE)


def test_breakpoints_show_in_the_gutter_and_the_timeline(demo):
    line = line_of(DEMOS["bad-index"].path, "MatMul")

    async def script(ui):
        await ui.command("goto 5")
        await ui.press("b")
        ui.shows(f"●▶{line}")
        assert max(row.count("●") for row in ui.text.split("\n")) >= 2
        await ui.press("c", "c")
        assert ui.task_id == 10
        await ui.press("b")
        ui.lacks("●")

    drive(app_for(demo("bad-index")), script, WIDE)


def test_training_opens_on_one_step_with_its_phases_and_modules(training):
    async def script(ui):
        ui.shows("step 2, one of 6", "forward", "backward", "optimiser", "blocks.1")
        await ui.press("t", "t", "t", "u", "u")
        ui.shows("step 3, one of 6", "GPT.blocks.0.norm1", "step 3 · forward")
        await ui.press("f")
        ui.shows("step 1", "step 6")

    drive(app_for(training), script, WIDE)


@needs_corpus
@pytest.mark.parametrize("size", [(80, 24), WIDE])
def test_a_real_profile_opens_on_its_device_with_keys_that_work(size):
    async def script(ui):
        ui.shows("│stream 2", "hcom_allReduce", "In view")
        ui.lacks("Thread 3")
        assert size != WIDE or "↑" in ui.text
        await ui.press("n", "n", "n")
        for label in ("inspect", "origin", "into", "continue"):
            assert label not in ui.footer

    drive(app_for(imported_run("cnn-level1")), script, size)
