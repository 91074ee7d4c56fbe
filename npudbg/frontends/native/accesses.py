"""What a native program does to memory by itself: its crashes, and its system calls."""

from npudbg._core.calls import active_gate
from npudbg.runtime.host.entries import Entry, Style, pinned_place, stack_here
from npudbg.runtime.host.threads import calling_thread
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import in_engine


def _note_crash(me: HostThread, address: int) -> None:
    cluster = me.cluster
    cluster.recording.meta("crash", cluster.recording.site(me.call.stack_id))
    if cluster.device_at(address):
        cluster.observer.device_memory_touched(me, address)
    cluster.findings.write_all()
    cluster.gate.write_open_calls()
    for stream in cluster.streams.values():
        cluster.engine.record_head(stream)


_crash = Entry("(crash)", _note_crash, "local", Style.CODE)


def crashed(address: int) -> None:
    """Record where the program has crashed, and the calls and tasks that were under way."""
    if active_gate():
        _crash(address)


@in_engine
def _transfers(me: HostThread, stack_id: int, place: Place, size_bytes: int, is_filled: bool) -> None:
    if place.region and place.region.before_use:
        size_bytes -= place.bytes_past_end(size_bytes)
        me.cluster.observer.host_transferred(me, stack_id, place, size_bytes, is_filled)
        place.region.before_use(place.region)


def transfers(pointer: int, size_bytes: int, is_filled: bool) -> None:
    """Note that the kernel is about to read or fill a buffer, and lift any guard that would make that fail."""
    me = calling_thread()
    if me and (place := pinned_place(me.process, pointer)) and place.region and place.region.before_use:
        _transfers(me, stack_here(), place, size_bytes, bool(is_filled))


@in_engine
def learn_from_other_processes(me: HostThread) -> None:
    """Order the thread after all that other processes know to be over. Any of them may just have told it."""
    for process in me.cluster.processes:
        if process is not me.process:
            me.learn(process.seen_at_end)
            for thread in process.threads.values():
                me.learn(thread.seen)


def hears() -> None:
    """Note that a process which shares device memory has looked at a file, a pipe or a child."""
    if me := calling_thread():
        learn_from_other_processes(me)
