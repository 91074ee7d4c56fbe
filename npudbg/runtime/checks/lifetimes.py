"""Accesses outside an allocation's life or its bounds, and reads of what nothing wrote."""

from weakref import WeakKeyDictionary

from npudbg._core.caching import FIRST_PRIVATE_STREAM
from npudbg._core.engine import Task
from npudbg.kernels.media.operators import ENGINE_OF
from npudbg.runtime.checks.accesses import (
    HostAccess,
    allocation_site,
    buffer_name,
    call_site,
    free_site,
    name_of,
    role,
    site_of,
    stream_of,
    verb,
)
from npudbg.runtime.checks.memory import WatchedMemory
from npudbg.runtime.checks.thread_order import CANNOT_SEE
from npudbg.runtime.state.capture import CapturedTask
from npudbg.runtime.state.findings import Finding, at
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Allocation
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of
from npudbg.text import counted, sentence
from npudbg.trace.rows import Site

_NEAR_BYTES = 4096
_READS_REMEMBERED = 100_000
_LARGEST_RANGE = 1 << 60


def _reuse_site(owner: Allocation) -> Site:
    return allocation_site(owner, "reused", "its address is handed out again")


def _add_reuse(finding: Finding, owner: Allocation) -> None:
    summary = f"{finding.summary} The address now belongs to {buffer_name(owner)}."
    finding.tell(summary, finding.advice, [*finding.sites, _reuse_site(owner)], finding.severity == "error")


def on_reuse(memory: WatchedMemory, allocation: Allocation) -> None:
    """Name the new allocation in the findings about freed ones whose address it has taken."""
    for old, finding in list(memory.awaiting_reuse):
        if old.overlaps(allocation.address, allocation.end):
            memory.awaiting_reuse.remove((old, finding))
            _add_reuse(finding, allocation)


def _tell_lifetime(
    memory: WatchedMemory,
    finding: Finding,
    old: Allocation,
    use: Site,
    summary: str,
    advice: str,
    is_error: bool = True,
) -> None:
    finding.tell(sentence(summary), advice, [use, allocation_site(old), free_site(old)], is_error)
    owner = memory.live_in(old.address, old.end)
    if owner and owner is not old:
        _add_reuse(finding, owner)
    else:
        memory.awaiting_reuse.append((old, finding))


def check_free(memory: WatchedMemory, me: HostThread, allocation: Allocation) -> None:
    """Report the tasks that have used the allocation and that the freeing thread does not know to be over."""
    if me.seen and not allocation.frees_in_stream_order:
        for access, wrote in memory.shadow.unordered(allocation.address, allocation.end, me.seen).items():
            if not isinstance(access, HostAccess):
                _freed_early(memory, allocation, access, wrote, me)


def _freed_early(memory: WatchedMemory, old: Allocation, task: Task, writes: bool, me: HostThread | None) -> None:
    """Report a task that was submitted before the free, though nothing makes the free wait for it.

    `me` is the freeing thread, if the task has ended already.
    """
    may_be_ordered = me is not None and memory.thread_order.may_be_unseen(task, me, me.clock_ns)
    finding = memory.findings.first_or_graver(not may_be_ordered, "use-after-free", task.stack_id, old.free_stack_id)
    if finding is None:
        return
    stream = stream_of(task)
    free = at(old.free_stack_id)
    use = f"{name_of(task)} ({at(task.stack_id)}) {verb(writes)}"
    workspace = work_of(task).workspace
    if workspace and old.address <= (workspace.address or 0) < old.end:
        use = f"{name_of(task)} ({at(task.stack_id)}), as its workspace, {verb(writes)}"
    if may_be_ordered:
        summary = f"{use} {buffer_name(old)}, which is freed at {free}. {CANNOT_SEE}"
    else:
        state = "had not run yet" if task.end_ns < 0 else "happened to be over in this run"
        summary = f"{buffer_name(old)} is freed at {free}, but {use} it and is not ordered before the free. It {state}."
    wait = f"Synchronise {stream.full_name}" if stream else "Wait for that thread"
    advice = memory.thread_order.advice(task, me, me.clock_ns) if me else None
    advice = advice or f"{wait} before {free}: a free waits for no stream."
    _tell_lifetime(memory, finding, old, site_of(task, writes, "submitted"), summary, advice, not may_be_ordered)


def reused_early(
    memory: WatchedMemory, old: Allocation, task: Task, writes: bool, owner: Allocation, new_use: Site
) -> None:
    """Report a block that went back to its stream's pool while another stream still used it."""
    if finding := memory.findings.first("use-after-free", task.stack_id, old.free_stack_id):
        stream = stream_of(task)
        free = at(old.free_stack_id)
        other = stream.full_name if stream else "that thread"
        advice = f"Call record_stream on it with {other} before {free}, or make its own stream wait for {other} there."
        if stream and stream.serves_group:
            advice = f"Call wait() on the collective's work before {free}, while the tensor's own stream is current."
        finding.tell(
            f"The address of {buffer_name(old)} was reused at {at(owner.alloc_stack_id)} while {name_of(task)} "
            f"({at(task.stack_id)}) still had to {role(writes)} it. The free at {free} waits only for the "
            "buffer's own stream.",
            advice,
            [site_of(task, writes, "submitted"), allocation_site(old), free_site(old), _reuse_site(owner), new_use],
        )


