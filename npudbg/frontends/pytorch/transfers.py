"""Making tensors on the device, and copies to, from and between devices."""

from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch import Unsupported, lineage, placeholders, storage, streams
from npudbg.frontends.pytorch.operators import Operator
from npudbg.frontends.pytorch.session import Session, current, entry, plain_entry
from npudbg.frontends.pytorch.storage import CPU, META, factories, is_dense, view_of
from npudbg.runtime.ops import copies, devices
from npudbg.runtime.ops import streams as runtime_streams
from npudbg.runtime.state.host_memory import Place, Region
from npudbg.runtime.state.process import HostThread

_COPY = torch.ops.aten.copy_.default
_copy_kernel = Operator("aten::copy_", _COPY._op, _COPY._schema)
_cast_kernel = Operator(
    "aten::_to_copy", lambda source, keywords: torch.ops.aten._to_copy.default._op(source, **dict(keywords))
)
_allow_peer = plain_entry("torch.npu.enable_peer_access", devices.set_peer_access)


def new_storage(device: Any, size_bytes: int) -> Any:
    session = current()
    number = session.index(device)
    return storage.new_storage(session, number, streams.current_handle(session, number), size_bytes)


def like(model: Tensor, device: Any) -> Tensor:
    """Return a new tensor on the device, with the type and layout of the meta tensor `model`."""
    memory = new_storage(device, model.untyped_storage().nbytes())
    return storage.over(memory, memory.device, model.dtype, model.shape, model.stride())


def _check_options(layout: Any, pin_memory: bool | None) -> None:
    if layout not in (None, torch.strided):
        raise Unsupported(f"{layout} tensors on the npu")
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")


def empty(
    size: list[int],
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
    memory_format: Any = None,
) -> Tensor:
    _check_options(layout, pin_memory)
    return like(factories.empty(size, dtype=dtype, device=META, memory_format=memory_format), device)


def empty_strided(
    size: list[int],
    stride: list[int],
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
) -> Tensor:
    _check_options(layout, pin_memory)
    return like(factories.empty_strided(size, stride, dtype=dtype, device=META), device)


def resize_storage(memory: Any, size_bytes: int) -> None:
    fresh = new_storage(memory.device, size_bytes)
    kept_bytes = min(size_bytes, memory.nbytes())
    source, target = (storage.over(one, one.device, torch.uint8, (kept_bytes,), (1,)) for one in (memory, fresh))
    copy(source, target)
    storage.exchange(memory, fresh)


def resize(tensor: Tensor, size: list[int], memory_format: Any = None) -> Tensor:
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    model = factories.empty(size, dtype=tensor.dtype, device=META, memory_format=memory_format)
    memory = tensor.untyped_storage()
    offset = tensor.storage_offset()
    if model.numel() and (needed := (offset + model.numel()) * model.itemsize) > memory.nbytes():
        resize_storage(memory, needed)
    return storage.point(tensor, memory, offset, model.shape, model.stride())


def clear(tensor: Tensor) -> Tensor:
    return storage.point(tensor, new_storage(tensor.device, 0), 0, (0,), (1,))


def _place(session: Session, tensor: Tensor) -> Place:
    if not tensor.is_cpu:
        operand = view_of(session, tensor).operand
        return Place("device", operand and operand.address)
    pointer = tensor.data_ptr()
    place = session.process.host_memory.locate(pointer)
    if place.space == "pinned":
        return place
    return Place("pageable", None, pointer, Region(pointer, tensor.nbytes, tensor))


def _move_bytes(
    session: Session, me: HostThread, source: Place, target: Place, count: int, handle: int, waits: bool
) -> None:
    lineage.origin(session, me.call.stack_id)
    copies.copy(me, target, count, source, count, copies.ANY_KIND, handle)
    if waits and "pinned" in (source.space, target.space):
        runtime_streams.synchronize(me, handle, -1)


