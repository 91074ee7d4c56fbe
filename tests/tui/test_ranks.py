"""The heat map, the waits, a fault's log lines and a measured kernel's blocks."""

from pathlib import Path

from corpus import imported
from formats.job_logs import notify_timeout
from formats.job_profiles import slower, timeline_with_waits, write_job, write_op_folder
from screens import WIDE, app_for, drive


def test_a_folded_job_opens_on_its_slow_rank_whose_tasks_load_on_enter():
    job = write_job("job", 20, compute_us=lambda rank, step: 40_000 if (rank, step) == (17, 2) else 20_000)

    async def script(ui):
        ui.shows("Rank 17 comes last", "slowest first", "✖ rank 17", "ranks 0–16, 18, 19 wait for about 20.00 ms")
        assert "███  40.10 ms" in ui.row_with("▲17")
        await ui.press("enter")
        await ui.until("Task 3 · MatMulV2")
        assert ui.app.screen.scene.task.duration_ns == 40_000_000
        await ui.press("escape", "escape", "escape")
        ui.shows("20 ranks by steps")

    drive(app_for(imported(job).path), script)


def test_a_cell_of_a_small_job_leads_to_its_ranks_task():
    job = write_job("job", 4, compute_us=slower({2}, 20_000, 30_000))

    async def script(ui):
        await ui.press("9", "b")
        ui.shows("compute · by number", "rank 2, step")
        await ui.press("enter")
        screen = ui.app.screen
        assert screen.scene.trace.stream(screen.scene.task.stream_id).device == 2

    drive(app_for(imported(job).path), script, WIDE)


def test_the_topology_names_a_last_rank_that_was_not_profiled():
    Path("trace_view.json").write_text(timeline_with_waits(0, {1: 20, 2: 15, 3: 69_500}))

    async def script(ui):
        await ui.press("7")
        assert "last" in ui.row_with("rank 3 (not profiled)")

    drive(app_for(imported("trace_view.json").path), script)


def test_a_fault_has_its_waits_and_the_logs_own_lines():
    Path("console.log").write_text(notify_timeout(0, 3) + notify_timeout(1, 0) + notify_timeout(3, 2))

    async def script(ui):
        ui.shows("✖ rank 2", "└─ rank 3 waits in AllReduce", "The log's lines", "3 EI0002: [PID: 7100]")

    drive(app_for(imported("console.log").path), script, WIDE)


def test_msprof_op_opens_on_the_kernels_slowest_block():
    async def script(ui):
        ui.shows("Kernel · scale", "bound by scalar", "Pipes · block 0 · vector0", "3.0 times as long")
        await ui.press("1", "i")
        ui.shows("Kernel · scale")

    drive(app_for(imported(write_op_folder("OPPROF_1")).path), script)
