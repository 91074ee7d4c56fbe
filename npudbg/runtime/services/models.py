"""Models on a device: loading, running and unloading them, all out of the runtime's ordinary operations."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from npudbg._core.engine import Status, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError, NpuError
from npudbg.kernels.effects import Operand
from npudbg.kernels.tensors import Array, Spec
from npudbg.models.compiler import Model, Program, model_from
from npudbg.models.graph import Port
from npudbg.models.specialise import Kernel
from npudbg.runtime.ops import copies, events, executions, launches, memory, streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.executions import Execution
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.host_memory import NOWHERE, Place, pageable
from npudbg.runtime.state.objects import Allocation, Context, Event, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of
from npudbg.text import counted

Room = tuple[Place, int]
"""A buffer, and the bytes that it is said to hold."""


@dataclass(eq=False)
class Instance:
    """What one run at a time needs. Runs that overlap get one each."""

    workspace: Room
    owns_workspace: bool
    own_stream: int = 0
    lanes: list[int] = field(default_factory=list)
    events: list[int] = field(default_factory=list)
    stream: Stream | None = None
    last: Task | None = None
    in_call: bool = False
    is_captured: bool = False


@dataclass(eq=False)
class Loaded:
    id: int
    name: str
    model: Model
    context: Context
    weights: Place = field(default_factory=lambda: NOWHERE)
    owns_weights: bool = False
    instances: list[Instance] = field(default_factory=list)
    unloader: HostThread | None = None
    calls: int = 0
    latest: Execution | None = None
    current: list[Spec | None] = field(default_factory=list)
    """The outputs for the shapes that were last chosen."""


class _Models(dict[int, Loaded]):
    """The models that a process has loaded, by id."""


def _read(path: str) -> bytes:
    try:
        if not Path(path).is_file():
            raise FileNotFoundError(0, "it is not a file" if Path(path).exists() else "it does not exist")
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise NpuError(Code.GE_EXEC_MODEL_PATH_INVALID, f"cannot read the model {path}: {why}") from None


def _substitute(me: HostThread, source: str | bytes) -> str | None:
    for given, other in me.cluster.options.models:
        try:
            if isinstance(source, bytes):
                fits = Path(given).stat().st_size == len(source) and Path(given).read_bytes() == source
            else:
                fits = Path(source).resolve() == Path(given).resolve() or Path(source).name == given
        except (OSError, ValueError):
            continue
        if fits:
            me.cluster.recording.meta(f"substituted {given}", other)
            return other
    return None


def open_model(me: HostThread, source: str | bytes) -> tuple[str, Model]:
    """From a path, or from a file's bytes. Its name comes with it."""
    name = Path(source).name if isinstance(source, str) else "model"
    source = _substitute(me, source) or source
    data, folder = (_read(source), Path(source).parent) if isinstance(source, str) else (source, None)
    try:
        return name, model_from(data, source if isinstance(source, str) else "the model in memory", folder)
    except NpudbgError as error:
        me.cluster.tell(str(error))
        raise NpuError(Code.PARSE_MODEL, str(error).rstrip(".")) from None


def find(me: HostThread, model_id: int) -> Loaded:
    loaded = me.process.part(_Models).get(model_id)
    if loaded is None or loaded.unloader:
        was = "has been unloaded" if 0 < model_id <= me.cluster.recording.last_id("model") else "was never loaded"
        raise NpuError(Code.GE_EXEC_MODEL_ID_INVALID, f"the model with the id {model_id} {was}")
    return loaded


def fitting(loaded: Loaded, port: Port, shape: tuple[int, ...]) -> Spec:
    """The input in this shape, if the model takes that."""
    bounds = port.bounds or [(max(size, 0), size) for size in (port.shape or ())]
    inside = all(low <= n and (high < 0 or n <= high) for (low, high), n in zip(bounds, shape, strict=False))
    if not inside or min(shape, default=0) < 0 or (port.shape is not None and len(shape) != len(bounds)):
        takes = ", ".join(str(high) if high in (low, -1) else f"{low}~{high}" for low, high in bounds)
        raise NpuError(
            Code.MODEL_INPUT_NOT_MATCH, f"the input {port.name!r} of {loaded.name} is [{takes}], not {list(shape)}"
        )
    return Spec(port.dtype, shape)


