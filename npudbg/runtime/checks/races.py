"""Findings for two accesses to the same bytes that nothing orders."""

from npudbg.runtime.checks import lifetimes
from npudbg.runtime.checks.accesses import Access, HostAccess, buffer_name, name_of, site_of, stream_of, verb
from npudbg.runtime.checks.memory import WatchedMemory
from npudbg.runtime.checks.thread_order import CANNOT_SEE, thread_and_time
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.objects import Allocation, Stream
from npudbg.text import sentence, size


def _advice(memory: WatchedMemory, first: Access, second: Access, on_host: bool) -> str:
    one = stream_of(first)
    other = stream_of(second)
    lines = memory.findings.parting_lines(first.stack_id, second.stack_id)
    after, before = (f"line {frame.line}" for frame in lines) if lines else (at(first.stack_id), at(second.stack_id))
    me, time_ns = thread_and_time(second)
    is_between_threads = other is None or memory.thread_order.may_be_unseen(first, me, time_ns)
    if is_between_threads and (advice := memory.thread_order.advice(first, me, time_ns)):
        return advice
    if one is None:
        return f"Order the two threads with a lock, a queue or a join, so that {after} is over before {before}."
    if other is None:
        wait = f"Synchronise {one.full_name}, or an event recorded on it after {after}, before {before}"
        if on_host:
            return f"{wait}, or use another buffer meanwhile."
        return f"{wait}. A synchronous copy or memset waits for no stream."
    if one.serves_group:
        return f"Call wait() on the work of the collective at {after} before {before}, with the same stream current."
    if other.serves_group:
        return f"A collective waits only for the current stream. Make that wait for {one.full_name} before {before}."
    if one.context.share.process is not other.context.share.process:
        event = "Event(interprocess=True)" if one.context.share.has_framework else "IPC event"
        wait = f"have {other.context.share.process.title} wait for it before {before}"
        return f"Record a shared {event} on {one.full_name} after {after}, and {wait}."
    if one.context.share.has_framework:
        advice = f"Make {other.full_name} wait for {one.full_name} with wait_stream, after {after} and before {before}."
    else:
        wait = f"wait for it on {other.full_name} before {before}"
        advice = f"Record an event on {one.full_name} after {after}, and {wait}."
    return f"{advice} {_likely_mistake(memory, first, second, one, other)}".rstrip()


def _likely_mistake(memory: WatchedMemory, first: Access, second: Access, one: Stream, other: Stream) -> str:
    """Return why the author may have thought the two streams ordered, or nothing."""
    for sync in reversed(memory.syncs):
        if first.id <= sync.tasks_before < second.id and sync.stream is not one:
            return f"The sync at {at(sync.stack_id)} covers only {sync.stream.full_name}."
    if one.context is not other.context:
        return "They are in different contexts, and synchronize_device covers only the current one."
    if 0 in (one.handle, other.handle):
        return "The default stream waits for no other, nor they for it."
    return ""


def _describe_bytes(owner: Allocation | None, start: int, stop: int) -> str:
    if owner is None:
        return f"the memory at {start:#x}"
    if 1 < stop - start < owner.size_bytes:
        return f"{size(stop - start)} at offset {start - owner.address:,} of {buffer_name(owner)}"
    return buffer_name(owner)


def on_race(
    memory: WatchedMemory, earlier: Access, wrote: bool, later: Access, writes: bool, start: int, stop: int
) -> None:
    """Report two unordered accesses. `earlier` took effect first, and `first` below was submitted first."""
    pair = (earlier, wrote), (later, writes)
    (first, first_writes), (second, second_writes) = pair if earlier.id < later.id else pair[::-1]
    by_host = isinstance(first, HostAccess) or isinstance(second, HostAccess)
    in_host_memory = by_host or memory.cluster.device_at(start) is None
    synchronous = [stream_of(access) is None for access in (first, second)]
    if in_host_memory and all(synchronous):
        return  # Between host threads alone it is Python's business.
    for access in (earlier, later):
        if isinstance(access.id, int) and access.id in memory.unwritten_reads:
            memory.findings.retract("uninitialized-read", memory.unwritten_reads.pop(access.id))
    old = memory.owner(start, first.id)
    owner = memory.owner(start, second.id)
    if old and owner and old is not owner and not isinstance(first, HostAccess):
        lifetimes.reused_early(memory, old, first, first_writes, owner, site_of(second, second_writes))
        return

    on_host = in_host_memory and any(synchronous)
    kind = "host-race" if on_host else "stream-race"
    may_be_apart = memory.rows.may_be_apart(first, second, start)
    may_be_ordered = memory.thread_order.may_be_unseen(first, *thread_and_time(second))
    is_certain = not (may_be_apart or may_be_ordered)
    if finding := memory.findings.first_or_graver(is_certain, kind, frozenset((first.stack_id, second.stack_id))):
        lines = memory.findings.parting_lines(first.stack_id, second.stack_id)
        here, there = (frame.site for frame in lines) if lines else (at(first.stack_id), at(second.stack_id))
        outcome = "They happened to come in that order" if first is earlier else "The second overtook the first"
        summary = (
            f"{name_of(first)} ({here}) {verb(first_writes)} {_describe_bytes(owner, start, stop)}, and "
            f"{name_of(second)} ({there}) {verb(second_writes)} it"
        )
        summary += f". {CANNOT_SEE}" if may_be_ordered else f", with nothing to order them. {outcome} in this run."
        if may_be_apart:
            summary += " npudbg cannot tell which rows the indices name here, so the two may touch different ones."
        sites = [site_of(first, first_writes), site_of(second, second_writes)]
        finding.tell(sentence(summary), _advice(memory, first, second, on_host), sites, is_error=is_certain)
