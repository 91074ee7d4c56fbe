"""aclnn's objects on the host: tensors, scalars, arrays, and lists of tensors and scalars."""

import ctypes
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from npudbg.diagnosis.codes import AclnnCode
from npudbg.errors import NpuError
from npudbg.frontends.acl.table import forget_launches
from npudbg.frontends.native.aclnn.headers import META
from npudbg.kernels.aclnn.promotion import Number
from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES, TYPE_NAMES, Shape, contiguous, widened
from npudbg.runtime.state.handles import Handles
from npudbg.runtime.state.process import HostThread

T = TypeVar("T")
_REMEMBERED = 4096
_MOST_DIMENSIONS = 64
_dense_strides = lru_cache(1024)(contiguous)


class View(NamedTuple):
    """How a tensor's elements lie. The strides count elements."""

    shape: Shape
    dtype: int
    strides: Shape
    format: int


@dataclass(eq=False)
class Tensor:
    noun = "aclTensor"
    view: View
    offset: int
    """How many elements lie between `address` and the first of the view."""
    storage_shape: Shape
    address: int


@dataclass(frozen=True)
class Scalar:
    """A number and its type's name. The number is None if npudbg has no such type."""

    noun = "aclScalar"
    value: Number | None
    dtype: str


class IntArray(tuple[int, ...]):
    noun = "aclIntArray"


class FloatArray(tuple[float, ...]):
    noun = "aclFloatArray"


class BoolArray(tuple[bool, ...]):
    noun = "aclBoolArray"


class TensorList(tuple[int, ...]):
    """The handles of the tensors, which the list owns."""

    noun = "aclTensorList"
    member = Tensor


class ScalarList(tuple[int, ...]):
    noun = "aclScalarList"
    member = Scalar


class Objects:
    """The objects of one process."""

    def __init__(self) -> None:
        self.handles = Handles(0x7C00_0000_0000)
        self.changes = 0
        self.endings: dict[int, tuple[int, str]] = {}
        """For the handles that have died last, the stack at which each did, and how."""
        self.prepared: dict[tuple[object, ...], Any] = {}
        """What a first phase made of these very handles. That holds until one of them dies or changes."""

    def end(self, me: HostThread, handle: int, how: str) -> None:
        if len(self.endings) >= 2 * _REMEMBERED:
            self.endings = dict(list(self.endings.items())[_REMEMBERED:])
        self.endings[handle] = me.call.stack_id, how

    def refuse_if_dead(self, me: HostThread, handle: int, noun: str, is_destroying: bool = False) -> None:
        if ending := self.endings.get(handle):
            me.cluster.observer.dead_object_used(me, noun, *ending, is_destroying)
            raise NpuError(AclnnCode.PARAM_INVALID, f"the {noun} has been {ending[1]}")

    def get(self, me: HostThread, handle: int, kind: type[T], is_destroying: bool = False) -> T:
        noun = getattr(kind, "noun")  # noqa: B009
        if not handle:
            raise NpuError(AclnnCode.PARAM_NULLPTR, f"the {noun} is null")
        self.refuse_if_dead(me, handle, noun, is_destroying)
        return self.handles.get(handle, kind, AclnnCode.PARAM_INVALID)

    def changed(self) -> None:
        """Forget all that was worked out from a tensor's view or address."""
        self.changes += 1
        self.prepared.clear()
        forget_launches()


def objects_of(me: HostThread) -> Objects:
    return me.process.part(Objects)


def lookup(me: HostThread, handle: int, kind: type[T]) -> T:
    return objects_of(me).get(me, handle, kind)


def _add(me: HostThread, thing: object) -> int:
    return objects_of(me).handles.add(thing)


def _tensor(
    shape: Shape, dtype: int, strides: Shape | None, offset: int, layout: int, storage: Shape, address: int
) -> Tensor:
    if strides is None:
        strides = _dense_strides(shape) if len(shape) <= _MOST_DIMENSIONS else ()
    return Tensor(View(shape, dtype, strides, layout), offset, storage, address)


def _refill(me: HostThread, handle: int, *arguments: Any) -> None:
    vars(lookup(me, handle, Tensor)).update(vars(_tensor(*arguments)))
    objects_of(me).changed()


def _set_address(me: HostThread, handle: int, address: int) -> None:
    tensor = lookup(me, handle, Tensor)
    if tensor.address != address:
        tensor.address = address
        objects_of(me).changed()


@lru_cache(1024)
def _scalar_in(data: bytes, dtype: str) -> Scalar:
    return Scalar(widened(np.frombuffer(data, NUMPY_TYPES[dtype])).item(), dtype)


def _read_scalar(pointer: int, type_number: int) -> tuple[Scalar | None]:
    dtype = TYPE_NAMES.get(type_number, str(type_number))
    if not pointer or dtype not in EVERY_TYPE:
        return (Scalar(None, dtype) if pointer else None,)
    return (_scalar_in(ctypes.string_at(pointer, NUMPY_TYPES[dtype].itemsize), dtype),)


