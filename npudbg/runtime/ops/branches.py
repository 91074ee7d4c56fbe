"""The branches of a built graph: starting another stream, switching to one on a condition, and jumping to a label."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.ops import steering, streams, words
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.capture import Capture, Position
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread

_COMPARISONS = (operator.eq, operator.ne, operator.gt, operator.ge, operator.lt, operator.le)
_SIZES = (4, 8)
"""The bytes of the numbers that a switch compares, by their type."""


@dataclass(eq=False)
class Label:
    position: Position | None = None


@dataclass(eq=False)
class LabelList:
    noun = "label list"
    labels: list[Label]


def _bound(me: HostThread, stream_handle: int) -> tuple[Stream, Capture]:
    stream = streams.find(me, stream_handle)
    if not (stream.capture and stream.capture.is_built):
        raise NpuError(Code.STREAM_MODEL, f"{stream} is not bound to a graph that is being built")
    return stream, stream.capture


def _start_of(me: HostThread, graph: Capture, stream_handle: int) -> Position:
    stream, its_graph = _bound(me, stream_handle)
    if its_graph is not graph:
        raise NpuError(Code.STREAM_MODEL, f"{stream} is bound to another graph than {graph.name}")
    return graph.streams.index(stream), 0


def _add_branch(me: HostThread, stream: Stream, name: str, turn: Callable[[], tuple[list[Position], bool]]) -> None:
    steering.submit_control(me, stream, "control", name)
    stream.capture.tasks[-1].turn = turn


def _number(memory: memoryview) -> int:
    return int.from_bytes(memory, "little", signed=True)


@operation("branches.activate")
def activate(me: HostThread, target_handle: int, stream_handle: int) -> None:
    """Have the stream start another one, and go on."""
    stream, graph = _bound(me, stream_handle)
    target = _start_of(me, graph, target_handle)
    _add_branch(me, stream, "activate stream", lambda: ([target], True))


@operation("branches.switch")
def switch(
    me: HostThread, left: Place, condition: int, right: Place, dtype: int, if_true: int, if_false: int, handle: int
) -> None:
    """Have the stream hand over to another if the condition holds. Otherwise it goes on, or hands over to a third."""
    if not (0 <= condition < len(_COMPARISONS) and 0 <= dtype < len(_SIZES)):
        raise NpuError(Code.PARAM_INVALID, f"{condition} is no condition, or {dtype} no type to compare")
    stream, graph = _bound(me, handle)
    one, other = (words.number_at(me, place, _SIZES[dtype]) for place in (left, right))
    true_start = _start_of(me, graph, if_true)
    false_start = _start_of(me, graph, if_false) if if_false else None

    def turn() -> tuple[list[Position], bool]:
        start = true_start if _COMPARISONS[condition](_number(one), _number(other)) else false_start
        return ([start], False) if start else ([], True)

    _add_branch(me, stream, "switch stream", turn)


@operation("branches.create_label")
def create_label(me: HostThread) -> int:
    me.require_context()
    return me.process.handles.add(Label())


@operation("branches.create_label_list")
def create_label_list(me: HostThread, *handles: int) -> int:
    if not handles:
        raise NpuError(Code.INVALID_PARAM, "a list needs at least one label")
    return me.process.handles.add(LabelList([me.process.handles.get(handle, Label) for handle in handles]))


@operation("branches.destroy")
def destroy(me: HostThread, handle: int, is_list: bool) -> None:
    me.process.handles.get(handle, LabelList if is_list else Label)
    me.process.handles.remove(handle)


@operation("branches.set_label")
def set_label(me: HostThread, handle: int, stream_handle: int) -> None:
    label = me.process.handles.get(handle, Label)
    stream, graph = _bound(me, stream_handle)
    if label.position:
        raise NpuError(Code.PARAM_INVALID, "the label has been set already")
    label.position = graph.streams.index(stream), len(graph.tasks)
    steering.submit_control(me, stream, "control", "label")


@operation("branches.switch_label")
def switch_label(me: HostThread, index: Place, count: int, list_handle: int, stream_handle: int) -> None:
    """Have the stream jump to the label whose index is in memory. An index past the end means the last."""
    labels = me.process.handles.get(list_handle, LabelList).labels[:count]
    stream, _ = _bound(me, stream_handle)
    memory = words.number_at(me, index, _SIZES[0])
    if not labels:
        raise NpuError(Code.PARAM_INVALID, "a switch needs at least one label")

    def turn() -> tuple[list[Position], bool]:
        position = labels[min(int.from_bytes(memory, "little"), len(labels) - 1)].position
        return ([position], False) if position else ([], True)

    _add_branch(me, stream, "switch label", turn)
