"""Accesses outside an allocation's life or its bounds, and reads of what nothing wrote."""

from typing import TYPE_CHECKING

from npudbg._core.engine import Task
from npudbg.kernels.registry import OPERATORS
from npudbg.kernels.tensors import Spec
from npudbg.runtime.checks.accesses import (
    allocation_site,
    buffer_name,
    free_site,
    name_of,
    site_of,
    stream_of,
    verb,
)
from npudbg.runtime.state.findings import Finding, at
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Allocation, HostThread
from npudbg.runtime.state.work import work_of
from npudbg.text import counted, sentence
from npudbg.trace.rows import Site

if TYPE_CHECKING:
    from npudbg.runtime.checks.memory import MemoryChecks
    from npudbg.runtime.state.capture import Step
    from npudbg.runtime.state.machine import Machine

_NEAR_BYTES = 4096
_READS_REMEMBERED = 100_000


def add_reuse(finding: Finding, owner: Allocation) -> None:
    site = allocation_site(owner, "reused", "its address is handed out again")
    finding.tell(
        f"{finding.summary} The address now belongs to {buffer_name(owner)}.", finding.advice, [*finding.sites, site]
    )


def _tell_lifetime(
    checks: "MemoryChecks", finding: Finding, old: Allocation, use: Site, summary: str, advice: str
) -> None:
    finding.tell(sentence(summary), advice, [use, allocation_site(old), free_site(old)])
    owner = checks.live_in(old.address, old.address + old.size_bytes)
    if owner and owner is not old:
        add_reuse(finding, owner)
    else:
        checks.awaiting_reuse.append((old, finding))


def freed_early(checks: "MemoryChecks", old: Allocation, task: Task, writes: bool) -> None:
    """The task was submitted before the free, but nothing makes the free wait for it."""
    if finding := checks.findings.first("use-after-free", task.stack_id, old.free_stack_id):
        stream, free = stream_of(task), at(old.free_stack_id)
        state = "had not run yet" if task.end_ns < 0 else "happened to be over in this run"
        advice = f"Synchronise {stream.full_name}" if stream else "Wait for that thread"
        summary = (
            f"{buffer_name(old)} is freed at {free}, but {name_of(task)} ({at(task.stack_id)}) {verb(writes)} it "
            f"and is not ordered before the free. It {state}."
        )
        advice = checks.unshared_sync(task) or f"{advice} before {free}: a free waits for no stream."
        _tell_lifetime(checks, finding, old, site_of(task, writes, "submitted"), summary, advice)


def reused_early(
    checks: "MemoryChecks", old: Allocation, task: Task, writes: bool, owner: Allocation, new_use: Site
) -> None:
    """A block went back to its stream's pool, while another stream had it."""
    if finding := checks.findings.first("use-after-free", task.stack_id, old.free_stack_id):
        stream, free = stream_of(task), at(old.free_stack_id)
        other = stream.full_name if stream else "that thread"
        reuse = allocation_site(owner, "reused", "its address is handed out again")
        finding.tell(
            f"The address of {buffer_name(old)} was reused at {at(owner.alloc_stack_id)} while {name_of(task)} "
            f"({at(task.stack_id)}) still had to {verb(writes)[:-1]} it. The free at {free} waits only for the "
            "buffer's own stream.",
            f"Call record_stream on it with {other} before {free}, or make its own stream wait for {other} there.",
            [site_of(task, writes, "submitted"), allocation_site(old), free_site(old), reuse, new_use],
        )


def _used_late(checks: "MemoryChecks", old: Allocation, use: Site, who: str, writes: bool) -> None:
    if finding := checks.findings.first("use-after-free", use.stack_id, old.free_stack_id):
        free, here = at(old.free_stack_id), at(use.stack_id)
        summary = f"{who} ({here}) {verb(writes)} {buffer_name(old)}, which was freed before, at {free}."
        _tell_lifetime(checks, finding, old, use, summary, f"Free it only after {here}, or use a live buffer there.")


