"""The record of a server's requests: a row for each, and its three phases as spans in lanes of their own."""

from dataclasses import dataclass
from itertools import pairwise

from npudbg.errors import NpuError
from npudbg.runtime.state.process import HostThread
from npudbg.trace import records, rows


class RequestLanes:
    """The lanes in which a process's requests are drawn. They belong to a thread that exists only in the trace."""

    def __init__(self, me: HostThread) -> None:
        self.thread_id = me.process.record_thread(rows.REQUESTS_THREAD, me.clock_ns)
        self._ends_ns: list[int] = []

    def take(self, start_ns: int, end_ns: int) -> int:
        """Return the first lane that is free for this stretch, and occupy it."""
        for lane, free_ns in enumerate(self._ends_ns):
            if free_ns <= start_ns:
                self._ends_ns[lane] = end_ns
                return lane
        self._ends_ns.append(end_ns)
        return len(self._ends_ns) - 1


def lanes_of(me: HostThread) -> RequestLanes:
    return me.process.part(RequestLanes, me)


@dataclass(eq=False)
class RequestRecord:
    id: int
    model: str
    priority: int
    queued_ns: int
    stack_id: int
    batched_ns: int | None = None
    run_ns: int | None = None
    batch_size: int | None = None
    call_id: int | None = None


def _write(me: HostThread, request: RequestRecord, done_ns: int | None, error: str | None) -> None:
    row = records.Request(
        request.id,
        request.model,
        request.priority,
        request.queued_ns,
        request.batched_ns,
        request.run_ns,
        done_ns,
        request.batch_size,
        request.call_id,
        error,
        request.stack_id,
    )
    me.cluster.recording.write(row)


def record_arrival(me: HostThread, model: str, priority: int) -> RequestRecord:
    request_id = me.cluster.recording.next_id(records.Request)
    request = RequestRecord(request_id, model, priority, me.clock_ns, me.call.stack_id)
    _write(me, request, None, None)
    return request


def record_answer(me: HostThread, request: RequestRecord, error: NpuError | None) -> None:
    """Complete the request's row, and draw the phases that it went through."""
    _write(me, request, me.clock_ns, None if error is None else str(error))
    recording = me.cluster.recording
    lanes = lanes_of(me)
    lane = lanes.take(request.queued_ns, me.clock_ns)
    times = [time_ns for time_ns in (request.queued_ns, request.batched_ns, request.run_ns, me.clock_ns) if time_ns]
    waits = ["queued", "batched"][: len(times) - 2]
    for phase, (start_ns, end_ns) in zip([*waits, "failed" if error else "run"], pairwise(times), strict=True):
        span_id = recording.next_id(rows.Span)
        name = f"#{request.id} {phase}"
        recording.write(rows.Span(span_id, "request", name, lanes.thread_id, lane, start_ns, end_ns, request.stack_id))
