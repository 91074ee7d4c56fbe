"""Who last wrote some bytes, and where they came from before that."""

from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment, Operand, Task

_LONGEST_CHAIN = 64


class Hop(NamedTuple):
    task: Task
    address: int
    """The first of the followed bytes, in the task's output."""
    size_bytes: int


def writes_range(start: int, stop: int, space: str = "device") -> tuple[str, tuple[object, ...]]:
    """An SQL condition on the task `t`: it wrote into this range. The gaps of a 2-D copy do not count."""
    offset = f"max({start:d} - address, 0)"
    condition = f"""t.status = 0 AND t.launch_id IN (
        SELECT launch_id FROM _operand WHERE is_output AND space = ? AND size_bytes > 0
        AND address < {stop:d} AND address + size_bytes > {start:d}
        AND (pitch IS NULL OR {offset} % pitch < json_extract(shape, '$[1]')
             OR ({offset} / pitch + 1) * pitch < min({stop:d} - address, size_bytes)))"""
    return condition, (space,)


def touches_range(start: int, stop: int) -> tuple[str, tuple[object, ...]]:
    """An SQL condition on the task `t`: one of its operands overlaps this range."""
    return "t.launch_id IN (SELECT launch_id FROM _operand WHERE address < ? AND address + size_bytes > ?)", (
        stop,
        start,
    )


def last_writer(trace: Trace, address: int, size_bytes: int, moment: Moment) -> Hop | None:
    task = trace.first_from(moment, False, *writes_range(address, address + size_bytes))
    if task is None:
        return None
    output = written_operand(trace, task, address, size_bytes)
    start = max(address, output.address or 0)
    return Hop(task, start, min(address + size_bytes, (output.address or 0) + output.size_bytes) - start)


def written_operand(trace: Trace, task: Task, address: int, size_bytes: int) -> Operand:
    outputs = [o for o in trace.launch(task.launch_id).operands if o.is_output and o.address is not None]
    return next(o for o in outputs if -size_bytes < address - (o.address or 0) < o.size_bytes)


def source_of(trace: Trace, hop: Hop) -> tuple[Operand, int] | None:
    """For a copy: its source, and the offset in it that the followed bytes came from."""
    launch = trace.launch(hop.task.launch_id)
    if launch.plan.kind != "copy":
        return None
    source, target = launch.operands
    offset = hop.address - (target.address or 0)
    if target.pitch and source.pitch:
        offset = offset // target.pitch * source.pitch + offset % target.pitch
    return source, offset


def chain(trace: Trace, address: int, size_bytes: int, moment: Moment) -> list[Hop]:
    """The last writer, and while that is a copy within devices, the last writer of its source."""
    hops: list[Hop] = []
    while len(hops) < _LONGEST_CHAIN and (hop := last_writer(trace, address, size_bytes, moment)):
        hops.append(hop)
        came_from = source_of(trace, hop)
        if came_from is None or came_from[0].space != "device":
            break
        address, size_bytes = (came_from[0].address or 0) + came_from[1], hop.size_bytes
        moment = hop.task.moment_before
    return hops


def describe(trace: Trace, hop: Hop) -> str:
    plan, came_from = trace.plan_of(hop.task), source_of(trace, hop)
    text = f"task {hop.task.id} ({plan.title}) at {trace.site(hop.task.stack_id)}"
    if came_from and came_from[0].space != "device":
        text += f", from byte {came_from[1]:,} of {came_from[0].space} host memory"
    return text