def captured_late(
    checks: "MemoryChecks", step: "Step", position: int, old: Allocation, graph: str, stack_id: int
) -> None:
    """A graph runs on the addresses that it captured, whoever owns them now."""
    if finding := checks.findings.first("use-after-free", step.stack_id, old.free_stack_id):
        plan, writes, free = step.work.plan, position >= len(step.work.inputs), at(old.free_stack_id)
        summary = (
            f"{graph} runs at {at(stack_id)}, but its {plan.recipe.op_type or plan.name} (captured at "
            f"{at(step.stack_id)}) {verb(writes)} {buffer_name(old)}, which was freed before, at {free}."
        )
        use = Site("captured", step.stack_id, f"{graph} captures its address")
        _tell_lifetime(checks, finding, old, use, summary, f"Keep it until {graph} is destroyed, or capture anew.")
        finding.tell(finding.summary, finding.advice, [*finding.sites, Site("executed", stack_id, f"{graph} runs")])


def too_small(machine: "Machine", me: HostThread, what: str, spec: Spec, place: Place, held_bytes: int) -> str:
    """A model's input or output does not fit into its buffer. Returns the words for it."""
    checks, here = machine.memory_checks, at(me.call.stack_id)
    owner = checks.live_in(place.address, place.address + 1) if checks and place.address else None
    text = f"{what} is {spec}, which needs {counted(spec.size_bytes, 'byte')}, but its buffer holds {held_bytes:,}"
    text += f" (allocated at {at(owner.alloc_stack_id)})" if owner else ""
    if finding := machine.findings.first("out-of-bounds", me.call.stack_id, what):
        sites = [Site("call", me.call.stack_id, "the model is run", None, me.id, me.clock_ns)]
        advice = "Size the buffer for the largest shape that the model is run with: a dynamic dimension is no size."
        finding.tell(f"The call at {here} fails: {text}.", advice, sites + ([allocation_site(owner)] if owner else []))
    return machine.findings.rendered(text)


def viewed_late(checks: "MemoryChecks", old: Allocation, me: HostThread, stack_id: int | None, write: bool) -> None:
    use = Site("write" if write else "read", stack_id, f"a view {verb(write)} it", None, me.id, me.clock_ns)
    _used_late(checks, old, use, "a view", write)


def _overran(checks: "MemoryChecks", owner: Allocation, use: Site, who: str, start: int, stop: int) -> None:
    if finding := checks.findings.first("out-of-bounds", use.stack_id, owner.alloc_stack_id):
        end, sites = owner.address + owner.size_bytes, [use, allocation_site(owner)]
        victim = checks.live_in(max(start, end), stop)
        if start < owner.address:
            reach, advice = f"from {counted(owner.address - start, 'byte')} before", "Check the offset"
        else:
            reach = f"{counted(stop - end, 'byte')} past the end of"
            advice = (
                f"Allocate {counted(stop - owner.address, 'byte')} at {at(owner.alloc_stack_id)}, or check the size"
            )
        into = ""
        if victim:
            into = f", into {buffer_name(victim)}"
            sites.append(allocation_site(victim, "victim", "the buffer that it runs into is allocated"))
        summary = f"{who} ({at(use.stack_id)}) {use.role}s {reach} {buffer_name(owner)}{into}."
        finding.tell(sentence(summary), f"{advice} at {at(use.stack_id)}.", sites)


def _neighbour(checks: "MemoryChecks", start: int, stop: int) -> Allocation | None:
    """The live allocation that an address outside all of them was most likely meant for."""
    if inside := checks.live_in(start, stop):
        return inside
    below, low = None, max(start - _NEAR_BYTES, 0)
    while found := checks.live_in(low, start) if low < start else None:
        below, low = found, found.address + found.size_bytes
    return below


