"""Puts `torch_npu` and `torch.npu` together."""

import dis
import sys
from functools import cache, partial
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from npudbg.frontends.pytorch import (
    Unsupported,
    backward,
    devices,
    dispatch,
    fused,
    memory,
    patches,
    randomness,
    streams,
)
from npudbg.frontends.pytorch.session import current
from npudbg.kernels.pytorch import private

_STREAMS = "Stream", "Event", "stream", "set_stream", "current_stream", "default_stream", "synchronize"
_RANDOM = "manual_seed", "manual_seed_all", "initial_seed", "get_rng_state", "set_rng_state"
_FUSED = "npu_rms_norm", "npu_swiglu", "npu_fusion_attention"


class _Missing(Unsupported, AttributeError):
    """An unsupported name. It is an AttributeError too, so that `hasattr` is false for it."""


def _is_unguarded_import(frame: FrameType) -> bool:
    """Whether the frame is running `from ... import ...`, outside any `try` or `with`."""
    offset = frame.f_lasti
    if dis.opname[frame.f_code.co_code[offset]] != "IMPORT_FROM":
        return False
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return not any(handler.start <= offset < handler.end for handler in handlers)


def _missing(module: str, name: str) -> Any:
    """Refuse a name that a stand-in module lacks, so that a program's test for it takes its other branch.

    Libraries import fused operators that they may never call. So an import of one that has no other branch succeeds,
    and the call is refused instead.
    """
    instead = ""
    if module == "torch_npu" and name.startswith("npu_"):
        instead = f"Of the fused operators it has {', '.join(_FUSED)}."
        if _is_unguarded_import(sys._getframe(1)):
            return patches.refusal(f"torch_npu.{name}", instead)
    elif module.endswith("profiler"):
        instead = "Every run is recorded: see `npudbg report`."
    raise _Missing(f"{module}.{name}", instead)


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members, __all__=list(members), __getattr__=partial(_missing, name))
    return module


def _picked(source: ModuleType, names: Any) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


class _GradScaler(torch.amp.GradScaler):  # type: ignore[misc]
    def __init__(self, *arguments: Any, dynamic: bool = True, **keywords: Any) -> None:
        super().__init__("npu", *arguments, **keywords)


class _Autocast(torch.autocast):  # type: ignore[misc]
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


@cache
def _device_module() -> ModuleType:
    amp: dict[str, Any] = {"GradScaler": _GradScaler, "autocast": _Autocast}
    amp |= {name: partial(getattr(torch.amp, name), device_type="npu") for name in ("custom_fwd", "custom_bwd")}
    members = _picked(devices, devices.__all__) | _picked(memory, memory.__all__)
    members |= _picked(streams, _STREAMS) | _picked(randomness, _RANDOM)
    members["memory"] = _module("torch.npu.memory", _picked(memory, memory.__all__))
    members["amp"] = _module("torch.npu.amp", amp)
    # Switches for precision and layout, which change nothing here.
    members |= {name: SimpleNamespace(allow_hf32=False) for name in ("matmul", "conv")}
    members["config"] = SimpleNamespace(allow_internal_format=False)
    members["_utils"] = SimpleNamespace(_get_device_index=lambda device, *_, **__: current().index(device))
    module = _module("torch.npu", members)
    private.set_up_python_backend("npu", module, device_guard=backward.Guard())
    backward.raise_again()
    dispatch.register()
    patches.apply()
    return module


def fill(module: ModuleType) -> None:
    npu = _device_module()
    vars(module).update(_picked(fused, _FUSED), npu=npu, __version__=torch.__version__.partition("+")[0])
    vars(module)["__getattr__"] = partial(_missing, "torch_npu")
    sys.modules["torch_npu.npu"] = npu
    for name in ("profiler", "optim", "utils"):  # Scripts import these whether or not they use them.
        vars(module)[name] = sys.modules[f"torch_npu.{name}"] = _module(f"torch_npu.{name}", {})
    for name in _FUSED:
        setattr(torch.ops.npu, name, getattr(fused, name))
    for owner in ("torch", "torch_npu"):
        sys.modules.update({f"{owner}.npu.{name}": getattr(npu, name) for name in ("memory", "amp")})
