"""The span of a run, and the chip that it ran on."""

from functools import cache

from npudbg.chips.catalog import chip_names, load_chip
from npudbg.chips.chip import Chip
from npudbg.trace.queries import totals
from npudbg.trace.reader import Trace

_CLOCK_TOLERANCE_MHZ = 15


def device_span(trace: Trace) -> tuple[int, int]:
    """Return the time from the first submission, or an import's first start, to the last end of a task.

    If no task ended, that is the whole run.
    """
    first_task = trace.task(1)
    last_end_ns = totals.last_end_ns(trace)
    if first_task is None or last_end_ns is None:
        return 0, trace.extent[1]
    return int(trace.meta.get("first_task_ns", first_task.submit_ns)), last_end_ns


def chip_of(trace: Trace) -> Chip | None:
    """Return the trace's chip, or None for an import that names no chip that npudbg knows."""
    if not trace.is_imported:
        from npudbg.trace.run_options import options_of

        return options_of(trace).chip
    name = trace.meta.get("chip", "")
    return load_chip(name) if name in chip_names() else None


@cache
def _built_in_chips() -> list[Chip]:
    return [load_chip(name) for name in chip_names()]


def likely_chip(trace: Trace) -> Chip | None:
    """Return a built-in chip with the clock and the cube cores that the longest cube kernel's counters imply."""
    task = totals.longest_cube_kernel(trace)
    if task is None or not task.duration_ns:
        return None
    counters = trace.task_counters(task)
    cycles = counters.get("aic_total_cycles")
    time_us = counters.get("aicore_time(us)")
    utilization_percent = counters.get("cube_utilization(%)")
    if not (cycles and time_us and utilization_percent):
        return None
    clock_mhz = cycles / time_us / trace.plan_of(task).units
    cores = round(100_000 * cycles / (clock_mhz * utilization_percent * task.duration_ns))
    for chip in _built_in_chips():
        if chip.cores.cube == cores and abs(chip.cores.clock_mhz - clock_mhz) < _CLOCK_TOLERANCE_MHZ:
            return chip
    return None
