"""The last calls of a process that ends while others go on."""

from npudbg._core.engine import Task
from npudbg.runtime.host import threads
from npudbg.runtime.host.entries import Entry
from npudbg.runtime.ops import processes
from npudbg.runtime.state.process import HostThread, Process


class Leaving(dict[HostThread, bool]):
    """The threads that wait at their process's exit, each with whether it has been told that nothing more will end."""


def _last_task(process: Process) -> Task | None:
    own = (stream for stream in process.cluster.streams.values() if stream.context.share.process is process)
    return next((task for stream in own if not stream.persistent and (task := stream.tail())), None)


def _wait(me: HostThread) -> None:
    leaving = me.cluster.part(Leaving)
    leaving[me] = False
    try:
        while not leaving[me] and (task := _last_task(me.process)):
            me.cluster.gate.wait_any(me, [task])
    finally:
        del leaving[me]


_exit = Entry("(exit)", _wait, "local")
ended = Entry("(process ended)", processes.end, "local")


def wait_for_own_work(me: HostThread, stack_id: int = 0) -> None:
    """Stop the process's other threads for good, and let the devices finish all of its work that they can."""
    process = me.process
    while process.before_end:
        process.before_end.pop()()
    with threads.inside(me):
        for thread in list(process.threads.values()):
            if thread is not me:
                threads.take_out(thread)
    if _last_task(process):
        _exit.call_for_client(stack_id, ())
