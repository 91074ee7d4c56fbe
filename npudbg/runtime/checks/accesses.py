"""The two things that access memory, tasks and host threads, and the words that findings use for them."""

from dataclasses import dataclass
from typing import cast

from npudbg._core.engine import Task
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.objects import Allocation, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of
from npudbg.text import size
from npudbg.trace.rows import Site


@dataclass(eq=False, slots=True)
class HostAccess:
    """A load or store by a host thread. `id` puts it among the tasks, in the order of submission."""

    thread: HostThread
    stack_id: int | None
    end_ns: int
    id: float


Access = Task | HostAccess


def stream_of(access: Access) -> Stream | None:
    """Return the program's stream that made the access, or None if the host waits for the access itself."""
    if isinstance(access, HostAccess):
        return None
    stream = cast(Stream, access.stream)
    return None if stream.number is None else stream


def name_of(access: Access) -> str:
    if isinstance(access, HostAccess):
        return "the host" if access.thread.id == 0 else f"the thread {access.thread.name!r}"
    work = work_of(access)
    recipe = work.plan.recipe
    title = f"{work.plan.name} copy" if recipe.kind == "copy" and not recipe.op_type else work.plan.title
    notes = [work.node] if work.node else []
    if work.forward_stack_id:
        notes.append(f"backward of {at(work.forward_stack_id)}")
    if notes:
        title += f" ({', '.join(notes)})"
    stream = stream_of(access)
    if stream is None:
        return f"a synchronous {title}"
    return f"{title} on {stream.full_name}" if recipe.op_type else f"the {title} on {stream.full_name}"


def verb(writes: bool) -> str:
    return "writes" if writes else "reads"


def role(writes: bool) -> str:
    return "write" if writes else "read"


def site_of(access: Access, writes: bool, as_role: str | None = None) -> Site:
    text = f"{name_of(access)} {verb(writes)} it"
    if isinstance(access, HostAccess):
        return Site(as_role or role(writes), access.stack_id, text, None, access.thread.id, access.end_ns)
    return Site(as_role or role(writes), access.stack_id, text, access.id)


def call_site(me: HostThread, as_role: str, text: str) -> Site:
    """Return the site of the thread's current call."""
    return Site(as_role, me.call.stack_id, text, None, me.id, me.clock_ns)


def buffer_name(allocation: Allocation) -> str:
    noun = "pinned buffer" if allocation.device is None else "buffer"
    if allocation.name:
        noun += f" {allocation.name!r}"
    return f"the {size(allocation.size_bytes)} {noun} from {at(allocation.alloc_stack_id)}"


def allocation_site(allocation: Allocation, as_role: str = "allocated", text: str = "it is allocated") -> Site:
    return Site(as_role, allocation.alloc_stack_id, text, time_ns=allocation.alloc_ns)


def free_site(allocation: Allocation, text: str = "it is freed") -> Site:
    return Site("freed", allocation.free_stack_id, text, time_ns=allocation.free_ns)
