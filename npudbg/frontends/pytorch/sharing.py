"""Tensors and events that `torch.multiprocessing` sends to another process, which gets the same memory."""

import os
import weakref
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from npudbg.frontends.pytorch import devices, storage, streams
from npudbg.frontends.pytorch.events import Event
from npudbg.frontends.pytorch.session import current, plain_entry
from npudbg.kernels.pytorch import private
from npudbg.runtime.services import loans

_lend = plain_entry("torch.UntypedStorage._share_npu_", loans.lend)
_borrow = plain_entry("torch.UntypedStorage._new_shared_npu", loans.borrow)
_collect = plain_entry("torch.npu.ipc_collect", loans.collect)
_lent: dict[tuple[int, int], Any] = {}
"""The storages that other processes may still use, by the id of this process and the number of the loan."""


def ipc_collect() -> None:
    """Let go of the tensors that other processes have done with."""
    if _lent and devices.is_initialized():
        for number in _collect(current()):
            _lent.pop((os.getpid(), number), None)


def _lend_storage(whole: Any) -> tuple[int, int] | None:
    """Return a handle for another process, once the current stream has written what it is to hold."""
    if not whole.nbytes():
        return None
    session = current()
    ipc_collect()
    device = whole.device.index
    streams.current_stream(device).synchronize()
    handle = os.getpid(), _lend(session, session.use(device).memory.address_of(whole.data_ptr()))
    _lent[handle] = whole
    return handle


def _borrow_storage(handle: tuple[int, int] | None, device: int, size_bytes: int) -> Any:
    if handle is None:
        return torch.UntypedStorage(0, device=f"npu:{device}")
    if handle in _lent:
        return _lent[handle]
    session = current()
    address, device = _borrow(session, handle[1])
    session.use(device)
    block = storage.block_at(session, device, address, size_bytes)
    whole = private.storage_at(block.pointer, torch.device("npu", device), size_bytes)
    weakref.finalize(whole, storage.drop, block).atexit = False
    return whole


def rebuild_npu_tensor(
    kind: type,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    _storage_kind: type,
    dtype: Any,
    device: int,
    handle: tuple[int, int] | None,
    size_bytes: int,
    _offset_bytes: int,
    requires_grad: bool,
    *_counters_and_event: object,
) -> Any:
    """Make a tensor on another process's memory. The arguments are in CUDA's order, since programs edit them."""
    import_module("torch_npu")
    whole = _borrow_storage(handle, device, size_bytes)
    tensor = torch.empty(0, dtype=dtype, device=whole.device).set_(whole, offset, shape, strides)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _knowing_npu(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(plain)
    def reduce_tensor(tensor: Any) -> Any:
        is_refused = tensor.requires_grad and not tensor.is_leaf
        if tensor.device.type != "npu" or is_refused:
            return plain(tensor)
        whole = tensor.untyped_storage()
        layout = type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset(), type(whole), tensor.dtype
        memory = whole.device.index, _lend_storage(whole), whole.nbytes(), 0
        return rebuild_npu_tensor, (*layout, *memory, tensor.requires_grad, None, 0, None, False)

    return reduce_tensor


def rebuild_npu_event(device: Any, handle: bytes) -> Any:
    import_module("torch_npu")
    return Event.from_ipc_handle(device, handle)


def _reduce_event(event: Event) -> Any:
    handle = event.ipc_handle()
    return rebuild_npu_event, (event.device.index, handle)


def register() -> None:
    reductions.reduce_tensor = _knowing_npu(reductions.reduce_tensor)
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, reductions.reduce_tensor)
    ForkingPickler.register(Event, _reduce_event)
