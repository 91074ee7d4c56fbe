"""A run in a few numbers."""

from typing import NamedTuple

from npudbg.chips.catalog import chip_names, load_chip
from npudbg.chips.chip import Chip
from npudbg.trace.reader import Trace


class OperatorTime(NamedTuple):
    name: str
    runs: int
    total_ns: int


def operator_times(trace: Trace) -> list[OperatorTime]:
    """Kernels by operator, and copies and memsets by name, longest total first."""
    sql = """SELECT coalesce(p.op_type, p.name), sum(runs), sum(total_ns)
             FROM (SELECT launch_id, count(*) AS runs, sum(end_ns - start_ns) AS total_ns FROM _task
                   WHERE status IN (0, 1) GROUP BY launch_id) t
             JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.kind IN ('kernel', 'copy', 'memset', 'collective') GROUP BY 1 ORDER BY 3 DESC, 1"""
    return trace.all(OperatorTime, sql)


def peak_memory(trace: Trace) -> int:
    """The most that any one device had allocated."""
    return int(trace.value("SELECT coalesce(max(allocated_bytes), 0) FROM _memory_event WHERE device >= 0"))


def device_span(trace: Trace) -> tuple[int, int]:
    """From the first submission, or an import's first start, to the last end; the whole run if no task ended."""
    first, last = trace.task(1), trace.value("SELECT max(end_ns) FROM _task")
    start = int(trace.meta.get("first_task_ns", first.submit_ns if first else 0))
    return (start, last) if first and last is not None else (0, trace.extent[1])


def chip_of(trace: Trace) -> Chip | None:
    """None for an import that does not name a chip that npudbg knows."""
    if not trace.is_imported:
        from npudbg.trace.run_options import options_of

        return options_of(trace).chip
    name = trace.meta.get("chip", "")
    return load_chip(name) if name in chip_names() else None


def likely_chip(trace: Trace) -> Chip | None:
    """A built-in chip with the clock and the cube cores that the counters of the longest cube kernel imply."""
    sql = """SELECT t.id FROM _task t JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.resource = 'cube' AND p.units > 0 ORDER BY end_ns - start_ns DESC LIMIT 1"""
    task = trace.task(trace.value(sql))
    counters = trace.task_counters(task) if task else {}
    cycles, time_us, share = map(counters.get, ("aic_total_cycles", "aicore_time(us)", "cube_utilization(%)"))
    if not (task and task.duration_ns and cycles and time_us and share):
        return None
    clock_mhz = cycles / time_us / trace.plan_of(task).units
    cores = round(100_000 * cycles / (clock_mhz * share * task.duration_ns))
    fitting = [
        c for c in map(load_chip, chip_names()) if c.cores.cube == cores and abs(c.cores.clock_mhz - clock_mhz) < 15
    ]
    return fitting[0] if fitting else None
