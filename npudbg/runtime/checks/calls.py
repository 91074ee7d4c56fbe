"""Findings for calls that the runtime refuses, or only tolerates."""

from collections import Counter
from collections.abc import Sequence

from npudbg.runtime.checks.accesses import allocation_site, buffer_name, call_site, free_site, role
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.findings import Finding, at
from npudbg.runtime.state.objects import Allocation, Context, Notify, Signal, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.text import sentence
from npudbg.trace.rows import Site, is_native_source

_HOLDERS_SHOWN = 3
_SET_DEVICE = "acl.rt.set_device"
_SET_CONTEXT = "acl.rt.set_context"
_NAMES_IN_C = {_SET_DEVICE: "aclrtSetDevice", _SET_CONTEXT: "aclrtSetCurrentContext"}


def _first(me: HostThread, kind: str) -> Finding | None:
    """Return a new finding of this kind for the line of the thread's call, unless that line has one."""
    return me.cluster.findings.first(kind, me.call.stack_id)


def _failing_site(me: HostThread, as_role: str = "call") -> Site:
    return call_site(me, as_role, "the call fails")


def _spelled(me: HostThread, in_python: str) -> str:
    """Return a function's name as the caller's language has it."""
    frames = me.cluster.recording.frames(me.call.stack_id)
    is_native = bool(frames) and (is_native_source(frames[0].file) or frames[0].has_only_offset)
    return _NAMES_IN_C[in_python] if is_native else in_python


def _made_site(context: Context) -> Site:
    stream = context.default_stream
    text = f"the thread {context.made_by!r} makes context {context.id}"
    return Site("context", stream.stack_id, text, time_ns=stream.created_ns)


def no_context(me: HostThread) -> None:
    finding = _first(me, "no-context")
    if finding is None:
        return
    here = at(me.call.stack_id)
    sites = [_failing_site(me)]
    summary = f"The thread {me.name!r} has no context, so its call at {here} fails with 107002."
    advice = f"Call {_spelled(me, _SET_DEVICE)} before {here}."
    live = [one for share in me.process.shares for one in share.device.contexts.values() if one.share is share]
    gone = me.context or me.lost_context
    if gone:
        summary += f" Its context was destroyed at {at(gone.closed_stack_id)}."
        advice = f"Move the call before {at(gone.closed_stack_id)}, or make a context current first."
        sites.append(Site("destroyed", gone.closed_stack_id, f"context {gone.id} is destroyed"))
    elif live:
        context = live[-1]
        made = _made_site(context)
        sites.append(made)
        summary += f" The thread {context.made_by!r} made one at {at(made.stack_id)}, but a new thread inherits none."
        other_way = f", or {_spelled(me, _SET_DEVICE)}({context.share.number})" if context.is_default else ""
        advice = f"Call {_spelled(me, _SET_CONTEXT)} with it{other_way} on this thread before {here}."
    in_finaliser = any(frame.function == "__del__" for frame in me.cluster.recording.frames(me.call.stack_id))
    finding.tell(summary, advice, sites, is_error=not (in_finaliser and gone))


def wrong_context(me: HostThread, stream: Stream, current: Context, model: str) -> None:
    if finding := _first(me, "wrong-context"):
        here = at(me.call.stack_id)
        own = stream.context
        finding.tell(
            f"The call at {here} fails with 107003: {model or stream.full_name} ({at(stream.stack_id)}) belongs to "
            f"context {own.id}, but the thread {me.name!r} is in context {current.id} "
            f"({at(current.default_stream.stack_id)}).",
            f"Call {_spelled(me, _SET_CONTEXT)} with context {own.id} before {here}.",
            [
                _failing_site(me),
                Site("created", stream.stack_id, f"context {own.id} gets its stream", time_ns=stream.created_ns),
                _made_site(current),
            ],
        )


def waited_in_capture(me: HostThread, stream: Stream, what: str) -> None:
    if finding := me.cluster.findings.first("sync-in-capture", me.call.stack_id):
        here = at(me.call.stack_id)
        capture = stream.capture
        finding.tell(
            f"{what} ({here}) fails, because {stream.full_name} is being captured since {at(capture.stack_id)} "
            "and runs nothing meanwhile.",
            f"Move {here} out of the capture. Reading a value, as `.item()` and `nonzero` do, waits too, and so does "
            "a copy from or to memory that is not pinned.",
            [call_site(me, "sync", "the call waits"), Site("captured", capture.stack_id, "the capture begins")],
        )


