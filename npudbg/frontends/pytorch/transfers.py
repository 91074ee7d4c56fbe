"""Copies to, from and between devices."""

from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch import Unsupported, lineage, placeholders, streams
from npudbg.frontends.pytorch.extension import extension
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.frontends.pytorch.sync_debugging import note_sync
from npudbg.kernels.pytorch import private
from npudbg.runtime.host.entries import pinned_place
from npudbg.runtime.ops import copies, devices
from npudbg.runtime.ops import streams as runtime_streams
from npudbg.runtime.state.host_memory import Place, Region
from npudbg.runtime.state.process import HostThread

CPU = torch.device("cpu")
META = torch.device("meta")
factories = private.factories
_allow_peer = plain_entry("torch.npu.enable_peer_access", devices.set_peer_access)

# aten's own `copy_` and `_to_copy` lead here. These twins have no kernel, so they reach the device's fallback.
_twins = torch.library.Library("npudbg", "FRAGMENT")
_twins.define("copy_(Tensor(a!) self, Tensor src) -> Tensor(a!)")
_twins.define("_to_copy(Tensor self, *, ScalarType? dtype=None, MemoryFormat? memory_format=None) -> Tensor")
for _key in ("Conjugate", "Negative", "AutogradPrivateUse1", "ADInplaceOrView"):
    _twins.impl("copy_", torch.library.fallthrough_kernel, _key)
_copy_kernel = torch.ops.npudbg.copy_.default
_cast_kernel = torch.ops.npudbg._to_copy.default


def _check_layout(layout: Any) -> None:
    if layout not in (None, torch.strided):
        raise Unsupported(f"{layout} tensors on the npu")


def clear(tensor: Tensor) -> Tensor:
    return tensor.set_(torch.UntypedStorage(device=tensor.device), 0, (0,), (1,))


def _host_place(session: Session, pointer: int, size_bytes: int, owner: object) -> Place:
    pinned = pinned_place(session.process, pointer)
    return pinned or Place("pageable", None, pointer, Region(pointer, size_bytes, owner))


def _device_place(session: Session, device: int, pointer: int) -> Place | None:
    address = session.use(device).memory.address_of(pointer)
    return None if address is None else Place("device", address)


def _place(session: Session, tensor: Tensor) -> Place:
    if tensor.is_cpu:
        return _host_place(session, tensor.data_ptr(), tensor.nbytes, tensor)
    storage = tensor.untyped_storage()
    if tensor.storage_offset() * tensor.itemsize + tensor.nbytes > storage.nbytes():
        raise RuntimeError(f"A tensor of shape {list(tensor.shape)} reaches past its storage, which was shrunk")
    place = _device_place(session, tensor.get_device(), tensor.data_ptr())
    if place is None:  # It has outlived its simulation. Resizing moves it into this one.
        storage.resize_(storage.nbytes())
        return _place(session, tensor)
    return place


def _move_bytes(me: HostThread, source: Place, target: Place, count: int, handle: int, waits: bool) -> None:
    copies.copy(me, target, count, source, count, copies.ANY_KIND, handle)
    if waits and "pinned" in (source.space, target.space):
        runtime_streams.synchronize(me, handle, -1)


_copy_call = plain_entry("aten::copy_", _move_bytes, "launch")
_item_call = plain_entry("aten::item", _move_bytes, "launch")


def copy_bytes(source: int, target: int, count: int, device: int) -> None:
    """Copy the bytes of a storage into its new block. The old one may be from an earlier simulation."""
    session = current()
    origin = _device_place(session, device, source) or _host_place(session, source, count, None)
    handle = session.handle_of(device, extension.current_stream(device))
    _copy_call(session, origin, _device_place(session, device, target), count, handle, False)


def _move(source: Tensor, target: Tensor, waits: bool, call: Any = _copy_call) -> None:
    """Copy the bytes between two tensors of one layout, on the current stream of the first that is on a device."""
    if waits:
        note_sync()
    session = current()
    places = _place(session, source), _place(session, target)
    device = (target if source.is_cpu else source).get_device()
    handle = session.handle_of(device, extension.current_stream(device))
    if session.timing_only and target.is_cpu:
        placeholders.warn(session)
        if places[1].space == "pageable":
            target.detach().zero_()
    lineage.origin(session)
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
    is_dense = tensor.is_contiguous() or private.is_dense(tensor)
    return is_dense and not (tensor.is_conj() or tensor.is_neg())


def _have_same_layout(source: Tensor, target: Tensor) -> bool:
    if source.dtype != target.dtype or source.shape != target.shape or not (_is_plain(source) and _is_plain(target)):
        return False
    return bool(source.stride() == target.stride() or (source.is_contiguous() and target.is_contiguous()))


def copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """Copy between any two tensors. What differs in type or layout goes through a kernel on the device."""
    _check_layout(source.layout)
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
        staged = copy(source, factories.empty_like(target, device=source.device))
        copy(staged, target, non_blocking)
    elif target.is_cpu:
        target.copy_(copy(source, factories.empty(target.shape, dtype=target.dtype, device=CPU)))
    else:
        source = source if _is_plain(source) else source.resolve_conj().resolve_neg().contiguous()
        staged = factories.empty_like(source, device=target.device)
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
    _check_layout(layout)
    source = source.data if torch.nn.parameter.is_lazy(source) else source  # A lazy parameter hides its shape.
    device = device or source.device
    if device.type == "npu" and device.index is None:
        device = torch.device("npu", extension.current_device())
    if device == source.device and dtype not in (None, source.dtype):
        return _cast_kernel(source, dtype=dtype, memory_format=memory_format)
    is_pinned = device.type == "cpu" and bool(non_blocking or pin_memory)
    target = factories.empty_like(source, dtype=dtype, device=device, memory_format=memory_format, pin_memory=is_pinned)
    return target if target.is_meta else copy(source, target, non_blocking)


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
