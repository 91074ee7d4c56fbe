"""The Profile and Compare tabs."""

from screens import WIDE, app_for, drive
from support import sql

from npudbg.text import duration


def test_the_flame_zooms_turns_over_and_leads_to_tasks(training):
    [(backward_ns,)] = sql(training, "SELECT sum(dur_ns) FROM tasks WHERE forward_stack_id NOT NULL")

    async def script(ui):
        await ui.press("5")
        ui.shows("forward", f"backward {duration(backward_ns)}", "optimiser")
        await ui.press("j", "enter")
        ui.lacks("optimiser")
        await ui.press("escape", "u")
        ui.shows("bottom-up", "▏mm ")
        await ui.press("u", "b")
        ui.shows("Device time by step", "▏step 4")
        await ui.press("b", "j", "g")
        ui.shows("Timeline", "loss.backward()")

    drive(app_for(training), script, WIDE)


def test_steps_stand_side_by_side_and_the_tab_narrows_to_one(training):
    async def script(ui):
        await ui.press("5")
        ui.shows("6 steps", "▲4")
        ui.lacks("▲3")
        await ui.press("O")
        ui.shows("Step 4 ·", "▶step 4")
        await ui.press("t")
        ui.shows("Step 5 ·")
        await ui.press("escape")
        ui.shows("Time ·")

    drive(app_for(training), script)


def test_the_roofline_has_axes_and_names(demo):
    async def script(ui):
        await ui.press("5", "v", "v")
        ui.lacks("Operators")
        ui.shows("FLOP/byte", "1T┤", "MatMul", "Gelu", "cube")

    drive(app_for(demo("serve")), script)


def test_the_profile_of_a_long_run_is_worked_out_in_stretches(demo, in_stretches):
    async def script(ui):
        await ui.press("5")
        ui.shows("MatMul", "Device time by line")

    in_stretches(16)
    drive(app_for(demo("serve")), script)


def test_two_traces_stand_side_by_side(demo):
    other = demo("bad-index-fixed")

    async def script(ui):
        await ui.command(f"compare {other}")
        ui.shows("A · serve.db", "B · bad-index-fixed.db", "8 Compare")
        assert "gone" in ui.row_with("│Gelu")
        assert "new" in ui.row_with("│Relu")
        await ui.press("b")
        ui.shows("Operators by shape")
        await ui.press("enter")
        assert ui.view.id == "streams"
        await ui.command("compare nowhere.db")
        ui.shows("nowhere.db does not exist")

    drive(app_for(demo("serve")), script, WIDE)