def _used_late(memory: WatchedMemory, old: Allocation, use: Site, who: str, writes: bool) -> None:
    if finding := memory.findings.first("use-after-free", use.stack_id, old.free_stack_id):
        here = at(use.stack_id)
        summary = (
            f"{who} ({here}) {verb(writes)} {buffer_name(old)}, which was freed before, at {at(old.free_stack_id)}."
        )
        _tell_lifetime(memory, finding, old, use, summary, f"Free it only after {here}, or use a live buffer there.")


def viewed_late(memory: WatchedMemory, old: Allocation, me: HostThread, stack_id: int | None, write: bool) -> None:
    """Report the program's own load or store, through a view, of pinned memory that it has freed."""
    use = Site(role(write), stack_id, f"a view {verb(write)} it", None, me.id, me.clock_ns)
    _used_late(memory, old, use, "a view", write)


class CapturedBuffers:
    """A graph runs on the addresses that it captured, whoever owns them by then."""

    def __init__(self, memory: WatchedMemory) -> None:
        self._memory = memory
        self._owners: WeakKeyDictionary[CapturedTask, dict[int, Allocation]] = WeakKeyDictionary()
        """The allocations in which each task's operands lay at the capture, by position."""

    def remember(self, captured: CapturedTask) -> None:
        owners = self._owners[captured] = {}
        for position, operand in enumerate(captured.work.operands):
            owner = self._memory.live_at(operand.address) if operand and operand.address else None
            if owner and owner.stream_key < FIRST_PRIVATE_STREAM:  # A private pool keeps its blocks for its graphs.
                owners[position] = owner

    def check(self, captured: CapturedTask, graph: str, stack_id: int) -> None:
        for position, old in self._owners[captured].items():
            if old.free_ns is not None:
                self._tell(captured, captured.work.is_output(position), old, graph, stack_id)

    def _tell(self, captured: CapturedTask, writes: bool, old: Allocation, graph: str, stack_id: int) -> None:
        if finding := self._memory.findings.first("use-after-free", captured.stack_id, old.free_stack_id):
            summary = (
                f"{graph} runs at {at(stack_id)}, but its {captured.work.plan.title} (captured at "
                f"{at(captured.stack_id)}) {verb(writes)} {buffer_name(old)}, which was freed before, "
                f"at {at(old.free_stack_id)}."
            )
            use = Site("captured", captured.stack_id, f"{graph} captures its address")
            advice = f"Keep it until {graph} is destroyed, or capture anew."
            if old.is_frameworks:
                advice = (
                    f"Keep the tensor for as long as {graph}. A graph reads the captured address, so binding the name "
                    "to a new tensor changes nothing: put new values into the old one with `copy_`."
                )
            _tell_lifetime(self._memory, finding, old, use, summary, advice)
            finding.tell(finding.summary, finding.advice, [*finding.sites, Site("executed", stack_id, f"{graph} runs")])


def _overran(memory: WatchedMemory, owner: Allocation, use: Site, who: str, start: int, stop: int) -> None:
    finding = memory.findings.first("out-of-bounds", use.stack_id, owner.alloc_stack_id)
    if finding is None:
        return
    if start < owner.address:
        reach = f"from {counted(owner.address - start, 'byte')} before"
        advice = "Check the offset"
    else:
        reach = f"{counted(stop - owner.end, 'byte')} past the end of"
        advice = f"Allocate {counted(stop - owner.address, 'byte')} at {at(owner.alloc_stack_id)}, or check the size"
    summary = f"{who} ({at(use.stack_id)}) {use.role}s {reach} {buffer_name(owner)}"
    sites = [use, allocation_site(owner)]
    if victim := memory.live_in(max(start, owner.end), stop):
        summary += f", into {buffer_name(victim)}"
        sites.append(allocation_site(victim, "victim", "the buffer that it runs into is allocated"))
    finding.tell(sentence(f"{summary}."), f"{advice} at {at(use.stack_id)}.", sites)


def _neighbour(memory: WatchedMemory, start: int, stop: int) -> Allocation | None:
    """Return the live allocation that an address outside all of them was most likely meant for."""
    if inside := memory.live_in(start, stop):
        return inside
    below = None
    low = max(start - _NEAR_BYTES, 0)
    while low < start and (found := memory.live_in(low, start)):
        below = found
        low = found.end
    return below