def _create_scalar(me: HostThread, scalar: Scalar | None) -> int:
    if scalar is None:
        raise NpuError(AclnnCode.PARAM_NULLPTR, "aclCreateScalar: value is a null pointer")
    return _add(me, scalar)


def _destroy(kind: type, me: HostThread, handle: int, how: str = "destroyed") -> None:
    """Destroy an object, and the members of a list. All that can be destroyed is, before any failure is raised."""
    if not handle:
        return
    objects = objects_of(me)
    thing: Any = objects.get(me, handle, kind, is_destroying=True)
    objects.handles.remove(handle)
    objects.end(me, handle, how)
    objects.prepared.clear()
    failures = []
    for member in thing if hasattr(kind, "member") else ():
        try:
            _destroy(thing.member, me, member, "destroyed with its list")
        except NpuError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def _sizes(field: str, me: HostThread, handle: int, array_pointer: int, count_pointer: int) -> Shape:
    tensor = lookup(me, handle, Tensor)
    if not (array_pointer and count_pointer):
        raise NpuError(AclnnCode.PARAM_NULLPTR, "the place for the result is a null pointer")
    return tuple(tensor.storage_shape if field == "storage" else getattr(tensor.view, field))


@cache
def _new_array() -> Any:
    """Return C++'s `new[]`, or `malloc` in a program that has none."""
    process = ctypes.CDLL(None)
    function = process["_Znam" if hasattr(process, "_Znam") else "malloc"]
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_size_t]
    return function


def _with_places(handle: int, array_pointer: int, count_pointer: int) -> tuple[int, int, int]:
    if not (array_pointer and count_pointer):
        raise NpuError(AclnnCode.PARAM_NULLPTR, "the place for the values or for their count is a null pointer")
    return handle, array_pointer, count_pointer


def _hand_over(sizes: Shape, _: int, array_pointer: int, count_pointer: int) -> None:
    """Give the program an array of its own, which it deletes."""
    values = (ctypes.c_int64 * len(sizes))(*sizes)
    address = _new_array()(ctypes.sizeof(values))
    ctypes.memmove(address, values, ctypes.sizeof(values))
    ctypes.c_void_p.from_address(array_pointer).value = address
    ctypes.c_uint64.from_address(count_pointer).value = len(sizes)


def _declare_tensors() -> None:
    described = (
        "in(viewDimsNum) const int64_t *viewDims, uint64_t viewDimsNum, aclDataType dataType, "
        "optional in(viewDimsNum) const int64_t *stride, int64_t offset, aclFormat format, "
        "in(storageDimsNum) const int64_t *storageDims, uint64_t storageDimsNum, void *tensorData"
    )
    META.call(f"aclTensor *aclCreateTensor({described})", lambda me, *given: _add(me, _tensor(*given)), "local")
    META.call(f"aclInitTensor(aclTensor *tensor, {described})", _refill, "local")
    META.call("aclSetRawTensorAddr(aclTensor *tensor, void *addr)", _set_address, "local")
    for name, field in (("ViewShape", "shape"), ("StorageShape", "storage"), ("ViewStrides", "strides")):
        prototype = f"aclGet{name}(const aclTensor *tensor, int64_t **values, uint64_t *count)"
        META.call(prototype, partial(_sizes, field), "local", before=_with_places, after=_hand_over)
    getters = {
        "ViewOffset(const aclTensor *tensor, out int64_t *offset)": lambda tensor: tensor.offset,
        "Format(const aclTensor *tensor, out aclFormat *format)": lambda tensor: tensor.view.format,
        "DataType(const aclTensor *tensor, out aclDataType *dataType)": lambda tensor: tensor.view.dtype,
        "RawTensorAddr(const aclTensor *tensor, out void **addr)": lambda tensor: tensor.address,
    }
    for prototype, getter in getters.items():
        META.call(f"aclGet{prototype}", lambda me, handle, get=getter: get(lookup(me, handle, Tensor)), "local")


def _declare_sequences() -> None:
    items: dict[Any, str] = {
        IntArray: "const int64_t",
        FloatArray: "const float",
        BoolArray: "const bool",
        TensorList: "const aclTensor *const",
        ScalarList: "const aclScalar *const",
    }
    for kind, item in items.items():
        name = kind.noun.removeprefix("acl")
        META.call(
            f"{kind.noun} *aclCreate{name}(in(size) {item} *value, uint64_t size)",
            lambda me, values, kind=kind: _add(me, kind(values)),
            "local",
        )
        META.call(
            f"aclGet{name}Size(const {kind.noun} *object, out uint64_t *size)",
            lambda me, handle, kind=kind: len(lookup(me, handle, kind)),
            "local",
        )
    kinds: tuple[Any, ...] = Tensor, Scalar, *items
    for kind in kinds:
        prototype = f"aclDestroy{kind.noun.removeprefix('acl')}(const {kind.noun} *object)"
        META.call(prototype, partial(_destroy, kind), "local")


_declare_tensors()
_declare_sequences()
META.call("aclScalar *aclCreateScalar(void *value, aclDataType dataType)", _create_scalar, "local", before=_read_scalar)
