"""`transfer_to_npu`: what a script asks of CUDA goes to the npu."""

import re
import sys
from collections.abc import Callable
from functools import cache, partial, partialmethod, wraps
from typing import Any

import torch
import torch.distributed as dist

from npudbg.frontends.pytorch.devices import index_of
from npudbg.frontends.pytorch.session import DEVICE_TYPES
from npudbg.frontends.pytorch.wrapping import replace_factory, replace_method, stand_in_class
from npudbg.kernels.pytorch import private

_LEFT_ALONE = ("_is_in_bad_fork", "_lazy_init", "_lazy_call", "_initialized", "_utils", "_get_device_index")
"""PyTorch's own code for CUDA needs these as they are."""
_MORE_FACTORIES = (
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "randint_like",
    "normal",
)
_NAMES_CUDA = re.compile(r"torch\.cuda\.\w+|(cpu:\w+,)?(cuda(:\w+)?|nccl|NCCL)(,cpu:\w+)?")
_METHODS = ("to", "new", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor", "type")


def _for_npu(value: Any) -> Any:
    """Return a CUDA device, its name, a tensor type's or a backend's as the npu's. Anything else stays."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and _NAMES_CUDA.fullmatch(value):
        return value.replace("cuda", "npu").replace("nccl", "hccl").replace("NCCL", "hccl")
    return value


def _redirected(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return original(*map(_for_npu, arguments), **{name: _for_npu(value) for name, value in keywords.items()})


def _redirect(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return _redirected(original, *arguments, **keywords)

    setattr(owner, name, call)


def _share_names(cuda: Any, npu: Any) -> None:
    """Put the npu's names in a module of CUDA's, and those of its submodules in that module's."""
    for name in npu.__all__:
        member = getattr(npu, name)
        if isinstance(member, type(sys)):
            if f"{cuda.__name__}.{name}" in sys.modules and name not in _LEFT_ALONE:
                _share_names(getattr(cuda, name), member)
        elif hasattr(cuda, name.replace("NPU", "CUDA")) and name not in _LEFT_ALONE:
            setattr(cuda, name.replace("NPU", "CUDA"), member)


def _redirect_tensors() -> None:
    for name in {*(factory.__name__ for factory in private.device_factories()), *_MORE_FACTORIES}:
        if hasattr(torch, name):
            replace_factory(name, _redirected)
    for name in _METHODS:
        replace_method(name, _redirected)
    torch.Tensor.cuda = _cuda
    torch.Tensor.is_cuda = torch.Tensor.is_npu
    private.lazy_parameters_methods.append(torch.Tensor.cuda)
    torch.UntypedStorage.cuda = torch.UntypedStorage.npu
    _redirect(torch.nn.Module, "to_empty")
    _redirect(torch.nn.Module, "to")
    _redirect(private.DeviceContext, "__init__")
    _redirect(torch.serialization, "default_restore_location")


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return tensor.to(torch.device("npu", index_of(device)), non_blocking=non_blocking, **options)


def _redirect_distributed() -> None:
    for module in (dist, dist.distributed_c10d):
        _redirect(module, "init_process_group")
        _redirect(module, "new_group")
        module.is_nccl_available = dist.is_hccl_available
    for module in (dist, dist.device_mesh):
        _redirect(module, "init_device_mesh")
    _redirect(dist.DeviceMesh, "__init__")
    _redirect(torch.nn.parallel.DistributedDataParallel, "__init__")


def _redirect_profiler(profiler: Any) -> None:
    for name in ("profile", "schedule", "tensorboard_trace_handler", "ProfilerAction", "ProfilerActivity"):
        setattr(torch.profiler, name, getattr(profiler, name))
    torch.profiler.ProfilerActivity.CUDA = profiler.ProfilerActivity.NPU


def _scaler(original: Callable[..., None], self: Any, device: str = "npu", *arguments: Any, **keywords: Any) -> None:
    original(self, _for_npu(device), *arguments, **keywords)


@cache
def stand_in_for_cuda() -> None:
    DEVICE_TYPES.add("cuda")
    _share_names(torch.cuda, torch.npu)
    for name in ("mark", "range_push", "range_pop", "range_start", "range_end"):
        setattr(torch.cuda.nvtx, name, getattr(torch.npu.mstx, name))
    _redirect_tensors()
    for name in ("Generator", "Stream", "Event"):
        original = getattr(torch, name)
        setattr(torch, name, stand_in_class(original, partial(_redirected, original)))
    _redirect(torch.autocast, "__init__")
    for name in ("is_autocast_enabled", "get_autocast_dtype", "set_default_device", "get_device_module"):
        _redirect(torch, name)
    torch.amp.GradScaler.__init__ = partialmethod(partial(_scaler, torch.amp.GradScaler.__init__))
    _redirect_distributed()
    _redirect_profiler(sys.modules["torch_npu.profiler"])
