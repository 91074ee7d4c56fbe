"""What surrounds the tabs: the prompt, the footer, the help, the start screen and the tour."""

import shutil
import threading

from screens import app_for, drive

from npudbg.tui.app import NpudbgApp
from npudbg.tui.keys import BurstParser
from npudbg.tui.tour import HINTS


def test_the_prompt_completes_and_remembers(demo):
    async def script(ui):
        prompt = ui.app.screen.prompt
        await ui.press(":", *"bre", "tab", *" op S", "tab")
        assert prompt.value == "break op Softmax"
        await ui.press("enter", "c", ":", "up")
        ui.shows("· Softmax")
        assert prompt.value == "break op Softmax"
        await ui.press("escape")
        await ui.command("stpe")
        ui.shows("Did you mean step?")

    drive(app_for(demo("bad-index")), script)


def test_keys_in_a_burst_all_arrive_where_they_are_meant(demo):
    async def script(ui):
        await ui.press_quickly(":", *"goto 5", "enter", *"mmM", ":", *"break op Gather", "enter", *"cxvv")
        assert ui.task_id == 9
        ui.shows("heat map")
        await ui.press_quickly("escape", *"xo")
        assert ui.view.id == "streams"
        assert ui.task_id == 8

    drive(app_for(demo("bad-index")), script)


def test_escape_in_a_burst_is_a_key_of_its_own_and_arrows_stay_whole():
    keys = [event.key for event in BurstParser().feed("\x1b:\x1b1\x1b\x1bb\x1b[A\x1bOB")]
    assert keys == ["escape", "colon", "escape", "1", "escape", "escape", "b", "up", "down"]


def test_the_footer_offers_only_keys_that_work_now(demo):
    async def script(ui):
        assert "inspect" not in ui.footer
        await ui.press("n")
        assert "inspect" in ui.footer
        assert "into" not in ui.footer
        await ui.press("c")
        assert "into" in ui.footer
        await ui.press("5")
        assert "step" not in ui.footer

    drive(app_for(demo("bad-index")), script, (200, 45))


def test_help_and_the_palette(demo):
    async def script(ui):
        await ui.press("?")
        ui.shows("Step back, on any stream")
        await ui.press("escape", "ctrl+p", *"Continuetoa")
        await ui.until("Continue to a breakpoint")
        await ui.press("enter")
        await ui.until("Task 9")

    drive(app_for(demo("bad-index")), script)


def test_the_start_screen_opens_traces_and_demos(demo, tmp_path):
    shutil.copy(demo("nan"), "[b]名.db")
    (tmp_path / "other.db").write_text("no trace")

    async def script(ui):
        ui.shows("[b]名.db")
        ui.lacks("other.db")
        await ui.press("enter")
        ui.shows("[b]名.db", "Timeline")
        await ui.press("escape", "tab", "enter")
        await ui.until("Tour · 1 of")

    drive(NpudbgApp(), script)


def test_the_tour_asks_for_each_key_and_what_it_says_is_on_the_screen(demo):
    promised = ["Task 1 ", "507035", "[37] = 8000", "ids = upload(", "table = upload", "Results"]

    async def script(ui):
        for hint, text in zip(HINTS, promised, strict=False):
            ui.shows(hint.story, f"Press  {hint.key}  {hint.request}")
            await ui.press(hint.key)
            ui.shows(text)
        ui.shows("That is the tour")
        await ui.press("escape")
        ui.lacks("Tour")
        assert ui.view.id == "sql"

    drive(app_for(demo("tour")), script)


def test_a_slow_jump_leaves_people_on_the_tab_that_they_picked_meanwhile(demo):
    async def script(ui):
        gate = threading.Event()
        ui.app.screen.session.prepare(lambda: gate.wait(30))
        ui.app.screen.action_execute("goto 3")
        await ui.pilot.pause()
        await ui.app.screen.action_tab("findings")
        gate.set()
        await ui.settle()
        assert ui.task_id == 3
        assert ui.view.id == "findings"

    drive(app_for(demo("serve")), script)
