"""Runs a loaded model: its kernels and events are queued through the runtime's ordinary operations."""

from collections.abc import Callable, Sequence
from typing import cast

from npudbg._core.engine import Status
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError, NpuError
from npudbg.kernels.aipp import AippPort
from npudbg.kernels.effects import Operand
from npudbg.kernels.tensors import Array, Spec
from npudbg.models.compiler import Program
from npudbg.models.preprocessing import preprocessed
from npudbg.models.specialise import Kernel
from npudbg.runtime.ops import events, executions, launches, memory, streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.services import models
from npudbg.runtime.services.models import Instance, Loaded, ModelBuffer
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.host_memory import NOWHERE, Place
from npudbg.runtime.state.objects import Allocation, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of
from npudbg.text import counted

OutputBuffers = Callable[[int, Spec], ModelBuffer]
"""Gives the buffer of the output with this index, once its shape is known."""


def _is_idle(instance: Instance) -> bool:
    return not instance.is_captured and (instance.last is None or instance.last.status != Status.PENDING)


def _take_instance(me: HostThread, loaded: Loaded, stream: Stream | None) -> Instance:
    """Return the instance that last ran on this stream, or else an idle one, or else a new one."""
    spare = [one for one in loaded.instances if not one.in_call]
    found = next((one for one in spare if stream and one.stream is stream), None) or next(filter(_is_idle, spare), None)
    if found is None:
        found = Instance()
        loaded.instances.append(found)
    elif found.stream is not stream:
        models.settle(me, found.workspace)
    return found


def _equip(me: HostThread, loaded: Loaded, instance: Instance, program: Program, home: Stream) -> None:
    """Give the instance the workspace, the streams and the events that the program's schedule needs."""
    schedule = program.schedule
    if schedule.workspace_bytes > instance.workspace.size_bytes:
        if instance.last:
            streams.reach_task(me, instance.last)
        if instance.workspace.is_models:
            models.release_buffer(me, instance.workspace)
            instance.workspace = ModelBuffer()
        size_bytes = max(schedule.workspace_bytes, loaded.model.graph.workspace_bytes)
        instance.workspace = models.buffer_for(me, loaded, size_bytes, "workspace")
    while len(instance.side_streams) < schedule.lanes - 1:
        instance.side_streams.append(streams.create_internal(me, home.priority))
    while len(instance.events) < len(schedule.events):
        instance.events.append(events.create_internal(me, events.SYNC))


def _values(me: HostThread, spec: Spec, buffer: ModelBuffer) -> Array:
    data = bytes(memory.peek(me, buffer.place, spec.size_bytes)) if spec.size_bytes else b""
    return Operand(spec, "device").over(data)


def _program(
    me: HostThread, loaded: Loaded, specs: Sequence[Spec], inputs: Sequence[ModelBuffer], stream: Stream
) -> Program:
    """Return the model's kernels for these inputs. Where shapes depend on values, the host first waits for those."""
    try:
        if program := loaded.model.program(specs):
            return program
        if me.cluster.options.timing_only or stream.capture:
            raise NpudbgError("its shapes depend on values, so it cannot be captured or run with --timing-only")
        streams.reach(me, stream.id, stream.submitted)
        values = [_values(me, spec, buffer) for spec, buffer in zip(specs, inputs, strict=True)]
        return cast(Program, loaded.model.program(specs, values))
    except NpudbgError as error:
        why = error.message if isinstance(error, NpuError) else error
        shapes = ", ".join(map(str, specs))
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, f"{loaded.name} cannot run on {shapes}: {why}") from None


def _owner(me: HostThread, buffer: ModelBuffer) -> Allocation | None:
    share = me.process.share_at(buffer.place)
    return share.device.allocation_at(buffer.place.address or 0) if share else buffer.place.pinned_allocation


