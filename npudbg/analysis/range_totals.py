"""What the device did within a stretch of time: how busy each stream was, and with which operators."""

from typing import NamedTuple

from npudbg.analysis.timeline import Window, stream_load
from npudbg.trace.queries import lanes
from npudbg.trace.queries.task_conditions import ALWAYS, Condition
from npudbg.trace.reader import Trace
from npudbg.trace.rows import WORK_KINDS


class OperatorTotal(NamedTuple):
    name: str
    resource: str | None
    runs: int
    total_ns: int
    task_id: int
    """The run that was longest."""


class RangeTotals(NamedTuple):
    busy_ns: dict[int, int]
    """By stream id, for the streams that worked, busiest first."""
    operators: list[OperatorTotal]
    """Longest total first."""


def range_totals(trace: Trace, start_ns: int, end_ns: int, wanted: Condition = ALWAYS) -> RangeTotals:
    """Sum up the kernels, copies, memsets and collectives in a range. Only the tasks in the range are read."""
    busy_ns: dict[int, int] = {}
    by_name: dict[str, list[lanes.LaunchTime]] = {}
    for stream_id in trace.streams:
        for one in lanes.launch_times(trace, stream_id, start_ns, end_ns, wanted):
            plan = trace.launch(one.launch_id).plan
            if plan.kind in WORK_KINDS:
                busy_ns[stream_id] = busy_ns.get(stream_id, 0) + one.total_ns
                by_name.setdefault(plan.title, []).append(one)
    if wanted == ALWAYS:  # In an import the tasks of one stream can overlap, so their sum may be more than this.
        window = Window(start_ns, max(end_ns - start_ns, 1), 1)
        busy_ns = {one: round(stream_load(trace, one, window)[0] * window.span_ns) for one in busy_ns}
    operators = []
    for name, times in by_name.items():
        longest = max(times, key=lambda one: one.longest_ns)
        resource = trace.launch(longest.launch_id).plan.resource
        runs = sum(one.runs for one in times)
        operators.append(OperatorTotal(name, resource, runs, sum(one.total_ns for one in times), longest.task_id))
    operators.sort(key=lambda operator: (-operator.total_ns, operator.name))
    return RangeTotals(dict(sorted(busy_ns.items(), key=lambda item: -item[1])), operators)
