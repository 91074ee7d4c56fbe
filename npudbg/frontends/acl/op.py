"""`acl.op`: single operators."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import index
from typing import Any

import numpy as np

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.descriptors import DataBuffer, TensorDesc
from npudbg.frontends.acl.table import (
    Body,
    Table,
    changing,
    creator,
    destroyer,
    forget_launches,
    lookup,
    state,
)
from npudbg.frontends.native import headers
from npudbg.frontends.native.structs import read_array
from npudbg.kernels import registry
from npudbg.kernels.operator import UnknownValue, bad_input
from npudbg.kernels.tensors import EVERY_TYPE, TYPE_NUMBERS, Spec
from npudbg.runtime.ops import launches, memory
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread

Ids = tuple[int, ...]
Attributes = tuple[tuple[str, Any], ...]


@dataclass
class AttrSet:
    noun = "attribute set"
    values: dict[str, Any] = field(default_factory=dict)
    launched: bool = False


@dataclass
class OpHandle:
    noun = "operator handle"
    op_type: str
    inputs: list[TensorDesc]
    outputs: list[TensorDesc]
    attrs: Attributes
    launched: bool = False


def _used(me: HostThread, handles: Ids, kind: type[Any]) -> list[Any]:
    """Return the objects behind the handles, marked so that changing one forgets the repeated launches."""
    things = [lookup(me, handle, kind) for handle in handles]
    for thing in things:
        thing.launched = True
    return things


def _attributes(me: HostThread, handle: int) -> Attributes:
    return tuple(sorted(_used(me, (handle,), AttrSet)[0].values.items())) if handle else ()


def _with_value(spec: Spec, view: Callable[[int], memoryview]) -> Spec:
    if spec.constant is not None or min(spec.shape, default=0) < 0 or spec.dtype not in EVERY_TYPE:
        return spec
    return spec._replace(constant=bytes(view(spec.size_bytes)) if spec.size_bytes else b"")


def _input_specs(descs: Sequence[TensorDesc], places: Sequence[Place]) -> tuple[Spec | None, ...]:
    """Return the inputs' specs. An input that is placed on the host is read now."""
    specs = []
    for desc, place in zip(descs, places, strict=True):
        spec = desc.spec()
        if spec and desc.on_host and place.space != "device":
            spec = _with_value(spec, lambda size_bytes, place=place: place.view(size_bytes, False))  # type: ignore[misc]
        specs.append(spec)
    return tuple(specs)


def _output_specs(descs: Sequence[TensorDesc]) -> tuple[Spec, ...]:
    """Return the outputs' specs. Optional outputs may be left undefined at the end."""
    specs = [desc.spec() for desc in descs]
    while specs and specs[-1] is None:
        specs.pop()
    if None in specs:
        raise NpuError(Code.OP_OUTPUT_NOT_MATCH, "only the last outputs may be left undefined")
    return tuple(spec._replace(constant=None) for spec in specs if spec)


def _infer(
    me: HostThread,
    op_type: str,
    inputs: Sequence[Spec | None],
    places: Sequence[Place],
    attrs: Attributes,
    outputs: Sequence[TensorDesc],
) -> None:
    """Fill in the outputs' descriptions. Inputs that decide a shape are read as they are now."""
    declared = [spec for desc in outputs if (spec := desc.spec())]
    problem = registry.problem_for(op_type, inputs, dict(attrs), declared)
    known = list(inputs)
    for slot in registry.find(op_type).parameters(problem):
        if spec := problem.optional(slot):
            known[slot] = _with_value(spec, lambda size, slot=slot: memory.peek(me, places[slot], size))  # type: ignore[misc]
    try:
        produced = registry.infer(op_type, replace(problem, inputs=known))
    except UnknownValue as name:
        raise bad_input(f"{op_type}: the value of {name} is not known") from None
    if len(outputs) > len(produced):
        raise NpuError(Code.OP_OUTPUT_NOT_MATCH, f"{op_type} gives {len(produced)} outputs, not {len(outputs)}")
    for desc, result in zip(outputs, produced, strict=False):
        desc.dims = result.shape
        desc.dtype = TYPE_NUMBERS[result.dtype]
    forget_launches()