def _check_size(me: HostThread, code: Code, what: str, spec: Spec, buffer: ModelBuffer) -> None:
    if spec.size_bytes <= buffer.size_bytes:
        return
    needs = counted(spec.size_bytes, "byte")
    why = f"{what} is {spec}, which needs {needs}, but its buffer holds {buffer.size_bytes:,}"
    owner = _owner(me, buffer)
    if owner:
        why += f" (allocated at {at(owner.alloc_stack_id)})"
    me.cluster.observer.buffer_too_small(me, what, why, owner)
    raise NpuError(code, me.cluster.findings.rendered(why))


def _check_input(me: HostThread, loaded: Loaded, index: int, spec: Spec, buffer: ModelBuffer) -> Spec:
    """Refuse a buffer that is too small for the input, and return the input as the model is to read it."""
    if buffer.size_bytes == spec.size_bytes:
        return spec
    graph = loaded.model.graph
    what = f"the input {graph.inputs[index].name!r} of {loaded.name}"
    picture = preprocessed(graph).get(index) if spec.dtype == "uint8" and buffer.size_bytes else None
    if picture is None:
        _check_size(me, Code.MODEL_INPUT_NOT_MATCH, what, spec, buffer)
        return spec
    if picture.settings_index is not None:  # The size is only a limit. Dynamic AIPP checks that its pictures fit.
        return spec._replace(shape=(1, min(buffer.size_bytes, spec.size_bytes)))
    if buffer.size_bytes > spec.size_bytes and graph.inputs[index].spec is None:  # It is sized for a larger gear.
        return spec
    port = AippPort(picture.settings.input_format, spec, picture.shape)
    address = buffer.place.address or 0
    me.cluster.observer.picture_size_differs(me, what, port, address, buffer.size_bytes, _owner(me, buffer))
    if buffer.size_bytes < spec.size_bytes:
        why = f"{what} needs {spec.size_bytes:,} bytes for its AIPP, but its buffer holds {buffer.size_bytes:,}"
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, why)
    return spec


def _leave_rest_as_padding(me: HostThread, used_bytes: int, buffer: ModelBuffer) -> None:
    """Let the rest of a buffer be read. Programs size it for the largest case, and pass all of it on."""
    start = buffer.place.address or 0
    if owner := _owner(me, buffer):
        stop = min(start + buffer.size_bytes, owner.end)
        if start + used_bytes < stop:
            me.cluster.observer.range_left_as_padding(start + used_bytes, stop)


def _launch(
    me: HostThread,
    handle: int,
    kernel: Kernel,
    program: Program,
    place_of: Callable[[str], Place],
    shortened: dict[str, Spec],
) -> None:
    inputs: list[Spec | None] = []
    places = []
    for given in kernel.inputs:
        name, spec = given or ("", None)
        spec = shortened.get(name, spec)
        value = program.constants.get(name)
        inputs.append(spec._replace(constant=value.tobytes()) if spec and value is not None else spec)
        places.append(place_of(name) if name and value is None else NOWHERE)
    places += [place_of(name) for name, _ in kernel.outputs]
    outputs = tuple(spec for _, spec in kernel.outputs)
    request = launches.Request(kernel.op_type, tuple(inputs), outputs, kernel.attrs, kernel.foreign)
    launches.launch(me, handle, request, places, kernel.node)


def _submit(
    me: HostThread,
    loaded: Loaded,
    instance: Instance,
    program: Program,
    handle: int,
    ports: dict[str, Place],
    shortened: dict[str, Spec],
) -> None:
    """Queue the schedule's steps.

    `ports` has the places of the model's inputs and outputs, by tensor. `shortened` has the inputs that hold fewer
    bytes than the model has room for.
    """
    schedule = program.schedule
    weights = loaded.model.graph.weights
    lanes = [handle, *instance.side_streams]

    def place_of(name: str) -> Place:
        if name in ports:
            return ports[name]
        if name in weights:
            return Place("device", (loaded.weights.place.address or 0) + weights[name].offset)
        return Place("device", (instance.workspace.place.address or 0) + schedule.offsets[name])

    executions.begin(me, loaded.name, handle)
    try:
        for index, step in enumerate(schedule.steps):
            for earlier in step.waits:
                events.wait(me, lanes[step.lane], instance.events[schedule.events[earlier]])
            if step.kernel:
                _launch(me, lanes[step.lane], step.kernel, program, place_of, shortened)
            if index in schedule.events:
                events.record(me, instance.events[schedule.events[index]], lanes[step.lane])
    finally:
        loaded.latest = executions.end(me)
        if loaded.latest:
            instance.last = loaded.latest.last
        else:
            instance.is_captured = True


