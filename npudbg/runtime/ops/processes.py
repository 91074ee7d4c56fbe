"""A process's place in a job, and its end."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device.collectives import fail_for_ended
from npudbg.runtime.ops import devices, streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.communicators import Communicators, ended_members
from npudbg.runtime.state.process import HostThread


@operation("processes.set_rank")
def set_rank(me: HostThread, rank: int) -> None:
    """Say which rank of a distributed job the process is. A launcher's RANK has done that already."""
    if not 0 <= rank < 1 << 31:
        raise NpuError(Code.INVALID_PARAM, f"{rank} is no rank")
    me.process.is_linked = True
    me.process.update_row(rank=rank)


def _fail_its_collectives(me: HostThread) -> None:
    """Make the collectives fail that cannot end without the process. Later ones fail when a rank arrives."""
    cluster = me.cluster
    for group in list(cluster.part(Communicators).by_id.values()):
        for instance in list(group.instances.values()):
            if me.process in ended_members(cluster.processes, instance).values():
                cluster.observer.collective_changed(instance)
                fail_for_ended(cluster, instance)


@operation("processes.end")
def end(me: HostThread, exit_code: int | None, ending: str) -> None:
    """Do what the driver does for a process that has gone: drop its work, and take back what it had."""
    process = me.process
    cluster = me.cluster
    for thread in list(process.threads.values()):
        if thread is not me:
            cluster.gate.finish(thread)
    process.update_row(exit_code=exit_code, end_ns=me.clock_ns, ending=ending)
    process.last_stack_id = me.call.stack_id if me.call.stack_id > 0 else None
    process.deferred.clear()
    process.exception_callback = None
    process.captures.clear()
    cluster.observer.process_ended(me, exit_code == 0)
    _fail_its_collectives(me)
    own = [stream for stream in cluster.streams.values() if stream.context.share.process is process]
    for stream in own:
        cluster.engine.drop(stream)
        me.learn(stream.stamp())
    for stream in own:
        if stream.number is not None:
            streams.close_stream(me, stream, wait=False)
    for device in cluster.devices:
        if any(context.share.process.ending is None for context in device.contexts.values()):
            devices.reclaim_from_ended(me, device)
