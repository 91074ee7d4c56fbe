"""`acl.mdl`: loading and running models, their data sets and dynamic shapes, and graph capture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl import model_descs
from npudbg.frontends.acl.descriptors import DataBuffer, TensorDesc
from npudbg.frontends.acl.model_descs import ModelDesc
from npudbg.frontends.acl.table import Body, Table, changing, creator, destroyer, lookup, state
from npudbg.kernels.tensors import TYPE_NUMBERS, Shape, Spec
from npudbg.models.graph import GEAR_INPUT, Gear, Port
from npudbg.runtime.ops import copies, graphs, memory
from npudbg.runtime.services import models
from npudbg.runtime.services.models import Loaded, Room
from npudbg.runtime.state.host_memory import pageable
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import HostThread
from npudbg.runtime.state.work import work_of

_ND = 2


@dataclass
class Dataset:
    noun = "data set"
    buffers: list[int] = field(default_factory=list)
    descs: dict[int, int] = field(default_factory=dict)
    gears: dict[int, Gear] = field(default_factory=dict)
    """What was chosen on it, by model."""


def _in_memory(machine: Machine, me: HostThread, pointer: int, size_bytes: int) -> bytes:
    if pointer == 0 or size_bytes == 0:
        raise NpuError(Code.INVALID_PARAM, "the model is a null pointer or has no bytes")
    return bytes(memory.peek(machine, machine.locate(pointer), size_bytes))


def _from_memory(body: Body) -> Body:
    return lambda m, me, pointer, size_bytes, *rest: body(m, me, _in_memory(m, me, pointer, size_bytes), *rest)


def _load(machine: Machine, me: HostThread, source: str | bytes, *given: int) -> int:
    rooms = [(machine.locate(pointer), size) for pointer, size in zip(given[::2], given[1::2], strict=True)]
    return models.load(machine, me, source, *rooms).id


def _query_size(machine: Machine, _: HostThread, source: str | bytes) -> tuple[int, int]:
    model = models.open_model(machine, source)[1]
    return model.graph.workspace_bytes, len(model.block)


def _get_desc(machine: Machine, _: HostThread, handle: int, model_id: int) -> None:
    desc, loaded = lookup(machine, handle, ModelDesc), models.find(machine, model_id)
    desc.describe(loaded.model.graph, loaded)


def _get_desc_from_file(machine: Machine, _: HostThread, handle: int, path: str) -> None:
    lookup(machine, handle, ModelDesc).describe(models.open_model(machine, path)[1].graph, None)


def _add_buffer(machine: Machine, _: HostThread, handle: int, buffer: int) -> int:
    lookup(machine, buffer, DataBuffer)
    lookup(machine, handle, Dataset).buffers.append(buffer)
    return handle


def _at(machine: Machine, handle: int, index: int) -> Dataset:
    dataset = lookup(machine, handle, Dataset)
    if index >= len(dataset.buffers):
        raise NpuError(Code.INVALID_PARAM, f"a data set of {len(dataset.buffers)} buffers has no index {index}")
    return dataset


def _set_desc(machine: Machine, _: HostThread, handle: int, desc: int, index: int) -> int:
    """It keeps a copy, so that the program may destroy its own."""
    given = lookup(machine, desc, TensorDesc)
    _describe(machine, _at(machine, handle, index), index, given.dtype, given.dims)
    return handle


def _describe(machine: Machine, dataset: Dataset, index: int, dtype: int, dims: Shape) -> None:
    try:
        desc = changing(machine, dataset.descs.get(index, 0), TensorDesc)
        desc.dtype, desc.dims = dtype, dims
    except NpuError:
        dataset.descs[index] = state(machine).handles.add(TensorDesc(dtype, dims, _ND))


def _choose(kind: str, sizes_of: Callable[..., Shape]) -> Body:
    """The choice also goes into the buffer of the extra input, as on a card."""

    def choose(machine: Machine, me: HostThread, model_id: int, handle: int, index: int, *given: Any) -> None:
        loaded, sizes = models.find(machine, model_id), sizes_of(*given)
        graph, dataset = loaded.model.graph, _at(machine, handle, index)
        if graph.gear_kind != kind:
            option = {"batch": "dynamic_batch_size", "image": "dynamic_image_size", "dims": "dynamic_dims"}[kind]
            raise NpuError(Code.MODEL_NOT_DYNAMIC, f"{loaded.name} was not compiled with --{option}")
        if index != len(graph.inputs):
            raise NpuError(Code.INVALID_PARAM, f"the index must be that of {GEAR_INPUT}, {len(graph.inputs)}")
        choices = {model_descs.all_dims(gear) if kind == "dims" else gear.sizes: gear for gear in graph.gears}
        if sizes not in choices:
            code = Code.GE_DYNAMIC_BATCH_SIZE_INVALID if kind == "batch" else Code.GE_PARAM_INVALID
            raise NpuError(code, f"{loaded.name} has no gear {list(sizes)}. It has: {list(map(list, choices))}")
        gear, buffer = choices[sizes], lookup(machine, dataset.buffers[index], DataBuffer)
        data, target = np.array(gear.sizes, np.int64), machine.locate(buffer.pointer)
        if not machine.captures:
            copies.copy(machine, me, target, buffer.size_bytes, pageable(data), data.nbytes, copies.ANY_KIND, None)
        dataset.gears[model_id] = gear
        loaded.current = [Port("", "", p.dtype, s).spec for p, s in zip(graph.outputs, gear.outputs, strict=True)]

    return choose


def _dims_given(dims: object) -> Shape:
    sizes, count = (dims.get("dims"), dims.get("dimCount")) if isinstance(dims, dict) else (None, None)
    if (
        not isinstance(sizes, list)
        or not isinstance(count, int)
        or not all(isinstance(n, int | np.integer) for n in sizes)
    ):
        raise TypeError("acl.mdl.set_input_dynamic_dims args parse failed: expected {'dimCount': int, 'dims': list}")
    return tuple(map(int, sizes[:count]))


def _input_spec(machine: Machine, loaded: Loaded, dataset: Dataset, index: int) -> Spec:
    graph = loaded.model.graph
    port, gear = graph.inputs[index], dataset.gears.get(loaded.id) or graph.largest
    if graph.gear_kind and gear:
        return Spec(port.dtype, gear.inputs[index])
    if port.spec:
        return port.spec
    if index not in dataset.descs:
        why = "has open sizes. Give its shape with set_dataset_tensor_desc, or compile with --input_shape"
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, f"the input {port.name!r} of {loaded.name} {why}")
    return models.fitting(loaded, port, lookup(machine, dataset.descs[index], TensorDesc).dims)


def _execute(
    machine: Machine, me: HostThread, model_id: int, given: int, wanted: int, stream: int | None = None
) -> None:
    loaded = models.find(machine, model_id)
    graph, sources, targets = loaded.model.graph, lookup(machine, given, Dataset), lookup(machine, wanted, Dataset)
    for side, dataset, count, code in (
        ("inputs", sources, len(graph.inputs) + bool(graph.gear_kind), Code.MODEL_INPUT_NOT_MATCH),
        ("outputs", targets, len(graph.outputs), Code.MODEL_OUTPUT_NOT_MATCH),
    ):
        if len(dataset.buffers) != count:
            raise NpuError(
                code, f"{loaded.name} has {count} {side}, but the data set has {len(dataset.buffers)} buffers"
            )

    def room(dataset: Dataset, index: int) -> Room:
        buffer = lookup(machine, dataset.buffers[index], DataBuffer)
        return machine.locate(buffer.pointer), buffer.size_bytes

    def room_for(index: int, spec: Spec) -> Room:
        """An open output with an empty buffer gets memory that the program must free."""
        buffer = changing(machine, targets.buffers[index], DataBuffer)
        if (buffer.pointer, buffer.size_bytes) == (0, 0) and spec.size_bytes and not graph.outputs[index].spec:
            buffer.pointer, buffer.size_bytes = memory.allocate(machine, me, spec.size_bytes, 0, True), spec.size_bytes
        _describe(machine, targets, index, TYPE_NUMBERS[spec.dtype], spec.shape)
        return room(targets, index)

    specs = [_input_spec(machine, loaded, sources, index) for index in range(len(graph.inputs))]
    models.execute(machine, me, model_id, specs, [room(sources, at) for at in range(len(specs))], room_for, stream)


def _op_desc(machine: Machine, _: HostThread, device: int, stream: int, task_id: int, room: int) -> tuple[Any, ...]:
    """Of a task that failed, by the ids that the exception callback got."""
    task = machine.failed.get((device, stream, task_id))
    if task is None:
        raise NpuError(Code.GE_PARAM_INVALID, f"no task {task_id} has failed on stream {stream} of device {device}")
    work, found = work_of(task), []
    for side in (work.inputs, work.outputs):
        descs = [TensorDesc(TYPE_NUMBERS[o.spec.dtype], o.spec.shape, _ND, address=o.address or 0) for o in side if o]
        handles = [state(machine).handles.add(desc) for desc in descs]
        for desc in descs:
            desc.array = handles
        found += [handles[0] if handles else 0, len(handles)]
    return (work.node or work.plan.name)[: max(room - 1, 0)], *found


def _dumping(machine: Machine, _: HostThread, path: str = "") -> None:
    if path and not Path(path).is_file():
        raise NpuError(Code.INVALID_FILE, f"cannot read the dump configuration {path}")
    machine.tell("acl.mdl's dump calls write no files here. The trace has every node's tensors: see `npudbg open`.")


MDL = table = Table("acl.mdl")
table.values("load_from_file", "s", _load, "create")
table.values("load_from_mem", "KK", _from_memory(_load), "create")
table.values("load_from_file_with_mem", "sKKKK", _load, "create")
table.values("load_from_mem_with_mem", "KKKKKK", _from_memory(_load), "create")
table.values("query_size", "s", _query_size, "create", (0, 0))
table.values("query_size_from_mem", "KK", _from_memory(_query_size), "create", (0, 0))
table.code("unload", "I", models.unload, "create")
table.code("get_desc", "KI", _get_desc, "local")
table.code("get_desc_from_file", "Ks", _get_desc_from_file, "create")
model_descs.declare(table)

table.value("create_dataset", "", creator(Dataset))
table.code("destroy_dataset", "K", destroyer(Dataset), "local")
table.values("add_dataset_buffer", "KK", _add_buffer, "local")
table.value("get_dataset_num_buffers", "K", lambda m, _, handle: len(lookup(m, handle, Dataset).buffers))
table.value("get_dataset_buffer", "KK", lambda m, _, handle, index: _at(m, handle, index).buffers[index])
table.values("set_dataset_tensor_desc", "KKK", _set_desc, "local")
table.value("get_dataset_tensor_desc", "KK", lambda m, _, handle, index: _at(m, handle, index).descs.get(index, 0))

table.code("execute", "IKK", _execute, "launch")
table.code("execute_async", "IKKK", _execute, "launch")
table.code("set_dynamic_batch_size", "IKKK", _choose("batch", lambda *sizes: sizes))
table.code("set_dynamic_hw_size", "IKKKK", _choose("image", lambda *sizes: sizes))
table.code("set_input_dynamic_dims", "IKKO", _choose("dims", _dims_given))
table.values("create_and_get_op_desc", "IIIK", _op_desc, "local", ("", 0, 0, 0, 0))
table.code("init_dump finalize_dump", "", _dumping, "local")
table.code("set_dump", "|s", _dumping, "local")

table.code("ri_capture_begin", "Ki", graphs.begin)
table.values("ri_capture_get_info", "K", graphs.status, fallback=(0, 0))
table.values("ri_capture_thread_exchange_mode", "i", graphs.exchange_mode, "local")
table.values("ri_capture_end", "K", graphs.end, "create")
table.code("ri_execute_async", "KK", graphs.execute, "launch")
table.code("ri_destroy", "K", graphs.destroy, "create")
