"""The operators that turn floats into int8."""

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    HALVES,
    INDICES,
    Call,
    Fused,
    Result,
    group_ends,
    require,
    require_choice,
    require_range,
    require_rank,
    require_shape,
    require_type,
    wide,
)

_LARGEST_INT8 = 127
_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_STORED_AS |= {dtype: dtype for dtype in _STORED_AS.values()}


def rounded(values: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Round to the nearest number that an integer type has."""
    limits = torch.iinfo(dtype)
    return values.double().nan_to_num(0).round().clamp(limits.min, limits.max).to(dtype)


def quantised_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row as int8, and the scale that gives its values back."""
    scale = values.abs().amax(-1, keepdim=True) / _LARGEST_INT8
    return rounded(values / scale), scale


def _group_of_each_row(call: Call, rows: int, are_counts: bool) -> Tensor:
    """Return the group of each row. The rows after the last group get the number after its."""
    ends = group_ends("group_index", call.group_index, are_counts, rows)
    return torch.searchsorted(torch.tensor(ends, dtype=torch.int64), torch.arange(rows), right=True)


def _by_group(table: Tensor, groups: Tensor | None) -> Tensor:
    """Return each row's entry of a table that has one for each group, or zeros for a row in no group."""
    if groups is None or table.dim() < 2:
        return wide(table)
    return torch.nn.functional.pad(wide(table), (0, 0, 0, 1))[groups]


def _require_groups(call: Call) -> int:
    """Check `group_index`, and return the number of groups."""
    require_type(call, "group_index", INDICES)
    require_rank(call, "group_index", 1)
    return 1 if call.group_index is None else len(call.group_index)


def _describe_dynamic(call: Call) -> tuple[Result, Result]:
    require_type(call, "input", HALVES)
    require_type(call, "smooth_scales", FLOATS)
    require_choice(call, "dst_type", None, torch.int8)
    shape = call.input.shape
    require(len(shape) >= 2 and shape[-1], f"input has the shape {list(shape)}, but needs rows and columns")
    groups = _require_groups(call)
    require_shape(call, "smooth_scales", shape[-1:] if call.group_index is None else (groups, shape[-1]))
    return Result(shape, torch.int8), Result(shape[:-1], torch.float32)


def _dynamic(call: Call) -> tuple[Tensor, Tensor]:
    rows = wide(call.input).flatten(0, -2)
    if call.smooth_scales is not None:
        groups = None if call.group_index is None else _group_of_each_row(call, len(rows), are_counts=False)
        rows = rows * _by_group(call.smooth_scales, groups)
    return quantised_rows(rows)


def _describe_static(call: Call) -> Result:
    require_type(call, "self scales", FLOATS)
    require_choice(call, "dtype", *_STORED_AS)
    require_range(call, "axis", -call.self.dim(), max(call.self.dim() - 1, 1))
    for name in ("scales", "zero_points"):
        if (given := getattr(call, name)) is not None and given.numel() != 1:
            require_range(call, "axis", -call.self.dim(), call.self.dim() - 1)
            size = call.self.shape[call.axis]
            require(given.numel() == size, f"{name} has {given.numel()} values, but axis {call.axis} has {size}")
    return Result(call.self.shape, _STORED_AS[call.dtype])


def _static(call: Call) -> Tensor:
    def along_axis(values: Tensor) -> Tensor:
        later_axes = call.self.dim() - 1 - call.axis % call.self.dim() if values.numel() > 1 else 0
        return wide(values).reshape(-1, *[1] * later_axes)

    values = wide(call.self) / along_axis(call.scales) if call.div_mode else wide(call.self) * along_axis(call.scales)
    if call.zero_points is not None:
        values += along_axis(call.zero_points)
    return rounded(values, _STORED_AS[call.dtype])


def _describe_swiglu(call: Call) -> tuple[Result, Result]:
    require_type(call, "x", (torch.int32, *HALVES))
    require_type(call, "weight_scale activation_scale", (torch.float32,))
    require_choice(call, "quant_mode", 0, 1)
    require(call.x.dim() >= 2, f"x has the shape {list(call.x.shape)}, but needs rows and columns")
    *leading, width = call.x.shape
    require(width and width % 2 == 0, f"it halves the last dimension, but its size is {width}")
    require(call.x.dtype != torch.int32 or call.weight_scale is not None, "x is int32, which needs weight_scale")
    groups = _require_groups(call)
    require_shape(call, "weight_scale bias", (groups, width), (width,))
    require_shape(call, "activation_scale", leading, (*leading, 1))
    require_shape(call, "quant_scale quant_offset", (groups, width // 2), (width // 2,), (groups, 1), (1,))
    return Result((*leading, width // 2), torch.int8), Result(leading, torch.float32)


def _swiglu(call: Call) -> tuple[Tensor, Tensor | None]:
    rows = wide(call.x).flatten(0, -2)
    groups = None if call.group_index is None else _group_of_each_row(call, len(rows), are_counts=True)
    has_float_bias = call.bias is not None and call.bias.is_floating_point()
    if call.bias is not None and not has_float_bias:
        rows = rows + _by_group(call.bias, groups)
    if call.weight_scale is not None:
        rows = rows * _by_group(call.weight_scale, groups)
    if call.activation_scale is not None:
        rows = rows * call.activation_scale.reshape(-1, 1)
    if has_float_bias:
        rows = rows + _by_group(call.bias, groups)
    left, right = rows.tensor_split(2, -1)
    gate, value = (left, right) if call.activate_left else (right, left)
    rows = torch.nn.functional.silu(gate) * value
    if call.quant_scale is not None:
        rows = rows * _by_group(call.quant_scale, groups)
    if call.quant_mode == 1:
        return quantised_rows(rows)
    return rounded(rows if call.quant_offset is None else rows + _by_group(call.quant_offset, groups)), None


OPERATORS = (
    Fused(
        "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
        'ScalarType? dst_type=None, str quant_mode="pertoken") -> (Tensor, Tensor)',
        _describe_dynamic,
        _dynamic,
        unsimulated=("quant_mode",),
    ),
    Fused(
        "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, ScalarType dtype, int axis=1, "
        "bool div_mode=True) -> Tensor",
        _describe_static,
        _static,
    ),
    Fused(
        "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, "
        "Tensor? bias=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, "
        "bool activate_left=False, int quant_mode=0, int swiglu_mode=0) -> (Tensor, Tensor)",
        _describe_swiglu,
        _swiglu,
        unsimulated=("swiglu_mode",),
    ),
)