def _outside_all(memory: WatchedMemory, use: Site, who: str, writes: bool, start: int, stop: int) -> None:
    if near := _neighbour(memory, start, stop):
        _overran(memory, near, use, who, start, stop)
    elif finding := memory.findings.first("out-of-bounds", use.stack_id):
        summary = sentence(f"{who} ({at(use.stack_id)}) {verb(writes)} {start:#x}, which is in no allocation.")
        finding.tell(summary, f"Check the pointer at {at(use.stack_id)}.", [use])


def on_stray(memory: WatchedMemory, task: Task, position: int, start: int, stop: int) -> int:
    """Judge an operand that is not inside one live allocation. Return how far it counts as an ordinary access."""
    work = work_of(task)
    if work.share.has_framework and (work.plan.recipe.foreign or task.execution):
        return stop  # Its tensors were alive at its launch or capture. `CapturedBuffers` judges a graph's runs.
    owner = memory.owner(start, task.id)
    if owner is None and memory.cluster.device_at(start) is None:
        return start  # A null or wild pointer, which the device refuses itself.
    is_freed = owner is not None and owner.free_ns is not None
    came_after_free = owner is not None and is_freed and task.id > owner.tasks_before_free
    freed_too_early = owner is not None and is_freed and not owner.frees_in_stream_order
    if owner and stop <= owner.end and not (came_after_free or freed_too_early):
        return stop

    writes = work.is_output(position)
    is_workspace = work.workspace is not None and position == len(work.operands) - 1
    who = f"{'the workspace' if is_workspace else work.operand_name(position)} of {name_of(task)}"
    if work.node and (operand := work.operands[position]):
        who += f", which is {operand.spec} and needs {counted(operand.size_bytes, 'byte')},"
    use = site_of(task, writes)
    memory.blamed_task = task
    if owner is None:
        _outside_all(memory, use, who, writes, start, stop)
    elif came_after_free:
        _used_late(memory, owner, use, name_of(task), writes)
    elif freed_too_early:
        _freed_early(memory, owner, task, writes, None)
    else:
        _overran(memory, owner, use, who, start, stop)
        return owner.end
    return start


def check_host_range(memory: WatchedMemory, me: HostThread, place: Place, size_bytes: int, write: bool) -> bool:
    """Return whether a call's range of pinned or device memory lies inside a live allocation, and report it if not."""
    start = place.address or 0
    owner = place.region.allocation if place.region else memory.owner(start, me.cluster.engine.task_count + 1)
    if owner is None:
        return False
    use = call_site(me, role(write), f"the call {verb(write)} it")
    if owner.free_ns is not None:
        _used_late(memory, owner, use, "the call", write)
    elif start + size_bytes > owner.end:
        _overran(memory, owner, use, "the call", start, start + min(size_bytes, _LARGEST_RANGE))
    else:
        return True
    return False


def on_unwritten(memory: WatchedMemory, task: Task, position: int, address: int, count: int, is_picked: bool) -> None:
    """Judge a task's read of `count` bytes, the first at `address`, that nothing has written.

    With `is_picked`, those are whole rows that the task's indices name.
    """
    work = work_of(task)
    owner = memory.owner(address, task.id)
    operand = work.inputs[position]
    op_type = work.plan.recipe.op_type
    if owner is None or operand is None or task.id in memory.unwritten_reads:
        return
    if work.share.has_framework and memory.cluster.options.timing_only:
        return  # What a framework writes may depend on values that read as 0 here.
    if position in work.plan.recipe.kept_inputs:
        return
    is_whole = count >= operand.spec.size_bytes
    if op_type in ENGINE_OF and not is_whole:
        return  # DVPP skips a picture's padding.
    indexing = work.plan.recipe.indexing
    if not (is_whole or is_picked) and (work.plan.recipe.is_users or (indexing and position in indexing.tables)):
        return  # Such a kernel may read only the part that was written.
    if len(memory.unwritten_reads) >= _READS_REMEMBERED:
        memory.unwritten_reads.clear()
    memory.unwritten_reads[task.id] = task.stack_id
    if finding := memory.findings.first("uninitialized-read", task.stack_id):
        here = at(task.stack_id)
        who = f"{work.operand_name(position)} of {name_of(task)}" if op_type else name_of(task)
        what = buffer_name(owner)
        if count < owner.size_bytes:
            what = f"{counted(count, 'byte')} from offset {address - owner.address:,} of {what}"
        # Programs copy a whole buffer to get at a part of it, and frameworks move what is yet to be filled.
        is_error = (is_whole or op_type is not None) and not owner.is_frameworks
        finding.tell(
            sentence(f"{who} ({here}) reads {what}, which nothing has written."),
            f"Upload or memset it before {here}, or read only what was written. Fresh memory need not be zero.",
            [site_of(task, False), allocation_site(owner)],
            is_error,
        )
