"""Grouped, quantised and transposed matrix products."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    HALVES,
    Call,
    Fused,
    Refusal,
    Result,
    check_indices,
    group_ends,
    require,
    require_choice,
    require_one_type,
    require_rank,
    require_shape,
    require_type,
    wide,
)
from npudbg.kernels.pytorch.fused.quantising import rounded

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: functional.relu,
    2: partial(functional.gelu, approximate="tanh"),
    3: functional.gelu,
    4: lambda x: x * (1.702 * x).sigmoid(),
    5: functional.silu,
}
_SCALE_TYPES = (*FLOATS, torch.int64)
_PER_GROUP = "bias", "scale", "antiquant_scale", "antiquant_offset"
_UNGROUPED, _BY_ROWS, _BY_INNER_AXIS = -1, 0, 2


def _scale_values(scale: Tensor) -> Tensor:
    """Return a scale as float32. One of int64 holds the bits of a float32 in its lower half."""
    return scale.to(torch.int32).view(torch.float32) if scale.dtype == torch.int64 else wide(scale)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, scales: list[Tensor]) -> Tensor:
    """Multiply, and apply the scales. An integer bias is added before them, and a float one after."""
    result = wide(x) @ wide(weight) if x.is_floating_point() else x.double() @ weight.double()
    if bias is not None and not bias.is_floating_point():
        result = result + bias
    for scale in scales:
        result = wide(result) * scale
    return result + wide(bias) if bias is not None and bias.is_floating_point() else result


def _as_type(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if dtype.is_floating_point else rounded(values, dtype)


def _group_type(call: Call) -> int:
    if call.group_type is not None:
        return int(call.group_type)
    return _UNGROUPED if call.group_list is None or len(call.x) > 1 else _BY_ROWS


def _is_stacked(call: Call) -> bool:
    return len(call.weight) == 1 and bool(call.weight[0].dim() == 3)


def _grouped_type(call: Call) -> torch.dtype:
    require(call.x and call.weight, "x and weight must be lists of at least one tensor")
    require_one_type(call, "x", (*FLOATS, torch.int8))
    require_type(call, "scale", _SCALE_TYPES)
    dtype = call.x[0].dtype
    if dtype == torch.int8:
        require_type(call, "weight", (torch.int8,))
        require_choice(call, "output_dtype", None, torch.int8, torch.int32, *HALVES)
        return call.output_dtype or (torch.int8 if call.scale else torch.int32)
    if call.antiquant_scale:
        require_type(call, "weight", (torch.int8,))
    else:
        require_one_type(call, "x weight", FLOATS)
    return call.output_dtype or dtype


def _require_group_list(call: Call, groups: int | None) -> int:
    """Check the list of groups against the number of weights, and return its length."""
    require(call.group_list is not None, "one x for several groups needs group_list")
    require(len(call.x) == 1, "group_list splits one x, but x holds several")
    require_rank(call, "x", 2)
    length = len(call.group_list) if isinstance(call.group_list, list) or call.group_list.dim() else 0
    if isinstance(call.group_list, Tensor):
        require_type(call, "group_list", (torch.int64,))
        require_shape(call, "group_list", (length, 2) if call.group_list_type == 2 else (length,))
    else:
        require_choice(call, "group_list_type", 0, 1)
        ends = list(accumulate(call.group_list)) if call.group_list_type == 1 else call.group_list
        rows = call.x[0].shape[1 if groups is None else 0]
        is_rising = all(start <= stop for start, stop in pairwise([0, *ends, rows]))
        require(is_rising, f"group_list is {call.group_list}, which does not split {rows} rows")
    if groups is not None and call.group_list_type != 2:
        require(length == groups, f"group_list has {length} groups, but weight has {groups}")
    return length


def _describe_grouped(call: Call) -> list[Result]:
    dtype = _grouped_type(call)
    require_choice(call, "split_item", 0, 1, 2, 3)
    require_choice(call, "group_type", None, _UNGROUPED, _BY_ROWS, _BY_INNER_AXIS)
    require_choice(call, "group_list_type", 0, 1, 2)
    require_choice(call, "act_type", *_ACTIVATIONS)
    is_joined = call.split_item > 1
    if _group_type(call) == _BY_INNER_AXIS:
        groups = _require_group_list(call, None)
        require_choice(call, "group_list_type", 0, 1)
        require_rank(call, "weight", 2)
        require_shape(call, "weight", (call.x[0].shape[1], call.weight[0].shape[1]))
        shape = len(call.x[0]), call.weight[0].shape[1]
        return [Result((groups, *shape), dtype)] if is_joined else [Result(shape, dtype)] * groups
    is_stacked = _is_stacked(call)
    if not is_stacked:
        require_rank(call, "weight", 2)
    shapes = [call.weight[0].shape[1:]] * len(call.weight[0]) if is_stacked else [one.shape for one in call.weight]
    require(shapes, "weight has no groups")
    for name in _PER_GROUP:
        if given := getattr(call, name):
            found = [list(one.shape) for one in given]
            wanted = [[len(shapes), shapes[0][1]]] if is_stacked else [[width] for _, width in shapes]
            require(found == wanted, f"{name} has the shapes {found}, but must have {wanted}")
    if len(call.x) == len(shapes) and (len(call.x) > 1 or call.group_list is None):
        inputs = [one.shape for one in call.x]
    else:
        _require_group_list(call, len(shapes))
        inputs = _split_shapes(call, len(shapes))
    require_shape(call, "per_token_scale", *(one.shape[:-1] for one in call.x))
    for given, (inner, _) in zip(inputs, shapes, strict=True):
        wrong = f"x has the shape {list(given)}, which cannot be multiplied by a weight of {inner} rows"
        require(len(given) >= 2 and given[-1] == inner, wrong)
    results = [Result((*given[:-1], width), dtype) for given, (_, width) in zip(inputs, shapes, strict=True)]
    if not is_joined:
        return results
    require_rank(call, "x", 2)
    require(len({width for _, width in shapes}) == 1, "one output needs weights of one width")
    return [Result((sum(len(one) for one in call.x), shapes[0][1]), dtype)]


def _split_shapes(call: Call, groups: int) -> list[tuple[int, int]]:
    """Return the shape of each group's part of one x. Only the widths count when there is one output."""
    width = call.x[0].shape[1]
    if call.split_item > 1:
        return [(len(call.x[0]), width)] * groups
    if isinstance(call.group_list, Tensor):
        raise Refusal("a tensor for each group needs group_list as a list of integers. Or pass split_item=2")
    return [(stop - start, width) for _, start, stop in _spans(call, len(call.x[0]), groups)]