_copy_call = entry("aten::copy_", _move_bytes, "launch")
_item_call = entry("aten::item", _move_bytes, "launch")


def _move(source: Tensor, target: Tensor, waits: bool, call: Any = _copy_call) -> None:
    """Copy the bytes between two tensors of one layout, on the current stream of the first that is on a device."""
    session = current()
    places = _place(session, source), _place(session, target)
    handle = streams.current_handle(session, (target if source.is_cpu else source).get_device())
    if session.timing_only and target.is_cpu:
        placeholders.warn(session)
        if places[1].space == "pageable":
            target.detach().zero_()
    call(session, *places, source.nbytes, handle, waits)


def _between_devices(source: Tensor, target: Tensor) -> None:
    """Copy to another device. The source's stream first waits for the target's, and the target's then waits for it."""
    session = current()
    giver = streams.current_stream(source.device)
    taker = streams.current_stream(target.device)
    if taker.device_index not in session.use(giver.device_index).share.peers:
        _allow_peer(session, taker.device_index, True)
    giver.wait_stream(taker)
    _move(source, target, waits=False)
    taker.wait_stream(giver)


def _is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _have_same_layout(source: Tensor, target: Tensor) -> bool:
    if source.dtype != target.dtype or source.shape != target.shape or not (_is_plain(source) and _is_plain(target)):
        return False
    return bool(source.stride() == target.stride() or (source.is_contiguous() and target.is_contiguous()))


def copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """Copy between any two tensors. What differs in type or layout goes through a kernel on the device."""
    _check_options(source.layout, None)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if source.shape != target.shape:
        factories.empty(source.shape, device=META).expand(target.shape)  # It raises if they do not broadcast.
    if not target.numel():
        return target
    if source.device == target.device:
        if not _have_same_layout(source, target):
            _copy_kernel(target, source)
        elif source.data_ptr() != target.data_ptr():
            _move(source, target, waits=False)
    elif _have_same_layout(source, target):
        if source.is_cpu or target.is_cpu:
            _move(source, target, waits=not non_blocking)
        else:
            _between_devices(source, target)
    elif target.is_cpu and _is_plain(target):
        staged = copy(source, like(factories.empty_like(target, device=META), source.device))
        copy(staged, target, non_blocking)
    elif target.is_cpu:
        target.copy_(copy(source, factories.empty(target.shape, dtype=target.dtype, device=CPU)))
    else:
        source = source if _is_plain(source) else source.resolve_conj().resolve_neg().contiguous()
        staged = like(factories.empty_like(source, device=META), target.device)
        _copy_kernel(target, copy(source, staged, non_blocking))
    return target


def to_copy(
    source: Tensor,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> Tensor:
    _check_options(layout, None)
    source = source.data if torch.nn.parameter.is_lazy(source) else source  # A lazy parameter hides its shape.
    device = device or source.device
    options = {"dtype": dtype, "memory_format": memory_format}
    if device == source.device and dtype not in (None, source.dtype):
        return _cast_kernel(source, tuple(options.items()))
    model = factories.empty_like(source, device=META, **options)
    if device.type == "meta":
        return model
    if device.type != "cpu":
        target = like(model, device)
    elif non_blocking or pin_memory:
        target = storage.pinned_like(current(), model)
    else:
        target = factories.empty_like(model, device=CPU)
    return copy(source, target, non_blocking)


def item(tensor: Tensor) -> Any:
    target = factories.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    if not tensor.numel():
        raise RuntimeError("a Tensor with 0 elements cannot be converted to Scalar")
    if tensor.dtype == torch.bool and current().timing_only:
        placeholders.count_branch(current())
    if _have_same_layout(tensor, target):
        _move(tensor, target, True, _item_call)
    else:
        copy(tensor, target)
    return target.flatten()[0].item()


def pin(tensor: Tensor, device: Any = None) -> Tensor:
    return storage.pinned_like(current(), tensor).copy_(tensor)
