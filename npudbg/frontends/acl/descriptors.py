"""`acl.*`: data buffers and tensor descriptions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.table import Body, Table, changing, creator, destroyer, lookup
from npudbg.frontends.native import headers
from npudbg.frontends.native.structs import read_array
from npudbg.kernels.tensors import EVERY_TYPE, FORMAT_NAMES, NUMPY_TYPES, TYPE_NAMES, Spec
from npudbg.runtime.ops import memory
from npudbg.runtime.state.process import HostThread

UNDEFINED = -1
_UNKNOWN_RANK = (-2,)
_MOST_DIMENSIONS = 128
_OTHER_SIZES = {"complex32": 4, "complex64": 8, "complex128": 16, "string": 0}


def item_bytes(dtype: int) -> int:
    name = TYPE_NAMES.get(dtype)
    if name is None:
        return 0
    return NUMPY_TYPES[name].itemsize if name in EVERY_TYPE else _OTHER_SIZES.get(name, 1)


@dataclass
class DataBuffer:
    noun = "data buffer"
    pointer: int
    size_bytes: int
    launched: bool = False


@dataclass
class TensorDesc:
    noun = "tensor description"
    dtype: int
    dims: tuple[int, ...]
    format: int
    name: str = ""
    constant: bytes | None = None
    on_host: bool = False
    origin_format: int | None = None
    origin_dims: tuple[int, ...] | None = None
    ranges: tuple[tuple[int, ...], ...] = ()
    address: int = 0
    array: Sequence[int] = ()
    """The handles of all descriptions that it came with."""
    launched: bool = False

    @property
    def is_dynamic(self) -> bool:
        return min(self.dims, default=0) < 0

    @property
    def elements(self) -> int:
        return 0 if self.is_dynamic else prod(self.dims)

    def spec(self) -> Spec | None:
        """Return the tensor's spec, or None for the description that stands for an omitted input."""
        if self.dtype == UNDEFINED:
            return None
        dtype = TYPE_NAMES.get(self.dtype, f"data type {self.dtype}")
        return Spec(dtype, self.dims, FORMAT_NAMES.get(self.format, "ND"), self.constant)


def _getter(kind: type, read: Callable[..., object]) -> Body:
    return lambda me, handle, *rest: read(lookup(me, handle, kind), *rest)


def _setter(field: str, convert: Callable[[Any], object] = lambda value: value) -> Body:
    return lambda me, handle, value: setattr(changing(me, handle, TensorDesc), field, convert(value))


def _update_buffer(me: HostThread, handle: int, pointer: int, size_bytes: int) -> None:
    buffer = changing(me, handle, DataBuffer)
    buffer.pointer = pointer
    buffer.size_bytes = size_bytes


def _dim(desc: TensorDesc, index: int) -> int:
    if index >= len(desc.dims):
        raise NpuError(Code.INVALID_PARAM, f"a tensor of {len(desc.dims)} dimensions has no dimension {index}")
    return desc.dims[index]


def _set_constant(me: HostThread, handle: int, pointer: int, size_bytes: int) -> None:
    desc = changing(me, handle, TensorDesc)
    if pointer == 0 or size_bytes == 0:
        raise NpuError(Code.INVALID_PARAM, "the constant is a null pointer or has no bytes")
    desc.constant = bytes(memory.host_access(me, me.process.locate(pointer), size_bytes, write=False))


def _ranges(pairs: object) -> tuple[tuple[int, ...], ...]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise TypeError("acl.set_tensor_shape_range args parse failed")
    return tuple(map(tuple, pairs))


def _ranges_in_c(handle: int, count: int, address: int) -> tuple[int, list[list[int]]]:
    bounds = read_array("int64_t", address, 2 * min(count, _MOST_DIMENSIONS))
    return handle, [bounds[at : at + 2] for at in range(0, len(bounds), 2)]


def _dim_range(desc: TensorDesc, index: int, _: int) -> tuple[int, ...]:
    if index >= len(desc.ranges):
        raise NpuError(Code.INVALID_PARAM, f"the description has {len(desc.ranges)} ranges, and none at {index}")
    return desc.ranges[index]


def _by_index(me: HostThread, handle: int, index: int) -> int:
    """Return a description of an array of them. One that a program created is an array of one."""
    array = lookup(me, handle, TensorDesc).array or [handle]
    return array[index] if index < len(array) else 0


def _rank(desc: TensorDesc) -> int:
    return (1 << 64) - 2 if desc.dims == _UNKNOWN_RANK else len(desc.dims)