def _spans(call: Call, rows: int, groups: int) -> list[tuple[int, int, int]]:
    """Return the number of each group's weight, and where its rows start and stop."""
    given = call.group_list
    if isinstance(given, list):
        ends = list(accumulate(given)) if call.group_list_type == 1 else given
        return [(at, *span) for at, span in enumerate(pairwise([0, *ends]))]
    numbers = range(len(given))
    if call.group_list_type == 2:
        check_indices("group_list", given, 0, groups - 1, torch.tensor([True, False]))
        check_indices("group_list", given, 0, rows, torch.tensor([False, True]))
        numbers, given = given[:, 0].tolist(), given[:, 1]
    ends = group_ends("group_list", given, call.group_list_type != 0, rows)
    return [(number, *span) for number, span in zip(numbers, pairwise([0, *ends]), strict=True)]


def _one_group(call: Call, group: int, x: Tensor, per_token: Tensor | None) -> Tensor:
    def of_group(tensors: list[Tensor] | None) -> Tensor | None:
        if not tensors:
            return None
        return tensors[0][group] if _is_stacked(call) else tensors[group]

    weight, bias, scale, antiquant_scale, antiquant_offset = (
        of_group(getattr(call, name)) for name in ("weight", *_PER_GROUP)
    )
    if antiquant_scale is not None:
        weight = (wide(weight) + (0 if antiquant_offset is None else antiquant_offset)) * antiquant_scale
    scales = [] if scale is None else [_scale_values(scale)]
    if per_token is not None:
        scales.append(per_token[..., None])
    return _ACTIVATIONS[call.act_type](_product(x, weight, bias, scales))


def _grouped(call: Call) -> list[Tensor]:
    results = _describe_grouped(call)
    x = call.x[0]
    groups = len(call.weight[0]) if _is_stacked(call) else len(call.weight)
    if _group_type(call) == _BY_INNER_AXIS:
        spans = _spans(call, x.shape[1], groups)
        parts = [_product(x[:, start:stop], call.weight[0][start:stop], None, []) for _, start, stop in spans]
    elif len(call.x) > 1 or call.group_list is None:
        per_token = call.per_token_scale or [None] * groups
        parts = [_one_group(call, at, one, per_token[at]) for at, one in enumerate(call.x)]
    else:
        parts = []
        for group, start, stop in _spans(call, len(x), groups):
            scale = call.per_token_scale[0][start:stop] if call.per_token_scale else None
            parts.append(_one_group(call, group, x[start:stop], scale))
    if call.split_item > 1:
        joined = torch.zeros(results[0].shape, dtype=torch.float64).flatten(0, -2)
        start = 0
        for part in parts:
            joined[start : start + len(part)] = part
            start += len(part)
        parts = [joined]
    return [_as_type(part, results[0].dtype) for part in parts]


