"""Replaces the parts of PyTorch that go past its dispatcher, to what a device written in Python cannot supply."""

from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any, NoReturn

import torch
import torch.distributed
import torch.jit._builtins
import torch.utils._device

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch import (
    Unsupported,
    autocast,
    devices,
    generic,
    layouts,
    lineage,
    memory,
    randomness,
    ranges,
    streams,
    transfers,
)
from npudbg.frontends.pytorch.session import DEVICE_TYPES, current
from npudbg.runtime.state.work import SCALER

_MORE_FACTORIES = (
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "randint_like",
    "normal",
    "clone",
)
_ACCELERATOR = {
    "device_count": devices.device_count,
    "current_device_index": devices.current_device,
    "set_device_index": devices.set_device,
    "device_index": devices.device,
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "get_memory_info": memory.mem_get_info,
}


def numbered(device: Any) -> Any:
    """Give a bare "npu" the current device's number. PyTorch would take it for device 0."""
    if isinstance(device, str | torch.device) and str(device).partition(":")[0] in DEVICE_TYPES:
        return torch.device("npu", current().index(device))
    return device


def _make(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a factory such as `torch.zeros`, with its device numbered and its result pinned if that is asked for."""
    if "device" in keywords:
        keywords["device"] = numbered(keywords["device"])
    if "memory_format" in keywords:
        layouts.check_factory(original.__name__, arguments, keywords)
    if not keywords.get("pin_memory"):
        return original(*arguments, **keywords)
    needs_grad = keywords.pop("requires_grad", False)
    return original(*arguments, **keywords | {"pin_memory": False}).pin_memory().requires_grad_(needs_grad)


class _Factory(partial[Any]):
    """A wrapped factory. It equals the function that it wraps, since `__torch_function__` is given that one."""

    __name__: str

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.args[0]

    def __hash__(self) -> int:
        return hash(self.args[0])

    def __reduce__(self) -> str:
        return self.__name__

    def __get__(self, *_: object) -> "_Factory":
        return self


def _on_own_device(original: Callable[..., Any], takes_device: bool) -> Callable[..., Any]:
    """Wrap a method such as `new_zeros`, which would make its result on device 0."""

    @wraps(original)
    def method(self: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if self.device.type == "npu" and keywords.get("device") is None:
            if not takes_device:
                return original(self, *arguments, **keywords).to(self.device)
            keywords["device"] = self.device
        return _make(original, self, *arguments, **keywords)

    return method


def _patch_factories() -> None:
    torch.jit._builtins._get_builtin_table()
    for name in {*(one.__name__ for one in torch.utils._device._device_constructors()), *_MORE_FACTORIES}:
        if original := getattr(torch, name, None):
            factory = update_wrapper(_Factory(_make, original), original)
            setattr(torch, name, factory)
            torch.jit._builtins._register_builtin(factory, f"aten::{name}")
    for name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new"):
        setattr(torch.Tensor, name, _on_own_device(getattr(torch.Tensor, name), name != "new"))
    scope = torch.utils._device.DeviceContext
    start = scope.__init__
    scope.__init__ = lambda self, device: start(self, numbered(device))
    to = torch.Tensor.to

    @wraps(to)
    def moved(self: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if "device" in keywords:
            keywords["device"] = numbered(keywords["device"])
        return layouts.refusing(to, self, *map(numbered, arguments), **keywords)

    torch.Tensor.to = moved
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.extend([moved, torch.Tensor.npu])


class _Method(_Factory):
    """A wrapped method of tensors, which also equals the one that it wraps."""

    def __get__(self, tensor: object = None, *_: object) -> Any:
        return self if tensor is None else MethodType(self, tensor)

    def __reduce__(self) -> Any:
        return getattr, (torch.Tensor, self.__name__)


def _patch_layouts() -> None:
    rules = {
        "contiguous": layouts.refusing,
        "resize_as_": layouts.refusing,
        "clone": layouts.ignoring,
        "resize_": layouts.ignoring,
    }
    for name, rule in rules.items():
        original = getattr(torch.Tensor, name)
        setattr(torch.Tensor, name, update_wrapper(_Method(rule, original), original))


def _patch_storage() -> None:
    """Replace the methods of a storage that would call the device's C++ allocator, which is null."""
    kind = torch.UntypedStorage
    base = torch._C.StorageBase

    def create(cls: Any, *arguments: Any, device: Any = None, **keywords: Any) -> Any:
        if device is None or torch.device(device).type != "npu":
            return base.__new__(cls, *arguments, **keywords, **({} if device is None else {"device": device}))
        if arguments and not isinstance(arguments[0], int):
            return kind(arguments[0]).to(device=numbered(device))
        return transfers.new_storage(device, arguments[0] if arguments else 0)

    def resize(self: Any, size: int) -> Any:
        if self.device.type != "npu":
            return base.resize_(self, size)
        transfers.resize_storage(self, size)
        return self

    kind.__new__ = staticmethod(create)
    kind.resize_ = resize
    kind.new = lambda self: kind(device=self.device) if self.device.type == "npu" else base.new(self)


def _patch_ranges() -> None:
    """Make each `record_function` a span in the trace."""
    kind = torch.autograd.profiler.record_function
    enter = kind.__enter__
    leave = kind.__exit__

    def __enter__(self: Any) -> Any:
        if active_gate() is not None:
            vars(self).setdefault("spans", []).append((current(), ranges.start_range(current(), "range", self.name)))
        return enter(self)

    def __exit__(self: Any, *error: Any) -> Any:
        if spans := vars(self).get("spans"):
            session, number = spans.pop()
            if session.gate is active_gate():
                ranges.stop_range(session, number)
        return leave(self, *error)

    kind.__enter__ = __enter__
    kind.__exit__ = __exit__


def _patch_printing() -> None:
    """Print a tensor from one download, where PyTorch would launch kernels for each element."""
    text_of = torch._tensor_str._tensor_str

    def downloaded(tensor: torch.Tensor, indent: int) -> Any:
        return text_of(tensor.cpu() if tensor.device.type == "npu" else tensor, indent)

    torch._tensor_str._tensor_str = downloaded


def _patch_scaler() -> None:
    """Tell the checks of a GradScaler, which overflows the backward pass on purpose to find its scale."""
    scale = torch.amp.GradScaler.scale

    @wraps(scale)
    def scaled(self: Any, outputs: Any) -> Any:
        if self.is_enabled() and active_gate() is not None:
            current().cluster.observer.loss_is_scaled()
        with lineage.within(SCALER):
            return scale(self, outputs)

    torch.amp.GradScaler.scale = scaled


def refusal(name: str, instead: str = "") -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Unsupported(name, instead)

    return refuse


def apply() -> None:
    _patch_factories()
    _patch_layouts()
    _patch_storage()
    generic.replace_classes()
    _patch_ranges()
    _patch_printing()
    _patch_scaler()
    lineage.follow_modules()
    autocast.follow_scopes()
    torch.Tensor.record_stream = streams.record_stream
    torch.Generator = randomness.Generator
    for name in torch.accelerator.__all__:
        if name in _ACCELERATOR:
            setattr(torch.accelerator, name, _ACCELERATOR[name])
        elif name in memory.__all__:
            setattr(torch.accelerator, name, getattr(memory, name))
    torch.backends.mha.set_fastpath_enabled(False)
    instead = "Run one rank, or write the collectives with npudbg.hccl."
    torch.distributed.init_process_group = refusal("torch.distributed", instead)
    torch.distributed.is_hccl_available = lambda: False
    torch.nn.DataParallel.__init__ = refusal("torch.nn.DataParallel", instead)
