"""Tensors whose storage is simulated memory, and the CPU tensors that look at the same bytes."""

import ctypes
import weakref
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch

from npudbg._core.calls import active_gate
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.pytorch import Unsupported
from npudbg.frontends.pytorch.session import OutOfMemory, Session, entry
from npudbg.kernels.effects import Operand
from npudbg.kernels.tensors import STORED_TYPES, Spec
from npudbg.runtime.ops import copies, memory
from npudbg.runtime.state.host_memory import Place, Region
from npudbg.runtime.state.process import HostThread

Shape = tuple[int, ...]
CPU = torch.device("cpu")
META = torch.device("meta")
factories = torch._C._VariableFunctions
"""The functions such as `empty` as PyTorch has them, before `patches` wraps them."""

_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_storage_at = torch._C._construct_storage_from_data_pointer
_DLPACK_DEVICE_OFFSET = 8
_DLPACK_EXTENSION = 12
_MOST_VIEWS = 50_000
_H2D = 1


class Block(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a storage, with its place. `keeps` holds its bytes, also after their simulation has ended."""

    __slots__ = ("keeps", "key", "place", "session")
    keeps: object
    key: int
    place: Place | None
    session: Session


class View(NamedTuple):
    """An npu tensor as a task and as the CPU see it. One with no elements has no operand."""

    operand: Operand | None
    host: torch.Tensor
    device: int


_blocks: dict[int, Block] = {}


def _dropped(block: Block, blocks: dict[int, Block] = _blocks, active: Any = active_gate) -> None:
    """Note that a storage has died. The defaults are there because at exit the module's names may be gone."""
    blocks.pop(block.key, None)
    session = block.session
    if block.place and active() is session.gate:
        session.dropped.append((block.place, session.gate.stacks.capture()))


def _watched(session: Session, storage: Any, place: Place | None, keeps: object) -> Any:
    block = _blocks[storage._cdata] = Block(storage, _dropped)
    block.key = storage._cdata
    block.session = session
    block.place = place
    block.keeps = keeps
    return storage


@cache
def npu(number: int) -> torch.device:
    return torch.device("npu", number)


@cache
def _prototype(device: torch.device, dtype: torch.dtype, for_inference: bool = False) -> torch.Tensor:
    """Return an empty tensor that others of this device and type are made from.

    A tensor keeps the device that it is made with, and only DLPack lets Python choose the device's number.
    """
    with torch.inference_mode(for_inference), torch._C.DisableTorchFunction():
        if device.type == "cpu":
            return factories.empty(0, dtype=dtype, device=CPU)
        if device.index == 0:
            return torch._C._acc.create_empty_tensor((0,), dtype)
        capsule = torch.utils.dlpack.to_dlpack(factories.empty(1, dtype=dtype, device=CPU))
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        described = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(described + _DLPACK_DEVICE_OFFSET)[:] = [_DLPACK_EXTENSION, device.index]
        return torch._C._from_dlpack(capsule)


def point(tensor: torch.Tensor, storage: Any, offset: int, shape: Shape, strides: Shape) -> torch.Tensor:
    """Make a tensor a view of a storage, with no operator being dispatched."""
    _set(_ON_CPU, tensor, storage, offset, shape, strides)
    return tensor


def over(storage: Any, device: torch.device, dtype: torch.dtype, shape: Shape, strides: Shape) -> torch.Tensor:
    """Return a new tensor over a storage."""
    return point(_prototype(device, dtype, torch.is_inference_mode_enabled()).data, storage, 0, shape, strides)


def extent(shape: Shape, strides: Shape) -> int:
    """Return the distance in elements from a view's first to just past its last."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1 if all(shape) else 0


def is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_contiguous() or torch._prims_common.is_non_overlapping_and_dense_or_false(tensor))


def allocate(session: Session, me: HostThread, number: int, stream_handle: int, size_bytes: int) -> Any:
    """Return a new storage. The thread must be inside a recorded call, on that device."""
    account = session.accounts[number]
    place = None
    device_memory = account.device.memory
    if size_bytes:
        try:
            place = Place("device", memory.allocate_cached(me, size_bytes, stream_handle))
        except NpuError as error:
            if error.code != Code.MEMORY_ALLOCATION:
                raise
            raise OutOfMemory(error.message, account.out_of_memory(size_bytes)) from None
    address = place.address if place else None
    pointer = device_memory.pointer_to(address or device_memory.base, size_bytes or 1)
    return _watched(session, _storage_at(pointer, npu(number), size_bytes), place, device_memory)


new_storage = entry("aten::empty", allocate, "local")


def _allocate_pinned(session: Session, me: HostThread, size_bytes: int) -> Any:
    place = memory.allocate_pinned_cached(me, size_bytes)
    return _watched(session, _storage_at(place.pointer, CPU, size_bytes), place, place.region)


_new_pinned = entry("aten::pin_memory", _allocate_pinned, "local")


def pinned_like(session: Session, model: torch.Tensor) -> torch.Tensor:
    model = factories.empty_like(model, device=META)
    session.use(session.thread.device)
    storage = _new_pinned(session, max(model.untyped_storage().nbytes(), 1))
    return over(storage, CPU, model.dtype, model.shape, model.stride())


def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return tensor.untyped_storage()._cdata in _blocks


def block_of(storage: Any) -> Block:
    if storage._cdata not in _blocks:
        raise Unsupported("npu tensors over memory that PyTorch did not allocate")
    return _blocks[storage._cdata]


def exchange(storage: Any, other: Any) -> None:
    """Swap the memory of two storages, so that every view of one sees what the other held."""
    one, two = block_of(storage), block_of(other)
    # PyTorch swaps storages of different sizes only if one is empty, so the swap goes through an empty one.
    spare = _storage_at(storage.data_ptr(), storage.device, 0)
    for first, second in ((storage, spare), (storage, other), (other, spare)):
        first._swap_data_ptr_(second)
    one.session, two.session = two.session, one.session
    one.place, two.place = two.place, one.place
    one.keeps, two.keeps = two.keeps, one.keeps


def _move_in(session: Session, me: HostThread, storage: Any, number: int) -> None:
    size_bytes = storage.nbytes()
    pointer = storage.data_ptr()
    fresh = allocate(session, me, number, 0, size_bytes)
    if target := block_of(fresh).place:
        source = Place("pageable", None, pointer, Region(pointer, size_bytes, storage))
        copies.copy(me, target, size_bytes, source, size_bytes, _H2D, 0)
    exchange(storage, fresh)


_adopt = entry("torch.npu.adopt", _move_in)


def adopt(session: Session, storage: Any) -> Block:
    """Return a storage's block. A storage that has outlived its simulation, as a fixture may, is uploaded again."""
    if block_of(storage).session is not session:
        number = session.index(storage.device)
        session.use(number)
        _adopt(session, storage, number)
    return block_of(storage)


def _operand(address: int, dtype: torch.dtype, shape: Shape, strides: Shape, in_order: bool) -> Operand:
    """Describe a tensor as a task's operand. A complex number counts as two floats."""
    steps = tuple(stride * dtype.itemsize for stride in strides)
    if dtype.is_complex:
        dtype = dtype.to_real()
        shape = (*shape, 2)
        steps = (*steps, dtype.itemsize)
    name = str(dtype).removeprefix("torch.")
    if name not in STORED_TYPES:
        raise Unsupported(f"{dtype} on the npu")
    return Operand(Spec(name, shape), "device", address, None, None if in_order else steps)


@cache
def _without_data(dtype: torch.dtype, shape: Shape, strides: Shape) -> torch.Tensor:
    with torch.inference_mode(False):
        return factories.empty_strided(shape, strides, dtype=dtype, device=META)


def view_of(session: Session, tensor: torch.Tensor) -> View:
    """Return an npu tensor as a task's operand, and as a CPU tensor over the same bytes."""
    key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    pointer, dtype, shape, strides, offset = key
    view: View | None = session.views.get(key)
    if view is None:
        number = tensor.get_device()
        shape = tuple(shape)
        operand = None
        if number < 0 or tensor.device.type != "npu":
            raise mixed_devices(npu(session.thread.device), tensor.device)
        account = session.accounts.get(number)
        if prod(shape):
            address = account.device.memory.address_of(pointer) if account else None
            if address is None:
                adopt(session, tensor.untyped_storage())
                return view_of(session, tensor)
            size_bytes = extent(shape, strides) * dtype.itemsize
            if offset * dtype.itemsize + size_bytes > tensor.untyped_storage().nbytes():
                raise RuntimeError(f"A tensor of shape {list(shape)} reaches past its storage, which was shrunk")
            operand = _operand(address, dtype, shape, strides, tensor.is_contiguous())
        if session.timing_only:
            host = _without_data(dtype, shape, strides)
        else:
            whole = tensor.untyped_storage()
            bounds = whole.data_ptr(), whole.nbytes()  # Views of one storage share one here, so overlaps are refused.
            shared = session.views.setdefault(bounds, _storage_at(bounds[0], CPU, bounds[1]))
            host = point(_prototype(CPU, dtype).data, shared, offset, shape, strides)
        view = View(operand, host, number)
        if operand:
            if len(session.views) >= _MOST_VIEWS:
                session.views.clear()
            session.views[key] = view
    if dtype.is_complex and tensor.is_conj():
        view = view._replace(host=view.host.data)
        torch._C._set_conj(view.host, True)
    if tensor.is_neg():
        view = view._replace(host=view.host.data)
        torch._C._set_neg(view.host, True)
    return view


def mixed_devices(one: object, other: object) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {one} and {other}!"
    )
