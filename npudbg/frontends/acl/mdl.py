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
from npudbg.frontends.native import headers
from npudbg.kernels.tensors import TYPE_NUMBERS, Array, Shape, Spec
from npudbg.models.graph import GEAR_INPUT, Gear, Port
from npudbg.runtime.ops import copies, graphs, memory
from npudbg.runtime.services import model_runs, models
from npudbg.runtime.services.model_files import open_model
from npudbg.runtime.services.models import Loaded, ModelBuffer
from npudbg.runtime.state.host_memory import pageable
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import FaultLog, work_of

_ND = 2


@dataclass
class Dataset:
    noun = "data set"
    buffers: list[int] = field(default_factory=list)
    descs: dict[int, int] = field(default_factory=dict)
    gears: dict[int, Gear] = field(default_factory=dict)
    """What was chosen on it, by model."""


def _in_memory(me: HostThread, pointer: int, size_bytes: int) -> bytes:
    if pointer == 0 or size_bytes == 0:
        raise NpuError(Code.INVALID_PARAM, "the model is a null pointer or has no bytes")
    return bytes(memory.peek(me, me.process.locate(pointer), size_bytes))


def _from_memory(body: Body) -> Body:
    return lambda me, pointer, size_bytes, *rest: body(me, _in_memory(me, pointer, size_bytes), *rest)


def _load(me: HostThread, source: str | bytes, *given: int) -> int:
    pairs = zip(given[::2], given[1::2], strict=True)
    buffers = [ModelBuffer(me.process.locate(pointer), size) for pointer, size in pairs]
    return models.load(me, source, *buffers).id


def _query_size(me: HostThread, source: str | bytes) -> tuple[int, int]:
    model = open_model(me.cluster, source)[1]
    return model.graph.workspace_bytes, len(model.block)


def _get_desc(me: HostThread, handle: int, model_id: int) -> None:
    desc = lookup(me, handle, ModelDesc)
    loaded = models.find(me, model_id)
    desc.describe(loaded.model.graph, loaded)


def _get_desc_from_file(me: HostThread, handle: int, path: str) -> None:
    lookup(me, handle, ModelDesc).describe(open_model(me.cluster, path)[1].graph, None)


def _add_buffer(me: HostThread, handle: int, buffer: int) -> int:
    lookup(me, buffer, DataBuffer)
    lookup(me, handle, Dataset).buffers.append(buffer)
    return handle


def dataset_with(me: HostThread, handle: int, index: int) -> Dataset:
    """Return the data set, if it has a buffer of this index."""
    dataset = lookup(me, handle, Dataset)
    if index >= len(dataset.buffers):
        raise NpuError(Code.INVALID_PARAM, f"a data set of {len(dataset.buffers)} buffers has no index {index}")
    return dataset


def _set_desc(me: HostThread, handle: int, desc: int, index: int) -> int:
    """Give the data set a copy of the description, so that the program may destroy its own."""
    given = lookup(me, desc, TensorDesc)
    _describe(me, dataset_with(me, handle, index), index, given.dtype, given.dims)
    return handle


def _describe(me: HostThread, dataset: Dataset, index: int, dtype: int, dims: Shape) -> None:
    try:
        desc = changing(me, dataset.descs.get(index, 0), TensorDesc)
        desc.dtype = dtype
        desc.dims = dims
    except NpuError:
        dataset.descs[index] = state(me).handles.add(TensorDesc(dtype, dims, _ND))


def write_input(me: HostThread, dataset: Dataset, index: int, data: Array) -> None:
    """Copy a choice of the program's into the buffer of the extra input that holds it."""
    buffer = lookup(me, dataset.buffers[index], DataBuffer)
    target = me.process.locate(buffer.pointer)
    if not me.process.captures:
        copies.copy(me, target, buffer.size_bytes, pageable(data), data.nbytes, copies.ANY_KIND, None)


def _choose(kind: str, sizes_of: Callable[..., Shape]) -> Body:
    """Return the call that chooses a gear. The choice also goes into the extra input's buffer, as on a card."""

    def choose(me: HostThread, model_id: int, handle: int, index: int, *given: Any) -> None:
        loaded = models.find(me, model_id)
        sizes = sizes_of(*given)
        graph = loaded.model.graph
        dataset = dataset_with(me, handle, index)
        if graph.gear_kind != kind:
            option = {"batch": "dynamic_batch_size", "image": "dynamic_image_size", "dims": "dynamic_dims"}[kind]
            raise NpuError(Code.MODEL_NOT_DYNAMIC, f"{loaded.name} was not compiled with --{option}")
        if index != len(graph.inputs):
            raise NpuError(Code.INVALID_PARAM, f"the index must be that of {GEAR_INPUT}, {len(graph.inputs)}")
        choices = {model_descs.all_dims(gear) if kind == "dims" else gear.sizes: gear for gear in graph.gears}
        if sizes not in choices:
            code = Code.GE_DYNAMIC_BATCH_SIZE_INVALID if kind == "batch" else Code.GE_PARAM_INVALID
            raise NpuError(code, f"{loaded.name} has no gear {list(sizes)}. It has: {list(map(list, choices))}")
        gear = choices[sizes]
        write_input(me, dataset, index, np.array(gear.sizes, np.int64))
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


