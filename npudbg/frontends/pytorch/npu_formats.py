"""A card's private layouts. A storage only remembers its format here: its bytes stay in PyTorch's order."""

import inspect
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from npudbg.diagnosis.trailers import with_trailer
from npudbg.kernels.pytorch import fused

DTYPE_NUMBERS = {"hifloat8": 290, "float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296}
"""torch_npu's names for types that only later chips have. Libraries put them in tables as they are imported."""


class Format(IntEnum):
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33

    def __str__(self) -> str:
        return self.name


_PLAIN_FORMATS = {4: Format.NCHW, 5: Format.NCDHW}


def get_npu_format(self: Tensor) -> Format:
    if not self.is_npu:
        raise RuntimeError(with_trailer(f"Expected a tensor on the npu, but it is on {self.device}", "ERR01001"))
    return getattr(self.untyped_storage(), "npu_format", _PLAIN_FORMATS.get(self.dim(), Format.ND))


def _format(given: Any) -> Format:
    if isinstance(given, Tensor):
        return get_npu_format(given)
    if given not in list(Format):
        known = ", ".join(f"{one.name} {one.value}" for one in Format)
        raise RuntimeError(with_trailer(f"{given!r} is no format. There are {known}", "ERR01003"))
    return Format(given)


def npu_format_cast(self: Tensor, acl_format: Any, customize_dtype: Any = None) -> Tensor:
    """Return the tensor in a format, or in that of another tensor. A change costs a pass over it, and its memory."""
    wanted = _format(acl_format)
    if get_npu_format(self) == wanted:
        return self
    result = self.clone(memory_format=torch.contiguous_format)
    result.untyped_storage().npu_format = wanted
    return result


def npu_format_cast_(self: Tensor, acl_format: Any, customize_dtype: Any = None) -> Tensor:
    """Change the tensor's format. Given a tensor instead of one, take that one's values and keep the format."""
    if isinstance(acl_format, Tensor):
        return self.copy_(acl_format)
    self.data = npu_format_cast(self.data, acl_format)
    return self


def empty_with_format(size: Any, *, acl_format: int = Format.ND, **options: Any) -> Tensor:
    options["device"] = options.get("device") or "npu"
    result = torch.empty(size, **options)
    result.untyped_storage().npu_format = _format(acl_format)
    return result


@cache
def members() -> dict[str, Any]:
    """Return the names that `torch_npu` has of all this, and put the functions in `torch.ops.npu` too."""
    functions: dict[str, Any] = {one.__name__: one for one in (get_npu_format, empty_with_format)}
    for name, function in functions.items():
        setattr(torch.ops.npu, name, function)
    library = fused.define()
    for cast, tensor in ((npu_format_cast, "Tensor"), (npu_format_cast_, "Tensor(a!)")):
        name = cast.__name__
        for overload, parameters in (("", "int acl_format, int? customize_dtype=None"), (".Tensor", "Tensor other")):
            library.define(f"{name}{overload}({tensor} self, {parameters}) -> {tensor}")
            library.impl(name + overload, cast, "CompositeImplicitAutograd")
        functions[name] = getattr(torch.ops.npu, name)
        functions[name].__signature__ = inspect.signature(cast)
    return {**functions, **DTYPE_NUMBERS, "Format": Format}