def _places(me: HostThread, buffers: Ids, descs: Sequence[TensorDesc], what: str) -> list[Place]:
    if len(buffers) != len(descs):
        raise NpuError(Code.INVALID_PARAM, f"there are {len(descs)} {what} descriptions but {len(buffers)} buffers")
    return [me.process.locate(buffer.pointer) for buffer in _used(me, buffers, DataBuffer)]


def _launch(me: HostThread, op: OpHandle, in_buffers: Ids, out_buffers: Ids, stream: int) -> object:
    sources = _places(me, in_buffers, op.inputs, "input")
    return launch_on(me, op, sources, _places(me, out_buffers, op.outputs, "output"), stream)


def launch_on(me: HostThread, op: OpHandle, sources: list[Place], targets: list[Place], stream: int) -> object:
    """Queue the operator. Return what a repeat needs, or None."""
    inputs = _input_specs(op.inputs, sources)
    if any(desc.is_dynamic for desc in op.outputs):
        _infer(me, op.op_type, inputs, sources, op.attrs, op.outputs)
    request = launches.Request(op.op_type, inputs, _output_specs(op.outputs), op.attrs)
    known = launches.launch(me, stream, request, sources + targets[: len(request.outputs)])
    return None if any(desc.on_host for desc in op.inputs) else known


def _execute(
    me: HostThread,
    op_type: str,
    in_descs: Ids,
    in_buffers: Ids,
    out_descs: Ids,
    out_buffers: Ids,
    attrs: int,
    stream: int,
) -> object:
    inputs = _used(me, in_descs, TensorDesc)
    outputs = _used(me, out_descs, TensorDesc)
    op = OpHandle(op_type, inputs, outputs, _attributes(me, attrs))
    return _launch(me, op, in_buffers, out_buffers, stream)


def _create_handle(me: HostThread, op_type: str, in_descs: Ids, out_descs: Ids, attrs: int) -> int:
    inputs, outputs = ([replace(lookup(me, h, TensorDesc)) for h in ids] for ids in (in_descs, out_descs))
    return add_handle(me, OpHandle(op_type, inputs, outputs, _attributes(me, attrs)))


def add_handle(me: HostThread, op: OpHandle) -> int:
    """Check that there is a kernel for the operator, and return its handle."""
    registry.find(op.op_type)
    if not any(desc.is_dynamic for desc in op.outputs):
        specs = [desc.spec() for desc in op.inputs]
        problem = registry.problem_for(op.op_type, specs, dict(op.attrs), _output_specs(op.outputs))
        registry.pick(me.cluster.chip, op.op_type, problem)
    return state(me).handles.add(op)


def _execute_handle(me: HostThread, handle: int, in_buffers: Ids, out_buffers: Ids, stream: int) -> object:
    return _launch(me, _used(me, (handle,), OpHandle)[0], in_buffers, out_buffers, stream)


def _cast(
    me: HostThread,
    src_desc: int,
    src: int,
    dst_desc: int,
    dst: int,
    truncate: int,
    stream: int,
) -> object:
    source, target = _used(me, (src_desc, dst_desc), TensorDesc)
    op = OpHandle("Cast", [source], [target], (("dst_type", target.dtype), ("truncate", bool(truncate))))
    return _launch(me, op, (src,), (dst,), stream)


def _infer_shape(
    me: HostThread,
    op_type: str,
    in_descs: Ids,
    in_buffers: Ids,
    count: int,
    out_descs: Ids,
    attrs: int,
) -> None:
    if count != len(out_descs):
        raise NpuError(Code.INVALID_PARAM, f"{count} outputs are announced, but {len(out_descs)} are given")
    inputs, outputs = ([lookup(me, h, TensorDesc) for h in ids] for ids in (in_descs, out_descs))
    sources = _places(me, in_buffers, inputs, "input")
    _infer(me, op_type, _input_specs(inputs, sources), sources, _attributes(me, attrs), outputs)