def _input_spec(me: HostThread, loaded: Loaded, dataset: Dataset, index: int) -> Spec:
    graph = loaded.model.graph
    port = graph.inputs[index]
    gear = dataset.gears.get(loaded.id) or graph.largest
    if graph.gear_kind and gear:
        return Spec(port.dtype, gear.inputs[index])
    if port.spec:
        return port.spec
    if index not in dataset.descs:
        why = "has open sizes. Give its shape with set_dataset_tensor_desc, or compile with --input_shape"
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, f"the input {port.name!r} of {loaded.name} {why}")
    return models.fitting(loaded, port, lookup(me, dataset.descs[index], TensorDesc).dims)


def _execute(me: HostThread, model_id: int, given: int, wanted: int, stream: int | None = None) -> None:
    loaded = models.find(me, model_id)
    graph = loaded.model.graph
    sources = lookup(me, given, Dataset)
    targets = lookup(me, wanted, Dataset)
    input_count = len(graph.inputs) + 1 if graph.gear_kind else len(graph.inputs)
    for side, dataset, count, code in (
        ("inputs", sources, input_count, Code.MODEL_INPUT_NOT_MATCH),
        ("outputs", targets, len(graph.outputs), Code.MODEL_OUTPUT_NOT_MATCH),
    ):
        if len(dataset.buffers) != count:
            raise NpuError(
                code, f"{loaded.name} has {count} {side}, but the data set has {len(dataset.buffers)} buffers"
            )

    def buffer_at(dataset: Dataset, index: int) -> ModelBuffer:
        buffer = lookup(me, dataset.buffers[index], DataBuffer)
        return ModelBuffer(me.process.locate(buffer.pointer), buffer.size_bytes)

    def output_buffer(index: int, spec: Spec) -> ModelBuffer:
        """Return an output's buffer. An open output with an empty one gets memory that the program must free."""
        buffer = changing(me, targets.buffers[index], DataBuffer)
        if (buffer.pointer, buffer.size_bytes) == (0, 0) and spec.size_bytes and not graph.outputs[index].spec:
            buffer.pointer = memory.allocate(me, spec.size_bytes, 0, True)
            buffer.size_bytes = spec.size_bytes
        _describe(me, targets, index, TYPE_NUMBERS[spec.dtype], spec.shape)
        return buffer_at(targets, index)

    specs = [_input_spec(me, loaded, sources, index) for index in range(len(graph.inputs))]
    model_runs.execute(me, model_id, specs, [buffer_at(sources, at) for at in range(len(specs))], output_buffer, stream)


def _op_desc(me: HostThread, device: int, stream: int, task_id: int, room: int) -> tuple[Any, ...]:
    """Return the name and the operands of a task that failed, by the ids that the exception callback got."""
    task = me.process.part(FaultLog).failed_tasks.get((me.process.share(device).device.number, stream, task_id))
    if task is None:
        raise NpuError(Code.GE_PARAM_INVALID, f"no task {task_id} has failed on stream {stream} of device {device}")
    work = work_of(task)
    found = []
    for side in (work.inputs, work.outputs):
        descs = [TensorDesc(TYPE_NUMBERS[o.spec.dtype], o.spec.shape, _ND, address=o.address or 0) for o in side if o]
        handles = [state(me).handles.add(desc) for desc in descs]
        for desc in descs:
            desc.array = handles
        found += [handles[0] if handles else 0, len(handles)]
    return (work.node or work.plan.name)[: max(room - 1, 0)], *found


def _dumping(me: HostThread, path: str | None = None) -> None:
    if path and not Path(path).is_file():
        raise NpuError(Code.INVALID_FILE, f"cannot read the dump configuration {path}")
    me.cluster.tell("acl.mdl's dump calls write no files here. The trace has every node's tensors: see `npudbg open`.")


MDL = table = Table("acl.mdl", headers.MDL)
table.values("load_from_file", "aclmdlLoadFromFile(const char *modelPath, out uint32_t *modelId)", _load, "create")
table.values(
    "load_from_mem",
    "aclmdlLoadFromMem(const void *model, size_t modelSize, out uint32_t *modelId)",
    _from_memory(_load),
    "create",
)
table.values(
    "load_from_file_with_mem",
    "aclmdlLoadFromFileWithMem(const char *modelPath, out uint32_t *modelId, void *workPtr, size_t workSize, "
    "void *weightPtr, size_t weightSize)",
    _load,
    "create",
)
table.values(
    "load_from_mem_with_mem",
    "aclmdlLoadFromMemWithMem(const void *model, size_t modelSize, out uint32_t *modelId, void *workPtr, "
    "size_t workSize, void *weightPtr, size_t weightSize)",
    _from_memory(_load),
    "create",
)
table.values(
    "query_size",
    "aclmdlQuerySize(const char *fileName, out size_t *workSize, out size_t *weightSize)",
    _query_size,
    "create",
    (0, 0),
)
table.values(
    "query_size_from_mem",
    "aclmdlQuerySizeFromMem(const void *model, size_t modelSize, out size_t *workSize, out size_t *weightSize)",
    _from_memory(_query_size),
    "create",
    (0, 0),
)
table.code("unload", "aclmdlUnload(uint32_t modelId)", models.unload, "create")
table.code("get_desc", "aclmdlGetDesc(aclmdlDesc *desc, uint32_t modelId)", _get_desc, "local")
table.code(
    "get_desc_from_file",
    "aclmdlGetDescFromFile(aclmdlDesc *desc, const char *modelPath)",
    _get_desc_from_file,
    "create",
)
model_descs.declare(table)

