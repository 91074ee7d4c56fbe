import os

from screens import WIDE, drive, live_app_for
from support import is_running, line_of, sql, write_program


def test_a_live_run_steps_pauses_restarts_and_ends_with_the_interface(tmp_path):
    source = """
        import os
        print("pid", os.getpid())
        x = upload(np.ones(4, np.float32))
        while True:
            launch("Relu", [x], x, s1)
    """
    children = []

    async def script(ui):
        live = ui.app.screen.session.live
        ui.shows("paused", "Nothing has run yet")
        await ui.press("n", "n", "N", "n", "n")
        assert ui.task_id == 3
        ui.shows(f"pid {live.run.child.pid}")
        await ui.press("h", "c")
        ui.shows("Only held streams can go on", "held")
        await ui.press("h")
        ui.app.simulate_key("c")
        await ui.until("running")
        await ui.press("p")
        ui.shows("Paused.")
        assert ui.task_id > 3
        await ui.press("R")
        assert ui.task_id is None
        ui.shows("restarted")
        await ui.press("n")
        children.append(live.run.child.pid)

    drive(live_app_for(write_program(tmp_path, source)), script, WIDE)
    assert not is_running(children[0])
    assert sql("prog.db", "SELECT name FROM tasks WHERE status = 'ok'") == [("H2D",)]
    assert sorted(os.listdir()) == ["prog.db", "prog.py"]


def test_a_plain_line_shows_its_variables_and_a_tensor_leads_to_the_inspector(tmp_path):
    program = write_program(tmp_path, "x = upload(np.float32([1.5, 2.5]))\nanswer = 42\nprint(answer)\n")

    async def script(ui):
        await ui.command(f"break prog.py:{line_of(program, 'print(')}")
        await ui.press("c")
        ui.shows("Variables of <module>", "answer 42", f"●▶{line_of(program, 'print(')} print(answer)")
        await ui.pilot.click(offset=ui.find("x Tensor float32[2]"))
        await ui.settle()
        ui.shows("x · float32[2]", "2.5")

    drive(live_app_for(program), script, WIDE)
