"""What a native program does to memory by itself: its crashes, and its system calls on pinned buffers."""

from npudbg._core.calls import active_gate
from npudbg.runtime.host.entries import Entry, Style
from npudbg.runtime.host.threads import calling_thread
from npudbg.runtime.state.process import HostThread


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


def transfers(pointer: int, size_bytes: int, is_filled: bool) -> None:
    """Note that the kernel is about to read or fill a buffer, and lift any guard that would make that fail."""
    me = calling_thread()
    place = me.process.host_memory.locate(pointer) if me else None
    if me and place and place.region and place.region.before_use:
        size_bytes -= place.bytes_past_end(size_bytes)
        me.cluster.observer.host_transferred(me, me.cluster.gate.stacks.capture(), place, size_bytes, bool(is_filled))
        place.region.before_use(place.region)
