"""Which task last wrote some bytes, and where they came from before that."""

from typing import NamedTuple

from npudbg.trace.queries.values import writes_range
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment, Operand, Task

_LONGEST_CHAIN = 64


class Hop(NamedTuple):
    """A task that wrote the bytes that are being followed."""

    task: Task
    address: int
    """The first of those bytes, in the task's output."""
    size_bytes: int


def _written_range(trace: Trace, task: Task, start: int, stop: int) -> tuple[int, int]:
    """Return the part of a range of addresses that the first of the task's outputs to overlap it covers."""
    for operand in trace.launch(task.launch_id).operands:
        if operand.is_output and operand.address is not None:
            operand_stop = operand.address + operand.size_bytes
            if operand.address < stop and start < operand_stop:
                return max(start, operand.address), min(stop, operand_stop)
    raise trace.damaged(f"task {task.id} lacks the output that it wrote")


def last_writer(trace: Trace, address: int, size_bytes: int, moment: Moment) -> Hop | None:
    """Return the last task up to the moment that wrote any of these bytes."""
    task = trace.first_from(moment, False, *writes_range(address, address + size_bytes))
    if task is None:
        return None
    start, stop = _written_range(trace, task, address, address + size_bytes)
    return Hop(task, start, stop - start)


def source_of(trace: Trace, hop: Hop) -> tuple[Operand, int] | None:
    """Return the source of a copy and the offset in it that the bytes came from, or None if the task is no copy."""
    launch = trace.launch(hop.task.launch_id)
    if launch.plan.kind != "copy":
        return None
    source, target = launch.operands
    offset = hop.address - (target.address or 0)
    if target.pitch and source.pitch:
        row, column = divmod(offset, target.pitch)
        offset = row * source.pitch + column
    return source, offset


def chain(trace: Trace, address: int, size_bytes: int, moment: Moment) -> list[Hop]:
    """Return the last writer and, for as long as that is a copy from device memory, the last writer of its source."""
    hops: list[Hop] = []
    while len(hops) < _LONGEST_CHAIN and (hop := last_writer(trace, address, size_bytes, moment)):
        hops.append(hop)
        copied_from = source_of(trace, hop)
        if copied_from is None:
            break
        source, offset = copied_from
        if source.space != "device":
            break
        address = (source.address or 0) + offset
        size_bytes = hop.size_bytes
        moment = hop.task.moment_before
    return hops


def describe(trace: Trace, hop: Hop) -> str:
    text = f"task {hop.task.id} ({trace.plan_of(hop.task).title}) at {trace.site(hop.task.stack_id)}"
    if copied_from := source_of(trace, hop):
        source, offset = copied_from
        if source.space != "device":
            text += f", from byte {offset:,} of {source.space} host memory"
    return text
