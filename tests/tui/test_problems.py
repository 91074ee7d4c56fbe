"""The Crashes and Findings tabs."""

import pytest
from corpus import imported, of_kind
from screens import app_for, drive
from support import line_of, sql

from npudbg.demos import DEMOS

BAD_INDEX = DEMOS["bad-index"].path


def words(text):
    """Join what a pane has wrapped, without its borders and its scrollbar."""
    return " ".join(text.translate(dict.fromkeys(map(ord, "│▁▂▃▄▅▆▇█"), " ")).split())


def test_two_keys_lead_to_the_line_that_wrote_the_bad_index(demo):
    async def script(ui):
        await ui.press("c")
        ui.shows("507035", f"▶{line_of(BAD_INDEX, 'Gather')}")
        await ui.press("o")
        ui.shows(f"▶{line_of(BAD_INDEX, 'ids = upload')}", "from byte 20")
        await ui.press("escape", "x")
        assert ui.task_id == 9
        ui.shows("[5] = 211")

    drive(app_for(demo("bad-index")), script)


def test_the_crashes_tab_copies_replays_and_leads_to_lines(demo):
    sync = line_of(BAD_INDEX, "ret = acl.rt.synchronize_stream")

    async def script(ui):
        await ui.press("3", "y")
        assert ui.app.clipboard.startswith("### Gather failed")
        await ui.pilot.click(offset=ui.find(f"bad_index.py:{sync}"), times=2)
        await ui.settle()
        ui.shows(f"▶{sync} ret = acl.rt.synchronize_stream")
        await ui.press("escape", "r")
        await ui.until("Replayed identically up to just before the fault")
        await ui.press("n")
        assert ui.task_id == 9

    drive(app_for(demo("bad-index")), script, (100, 30))


@pytest.mark.parametrize(
    ("name", "cause", "code", "advice"),
    [
        ("bad-index", "index in1[5] = 211", 'launch("Gather"', "Press o"),
        ("fragmentation", "fragmentation.", "96 * MIB", "Allocate long-lived buffers"),
        ("fatal-fault", "uncorrectable error", 'launch("MatMul"', "Reset it"),
    ],
)
def test_a_crash_has_its_cause_line_and_next_step_on_the_first_screen(demo, name, cause, code, advice):
    async def script(ui):
        await ui.press("3")
        brief = words(ui.text)
        assert cause in brief.partition("Cause")[2].partition("Line")[0]
        assert f"Line {DEMOS[name].file}:{line_of(DEMOS[name].path, code)} in " in brief
        assert advice in brief.partition("Next")[2]

    drive(app_for(demo(name)), script)


@of_kind("logs")
def test_a_real_log_opens_on_its_cause_and_next_step(path, expected):
    with imported(path) as trace:
        labels = ("Cause", "Line", "Next") if trace.error_count() else ("no fault",)

    async def script(ui):
        ui.shows(*labels)
        assert "step" not in ui.footer

    drive(app_for(trace.path), script)


@pytest.mark.parametrize("name", ["race", "hang", "early-free", "refill", "mismatch", "missing-flag", "stale-read"])
def test_a_finding_has_its_cause_line_and_whole_fix_on_the_first_screen(demo, name):
    trace = demo(name)
    [(message, advice)] = sql(trace, "SELECT message, advice FROM findings ORDER BY severity, id LIMIT 1")

    async def script(ui):
        await ui.press("4")
        assert " ".join(message.partition("\n")[0].removesuffix(advice).split()) in words(ui.text)
        assert f"Fix: {advice}" in words(ui.text)
        assert DEMOS[name].file in ui.row_with("✖ ")

    drive(app_for(trace), script)


def test_a_chain_of_waits_is_walked_and_followed(demo):
    async def script(ui):
        await ui.press("4", "right", "right")
        ui.shows("▶3 the last record", "4 reset · hang.py")
        await ui.press("right", "enter")
        ui.shows("Task 5 · reset e1")
        await ui.press("escape")
        ui.shows("▶4 the reset")

    drive(app_for(demo("hang")), script)


@pytest.mark.parametrize(
    ("name", "note"), [("race", "Stopped at a stream-race"), ("fragmentation", "Out of memory: 96 MiB")]
)
def test_continue_stops_at_what_went_wrong(demo, name, note):
    async def script(ui):
        await ui.press("c")
        ui.shows(note)

    drive(app_for(demo(name)), script)