def _room(
    me: HostThread, loaded: Loaded, size_bytes: int, purpose: str, given: Room | None = None
) -> tuple[Room, bool]:
    """And whether it is the model's own."""
    if given and not given[0].is_null:
        if given[0].space != "device" or given[1] < size_bytes:
            needs = f"{loaded.name} needs {size_bytes:,} bytes of device memory as its {purpose} memory"
            raise NpuError(Code.GE_PARAM_INVALID, f"{needs}, but got {given[1]:,} of {given[0].space} memory")
        return given, False
    if size_bytes == 0:
        return (NOWHERE, 0), False
    return (Place("device", memory.allocate_for(me, size_bytes, purpose, loaded.name)), size_bytes), True


@compound
def load(me: HostThread, source: str | bytes, workspace: Room | None = None, weights: Room | None = None) -> Loaded:
    context = me.require_context()
    name, model = open_model(me, source)
    taken = {other.name for other in me.process.part(_Models).values()}
    name = next(n for n in (name, *(f"{name} ({n})" for n in range(2, len(taken) + 2))) if n not in taken)
    loaded, size_bytes = Loaded(0, name, model, context), len(model.block)
    if model.graph.chip not in ("", me.cluster.chip.name):
        me.cluster.tell(
            f"{name} was compiled for {model.graph.chip}, but runs on a simulated {me.cluster.chip.name}. "
            f"A card may refuse that. Pass --chip {model.graph.chip} for that chip's times."
        )
    try:
        (loaded.weights, _), loaded.owns_weights = _room(me, loaded, size_bytes, "weight", weights)
        loaded.instances.append(Instance(*_room(me, loaded, model.graph.workspace_bytes, "workspace", workspace)))
        block = pageable(np.frombuffer(model.block, np.uint8))
        copies.copy(me, loaded.weights, size_bytes, block, size_bytes, copies.ANY_KIND, None)
    except NpuError:
        _release(me, loaded)
        raise
    if all(port.spec for port in model.graph.inputs):
        with suppress(NpudbgError):  # The first run will say what is wrong.
            model.program([port.spec for port in model.graph.inputs if port.spec])
    loaded.id = me.cluster.recording.new_id("model")
    me.process.part(_Models)[loaded.id] = loaded
    me.cluster.observer.created(me, loaded, "model", context, size_bytes + model.graph.workspace_bytes)
    return loaded


def _release(me: HostThread, loaded: Loaded) -> None:
    for instance in loaded.instances:
        if instance.last and loaded.context.alive:
            streams.reach_task(me, instance.last)
    if not loaded.context.alive:
        return  # It has taken all this with it.
    for instance in loaded.instances:
        for handle in filter(None, (instance.own_stream, *instance.lanes)):
            streams.retire(me, handle)
        for handle in instance.events:
            events.destroy(me, handle)
    owned = [instance.workspace[0] for instance in loaded.instances if instance.owns_workspace]
    for place in owned + [loaded.weights] * loaded.owns_weights:
        _free(me, place)


def _allocation_at(me: HostThread, place: Place) -> Allocation | None:
    share = me.process.share_at(place)
    return share.device.allocation_at(place.address or 0) if share else None


def _free(me: HostThread, place: Place) -> None:
    """Free memory whose runs the runtime has seen end, whichever thread made them."""
    if owner := _allocation_at(me, place):
        me.cluster.observer.range_settled(owner.address, owner.end)
    memory.free(me, place)


@compound
def unload(me: HostThread, model_id: int) -> None:
    """From here on it takes no work. It is released when the runs under way are over."""
    loaded = find(me, model_id)
    loaded.unloader = me
    while loaded.calls:
        me.cluster.gate.wait(me, f"other threads to finish with {loaded.name}")
    _release(me, loaded)
    me.cluster.observer.destroyed(loaded)
    del me.process.part(_Models)[model_id]


def _new_stream(me: HostThread, priority: int) -> int:
    handle = streams.create(me, priority, 0)
    me.cluster.observer.taken_over(me.process.handles.get(handle, Stream))
    return handle


