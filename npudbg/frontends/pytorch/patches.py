"""Wraps the parts of PyTorch's Python whose behaviour a card changes, or that a trace should show."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch import Unsupported, autocast, layouts, lineage, memory, ranges
from npudbg.frontends.pytorch.session import current
from npudbg.frontends.pytorch.wrapping import replace_factory, replace_method
from npudbg.kernels.pytorch import private
from npudbg.runtime.state.work import SCALER

_LIKE_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")


def _patch_layouts() -> None:
    for name in ("empty", "clone", *(f"{name}_like" for name in _LIKE_FACTORIES)):
        replace_factory(name, layouts.ignoring)
    for name in ("to", "contiguous", "resize_as_"):
        replace_method(name, layouts.refusing)
    for name in ("clone", "resize_"):
        replace_method(name, layouts.ignoring)
    private.lazy_parameters_methods.append(torch.Tensor.npu)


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
    text_of = private.tensor_text

    def downloaded(tensor: torch.Tensor, indent: int) -> Any:
        return text_of(tensor.cpu() if tensor.device.type == "npu" else tensor, indent)

    setattr(private.printing, text_of.__name__, downloaded)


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
    _patch_layouts()
    _patch_ranges()
    _patch_printing()
    _patch_scaler()
    lineage.follow_modules()
    autocast.follow_scopes()
    for name in set(torch.accelerator.__all__) & set(memory.__all__):
        setattr(torch.accelerator, name, getattr(memory, name))
    torch.accelerator.get_memory_info = memory.mem_get_info
    for name in torch.accelerator.memory.__all__:
        setattr(torch.accelerator.memory, name, getattr(torch.accelerator, name))
    torch.backends.mha.set_fastpath_enabled(False)
    instead = "Use DistributedDataParallel under torchrun."
    torch.nn.DataParallel.__init__ = refusal("torch.nn.DataParallel", instead)