def _load(me: HostThread, pointer: int, size_bytes: int) -> None:
    """Check that a compiled operator's bytes are there. Operators are built in, so nothing is read from them."""
    if pointer == 0 or size_bytes == 0:
        raise NpuError(Code.INVALID_PARAM, "the model is a null pointer or has no bytes")
    memory.peek(me, me.process.locate(pointer), size_bytes)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _single(value: Any) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value + 0.0))


def _list_of(convert: Callable[[Any], object]) -> Callable[[Any], tuple[object, ...]]:
    def converted(values: object) -> tuple[object, ...]:
        if isinstance(values, np.ndarray):
            warnings.warn("acl.op: passing an array as an attribute is deprecated; pass a list", Warning, 4)
            values = values.tolist()
        if not isinstance(values, list):
            raise TypeError
        return tuple(map(convert, values))

    return converted


def _attr_setter(name: str, convert: Callable[[Any], object]) -> Body:
    def set_attr(me: HostThread, handle: int, key: str, value: object) -> int:
        try:
            converted = convert(value)
        except TypeError:
            raise TypeError(f"acl.op.{name} args parse failed") from None
        changing(me, handle, AttrSet).values[key] = converted
        return handle

    return set_attr


def _truth(value: Any) -> bool:
    return bool(value if isinstance(value, np.bool_) else index(value))


def _lists_in_c(handle: int, name: str, lengths: Ids, addresses: Ids) -> tuple[int, str, list[list[int]]]:
    return handle, name, [read_array("int64_t", *one) for one in zip(addresses, lengths, strict=True)]


def _declare_list_in_c(kind: str, c_type: str, body: Body) -> None:
    OP.header.call(
        f"aclopSetAttrList{kind}(aclopAttr *attr, const char *name, int count, in(count) {c_type} *values)",
        body,
        "local",
        before=lambda handle, name, values: (handle, name, list(values)),
    )


def _declare_setters(kind: str, c_type: str, convert: Callable[[Any], object]) -> None:
    """Declare the calls that set an attribute of this type, and a list of them. Python's take NumPy's values too."""
    set_one = _attr_setter(f"set_attr_{kind}", convert)
    set_list = _attr_setter(f"set_attr_list_{kind}", _list_of(convert))
    OP.code(f"set_attr_{kind}", "KsO", set_one, "local")
    OP.code(f"set_attr_list_{kind}", "KsO", set_list, "local")
    OP.header.call(f"aclopSetAttr{kind.title()}(aclopAttr *attr, const char *name, {c_type} value)", set_one, "local")
    _declare_list_in_c(kind.title(), c_type if kind == "string" else f"const {c_type}", set_list)


def _compile(me: HostThread, op_type: str, in_descs: Ids, out_descs: Ids, attrs: int, *_: object) -> None:
    """Check that there is such a kernel. Operators are built in, so nothing is compiled."""
    state(me).handles.remove(_create_handle(me, op_type, in_descs, out_descs, attrs))


def _compile_and_execute(me: HostThread, *arguments: Any) -> object:
    *operator, _engine, _compile_type, _path, stream = arguments
    return _execute(me, *operator, stream)  # type: ignore[call-arg]


_ATTRIBUTE_TYPES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "bool": ("uint8_t", _truth),
    "int": ("int64_t", index),
    "float": ("float", _single),
    "string": ("const char *", _text),
}
_CONSTANT_OPERANDS = (
    "const char *opType, int numInputs, in(numInputs) const aclTensorDesc *const inputDesc[], "
    "in(numInputs) const aclDataBuffer *const inputs[], int numOutputs, "
    "in(numOutputs) const aclTensorDesc *const outputDesc[], in(numOutputs) aclDataBuffer *const outputs[], "
    "const aclopAttr *attr"
)
_OPERANDS = (
    "const char *opType, int numInputs, in(numInputs) aclTensorDesc *inputDesc[], "
    "in(numInputs) aclDataBuffer *inputs[], int numOutputs, in(numOutputs) aclTensorDesc *outputDesc[], "
    "in(numOutputs) aclDataBuffer *outputs[], aclopAttr *attr"
)
_COMPILING = "aclopEngineType engineType, aclopCompileType compileFlag, optional const char *opPath"