def on_stray(checks: "MemoryChecks", task: Task, position: int, start: int, stop: int) -> int:
    """Returns how far the range counts as an ordinary access."""
    work = work_of(task)
    if work.device.has_framework and work.plan.recipe.foreign:
        return stop  # Its tensors were alive at its launch, and have been freed in stream order.
    owner = checks.owner(start, task.id)
    is_in_time = owner and (owner.free_ns is None or (task.id <= owner.died and owner.frees_in_stream_order))
    if owner and is_in_time and stop <= owner.address + owner.size_bytes:
        return stop
    writes, who = position >= len(work.inputs), f"{work.operand_name(position)} of {name_of(task)}"
    if work.node and (operand := (*work.inputs, *work.outputs)[position]):
        who += f", which is {operand.spec} and needs {counted(operand.size_bytes, 'byte')},"
    use = site_of(task, writes)
    if owner is None and checks.machine.device_at(start) is None:
        return start  # A null or wild pointer, which the device refuses itself.
    if owner is None or start + 1 > owner.address + owner.size_bytes:
        if near := _neighbour(checks, start, stop):
            _overran(checks, near, use, who, start, stop)
        elif finding := checks.findings.first("out-of-bounds", task.stack_id):
            summary = sentence(f"{who} ({at(task.stack_id)}) {verb(writes)} {start:#x}, which is in no allocation.")
            finding.tell(summary, f"Check the pointer at {at(task.stack_id)}.", [use])
    elif owner.free_ns is not None and task.id > owner.died:
        _used_late(checks, owner, use, name_of(task), writes)
    elif owner.free_ns is not None and not owner.frees_in_stream_order:
        freed_early(checks, owner, task, writes)
    else:
        _overran(checks, owner, use, who, start, stop)
        start = owner.address + owner.size_bytes
    checks.machine.blamed_task = task
    return start


def check_host_range(checks: "MemoryChecks", me: HostThread, place: Place, size_bytes: int, write: bool) -> bool:
    """Whether a call's range of pinned or device memory lies inside a live allocation."""
    start = place.address or 0
    owner = place.region.allocation if place.region else checks.owner(start, checks.machine.engine.task_count + 1)
    if owner is None:
        return False
    use = Site("write" if write else "read", me.call.stack_id, f"the call {verb(write)} it", None, me.id, me.clock_ns)
    if owner.free_ns is not None:
        _used_late(checks, owner, use, "the call", write)
    elif start + size_bytes > owner.address + owner.size_bytes:
        _overran(checks, owner, use, "the call", start, start + min(size_bytes, 1 << 60))
    else:
        return True
    return False


def on_unwritten(checks: "MemoryChecks", task: Task, position: int, address: int, count: int) -> None:
    work, owner = work_of(task), checks.owner(address, task.id)
    operand, op_type = work.inputs[position], work.plan.recipe.op_type
    if owner is None or operand is None:
        return
    if work.device.has_framework and checks.machine.options.timing_only:
        return  # What it writes may depend on values that read as 0.
    whole = count >= operand.spec.size_bytes
    if not whole and op_type and (work.plan.recipe.is_users or position in OPERATORS[op_type].picks_from):
        return
    if task.id not in checks.unwritten_reads:
        if len(checks.unwritten_reads) >= _READS_REMEMBERED:
            checks.unwritten_reads.clear()
        checks.unwritten_reads[task.id] = task.stack_id
        if finding := checks.findings.first("uninitialized-read", task.stack_id):
            part = (
                ""
                if count >= owner.size_bytes
                else f"{counted(count, 'byte')} from offset {address - owner.address:,} of "
            )
            here, who = at(task.stack_id), f"{work.operand_name(position)} of " * bool(op_type) + name_of(task)
            finding.tell(
                sentence(f"{who} ({here}) reads {part}{buffer_name(owner)}, which nothing has written."),
                f"Upload or memset it before {here}, or read only what was written. Fresh memory need not be zero.",
                [site_of(task, False), allocation_site(owner)],
                # Programs copy a whole buffer to get at a part of it, and frameworks move what is yet to be filled.
                (whole or op_type is not None) and not owner.is_frameworks,
            )
