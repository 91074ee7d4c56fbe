"""Words for two accesses that nothing orders."""

from typing import TYPE_CHECKING

from npudbg.runtime.checks import lifetimes
from npudbg.runtime.checks.accesses import Access, Touch, buffer_name, name_of, site_of, stream_of, verb
from npudbg.runtime.state.findings import at
from npudbg.text import sentence, size

if TYPE_CHECKING:
    from npudbg.runtime.checks.memory import MemoryChecks


def _advice(checks: "MemoryChecks", first: Access, second: Access, on_host: bool) -> str:
    one, other = stream_of(first), stream_of(second)
    lines = checks.findings.apart(first.stack_id, second.stack_id)
    after, before = (f"line {f.line}" for f in lines) if lines else (at(first.stack_id), at(second.stack_id))
    if one is None:
        return f"Order the two threads with a lock, a queue or a join, so that {after} is over before {before}."
    if unshared := other is None and checks.unshared_sync(first):
        return unshared
    if other is None:
        why = "" if on_host else " A synchronous copy or memset waits for no stream."
        spare = ", or use another buffer meanwhile" * on_host
        return f"Synchronise {one.full_name}, or an event recorded on it after {after}, before {before}{spare}.{why}"
    advice = f"Record an event on {one.full_name} after {after}, and wait for it on {other.full_name} before {before}."
    if one.context.device.has_framework:
        advice = f"Make {other.full_name} wait for {one.full_name} with wait_stream, after {after} and before {before}."
    for submitted, stream, stack_id in reversed(checks.syncs):
        if first.id <= submitted < second.id and stream is not one:
            return f"{advice} The sync at {at(stack_id)} covers only {stream.full_name}."
    if one.context is not other.context:
        return f"{advice} They are in different contexts, and synchronize_device covers only the current one."
    return advice + " The default stream waits for no other, nor they for it." * (0 in (one.handle, other.handle))


def on_race(
    checks: "MemoryChecks", earlier: Access, wrote: bool, later: Access, writes: bool, start: int, stop: int
) -> None:
    pair = (earlier, wrote), (later, writes)
    (first, first_writes), (second, second_writes) = pair if earlier.id < later.id else pair[::-1]
    on_host = checks.machine.device_at(start) is None or isinstance(first, Touch) or isinstance(second, Touch)
    waited = [stream_of(access) is None for access in (first, second)]
    if on_host and all(waited):
        return  # Between host threads alone it is Python's business.
    for access in (earlier, later):
        if isinstance(access.id, int) and access.id in checks.unwritten_reads:
            checks.findings.retract("uninitialized-read", checks.unwritten_reads.pop(access.id))
    old, owner = checks.owner(start, first.id), checks.owner(start, second.id)
    if old and owner and old is not owner and not isinstance(first, Touch):
        lifetimes.reused_early(checks, old, first, first_writes, owner, site_of(second, second_writes))
        return
    on_host = on_host and any(waited)
    key = frozenset((first.stack_id, second.stack_id))
    if finding := checks.findings.first("host-race" if on_host else "stream-race", key):
        lines = checks.findings.apart(first.stack_id, second.stack_id)
        here, there = (frame.site for frame in lines) if lines else (at(first.stack_id), at(second.stack_id))
        what = buffer_name(owner) if owner else f"the memory at {start:#x}"
        if owner and 1 < stop - start < owner.size_bytes:
            what = f"{size(stop - start)} at offset {start - owner.address:,} of {what}"
        luck = "They happened to come in that order" if first is earlier else "The second overtook the first"
        finding.tell(
            sentence(
                f"{name_of(first)} ({here}) {verb(first_writes)} {what}, and {name_of(second)} ({there}) "
                f"{verb(second_writes)} it, with nothing to order them. {luck} in this run."
            ),
            _advice(checks, first, second, on_host),
            [site_of(first, first_writes), site_of(second, second_writes)],
        )
