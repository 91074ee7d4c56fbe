"""The npu computes in no float64, so a cast to it gives float32. And the tensor types that PyTorch once had."""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch.wrapping import replace_method
from npudbg.kernels.pytorch import private

_LEGACY_TYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}


@cache
def _warn_once() -> None:
    warnings.warn("Device do not support double dtype now: the cast gives float32.", stacklevel=3)


def _without_float64(original: Callable[..., Any], tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Call `double`, `to` or `type`. A call that names a device too is a copy, which keeps float64."""
    is_cast = original.__name__ == "double" or keywords.get("dtype", arguments and arguments[0]) is torch.float64
    is_copy = bool(arguments) and "dtype" in keywords
    if (
        not is_cast
        or is_copy
        or keywords.get("device") is not None
        or not tensor.is_npu
        or tensor.dtype is torch.float64
    ):
        return original(tensor, *arguments, **keywords)
    if sys._getframe(1).f_globals.get("__name__") != "torch.amp.grad_scaler":  # It casts straight back.
        _warn_once()
    return tensor.to(torch.float32, copy=keywords.get("copy", False))


def narrow_casts_to_float64() -> None:
    for name in ("double", "to", "type"):
        replace_method(name, _without_float64)


class _TensorType(type):
    """The class of `torch.npu.FloatTensor` and its kin, which make tensors and recognise them."""

    dtype: torch.dtype

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and bool(value.is_npu) and value.dtype is cls.dtype

    def __call__(cls, *arguments: Any, device: Any = None) -> Tensor:
        if device is not None and torch.device(device).type != "npu":
            raise RuntimeError(f"legacy constructor expects device type: npu but device type: {device} was passed")
        return torch.empty(0, dtype=cls.dtype, device=device or "npu").new(*arguments)


def legacy_types() -> dict[str, type]:
    """Make the classes. `Tensor.type` knows one by its name, and a typed storage finds its device by its module."""
    found: dict[str, type] = {}
    for word, dtype in _LEGACY_TYPES.items():
        facts = {"dtype": dtype, "layout": torch.strided, "is_cuda": False, "is_npu": True, "is_sparse": False}
        found[f"{word}Tensor"] = _TensorType(f"torch.npu.{word}Tensor", (), facts)
        facts = {"dtype": dtype, "_dtype": dtype, "__module__": "torch.npu"}
        found[f"{word}Storage"] = type(private.LegacyStorage)(f"{word}Storage", (private.LegacyStorage,), facts)
        private.storage_classes.add(found[f"{word}Storage"])
    return found
