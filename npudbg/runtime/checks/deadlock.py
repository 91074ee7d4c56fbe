"""Tells a deadlock from an idle program, and puts its chain of waits into words."""

from typing import NamedTuple, cast

from npudbg._core.engine import Action, Task
from npudbg.runtime.callbacks import WAITS_FOR_REPORT
from npudbg.runtime.machine import Machine
from npudbg.runtime.objects import HostThread, Stream
from npudbg.runtime.work import work_of


class Deadlock(NamedTuple):
    message: str
    stack_id: int | None


def find(machine: Machine) -> Deadlock | None:
    """Call it when nothing can act by itself. Threads that wait on Python locks alone may wait for a signal."""
    threads = cast("list[HostThread]", machine.gate.threads)
    stuck = [thread for thread in threads if isinstance(thread.waits_for, Task)]
    if not stuck:
        joined = [thread.waits_for for thread in threads if isinstance(thread.waits_for, HostThread)]
        stuck = [thread for thread in (*threads[:1], *joined) if thread.waits_for is WAITS_FOR_REPORT]
    if not stuck:
        return None
    lines = [_thread_line(machine, thread) for thread in threads]
    lines += [_stream_line(machine, stream, head) for stream in machine.streams.values() if (head := stream.head())]
    return Deadlock("Deadlock: nothing can make progress.\n" + "\n".join(lines), stuck[0].call.stack_id)


def _thread_line(machine: Machine, thread: HostThread) -> str:
    what = thread.waits_for
    where = f" at {machine.recording.site(thread.call.stack_id)}" if thread.call else ""
    if isinstance(what, Task):
        target = f"{what.stream} to finish task {what.id} ({work_of(what).plan.name})"
    elif isinstance(what, HostThread):
        target = f"the thread {what.name!r} to end"
    else:
        target = what if isinstance(what, str) else "a Python lock, queue or event"
    return f"  The thread {thread.name!r} waits{where} for {target}."


def _stream_line(machine: Machine, stream: Stream, head: Task) -> str:
    plan, site = work_of(head).plan, machine.recording.site(head.stack_id)
    if work_of(head).injected:
        why = f"it hangs (injected by {work_of(head).injected})"
    elif stream.held:
        why = "the stream is held"
    elif plan.recipe.kind == "callback":
        why = "its report thread has not run it to the end"
    elif head.launch.action in (Action.WAIT, Action.TAKE):
        why = "no record that can still run will release it"
    else:
        why = "it cannot start"
    return f"  {str(stream).capitalize()} stands at task {head.id} ({plan.name}, from {site}): {why}."