def _instance(me: HostThread, loaded: Loaded, stream: Stream | None) -> Instance:
    spare = [one for one in loaded.instances if not one.in_call]
    idle = [one for one in spare if not one.is_captured and (one.last is None or one.last.status != Status.PENDING)]
    found = next((one for one in spare if stream and one.stream is stream), idle[0] if idle else None)
    if found is None:
        found = Instance((NOWHERE, 0), False)
        loaded.instances.append(found)
    elif found.stream is not stream and found.owns_workspace:
        place, size_bytes = found.workspace
        me.cluster.observer.range_settled(place.address or 0, (place.address or 0) + size_bytes)
    return found


def _equip(me: HostThread, loaded: Loaded, instance: Instance, program: Program, home: Stream) -> None:
    schedule = program.schedule
    if schedule.workspace_bytes > instance.workspace[1]:
        if instance.last:
            streams.reach_task(me, instance.last)
        if instance.owns_workspace:
            _free(me, instance.workspace[0])
            instance.workspace, instance.owns_workspace = (NOWHERE, 0), False
        size_bytes = max(schedule.workspace_bytes, loaded.model.graph.workspace_bytes)
        instance.workspace, instance.owns_workspace = _room(me, loaded, size_bytes, "workspace")
    while len(instance.lanes) < schedule.lanes - 1:
        instance.lanes.append(_new_stream(me, home.priority))
    while len(instance.events) < len(schedule.events):
        instance.events.append(events.create(me, "ex", events.SYNC))
        me.cluster.observer.taken_over(me.process.handles.get(instance.events[-1], Event))


def _program(me: HostThread, loaded: Loaded, specs: Sequence[Spec], inputs: Sequence[Room], stream: Stream) -> Program:
    """Where shapes depend on values, the host waits for the inputs and works the shapes out."""
    try:
        if program := loaded.model.program(specs):
            return program
        if me.cluster.options.timing_only or stream.capture:
            raise NpudbgError("its shapes depend on values, so it cannot be captured or run with --timing-only")
        streams.reach(me, stream.id, stream.submitted)
        values: list[Array] = [
            Operand(spec, "device").over(spec.size_bytes and bytes(memory.peek(me, place, spec.size_bytes)))
            for spec, (place, _) in zip(specs, inputs, strict=True)
        ]
        return cast(Program, loaded.model.program(specs, values))
    except NpudbgError as error:
        why = error.message if isinstance(error, NpuError) else error
        raise NpuError(
            Code.MODEL_INPUT_NOT_MATCH, f"{loaded.name} cannot run on {', '.join(map(str, specs))}: {why}"
        ) from None


def _check_room(me: HostThread, code: Code, what: str, spec: Spec, room: Room) -> None:
    place, held_bytes = room
    if spec.size_bytes <= held_bytes:
        return
    why = f"{what} is {spec}, which needs {counted(spec.size_bytes, 'byte')}, but its buffer holds {held_bytes:,}"
    buffer = _allocation_at(me, place) or place.pinned_allocation
    if buffer:
        why += f" (allocated at {at(buffer.alloc_stack_id)})"
    me.cluster.observer.buffer_too_small(me, what, why, buffer)
    raise NpuError(code, me.cluster.findings.rendered(why))


def _launch(me: HostThread, handle: int, kernel: Kernel, program: Program, place_of: Callable[[str], Place]) -> None:
    inputs, places = [], []
    for name, spec in (one or ("", None) for one in kernel.inputs):
        value = program.constants.get(name)
        inputs.append(spec._replace(constant=value.tobytes()) if spec and value is not None else spec)
        places.append(place_of(name) if name and value is None else NOWHERE)
    outputs = tuple(spec for _, spec in kernel.outputs)
    request = launches.Request(kernel.op_type, tuple(inputs), outputs, kernel.attrs, kernel.foreign)
    launches.launch(me, handle, request, places + [place_of(name) for name, _ in kernel.outputs], kernel.node)


