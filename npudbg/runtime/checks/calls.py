"""Findings for calls that the runtime refuses."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.objects import Allocation, Context, Device, HostThread, Signal, Stream
from npudbg.text import sentence
from npudbg.trace.rows import Site

if TYPE_CHECKING:
    from npudbg.runtime.state.machine import Machine

_HOLDERS_SHOWN = 3


def _call_site(me: HostThread, role: str = "call") -> Site:
    return Site(role, me.call.stack_id, "the call fails", None, me.id, me.clock_ns)


def _made_site(context: Context) -> Site:
    stream = context.default_stream
    text = f"the thread {context.made_by!r} makes context {context.id}"
    return Site("context", stream.stack_id, text, time_ns=stream.created_ns)


def no_context(machine: "Machine", me: HostThread) -> None:
    if finding := machine.findings.first("no-context", me.call.stack_id):
        here, sites = at(me.call.stack_id), [_call_site(me)]
        live = [context for device in machine.devices for context in device.contexts.values()]
        summary = f"The thread {me.name!r} has no context, so its call at {here} fails with 107002."
        advice = f"Call acl.rt.set_device before {here}."
        if gone := me.context or me.lost_context:
            summary += f" Its context was destroyed at {at(gone.closed_stack_id)}."
            advice = f"Move the call before {at(gone.closed_stack_id)}, or make a context current first."
            sites.append(Site("destroyed", gone.closed_stack_id, f"context {gone.id} is destroyed"))
        elif live:
            context = live[-1]
            sites.append(_made_site(context))
            summary += (
                f" The thread {context.made_by!r} made one at {at(sites[1].stack_id)}, but a new thread inherits none."
            )
            device = f", or acl.rt.set_device({context.device.number})" * context.is_default
            advice = f"Call acl.rt.set_context with it{device} on this thread before {here}."
        in_finaliser = any(frame[2] == "__del__" for frame in machine.recording.frames(me.call.stack_id))
        finding.tell(summary, advice, sites, not (in_finaliser and gone))


def wrong_context(machine: "Machine", me: HostThread, stream: Stream, current: Context, model: str = "") -> None:
    """With `model`, it is that which belongs to the stream's context."""
    if finding := machine.findings.first("wrong-context", me.call.stack_id):
        here, own = at(me.call.stack_id), stream.context
        finding.tell(
            f"The call at {here} fails with 107003: {model or stream.full_name} ({at(stream.stack_id)}) belongs to "
            f"context {own.id}, but the thread {me.name!r} is in context {current.id} "
            f"({at(current.default_stream.stack_id)}).",
            f"Call acl.rt.set_context with context {own.id} before {here}.",
            [
                _call_site(me),
                Site("created", stream.stack_id, f"context {own.id} gets its stream", time_ns=stream.created_ns),
                _made_site(current),
            ],
        )


def exhausted(machine: "Machine", me: HostThread, device: Device, plural: str, limit: int) -> None:
    """`plural` is streams, events or notifies."""
    if finding := machine.findings.first("resource-exhausted", me.call.stack_id):
        held: Sequence[Stream | Signal] = [s for context in device.contexts.values() for s in context.streams.values()]
        idle = ""
        if plural == "streams":
            idle = f" {sum(isinstance(s, Stream) and s.head() is None for s in held):,} of them are idle."
        else:
            signals = [signal for context in device.contexts.values() for signal in context.signals.values()]
            held = [s for s in signals if s.hardware_id is not None and (s.flavour == "notify") == (plural != "events")]
        most = Counter(one.stack_id for one in held).most_common(_HOLDERS_SHOWN)
        holders = ", ".join(f"{count:,} from {at(stack_id)}" for stack_id, count in most)
        finding.tell(
            f"The call at {at(me.call.stack_id)} fails, because {limit:,} of {limit:,} {plural} of device "
            f"{device.number} are live: {holders}.{idle}",
            f"Destroy the {plural} when their work is done, or reuse a few.",
            [
                _call_site(me),
                *(Site("holder", stack_id, f"{count:,} of them come from here") for stack_id, count in most),
            ],
        )


def bad_free(
    machine: "Machine", me: HostThread, why: str, allocation: Allocation | None = None, is_error: bool = True
) -> NpuError:
    """Returns the error to raise. Freeing a null pointer does no harm, so it is no error finding."""
    if finding := machine.findings.first("bad-free", me.call.stack_id):
        sites, advice = [_call_site(me, "free")], "Pass the pointer that the allocation returned to the matching call."
        if allocation:
            sites.append(Site("allocated", allocation.alloc_stack_id, "it is allocated", time_ns=allocation.alloc_ns))
            if allocation.free_ns is not None:
                sites.append(Site("freed", allocation.free_stack_id, "it is first freed", time_ns=allocation.free_ns))
                advice = "Free it once: on a card the address may belong to another buffer by then."
        advice = advice if is_error else "Skip the call when nothing was allocated."
        finding.tell(f"The free at {at(me.call.stack_id)} fails: {why}.", advice, sites, is_error)
    return NpuError(Code.PARAM_INVALID if is_error else Code.INVALID_PARAM, machine.findings.rendered(why))


def bad_host_range(machine: "Machine", me: HostThread, why: str, write: bool) -> None:
    if finding := machine.findings.first("out-of-bounds", me.call.stack_id):
        here, site = at(me.call.stack_id), _call_site(me, "write" if write else "read")
        finding.tell(f"The call at {here} fails: {why}.", f"Check the pointer and the size at {here}.", [site])


def out_of_memory(machine: "Machine", me: HostThread, message: str, injected: bool) -> None:
    if finding := machine.findings.first("out-of-memory", me.call.stack_id):
        summary = sentence(f"{message}, at {at(me.call.stack_id)}.")
        finding.tell(summary, "`npudbg memory` gives the cause.", [_call_site(me, "request")])
    judge_out_of_memory(machine, me, is_error=not injected)


def judge_out_of_memory(machine: "Machine", me: HostThread, is_error: bool) -> None:
    """It is no error while the latest request from that line succeeded, as after a retry with less."""
    finding = machine.findings.known.get(("out-of-memory", me.call.stack_id))
    if finding and (finding.severity == "error") != is_error:
        finding.tell(finding.summary, finding.advice, finding.sites, is_error)
