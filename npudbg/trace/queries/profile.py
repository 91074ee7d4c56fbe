"""Queries for the profile. Most read many rows, and return an array for each column."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from npudbg.trace.columns import Numbers, columns_of, in_blocks, table
from npudbg.trace.reader import Trace

_CALLS_AT_ONCE = 1 << 18


class StatedTime(NamedTuple):
    """An operator's time as a table of totals gives it, with no tasks behind it."""

    op_type: str
    runs: int
    total_ns: int
    longest_ns: int


def task_columns(trace: Trace, columns: Sequence[str], ids: range | None = None) -> Numbers:
    """Return these columns of the tasks with these ids, or of all tasks, in the order of their ids."""
    return columns_of(trace, "_task", columns, ids)


def task_blocks(trace: Trace, tasks: int) -> Iterator[range]:
    """Divide the ids of all tasks into blocks of this many."""
    return in_blocks(trace, "_task", tasks)


def call_ends(trace: Trace) -> Iterator[Numbers]:
    """Yield the ids, the name ids and the ends of all calls, a block at a time."""
    for ids in in_blocks(trace, "_call", _CALLS_AT_ONCE):
        yield columns_of(trace, "_call", ("id", "name_id", "end_ns"), ids)


def launch_kinds(trace: Trace, kinds: Sequence[str]) -> Numbers:
    """Return the ids of all launches, and the place of each one's kind in `kinds`, or `len(kinds)` if it has none."""
    cases = " ".join(f"WHEN '{kind}' THEN {number}" for number, kind in enumerate(kinds))
    sql = f"""SELECT l.id, CASE kind {cases} ELSE {len(kinds)} END
              FROM _launch l JOIN _plan p ON p.id = l.plan_id ORDER BY l.id"""
    return table(trace, sql, 2)


def stream_devices(trace: Trace) -> Numbers:
    """Return the ids of all streams, and their devices."""
    return table(trace, "SELECT id, coalesce(device, 0) FROM _stream ORDER BY id", 2)


def collective_intervals(trace: Trace) -> Numbers:
    """Return the devices, starts and ends of all collectives."""
    return table(trace, "SELECT coalesce(device, 0), start_ns, start_ns + dur_ns FROM _collective", 3)


def synchronizing_names(trace: Trace) -> list[int]:
    """Return the name ids of the calls that synchronise."""
    return trace.all(int, "SELECT id FROM _name WHERE text LIKE '%synchronize%'")


def blocking_copy_names(trace: Trace) -> list[int]:
    """Return the name ids of the calls that copy and wait for the copy."""
    sql = """SELECT id FROM _name WHERE text NOT LIKE '%async%' AND (
               text LIKE '%memcpy%' OR text LIKE 'runtime.Tensor.%' OR text IN ('aten::copy_', 'aten::item'))"""
    return trace.all(int, sql)


def ratios_by_launch(trace: Trace) -> Iterator[tuple[int, Any, Any]]:
    """Yield a launch's id, a counter's name and its mean value, for each counter that is a ratio."""
    sql = """SELECT l.id, metric, value FROM _launch l JOIN _plan_counter c ON c.plan_id = l.plan_id
             WHERE metric LIKE '%ratio'
             UNION ALL
             SELECT launch_id, text, avg(value) FROM _task_counter JOIN _name n ON n.id = name_id
             JOIN _task t ON t.id = task_id WHERE text LIKE '%ratio' GROUP BY 1, 2"""
    return trace.rows(sql)


def whole_collective_times(
    trace: Trace, first_ns: int, last_ns: int, except_devices: Sequence[int]
) -> list[StatedTime]:
    """Return the time by operator of the collectives that start in a range."""
    sql = f"""SELECT coalesce(op_type, name), count(*), sum(dur_ns), max(dur_ns) FROM _collective
             WHERE start_ns BETWEEN ? AND ? AND device NOT IN ({",".join(map(str, except_devices))}) GROUP BY 1"""
    return trace.all(StatedTime, sql, first_ns, last_ns)


def stated_operator_times(trace: Trace) -> list[StatedTime]:
    """Return the rows of an imported op_statistic table, longest total first."""
    sql = """SELECT coalesce(op_type, ''), coalesce(sum(runs), 0), coalesce(sum(total_ns), 0), coalesce(max(max_ns), 0)
             FROM _op_statistic GROUP BY 1 ORDER BY 3 DESC"""
    return trace.all(StatedTime, sql)


def has_stated_steps(trace: Trace) -> bool:
    """Return whether a step_trace_time table was imported."""
    return bool(trace.value("SELECT 1 FROM _step LIMIT 1"))


def stated_step_times(trace: Trace) -> Iterator[tuple[str | None, int, float, float, float]]:
    """Yield each step and device of a step_trace_time table with its compute, exposed communication and free time."""
    sql = """SELECT step, coalesce(device, 0), total(compute_ns), total(exposed_communication_ns), total(free_ns)
             FROM _step GROUP BY 1, 2"""
    return trace.rows(sql)


def folded_times(trace: Trace) -> Iterator[tuple[int | None, int, int | None, int, int, int | None]]:
    """Yield the step, the device and the split of time of each summary. The step is None for a whole profile."""
    return trace.rows("SELECT step, device, compute_ns, exposed_communication_ns, copy_ns, idle_ns FROM _summary")


def folded_details(trace: Trace, step: int | None) -> Iterator[tuple[int, bytes]]:
    """Yield the device and the packed details of each summary of a step, or of whole profiles."""
    return trace.rows("SELECT device, details FROM _summary WHERE step IS ? AND details NOT NULL ORDER BY 1", (step,))


def block_counters(trace: Trace) -> Iterator[tuple[int, int, str, str, float]]:
    """Yield the task, block, core, metric and value of each counter of a block."""
    return trace.rows("SELECT task_id, block, core, metric, value FROM block_samples ORDER BY 1, 2, 3")


def launchers(trace: Trace, ids: range) -> Numbers:
    """Return the ids, threads and starts of what launches tasks: these spans of an import, or else these calls."""
    return columns_of(trace, "_span" if trace.is_imported else "_call", ("id", "thread_id", "start_ns"), ids)


def request_counts(trace: Trace) -> tuple[int, int]:
    """Return how many requests a server got, and how many of them failed."""
    [(count, failed)] = trace.rows("SELECT count(*), count(error) FROM _request")
    return count, failed


def answered_requests(trace: Trace) -> Numbers:
    """Return the arrival times, answer times and batch sizes of the requests that succeeded."""
    sql = "SELECT queued_ns, done_ns, batch_size FROM _request WHERE done_ns NOT NULL AND error IS NULL"
    return table(trace, sql, 3)