DESCRIPTORS = table = Table("acl", headers.BASE)
table.value("create_data_buffer", "aclDataBuffer *aclCreateDataBuffer(void *data, size_t size)", creator(DataBuffer))
table.code(
    "destroy_data_buffer", "aclDestroyDataBuffer(const aclDataBuffer *dataBuffer)", destroyer(DataBuffer), "local"
)
table.code(
    "update_data_buffer",
    "aclUpdateDataBuffer(aclDataBuffer *dataBuffer, void *data, size_t size)",
    _update_buffer,
    "local",
)
table.value(
    "get_data_buffer_addr",
    "void *aclGetDataBufferAddr(const aclDataBuffer *dataBuffer)",
    _getter(DataBuffer, lambda buffer: buffer.pointer),
)
table.value(
    "get_data_buffer_size",
    "uint32_t aclGetDataBufferSize(const aclDataBuffer *dataBuffer)",
    _getter(DataBuffer, lambda buffer: buffer.size_bytes & 0xFFFFFFFF),
)
table.value(
    "get_data_buffer_size_v2",
    "size_t aclGetDataBufferSizeV2(const aclDataBuffer *dataBuffer)",
    _getter(DataBuffer, lambda buffer: buffer.size_bytes),
)

table.value(
    "create_tensor_desc",
    "aclTensorDesc *aclCreateTensorDesc(aclDataType dataType, int numDims, in(numDims) const int64_t *dims, "
    "aclFormat format)",
    creator(TensorDesc),
)
table.value("destroy_tensor_desc", "void aclDestroyTensorDesc(const aclTensorDesc *desc)", destroyer(TensorDesc), None)
table.value(
    "get_tensor_desc_size",
    "size_t aclGetTensorDescSize(const aclTensorDesc *desc)",
    _getter(TensorDesc, lambda d: d.elements * item_bytes(d.dtype)),
)
table.value(
    "get_tensor_desc_element_count",
    "size_t aclGetTensorDescElementCount(const aclTensorDesc *desc)",
    _getter(TensorDesc, lambda desc: desc.elements),
)
table.value(
    "get_tensor_desc_num_dims", "size_t aclGetTensorDescNumDims(const aclTensorDesc *desc)", _getter(TensorDesc, _rank)
)
table.value(
    "get_tensor_desc_type",
    "aclDataType aclGetTensorDescType(const aclTensorDesc *desc)",
    _getter(TensorDesc, lambda desc: desc.dtype),
    UNDEFINED,
)
table.value(
    "get_tensor_desc_format",
    "aclFormat aclGetTensorDescFormat(const aclTensorDesc *desc)",
    _getter(TensorDesc, lambda desc: desc.format),
    UNDEFINED,
)
table.value(
    "get_tensor_desc_address",
    "void *aclGetTensorDescAddress(const aclTensorDesc *desc)",
    _getter(TensorDesc, lambda desc: desc.address),
)
table.value(
    "get_tensor_desc_dim",
    "int64_t aclGetTensorDescDim(const aclTensorDesc *desc, size_t index)",
    _getter(TensorDesc, _dim),
    -1,
)
table.values(
    "get_tensor_desc_dim_v2",
    "aclGetTensorDescDimV2(const aclTensorDesc *desc, size_t index, out int64_t *dimSize)",
    _getter(TensorDesc, _dim),
    "local",
)
table.value(
    "get_tensor_desc_name",
    "const char *aclGetTensorDescName(const aclTensorDesc *desc)",
    _getter(TensorDesc, lambda desc: desc.name),
    "",
)
table.value(
    "get_tensor_desc_by_index", "aclTensorDesc *aclGetTensorDescByIndex(aclTensorDesc *desc, size_t index)", _by_index
)
table.value(
    "set_tensor_desc_name", "void aclSetTensorDescName(aclTensorDesc *desc, const char *name)", _setter("name"), None
)
table.code(
    "set_tensor_const",
    "aclSetTensorConst(aclTensorDesc *desc, void *dataBuffer, size_t length)",
    _set_constant,
    "local",
)
table.code("set_tensor_format", "aclSetTensorFormat(aclTensorDesc *desc, aclFormat format)", _setter("format"), "local")
table.code(
    "set_tensor_origin_format",
    "aclSetTensorOriginFormat(aclTensorDesc *desc, aclFormat format)",
    _setter("origin_format"),
    "local",
)
table.code(
    "set_tensor_shape",
    "aclSetTensorShape(aclTensorDesc *desc, int numDims, in(numDims) const int64_t *dims)",
    _setter("dims"),
    "local",
)
table.code(
    "set_tensor_origin_shape",
    "aclSetTensorOriginShape(aclTensorDesc *desc, int numDims, in(numDims) const int64_t *dims)",
    _setter("origin_dims"),
    "local",
)
table.code("set_tensor_shape_range", "KO", _setter("ranges", _ranges), "local")
table.header.call(
    "aclSetTensorShapeRange(aclTensorDesc *desc, size_t dimsCount, int64_t dimsRange[][2])",
    _setter("ranges", _ranges),
    "local",
    before=_ranges_in_c,
)
table.header.call(
    "aclGetTensorDescDimRange(const aclTensorDesc *desc, size_t index, size_t room, out(room) int64_t *dimRange)",
    _getter(TensorDesc, _dim_range),
    "local",
)
table.header.call("aclSetTensorStorageFormat(aclTensorDesc *desc, aclFormat format)", _setter("format"), "local")
table.code(
    "set_tensor_place_ment",
    "aclSetTensorPlaceMent(aclTensorDesc *desc, aclMemType memType)",
    _setter("on_host", bool),
    "local",
)
