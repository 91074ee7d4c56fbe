"""Who touches memory: tasks and host threads, their slots in vector clocks, and words for them."""

from dataclasses import dataclass
from typing import cast

from npudbg._core.clocks import Clock
from npudbg._core.engine import Task
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.objects import Allocation, HostThread, Stream
from npudbg.runtime.state.work import work_of
from npudbg.text import size
from npudbg.trace.rows import Site

_FREE_SLOTS_TRIED = 8


class Slots:
    """A slot serves again once its old user's work is over for the new one. That keeps clocks short."""

    def __init__(self) -> None:
        self._count = 0
        self._free: dict[type, list[tuple[int, int]]] = {Stream: [], HostThread: []}

    def take(self, kind: type, seen: Clock) -> int:
        free = self._free[kind]
        for index in range(len(free) - 1, max(len(free) - _FREE_SLOTS_TRIED, 0) - 1, -1):
            if seen.covers(*free[index]):
                return free.pop(index)[0]
        self._count += 1
        return self._count - 1

    def give_back(self, kind: type, slot: int, last_tick: int) -> None:
        self._free[kind].append((slot, last_tick))


@dataclass(eq=False, slots=True)
class Touch:
    """An access by a host thread. `id` puts it among the tasks, in the order of submission."""

    thread: HostThread
    stack_id: int | None
    end_ns: int
    id: float


Access = Task | Touch


def stream_of(access: Access) -> Stream | None:
    """None if the host waits for the access itself."""
    if isinstance(access, Touch):
        return None
    stream = cast(Stream, access.stream)
    return None if stream.number is None else stream


def name_of(access: Access) -> str:
    if isinstance(access, Touch):
        return "the host" if access.thread.id == 0 else f"the thread {access.thread.name!r}"
    plan, stream = work_of(access).plan, stream_of(access)
    title = plan.recipe.op_type or (f"{plan.name} copy" if plan.recipe.kind == "copy" else plan.name)
    forward = work_of(access).forward_stack_id
    if notes := ", ".join(filter(None, (work_of(access).node, f"backward of {at(forward)}" if forward else None))):
        title += f" ({notes})"
    if stream is None:
        return f"a synchronous {title}"
    return f"{'the ' * (plan.recipe.op_type is None)}{title} on {stream.full_name}"


def verb(writes: bool) -> str:
    return "writes" if writes else "reads"


def site_of(access: Access, writes: bool, role: str | None = None) -> Site:
    role, text = role or ("write" if writes else "read"), f"{name_of(access)} {verb(writes)} it"
    if isinstance(access, Touch):
        return Site(role, access.stack_id, text, None, access.thread.id, access.end_ns)
    return Site(role, access.stack_id, text, access.id)


def buffer_name(allocation: Allocation) -> str:
    named = f" {allocation.name!r}" if allocation.name else ""
    pinned = "pinned " * (allocation.device is None)
    return f"the {size(allocation.size_bytes)} {pinned}buffer{named} from {at(allocation.alloc_stack_id)}"


def allocation_site(allocation: Allocation, role: str = "allocated", text: str = "it is allocated") -> Site:
    return Site(role, allocation.alloc_stack_id, text, time_ns=allocation.alloc_ns)


def free_site(allocation: Allocation) -> Site:
    return Site("freed", allocation.free_stack_id, "it is freed", time_ns=allocation.free_ns)