OP = Table("acl.op", headers.OP)
OP.code("set_model_dir", "aclopSetModelDir(const char *modelDir)", lambda *_: None, "local")
OP.code("load", "aclopLoad(const void *model, size_t modelSize)", _load, "create")
OP.value("create_attr", "aclopAttr *aclopCreateAttr()", creator(AttrSet))
OP.value("destroy_attr", "void aclopDestroyAttr(const aclopAttr *attr)", destroyer(AttrSet), None)
for _kind, (_c_type, _convert) in _ATTRIBUTE_TYPES.items():
    _declare_setters(_kind, _c_type, _convert)
_set_lists = _attr_setter("set_attr_list_list_int", _list_of(_list_of(index)))
OP.code("set_attr_list_list_int", "KsO", _set_lists, "local")
OP.header.call(
    "aclopSetAttrListListInt(aclopAttr *attr, const char *name, int numLists, in(numLists) const int *numValues, "
    "in(numLists) const int64_t *const values[])",
    _set_lists,
    "local",
    before=_lists_in_c,
)
OP.values(
    "set_attr_data_type",
    "aclopSetAttrDataType(aclopAttr *attr, const char *name, aclDataType value)",
    _attr_setter("set_attr_data_type", index),
    "local",
)
_set_types = _attr_setter("set_attr_list_data_type", _list_of(index))
OP.values("set_attr_list_data_type", "KsO", _set_types, "local")
_declare_list_in_c("DataType", "const aclDataType", _set_types)
OP.launching("execute", f"aclopExecute({_CONSTANT_OPERANDS}, aclrtStream stream)", _execute)
OP.launching("execute_v2", f"aclopExecuteV2({_OPERANDS}, aclrtStream stream)", _execute)
OP.values(
    "create_handle",
    "aclopCreateHandle(const char *opType, int numInputs, in(numInputs) const aclTensorDesc *const inputDesc[], "
    "int numOutputs, in(numOutputs) const aclTensorDesc *const outputDesc[], const aclopAttr *attr, "
    "out aclopHandle **handle)",
    _create_handle,
    "create",
)
OP.launching(
    "execute_with_handle",
    "aclopExecWithHandle(aclopHandle *handle, int numInputs, in(numInputs) const aclDataBuffer *const inputs[], "
    "int numOutputs, in(numOutputs) aclDataBuffer *const outputs[], aclrtStream stream)",
    _execute_handle,
)
OP.value("destroy_handle", "void aclopDestroyHandle(aclopHandle *handle)", destroyer(OpHandle), None)
OP.launching(
    "cast",
    "aclopCast(const aclTensorDesc *srcDesc, const aclDataBuffer *srcBuffer, const aclTensorDesc *dstDesc, "
    "aclDataBuffer *dstBuffer, uint8_t truncate, aclrtStream stream)",
    _cast,
)
OP.code("infer_shape", "sLLiLK", _infer_shape)
OP.header.call(
    "aclopInferShape(const char *opType, int numInputs, in(numInputs) aclTensorDesc *inputDesc[], "
    "in(numInputs) aclDataBuffer *inputs[], int numOutputs, in(numOutputs) aclTensorDesc *outputDesc[], "
    "aclopAttr *attr)",
    _infer_shape,
    before=lambda op_type, descs, buffers, outputs, attrs: (op_type, descs, buffers, len(outputs), outputs, attrs),
)

headers.COMPILER.call(
    "aclopCompile(const char *opType, int numInputs, in(numInputs) const aclTensorDesc *const inputDesc[], "
    f"int numOutputs, in(numOutputs) const aclTensorDesc *const outputDesc[], const aclopAttr *attr, {_COMPILING})",
    _compile,
    "create",
)
for _name, _operands in (("aclopCompileAndExecute", _CONSTANT_OPERANDS), ("aclopCompileAndExecuteV2", _OPERANDS)):
    headers.COMPILER.call(
        f"{_name}({_operands}, {_COMPILING}, aclrtStream stream)", _compile_and_execute, is_launch=True
    )
headers.COMPILER.call("aclSetCompileopt(aclCompileOpt opt, const char *value)", lambda *_: None, "local")
headers.COMPILER.call("aclopSetCompileFlag(aclOpCompileFlag flag)", lambda *_: None, "local")