def _run(
    me: HostThread,
    loaded: Loaded,
    instance: Instance,
    specs: Sequence[Spec],
    inputs: Sequence[ModelBuffer],
    outputs: OutputBuffers,
    handle: int,
) -> None:
    graph = loaded.model.graph
    home = instance.stream = streams.find(me, handle)
    ports = {}
    shortened = {}
    for index, (port, spec, buffer) in enumerate(zip(graph.inputs, specs, inputs, strict=True)):
        read = _check_input(me, loaded, index, spec, buffer)
        if read.size_bytes < spec.size_bytes:
            shortened[port.tensor] = read
        if port.tensor in loaded.picture_bytes:
            _leave_rest_as_padding(me, loaded.picture_bytes[port.tensor], buffer)
        ports[port.tensor] = buffer.place
    program = _program(me, loaded, specs, inputs, home)
    loaded.current = [spec for _, spec in program.outputs]
    for index, (port, (name, made)) in enumerate(zip(graph.outputs, program.outputs, strict=True)):
        if made:
            buffer = outputs(index, made)
            _check_size(me, Code.MODEL_OUTPUT_NOT_MATCH, f"the output {port.name!r} of {loaded.name}", made, buffer)
            ports[name] = buffer.place
            if port.spec is None:
                _leave_rest_as_padding(me, made.size_bytes, buffer)
    _equip(me, loaded, instance, program, home)
    _submit(me, loaded, instance, program, handle, ports, shortened)


@compound
def execute(
    me: HostThread,
    model_id: int,
    specs: Sequence[Spec],
    inputs: Sequence[ModelBuffer],
    outputs: OutputBuffers,
    stream_handle: int | None,
) -> None:
    """Queue a run of the model on the stream. With no stream, the call also waits for the run."""
    loaded = models.find(me, model_id)
    context = me.require_context()
    if not loaded.context.alive:
        raise NpuError(Code.CONTEXT_NULL, f"{loaded.name} went with the context that loaded it")
    if context is not loaded.context:
        me.cluster.observer.wrong_context(me, loaded.context.default_stream, context, loaded.name)
        why = f"{loaded.name} belongs to context {loaded.context.id}. Call set_context first"
        raise NpuError(Code.STREAM_CONTEXT, why)
    instance = _take_instance(me, loaded, None if stream_handle is None else streams.find(me, stream_handle))
    instance.in_call = True
    loaded.calls += 1
    try:
        if stream_handle is None:
            instance.own_stream = instance.own_stream or streams.create_internal(me, 0)
            _run(me, loaded, instance, specs, inputs, outputs, instance.own_stream)
            streams.synchronize(me, instance.own_stream, -1)
        else:
            _run(me, loaded, instance, specs, inputs, outputs, stream_handle)
    finally:
        instance.in_call = False
        loaded.calls -= 1
        if loaded.unloader:
            loaded.unloader.wake_now()


def failed_row(loaded: Loaded, batch: int) -> int | None:
    """Return the row of the batch that the model's latest fault points to, if it points to one."""
    execution = loaded.latest
    if execution is None or execution.failed is None or execution.fault is None:
        return None
    element = execution.fault.details.get("element")
    inputs = work_of(execution.failed).inputs
    indices = inputs[1] if len(inputs) > 1 else None
    if isinstance(element, list) and element and indices and indices.spec.shape[0] == batch:
        return int(element[0])
    return None
