"""The `npu` device as `import torch` leaves it: known by name, with nothing loaded until it is first used.

PyTorch calls `torch.npu._lazy_init` before most uses of a device. The few that it does not announce are wrapped here
until then. So a launcher or a program for the CPU pays for no simulator, and meets no patched operator.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, update_wrapper
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from npudbg.frontends.pytorch.wrapping import Wrapped, replace_factory, stand_in_class
from npudbg.kernels.pytorch import private
from npudbg.settings.visible_devices import VARIABLE

_PINNING_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint", "arange", "tensor", "empty_like")
_originals: list[tuple[Any, str, Any]] = []
"""What has been wrapped: each owner, name and original."""
_seeds: list[int] = []


def _wake() -> ModuleType:
    import_module("torch_npu")
    return sys.modules["torch.npu"]


def _attribute(name: str) -> Any:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    return getattr(_wake(), name)


def _until_woken(name: str, answer: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of `torch.npu` that has a simple answer while the device sleeps. A program may keep it."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        function = answer if _originals else getattr(torch.npu, name)
        return function(*arguments, **keywords)

    return call


def _is_available() -> bool:
    return VARIABLE not in os.environ or bool(_wake().is_available())


def _waking(original: Any, owner: Any, name: str, *arguments: Any, **keywords: Any) -> Any:
    _wake()
    return getattr(owner, name)(*arguments, **keywords)


def _make(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("pin_memory") and _originals:
        return _waking(original, torch, original.__name__, *arguments, **keywords)
    return original(*arguments, **keywords)


def _waking_class(name: str, usual_device: str) -> type:
    original = getattr(torch, name)

    def create(*arguments: Any, **keywords: Any) -> Any:
        device = keywords.get("device", arguments[0] if arguments else usual_device)
        if str(device).startswith("cpu"):
            return original(*arguments, **keywords)
        return _waking(original, torch, name, *arguments, **keywords)

    return stand_in_class(original, create)


def _replace(owner: Any, name: str, stand_in: Any) -> None:
    _originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, stand_in)


def _wrap_unannounced_uses() -> None:
    functions = [(torch, "compile"), (torch.Tensor, "pin_memory")]
    functions += [(torch.distributed.distributed_c10d, name) for name in ("rendezvous", private.make_group.__name__)]
    functions += [(torch.accelerator, name) for name in torch.accelerator.memory.__all__]
    for owner, name in functions:
        if original := getattr(owner, name, None):
            _replace(owner, name, update_wrapper(Wrapped(_waking, original, owner, name), original))
    for name, usual_device in (("Generator", "cpu"), ("Stream", "npu"), ("Event", "npu")):
        _replace(torch, name, _waking_class(name, usual_device))
    for name in _PINNING_FACTORIES:
        _originals.append((torch, name, replace_factory(name, _make)))


def _new_backend(*arguments: Any) -> Any:
    _wake()
    return import_module("npudbg.frontends.pytorch.distributed.backend").create(*arguments)


@cache
def register() -> ModuleType:
    """Give PyTorch the device's name, its methods such as `Tensor.npu`, the module `torch.npu` and the backend."""
    module = ModuleType("torch.npu")
    torch.utils.rename_privateuse1_backend("npu")
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    private.register_device_module("npu", module)
    torch.distributed.Backend.register_backend("hccl", _new_backend, extended_api=True, devices=["npu"])
    torch.distributed.is_hccl_available = lambda: True
    return module


def sleep() -> None:
    """Register the device, and arrange for its first use to load it."""
    answers: dict[str, Callable[..., Any]] = {
        "is_available": _is_available,
        "is_initialized": bool,
        "_is_in_bad_fork": bool,
        "manual_seed_all": _seeds.append,
        "synchronize": lambda device=None: None,
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16, torch.float32],
    }
    members = {name: _until_woken(name, answer) for name, answer in answers.items()}
    vars(register()).update(members, _initialized=False, __getattr__=_attribute)
    _wrap_unannounced_uses()


def end_sleep() -> list[int]:
    """Undo the wrapping. Return the seed that the device was given meanwhile, in a list that may be empty."""
    while _originals:
        setattr(*_originals.pop())
    vars(register()).pop("__getattr__", None)
    return _seeds[-1:]
