"""Loading and unloading models, out of the runtime's ordinary operations. model_runs.py runs them."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError, NpuError
from npudbg.kernels.tensors import Spec
from npudbg.models.compiler import Model
from npudbg.models.graph import Port
from npudbg.runtime.ops import copies, events, memory, streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.services.model_files import open_model
from npudbg.runtime.state.executions import Execution
from npudbg.runtime.state.host_memory import NOWHERE, Place, pageable
from npudbg.runtime.state.objects import Context, Stream
from npudbg.runtime.state.process import HostThread


class ModelBuffer(NamedTuple):
    """Memory for a model's input, output, weights or workspace, and the bytes that it is said to hold."""

    place: Place = NOWHERE
    size_bytes: int = 0
    is_models: bool = False
    """Whether the model allocated it, and so must free it."""


@dataclass(eq=False)
class Instance:
    """What one run at a time needs. Runs that overlap get one each."""

    workspace: ModelBuffer = field(default_factory=ModelBuffer)
    own_stream: int = 0
    """The stream of runs for which the program names none."""
    side_streams: list[int] = field(default_factory=list)
    events: list[int] = field(default_factory=list)
    stream: Stream | None = None
    """The stream of its latest run."""
    last: Task | None = None
    in_call: bool = False
    is_captured: bool = False


@dataclass(eq=False)
class Loaded:
    id: int
    name: str
    model: Model
    context: Context
    weights: ModelBuffer = field(default_factory=ModelBuffer)
    instances: list[Instance] = field(default_factory=list)
    unloader: HostThread | None = None
    calls: int = 0
    """How many threads are inside a call that runs it."""
    latest: Execution | None = None
    current: list[Spec | None] = field(default_factory=list)
    """The outputs for the shapes that were last chosen."""
    picture_bytes: dict[str, int] = field(default_factory=dict)
    """How much of each input the latest settings of dynamic AIPP read, by tensor."""


class _Models(dict[int, Loaded]):
    """The models that a process has loaded, by id."""


def find(me: HostThread, model_id: int) -> Loaded:
    loaded = me.process.part(_Models).get(model_id)
    if loaded is None or loaded.unloader:
        was = "has been unloaded" if 0 < model_id <= me.cluster.recording.last_id("model") else "was never loaded"
        raise NpuError(Code.GE_EXEC_MODEL_ID_INVALID, f"the model with the id {model_id} {was}")
    return loaded


def fitting(loaded: Loaded, port: Port, shape: tuple[int, ...]) -> Spec:
    """Return the input in this shape, if the model takes that."""
    bounds = port.bounds or [(max(size, 0), size) for size in (port.shape or ())]
    pairs = zip(bounds, shape, strict=False)
    is_inside = all(low <= size and (high < 0 or size <= high) for (low, high), size in pairs)
    has_wrong_rank = port.shape is not None and len(shape) != len(bounds)
    if not is_inside or has_wrong_rank or min(shape, default=0) < 0:
        takes = ", ".join(str(high) if high in (low, -1) else f"{low}~{high}" for low, high in bounds)
        why = f"the input {port.name!r} of {loaded.name} is [{takes}], not {list(shape)}"
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, why)
    return Spec(port.dtype, shape)


def buffer_for(
    me: HostThread, loaded: Loaded, size_bytes: int, purpose: str, given: ModelBuffer | None = None
) -> ModelBuffer:
    """Return the memory that the program gave for the weights or the workspace, or else allocate it."""
    if given and not given.place.is_null:
        if given.place.space != "device" or given.size_bytes < size_bytes:
            needs = f"{loaded.name} needs {size_bytes:,} bytes of device memory as its {purpose} memory"
            got = f"{given.size_bytes:,} of {given.place.space} memory"
            raise NpuError(Code.GE_PARAM_INVALID, f"{needs}, but got {got}")
        return given
    if size_bytes == 0:
        return ModelBuffer()
    address = memory.allocate_for(me, size_bytes, purpose, loaded.name)
    return ModelBuffer(Place("device", address), size_bytes, is_models=True)


def settle(me: HostThread, buffer: ModelBuffer) -> None:
    """Note that the runtime has seen the runs that used its own buffer end, whichever thread made them."""
    if buffer.is_models:
        start = buffer.place.address or 0
        me.cluster.observer.range_settled(start, start + buffer.size_bytes)


def release_buffer(me: HostThread, buffer: ModelBuffer) -> None:
    if buffer.is_models:
        settle(me, buffer)
        memory.free(me, buffer.place)


def _free_name(me: HostThread, name: str) -> str:
    taken = {other.name for other in me.process.part(_Models).values()}
    numbered = (f"{name} ({number})" for number in range(2, len(taken) + 2))
    return next(one for one in (name, *numbered) if one not in taken)


@compound
def load(
    me: HostThread, source: str | bytes, workspace: ModelBuffer | None = None, weights: ModelBuffer | None = None
) -> Loaded:
    cluster = me.cluster
    context = me.require_context()
    name, model = open_model(cluster, source)
    graph = model.graph
    loaded = Loaded(0, _free_name(me, name), model, context)
    if graph.chip not in ("", cluster.chip.name):
        cluster.tell(
            f"{loaded.name} was compiled for {graph.chip}, but runs on a simulated {cluster.chip.name}. "
            f"A card may refuse that. Pass --chip {graph.chip} for that chip's times."
        )
    size_bytes = len(model.block)
    try:
        loaded.weights = buffer_for(me, loaded, size_bytes, "weight", weights)
        loaded.instances.append(Instance(buffer_for(me, loaded, graph.workspace_bytes, "workspace", workspace)))
        block = pageable(np.frombuffer(model.block, np.uint8))
        copies.copy(me, loaded.weights.place, size_bytes, block, size_bytes, copies.ANY_KIND, None)
    except NpuError:
        _release(me, loaded)
        raise
    if all(port.spec for port in graph.inputs):
        with suppress(NpudbgError):  # The first run will say what is wrong.
            model.program([port.spec for port in graph.inputs if port.spec])
    loaded.id = cluster.recording.new_id("model")
    me.process.part(_Models)[loaded.id] = loaded
    cluster.observer.created(me, loaded, "model", context, size_bytes + graph.workspace_bytes)
    return loaded


def _release(me: HostThread, loaded: Loaded) -> None:
    for instance in loaded.instances:
        if instance.last and loaded.context.alive:
            streams.reach_task(me, instance.last)
    if not loaded.context.alive:
        return  # The context has taken all this with it.
    for instance in loaded.instances:
        for handle in filter(None, (instance.own_stream, *instance.side_streams)):
            streams.retire(me, handle)
        for handle in instance.events:
            events.destroy(me, handle)
    for instance in loaded.instances:
        release_buffer(me, instance.workspace)
    release_buffer(me, loaded.weights)


@compound
def unload(me: HostThread, model_id: int) -> None:
    """Make the model take no more work, and release it once the runs under way are over."""
    loaded = find(me, model_id)
    loaded.unloader = me
    while loaded.calls:
        me.cluster.gate.wait(me, f"other threads to finish with {loaded.name}")
    _release(me, loaded)
    me.cluster.observer.destroyed(loaded)
    del me.process.part(_Models)[model_id]