table.value("create_dataset", "aclmdlDataset *aclmdlCreateDataset()", creator(Dataset))
table.code("destroy_dataset", "aclmdlDestroyDataset(const aclmdlDataset *dataset)", destroyer(Dataset), "local")
table.values(
    "add_dataset_buffer",
    "aclmdlAddDatasetBuffer(aclmdlDataset *dataset, aclDataBuffer *dataBuffer)",
    _add_buffer,
    "local",
)
table.value(
    "get_dataset_num_buffers",
    "size_t aclmdlGetDatasetNumBuffers(const aclmdlDataset *dataset)",
    lambda me, handle: len(lookup(me, handle, Dataset).buffers),
)
table.value(
    "get_dataset_buffer",
    "aclDataBuffer *aclmdlGetDatasetBuffer(const aclmdlDataset *dataset, size_t index)",
    lambda me, handle, index: dataset_with(me, handle, index).buffers[index],
)
table.values(
    "set_dataset_tensor_desc",
    "aclmdlSetDatasetTensorDesc(aclmdlDataset *dataset, aclTensorDesc *desc, size_t index)",
    _set_desc,
    "local",
)
table.value(
    "get_dataset_tensor_desc",
    "aclTensorDesc *aclmdlGetDatasetTensorDesc(const aclmdlDataset *dataset, size_t index)",
    lambda me, handle, index: dataset_with(me, handle, index).descs.get(index, 0),
)

table.code(
    "execute", "aclmdlExecute(uint32_t modelId, const aclmdlDataset *input, aclmdlDataset *output)", _execute, "launch"
)
table.code(
    "execute_async",
    "aclmdlExecuteAsync(uint32_t modelId, const aclmdlDataset *input, aclmdlDataset *output, aclrtStream stream)",
    _execute,
    "launch",
)
table.code(
    "set_dynamic_batch_size",
    "aclmdlSetDynamicBatchSize(uint32_t modelId, aclmdlDataset *dataset, size_t index, uint64_t batchSize)",
    _choose("batch", lambda *sizes: sizes),
)
table.code(
    "set_dynamic_hw_size",
    "aclmdlSetDynamicHWSize(uint32_t modelId, aclmdlDataset *dataset, size_t index, uint64_t height, uint64_t width)",
    _choose("image", lambda *sizes: sizes),
)
table.code(
    "set_input_dynamic_dims",
    "aclmdlSetInputDynamicDims(uint32_t modelId, aclmdlDataset *dataset, size_t index, in const aclmdlIODims *dims)",
    _choose("dims", _dims_given),
)
table.values("create_and_get_op_desc", "IIIK", _op_desc, "local", ("", 0, 0, 0, 0))
table.header.call(
    "aclmdlCreateAndGetOpDesc(uint32_t deviceId, uint32_t streamId, uint32_t taskId, out(opNameLen) char *opName, "
    "size_t opNameLen, out aclTensorDesc **inputDesc, out size_t *numInputs, out aclTensorDesc **outputDesc, "
    "out size_t *numOutputs)",
    _op_desc,
    "local",
)
table.code("init_dump", "aclmdlInitDump()", _dumping, "local")
table.code("finalize_dump", "aclmdlFinalizeDump()", _dumping, "local")
table.code("set_dump", "aclmdlSetDump(optional const char *dumpCfgPath)", _dumping, "local")

table.header = headers.RT  # In C, graphs belong to the runtime.
table.code("ri_capture_begin", "aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode)", graphs.begin)
table.values(
    "ri_capture_get_info",
    "aclmdlRICaptureGetInfo(aclrtStream stream, optional out aclmdlRICaptureStatus *status, "
    "optional out aclmdlRI *modelRI)",
    graphs.status,
    fallback=(0, 0),
)
table.values(
    "ri_capture_thread_exchange_mode",
    "aclmdlRICaptureThreadExchangeMode(inout aclmdlRICaptureMode *mode)",
    graphs.exchange_mode,
    "local",
)
table.values("ri_capture_end", "aclmdlRICaptureEnd(aclrtStream stream, out aclmdlRI *modelRI)", graphs.end, "create")
table.code("ri_execute_async", "aclmdlRIExecuteAsync(aclmdlRI modelRI, aclrtStream stream)", graphs.execute, "launch")
table.code("ri_destroy", "aclmdlRIDestroy(aclmdlRI modelRI)", graphs.destroy, "create")
