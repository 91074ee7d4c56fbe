"""Puts `torch_npu` and `torch.npu` together."""

import dis
import os
import sys
from functools import cache, partial
from types import FrameType, ModuleType
from typing import Any

import torch

from npudbg.diagnosis import trailers
from npudbg.frontends.pytorch import (
    Unsupported,
    amp,
    casts,
    compiling,
    devices,
    dispatch,
    dormant,
    events,
    extensions,
    forks,
    fused,
    graphed_callables,
    graphs,
    memory,
    npu_formats,
    optimizers,
    patches,
    profiler,
    randomness,
    ranges,
    sharing,
    streams,
    switches,
    sync_debugging,
)
from npudbg.frontends.pytorch.distributed import backend, fused_collectives
from npudbg.kernels.pytorch import private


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
        instead = "docs/fused-operators.md lists those that it has."
        if _is_unguarded_import(sys._getframe(1)):
            return patches.refusal(f"torch_npu.{name}", instead)
    raise _Missing(f"{module}.{name}", instead)


def _filled(module: ModuleType, members: dict[str, Any]) -> ModuleType:
    vars(module).update(members, __all__=list(members), __getattr__=partial(_missing, module.__name__))
    return module


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    """Make a module that can be imported. What lies in `torch.npu` also lies in `torch_npu.npu`."""
    module = _filled(ModuleType(name), members)
    sys.modules[name] = sys.modules[name.replace("torch.npu.", "torch_npu.npu.")] = module
    return module


def _picked(source: ModuleType, names: Any = None) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names or source.__all__}


def _members() -> dict[str, Any]:
    """Return what `torch.npu` has."""
    submodules = {
        "memory": _picked(memory),
        "random": _picked(randomness),
        "streams": _picked(streams) | _picked(events),
        "graphs": _picked(graphs) | _picked(graphed_callables),
        "utils": _picked(devices) | _picked(streams) | _picked(events) | _picked(sharing, ["ipc_collect"]),
    }
    members = _picked(switches) | _picked(sync_debugging) | amp.SWITCHES | casts.legacy_types()
    for name, of_submodule in submodules.items():
        members |= of_submodule
        members[name] = _module(f"torch.npu.{name}", of_submodule)
    members["amp"] = _module("torch.npu.amp", _picked(amp))
    for name in ("autocast_mode", "grad_scaler"):
        setattr(members["amp"], name, _module(f"torch.npu.amp.{name}", _picked(amp)))
    members["_utils"] = _module("torch.npu._utils", _picked(devices, ["_get_device_index"]))
    _module("torch.npu.mstx", {"mstx": ranges.mstx})
    return members | {
        "mstx": ranges.mstx,
        "OutOfMemoryError": torch.OutOfMemoryError,
        "_initialized": True,
        "native_device": "npu",
    }


@cache
def _device_module() -> ModuleType:
    module = _filled(dormant.register(), _members())
    dispatch.register()
    patches.apply()
    casts.narrow_casts_to_float64()
    compiling.run_eagerly()
    sharing.register()
    backend.prepare()
    trailers.current_device = devices.known_device
    forks.watch(lambda: devices.device_count() if devices.is_initialized() else 0)
    return module


def fill(module: ModuleType) -> None:
    # A card's shell has sourced set_env.sh, and libraries such as DeepSpeed read this variable without a default.
    os.environ.setdefault("ASCEND_HOME_PATH", module.__path__[0])
    members = vars(module)
    members["npu"] = sys.modules["torch_npu.npu"] = _device_module()
    members["optim"] = _module("torch_npu.optim", _picked(optimizers))
    members["profiler"] = _module("torch_npu.profiler", _picked(profiler))
    members["profiler"].profiler = _module("torch_npu.profiler.profiler", _picked(profiler))
    members["utils"] = _module("torch_npu.utils", {})
    rebuilders = _module("torch_npu.multiprocessing.reductions", _picked(sharing, ["rebuild_npu_tensor"]))
    members["multiprocessing"] = _module("torch_npu.multiprocessing", {"reductions": rebuilders})
    members["utils"].cpp_extension = _module("torch_npu.utils.cpp_extension", _picked(extensions))
    c10d = _module("torch_npu._C._distributed_c10d", backend.C10D_MEMBERS)
    members["_C"] = _module(
        "torch_npu._C", {"_distributed_c10d": c10d, "_storage_Use_Count": private.storage_use_count}
    )
    members["distributed"] = _module("torch_npu.distributed", _picked(torch.distributed, ["is_hccl_available"]))
    members |= fused.members() | fused_collectives.members() | npu_formats.members()
    members["__version__"] = torch.__version__.partition("+")[0]
    members["__getattr__"] = partial(_missing, "torch_npu")
