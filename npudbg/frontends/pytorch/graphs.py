"""`torch.npu`'s graphs: capture, replay, and updates of captured operators."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch import lineage, memory, pools, streams
from npudbg.frontends.pytorch.events import ExternalEvent
from npudbg.frontends.pytorch.extension import extension
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.frontends.pytorch.signatures import Signature
from npudbg.kernels.pytorch import calls
from npudbg.kernels.pytorch.calls import Call, Numbers
from npudbg.runtime.ops import graphs, steering
from npudbg.runtime.state.capture import GLOBAL, RELAXED, THREAD_LOCAL, Capture
from npudbg.runtime.state.private_pools import PoolId
from npudbg.runtime.state.process import HostThread

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
]

_MODES = {"global": GLOBAL, "thread_local": THREAD_LOCAL, "relaxed": RELAXED}
_UPDATABLE = ("npu::npu_fused_infer_attention_score", "npu::_npu_paged_attention")
_OFFSET_STEP = 4


def _end_capture(me: HostThread, stream_handle: int) -> int:
    handle = graphs.end(me, stream_handle)
    me.cluster.observer.taken_over(me.process.handles.get(handle, Capture))
    return handle


def _execute(me: HostThread, handle: int, stream_handle: int, numbers: dict[int, Numbers]) -> None:
    """Queue a run in which the random operators, by their index in the graph, have these numbers."""
    tasks = me.process.handles.get(handle, Capture).tasks
    for index, given in numbers.items():
        tasks[index].template.numbers = given
    graphs.execute(me, handle, stream_handle)


_begin = plain_entry("torch.npu.NPUGraph.capture_begin", graphs.begin)
_end = plain_entry("torch.npu.NPUGraph.capture_end", _end_capture)
_replay = plain_entry("torch.npu.NPUGraph.replay", _execute, "launch")
_destroy = plain_entry("torch.npu.NPUGraph.reset", graphs.destroy)
_begin_group = plain_entry("torch.npu.graph_task_group_begin", steering.begin_group, "local")
_end_group = plain_entry("torch.npu.graph_task_group_end", steering.end_group, "local")
_begin_update = plain_entry("torch.npu.graph_task_update_begin", steering.begin_update, "local")
_end_update = plain_entry("torch.npu.graph_task_update_end", steering.end_update, "launch")
_abandoned: list[tuple[Session, int, int]] = []
"""The graphs that have died, each with its device and handle. That can happen in any call, so they go later."""


class _Draw(NamedTuple):
    """A captured random operator."""

    task_index: int
    numbers: Numbers
    generator: Any


class _Updatable(NamedTuple):
    """A captured attention operator whose lists of lengths `update` can change."""

    signature: Signature
    addresses: list[int]
    numbers: Numbers
    group: int
    event: ExternalEvent


def _refusal(text: str) -> RuntimeError:
    return RuntimeError(with_trailer(text, "ERR00001"))


def _destroy_abandoned() -> None:
    session = current()
    while _abandoned and not session.capturing:
        owner, device, handle = _abandoned.pop(0)
        if owner is session:
            session.use(device)
            _destroy(session, handle)


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._forget()

    def _forget(self) -> None:
        self._session: Session | None = None
        self._stream: Any = None
        self._handle = 0
        self._pool: PoolId = (0, 0)
        self._draws: list[_Draw] = []
        self._updatables: list[_Updatable] = []
        self._updates_ahead = 0
        """How many more updates than replays there have been."""
        self._kept: list[object] = []
        self._finalizers: list[Any] = []

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        session = current()
        stream = streams.current_stream()
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise _refusal("Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture. Set it to 1 or 0.")
        if self._session:
            raise _refusal("This NPUGraph instance already owns a captured graph. Make a new one, or call reset.")
        if capture_error_mode not in _MODES:
            raise _refusal(f"Unknown capture error mode {capture_error_mode!r}. Expected one of {', '.join(_MODES)}.")
        if not stream.stream_id:
            raise _refusal("NPU graphs must be captured on a non-default stream. They can be replayed on any.")
        _destroy_abandoned()
        _begin(session, stream.npu_stream, _MODES[capture_error_mode])
        self._session = session
        self._stream = stream
        self._pool = (pool[0], pool[1]) if pool else pools.new_id(is_graphs_own=True)
        pools.begin(session, self._pool, stream.npu_stream)
        self._finalizers.append(pools.release_with(self, session, stream.device_index, self._pool))
        session.capturing = self
        extension.set_capturing(True)

    def capture_end(self) -> None:
        session = current()
        if self._session is not session or self._handle:
            raise _refusal("Called NPUGraph::capture_end without a capture in progress.")
        if streams.current_stream() != self._stream:
            raise _refusal("Capture must end on the same stream it began on.")
        session.capturing = None
        extension.set_capturing(False)
        for draw in self._draws:  # A capture draws nothing.
            draw.generator.set_offset(max(draw.generator.get_offset() - _OFFSET_STEP, 0))
        stream_handle = self._stream.npu_stream
        pools.end(session, self._pool)
        try:
            self._handle = _end(session, stream_handle)
        except RuntimeError:
            self.reset()
            raise
        finalizer = weakref.finalize(self, _abandoned.append, (session, self._stream.device_index, self._handle))
        finalizer.atexit = False
        self._finalizers.append(finalizer)

    def keep(self, thing: object) -> None:
        """Keep something that the graph's tasks need alive for as long as the graph."""
        self._kept.append(thing)

    def _is_updatable(self, call: Call, stream_handle: int) -> bool:
        is_attention = self.auto_dispatch_capture and call.name.startswith(_UPDATABLE)
        return is_attention and graphs.newest_captured(current().gate.current(), stream_handle) is not None

    def before_launch(self, call: Call, stream_handle: int) -> None:
        """Make an operator that `update` may change wait for that update, in a task group of its own."""
        if self._is_updatable(call, stream_handle):
            self._event = ExternalEvent()
            self._event.wait()
            self._event.reset()
            _begin_group(current(), stream_handle)

    def after_launch(
        self, signature: Signature, stream_handle: int, addresses: list[int], numbers: Numbers, generator: Any
    ) -> None:
        session = current()
        if self._is_updatable(signature.call, stream_handle):
            group = _end_group(session, stream_handle)
            self._updatables.append(_Updatable(signature, addresses, numbers, group, self._event))
        if generator is not None and any(one.output is not None for one in _tensors_of(signature.call)):
            index = graphs.newest_captured(session.gate.current(), stream_handle)
            if index is not None:
                self._draws.append(_Draw(index, numbers, generator.graphsafe_get_state()))

    def _captured(self, method: str) -> Session:
        if not self._handle or self._session is not current():
            raise _refusal(f"Called NPUGraph::{method} without a preceding successful capture.")
        return current()

    def replay(self) -> None:
        session = self._captured("replay")
        numbers = {}
        for index, captured, generator in self._draws:
            numbers[index] = (*captured[:-2], generator.initial_seed(), generator.get_offset())
            generator.set_offset(generator.get_offset() + _OFFSET_STEP)
        _replay(session, self._handle, streams.current_stream(self._stream.device).npu_stream, numbers)
        if self._updatables:
            self._updates_ahead -= 1
            if self._updates_ahead < 0:  # Its update may be the program's next call. If not, it needs none.
                session.postponed = lambda: self._update([{}] * len(self._updatables))

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Give the captured attention operators new lists of lengths: one dictionary for each, or one for all."""
        if not self.auto_dispatch_capture:
            raise _refusal("The graph does not support update. Capture it with auto_dispatch_capture=True.")
        self._captured("update").postponed = None
        changes = list(cpu_update_input) * (len(self._updatables) if len(cpu_update_input) == 1 else 1)
        if len(changes) != len(self._updatables):
            raise _refusal(f"The graph has {len(self._updatables)} operators to update, not {len(changes)}.")
        self._update(changes)

    def _update(self, changes: Sequence[Mapping[str, Any]]) -> None:
        session = current()
        if self._updates_ahead > 0:  # The flags are set already, and no replay has taken them.
            self._updates_ahead -= 1
        stream = self._stream
        stream_handle = stream.npu_stream
        for at, (updatable, change) in enumerate(zip(self._updatables, changes, strict=True)):
            if change:
                signature = updatable.signature
                call = _with_lists(signature.call, change)
                signature = signature._replace(call=call, text=calls.encode(call))
                self._updatables[at] = updatable._replace(signature=signature)
                _begin_update(session, stream_handle, updatable.group)
                given = signature.text, updatable.addresses, updatable.numbers, lineage.origin(session)
                signature.operator.launch(session, stream_handle, *given)
                _end_update(session, stream_handle)
            updatable.event.record(stream)
        self._updates_ahead += 1

    def reset(self) -> None:
        for finalizer in self._finalizers:
            finalizer()
        self._forget()
        _destroy_abandoned()

    def pool(self) -> PoolId:
        self._captured("pool")
        return self._pool

    def register_generator_state(self, generator: Any) -> None:
        """Any generator that a captured operator uses is followed, so there is nothing to do."""

    def debug_dump(self, debug_path: str) -> None:
        """Write the graph's tasks to a file, one on each line."""
        session = self._captured("debug_dump")
        with open(debug_path, "w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in graphs.listing(session.gate.current(), self._handle))


def _tensors_of(call: Call) -> list[calls.TensorArgument]:
    return [*call.tensors(), *filter(None, call.results)]


def _with_lists(call: Call, change: Mapping[str, Any]) -> Call:
    """Return the call with other lists of integers. Names that it does not have are meant for other operators."""
    lists = {name: tuple(map(int, value)) for name, value in change.items() if name in call.names}
    attributes = tuple((dict(call.attributes) | lists).items())
    return replace(call, arguments=tuple((call.named | lists).values()), attributes=attributes)


class graph:
    """Captures the operators of a block into a graph."""

    default_capture_stream: ClassVar[Any] = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolId | None = None,
        stream: Any = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if stream is None:
            shared = graph.default_capture_stream
            if shared is None or shared.device_index != current().thread.device:
                graph.default_capture_stream = streams.Stream()
            stream = graph.default_capture_stream
        self.npu_graph = npu_graph
        self.pool = pool
        self.capture_stream = stream
        self.capture_error_mode = capture_error_mode
        self._scope = streams.stream(stream)
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        streams.synchronize()
        memory.empty_cache()
        self._scope.__enter__()
        try:
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
        except BaseException:
            self._scope.__exit__()
            raise

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self.npu_graph.capture_end()
        except RuntimeError:
            if error_type is None:  # Otherwise the block's own error says why the capture failed.
                raise
        finally:
            self._scope.__exit__()


def graph_pool_handle() -> PoolId:
    return pools.new_id()


def is_current_stream_capturing() -> bool:
    session = current()
    device = session.thread.device
    return session.capturing is not None and streams.is_stream_captured(device, extension.current_stream(device))


def graph_task_group_begin(stream: Any) -> None:
    _begin_group(current(), streams.stream_handle(stream.device_index, stream.stream_id))


def graph_task_group_end(stream: Any) -> int:
    return int(_end_group(current(), streams.stream_handle(stream.device_index, stream.stream_id)))


def graph_task_update_begin(stream: Any, handle: int) -> None:
    _begin_update(current(), streams.stream_handle(stream.device_index, stream.stream_id), handle)


def graph_task_update_end(stream: Any) -> None:
    _end_update(current(), streams.stream_handle(stream.device_index, stream.stream_id))