def _submit(
    me: HostThread, loaded: Loaded, instance: Instance, program: Program, handle: int,
    ports: dict[str, Place],
) -> Execution | None:  # fmt: skip
    schedule, weights, lanes = program.schedule, loaded.model.graph.weights, [handle, *instance.lanes]

    def place_of(name: str) -> Place:
        if name in ports:
            return ports[name]
        if name in weights:
            return Place("device", (loaded.weights.address or 0) + weights[name].offset)
        return Place("device", (instance.workspace[0].address or 0) + schedule.offsets[name])

    executions.begin(me, loaded.name, handle)
    try:
        for index, step in enumerate(schedule.steps):
            for earlier in step.waits:
                events.wait(me, lanes[step.lane], instance.events[schedule.events[earlier]])
            if step.kernel:
                _launch(me, lanes[step.lane], step.kernel, program, place_of)
            if index in schedule.events:
                events.record(me, instance.events[schedule.events[index]], lanes[step.lane])
    finally:
        execution = loaded.latest = executions.end(me)
        instance.last = execution.last if execution else instance.last
        instance.is_captured |= execution is None
    return execution


def _run(
    me: HostThread, loaded: Loaded, instance: Instance, specs: Sequence[Spec],
    inputs: Sequence[Room], room_for: Callable[[int, Spec], Room], handle: int,
) -> Execution | None:  # fmt: skip
    graph, home = loaded.model.graph, streams.find(me, handle)
    instance.stream = home
    for port, spec, room in zip(graph.inputs, specs, inputs, strict=True):
        _check_room(me, Code.MODEL_INPUT_NOT_MATCH, f"the input {port.name!r} of {loaded.name}", spec, room)
    program = _program(me, loaded, specs, inputs, home)
    loaded.current = [spec for _, spec in program.outputs]
    ports = {port.tensor: place for port, (place, _) in zip(graph.inputs, inputs, strict=True)}
    for slot, (port, (name, made)) in enumerate(zip(graph.outputs, program.outputs, strict=True)):
        if made:
            room, what = room_for(slot, made), f"the output {port.name!r} of {loaded.name}"
            _check_room(me, Code.MODEL_OUTPUT_NOT_MATCH, what, made, room)
            ports[name] = room[0]
    _equip(me, loaded, instance, program, home)
    return _submit(me, loaded, instance, program, handle, ports)


@compound
def execute(
    me: HostThread, model_id: int, specs: Sequence[Spec], inputs: Sequence[Room],
    room_for: Callable[[int, Spec], Room], stream_handle: int | None,
) -> Execution | None:  # fmt: skip
    """`room_for` gives each output's buffer, once its shape is known. With no stream the call waits for the run."""
    loaded, context = find(me, model_id), me.require_context()
    if not loaded.context.alive:
        raise NpuError(Code.CONTEXT_NULL, f"{loaded.name} went with the context that loaded it")
    if context is not loaded.context:
        me.cluster.observer.wrong_context(me, loaded.context.default_stream, context, loaded.name)
        raise NpuError(
            Code.STREAM_CONTEXT, f"{loaded.name} belongs to context {loaded.context.id}. Call set_context first"
        )
    stream = None if stream_handle is None else streams.find(me, stream_handle)
    instance = _instance(me, loaded, stream)
    instance.in_call, loaded.calls = True, loaded.calls + 1
    try:
        if stream_handle is not None:
            return _run(me, loaded, instance, specs, inputs, room_for, stream_handle)
        instance.own_stream = instance.own_stream or _new_stream(me, 0)
        execution = _run(me, loaded, instance, specs, inputs, room_for, instance.own_stream)
        streams.synchronize(me, instance.own_stream, -1)
        return execution
    finally:
        instance.in_call, loaded.calls = False, loaded.calls - 1
        if loaded.unloader:
            loaded.unloader.wake_now()


def failed_row(loaded: Loaded, batch: int) -> int:
    """The row of the batch that the model's latest fault points to; past its end if it points to none."""
    task, fault = (loaded.latest.failed, loaded.latest.fault) if loaded.latest else (None, None)
    element = fault and fault.details.get("element")
    indices = task and work_of(task).inputs[1:2]
    if isinstance(element, list) and element and indices and indices[0] and indices[0].spec.shape[0] == batch:
        return int(element[0])
    return batch
