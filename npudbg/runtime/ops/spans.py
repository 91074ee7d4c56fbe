"""Named stretches and moments on host threads."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import HostThread


def begin(machine: Machine, me: HostThread, kind: str, name: str) -> int:
    """Each span takes the lowest row that is free on its thread, so no two in a row overlap."""
    taken = {row[3] for row in machine.spans.values() if row[2] == me.id}
    depth = next(depth for depth in range(len(taken) + 1) if depth not in taken)
    depth = -1 if kind == "context-switch" else depth  # The call that made it shows it already.
    row = [kind, name, me.id, depth, me.clock_ns, None, me.call and me.call.stack_id]
    span_id = machine.recording.add("_span", *row)
    machine.spans[span_id] = row
    return span_id


def end(machine: Machine, me: HostThread, span_id: int) -> None:
    row = machine.spans.pop(span_id)
    row[5] = me.clock_ns
    machine.recording.row("_span", span_id, *row)


@operation("spans.mark")
def mark(machine: Machine, me: HostThread, kind: str, name: str) -> None:
    end(machine, me, begin(machine, me, kind, name))


@operation("spans.push")
def push(machine: Machine, me: HostThread, name: str) -> None:
    me.open_spans.append(begin(machine, me, "range", name))


@operation("spans.pop")
def pop(machine: Machine, me: HostThread) -> None:
    if not me.open_spans:
        raise NpuError(Code.INVALID_PARAM, "this thread has pushed no range")
    end(machine, me, me.open_spans.pop())


@operation("spans.start")
def start(machine: Machine, me: HostThread, kind: str, name: str) -> int:
    """Begin a span that any thread may stop. Returns its number."""
    number = machine.recording.new_id("range")
    machine.ranges[number] = begin(machine, me, kind, name)
    return number


@operation("spans.stop")
def stop(machine: Machine, me: HostThread, number: int) -> None:
    if number not in machine.ranges:
        raise NpuError(Code.INVALID_PARAM, f"no range with the id {number} is open")
    end(machine, me, machine.ranges.pop(number))
