"""Named stretches and moments on host threads."""

from dataclasses import dataclass, field

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.process import HostThread
from npudbg.trace import rows

_NOT_DRAWN = -1
"""The depth of a span that the timeline leaves out, because the call that made it shows it already."""


@dataclass
class _Spans:
    """The open spans of a process."""

    by_id: dict[int, rows.Span] = field(default_factory=dict)
    id_of_range: dict[int, int] = field(default_factory=dict)


def begin(me: HostThread, kind: str, name: str) -> int:
    """Open a span and return its id. It takes the lowest depth that is free, so no two of one depth overlap."""
    recording = me.cluster.recording
    open_spans = me.process.part(_Spans).by_id
    taken = {span.depth for span in open_spans.values() if span.thread_id == me.id}
    depth = _NOT_DRAWN if kind == "context-switch" else min(set(range(len(taken) + 1)) - taken)
    stack_id = me.call.stack_id if me.call else None
    span = rows.Span(recording.next_id(rows.Span), kind, name, me.id, depth, me.clock_ns, None, stack_id)
    recording.write(span)
    open_spans[span.id] = span
    return span.id


def end(me: HostThread, span_id: int) -> None:
    span = me.process.part(_Spans).by_id.pop(span_id)
    me.cluster.recording.write(span._replace(end_ns=me.clock_ns))


@operation("spans.mark")
def mark(me: HostThread, kind: str, name: str) -> None:
    end(me, begin(me, kind, name))


@operation("spans.push")
def push(me: HostThread, name: str) -> None:
    me.open_spans.append(begin(me, "range", name))


@operation("spans.pop")
def pop(me: HostThread) -> None:
    if not me.open_spans:
        raise NpuError(Code.INVALID_PARAM, "this thread has pushed no range")
    end(me, me.open_spans.pop())


@operation("spans.start")
def start(me: HostThread, kind: str, name: str) -> int:
    """Begin a span that any thread may stop, and return its number."""
    number = me.cluster.recording.new_id("range")
    me.process.part(_Spans).id_of_range[number] = begin(me, kind, name)
    return number


@operation("spans.stop")
def stop(me: HostThread, number: int) -> None:
    id_of_range = me.process.part(_Spans).id_of_range
    if number not in id_of_range:
        raise NpuError(Code.INVALID_PARAM, f"no range with the id {number} is open")
    end(me, id_of_range.pop(number))
