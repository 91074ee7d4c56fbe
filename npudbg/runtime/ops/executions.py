"""Marks which tasks belong to one run of a model or a graph."""

from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.executions import Execution
from npudbg.runtime.state.process import HostThread


@operation("executions.begin")
def begin(me: HostThread, model: str, stream_handle: int) -> None:
    """Make the tasks that the call submits from now on one run. Inside a capture they belong to that graph's."""
    stream = streams.find(me, stream_handle)
    me.execution = None if stream.capture else Execution(me.cluster.recording, me.call.id, model, stream)


@operation("executions.end")
def end(me: HostThread) -> Execution | None:
    execution = me.execution
    me.execution = None
    if execution and execution.last:
        execution.last.when_over(execution.ended)
    return execution
