from corpus import CORPUS, imported, needs_corpus
from screens import WIDE, app_for, drive
from support import line_of, sql

from npudbg.demos import DEMOS
from npudbg.text import size

PROGRAM = DEMOS["fragmentation"].path
CACHES = f"fragmentation.py:{line_of(PROGRAM, 'caches.append')}"


def test_memory_opens_at_the_failed_allocation_with_what_holds_it(demo):
    async def script(ui):
        await ui.press("2")
        ui.shows("96 MiB could not be allocated", "fragmentation", "MiB┤", "100 µs")
        assert "48 MiB" in ui.row_with(f"█ {CACHES}  caches")
        await ui.press("v", "v")
        ui.shows("tiered.large")
        ui.lacks("tiered.tiny")

    drive(app_for(demo("fragmentation")), script)


def test_memory_opens_at_the_peak_unless_the_cursor_is_somewhere_telling(demo):
    trace = demo("serve")
    [(peak,)] = sql(trace, "SELECT max(allocated_bytes) FROM memory_events WHERE device = 0")

    async def from_the_end(ui):
        await ui.press("2")
        ui.shows(f"The peak: {size(peak)} allocated")

    async def from_a_task(ui):
        await ui.press("n", "2")
        assert ui.task_id == 1
        ui.shows("P goes there")

    drive(app_for(trace), from_the_end)
    drive(app_for(trace), from_a_task)


def test_the_map_tells_of_holes_and_blocks(demo):
    async def script(ui):
        await ui.press("3", "enter")
        ui.view.map.focus()
        await ui.press("f12", "enter")
        ui.shows("12 MiB free", f"Pinned above by 3 MiB from {CACHES}")
        await ui.press("escape", "g", "P", "t")
        ui.shows("Growth since", "+12×", "Map by state")
        await ui.press(",", ".", "w", "w", "s", "f", "i")
        ui.shows("lower bound", "fits")
        await ui.press("escape", "enter")
        ui.shows("11 MiB requested, 12 MiB taken", "Freed at")
        await ui.press("j", "j", "enter")
        ui.shows(f"▶{line_of(PROGRAM, 'activations.append')}")

    drive(app_for(demo("fragmentation")), script, WIDE)


def test_holders_group_by_module_and_operator(training):
    async def script(ui):
        await ui.press("2", "b")
        ui.shows("Held by module", "GPT.blocks.1.mlp.0")
        await ui.press("b")
        ui.shows("Held by operator", "aten::addmm")

    drive(app_for(training), script, WIDE)


@needs_corpus
def test_a_real_snapshot_opens_at_its_peak_and_moves_in_time():
    with imported(*(CORPUS / "memory_snapshot/npu-plain").iterdir()) as trace:
        peak = trace.value("SELECT max(allocated_bytes) FROM memory_events")

    async def script(ui):
        ui.shows(f"The peak: {size(peak)} allocated", "memory_leaks_demo.py", "event 2,000")
        times = [ui.app.screen.scene.moment.time_ns]
        for key in ("n", ".", "right", "left", "N", "P"):
            await ui.press(key)
            times.append(ui.app.screen.scene.moment.time_ns)
        assert times[0] < times[1] < times[2] < times[3]
        assert times[3] > times[4] > times[5]
        assert times[6] == times[0]

    drive(app_for(trace.path), script)