def exhausted(me: HostThread, device: Device, plural: str, limit: int) -> None:
    finding = _first(me, "resource-exhausted")
    if finding is None:
        return
    holders: Sequence[Stream | Signal]
    idle = ""
    if plural == "streams":
        holders = streams = [stream for context in device.contexts.values() for stream in context.streams.values()]
        idle = f" {len([stream for stream in streams if stream.head() is None]):,} of them are idle."
    else:
        signals = [signal for context in device.contexts.values() for signal in context.signals.values()]
        with_ids = [signal for signal in signals if signal.hardware_id is not None]
        holders = [signal for signal in with_ids if isinstance(signal, Notify) == (plural == "notifies")]
    most = Counter(one.stack_id for one in holders).most_common(_HOLDERS_SHOWN)
    counts = ", ".join(f"{count:,} from {at(stack_id)}" for stack_id, count in most)
    sites = [Site("holder", stack_id, f"{count:,} of them come from here") for stack_id, count in most]
    finding.tell(
        f"The call at {at(me.call.stack_id)} fails, because {limit:,} of {limit:,} {plural} of device "
        f"{device.number} are live: {counts}.{idle}",
        f"Destroy the {plural} when their work is done, or reuse a few.",
        [_failing_site(me), *sites],
    )


def bad_free(me: HostThread, why: str, allocation: Allocation | None, is_harmful: bool) -> None:
    if finding := _first(me, "bad-free"):
        sites = [_failing_site(me, "free")]
        advice = "Pass the pointer that the allocation returned to the matching call."
        if allocation:
            sites.append(allocation_site(allocation))
        if allocation and allocation.free_ns is not None:
            sites.append(free_site(allocation, "it is first freed"))
            advice = "Free it once: on a card the address may belong to another buffer by then."
        if not is_harmful:
            advice = "Skip the call when nothing was allocated."
        finding.tell(f"The free at {at(me.call.stack_id)} fails: {why}.", advice, sites, is_error=is_harmful)


def bad_host_range(me: HostThread, why: str, write: bool) -> None:
    if finding := _first(me, "out-of-bounds"):
        here = at(me.call.stack_id)
        advice = f"Check the pointer and the size at {here}."
        finding.tell(f"The call at {here} fails: {why}.", advice, [_failing_site(me, role(write))])


def device_memory_touched(me: HostThread, address: int) -> None:
    if finding := _first(me, "host-dereference"):
        device = me.cluster.device_at(address)
        allocation = device.allocation_at(address) if device else None
        what = f"{buffer_name(allocation)} on the device" if allocation else "device memory that is not allocated"
        sites = [call_site(me, "access", "the host follows the pointer")]
        if allocation:
            sites.append(allocation_site(allocation))
        finding.tell(
            f"The host follows a device pointer at {at(me.call.stack_id)}, and crashes: {address:#x} is in {what}.",
            "Copy the bytes with aclrtMemcpy, to or from a buffer on the host.",
            sites,
        )


def freed_with_other_call(me: HostThread, allocation: Allocation, proper_call: str) -> None:
    if finding := _first(me, "bad-free"):
        summary = (
            f"The free at {at(me.call.stack_id)} succeeds, but {buffer_name(allocation)} is from the pool "
            f"{allocation.pool}, which has its own call to free it."
        )
        sites = [call_site(me, "free", "it is freed"), allocation_site(allocation)]
        finding.tell(summary, f"Free it with {proper_call}.", sites, is_error=False)


def host_overread(me: HostThread, held_bytes: int, size_bytes: int) -> None:
    if finding := _first(me, "out-of-bounds"):
        here = at(me.call.stack_id)
        finding.tell(
            f"The copy at {here} reads {size_bytes:,} bytes from a host buffer that has {held_bytes:,} from that "
            "pointer on. A card takes whatever lies behind it; here those bytes are zeros.",
            f"Pass the buffer's own size as the count at {here}.",
            [call_site(me, "read", "the copy reads past the buffer")],
        )


def buffer_too_small(me: HostThread, what: str, why: str, buffer: Allocation | None) -> None:
    if finding := me.cluster.findings.first("out-of-bounds", me.call.stack_id, what):
        sites = [call_site(me, "call", "the model is run")]
        if buffer:
            sites.append(allocation_site(buffer))
        advice = "Size the buffer for the largest shape that the model is run with: a dynamic dimension is no size."
        finding.tell(f"The call at {at(me.call.stack_id)} fails: {why}.", advice, sites)


def out_of_memory(me: HostThread, message: str, injected: bool) -> None:
    if finding := _first(me, "out-of-memory"):
        summary = sentence(f"{message}, at {at(me.call.stack_id)}.")
        finding.tell(summary, "`npudbg memory` gives the cause.", [_failing_site(me, "request")])
    judge_out_of_memory(me, is_error=not injected)


def judge_out_of_memory(me: HostThread, is_error: bool) -> None:
    """Set the severity of this line's finding. It is no error if its latest request succeeded, as after a retry."""
    finding = me.cluster.findings.known.get(("out-of-memory", me.call.stack_id))
    if finding and (finding.severity == "error") != is_error:
        finding.tell(finding.summary, finding.advice, finding.sites, is_error)