def _describe_quantised(call: Call) -> Result:
    require_type(call, "x1 x2", (torch.int8,))
    require_type(call, "scale", _SCALE_TYPES)
    require_type(call, "pertoken_scale offset", (torch.float32,))
    require_type(call, "bias", (torch.int32, *FLOATS))
    require_choice(call, "output_dtype", None, torch.int8, torch.int32, *HALVES)
    require_rank(call, "x1 x2", 2, 3, 4, 5, 6)
    (*left, rows, inner), (*right, other_inner, width) = call.x1.shape, call.x2.shape
    rank = max(len(left), len(right))
    pairs = list(zip([1] * (rank - len(left)) + left, [1] * (rank - len(right)) + right, strict=True))
    fits = inner == other_inner and all(1 in pair or pair[0] == pair[1] for pair in pairs)
    require(fits, f"the shapes {list(call.x1.shape)} and {list(call.x2.shape)} cannot be multiplied")
    batch = [other if one == 1 else one for one, other in pairs]
    require_shape(call, "scale offset", (1,), (width,))
    require_shape(call, "pertoken_scale", (rows,))
    require_shape(call, "bias", (width,), (*batch, 1, width))
    return Result((*batch, rows, width), call.output_dtype or torch.int8)


def _quantised(call: Call) -> Tensor:
    dtype = call.output_dtype or torch.int8
    if dtype == torch.int32:
        return _product(call.x1, call.x2, call.bias, [])
    scales = [_scale_values(call.scale)]
    if call.pertoken_scale is not None:
        scales.append(call.pertoken_scale[:, None])
    result = _product(call.x1, call.x2, call.bias, scales)
    return _as_type(result if call.offset is None else result + call.offset, dtype)


def _permuted(call: Call) -> tuple[Tensor, Tensor]:
    return call.input.permute(call.perm_x1 or (0, 1, 2)), call.weight.permute(call.perm_x2 or (0, 1, 2))


def _describe_transposed(call: Call) -> Result:
    require_one_type(call, "input weight", FLOATS)
    require_rank(call, "input weight", 3)
    require_choice(call, "perm_x1", None, [0, 1, 2], [1, 0, 2])
    require_choice(call, "perm_x2", None, [0, 1, 2], [0, 2, 1])
    require_choice(call, "perm_y", None, [1, 0, 2])
    left, right = (list(one.shape) for one in _permuted(call))
    require([left[0], left[2]] == right[:2], f"after the permutations, {left} and {right} cannot be multiplied")
    return Result((left[1], left[0], right[2]), call.input.dtype)


def _transposed(call: Call) -> Tensor:
    left, right = _permuted(call)
    return (wide(left) @ wide(right)).transpose(0, 1)


_RARE_LISTS = "offset", "activation_input", "activation_quant_scale", "activation_quant_offset"


def _grouped_operator(overload: str, group_list: str) -> Fused:
    lists = ", ".join(f"Tensor[]? {name}=None" for name in (*_PER_GROUP, "per_token_scale", *_RARE_LISTS))
    return Fused(
        f"npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, {lists}, {group_list}? group_list=None, "
        "int split_item=0, int? group_type=None, int group_list_type=0, int act_type=0, int[]? tuning_config=None, "
        "ScalarType? output_dtype=None) -> Tensor[]",
        _describe_grouped,
        _grouped,
        unsimulated=_RARE_LISTS,
    )


OPERATORS = (
    _grouped_operator("", "Tensor"),
    _grouped_operator(".List", "int[]"),
    Fused(
        "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
        "Tensor? bias=None, ScalarType? output_dtype=None, int[]? group_sizes=None) -> Tensor",
        _describe_quantised,
        _quantised,
        unsimulated=("group_sizes",),
    ),
    Fused(
        "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None, "
        "int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int batch_split_factor=1) -> Tensor",
        _describe_transposed,
        _transposed,
        unsimulated=("bias", "scale", "batch_split_factor"),
    ),
)
