"""The operators that send tokens to their experts, and that bring the results back."""

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    INDICES,
    Backward,
    Call,
    Fused,
    Result,
    check_indices,
    like,
    require,
    require_choice,
    require_one_type,
    require_range,
    require_rank,
    require_shape,
    require_type,
    wide,
)
from npudbg.kernels.pytorch.fused.quantising import quantised_rows, rounded

_NO_QUANTISING, _STATIC, _DYNAMIC = -1, 0, 1
_LARGEST_ID = 2**31 - 1


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """Return these rows in float32. A place before the first row or after the last gives zeros."""
    is_there = (places >= 0) & (places < len(rows))
    result = torch.zeros(*places.shape, rows.shape[1])
    result[is_there] = wide(rows[places[is_there].long()])
    return result


def _describe_permute(call: Call) -> tuple[Result, Result]:
    require_type(call, "tokens", (*FLOATS, torch.int8))
    require_type(call, "indices", INDICES)
    require_rank(call, "tokens", 2)
    require_rank(call, "indices", 1, 2)
    require_shape(call, "indices", (len(call.tokens), *call.indices.shape[1:]))
    copies = call.indices.numel()
    kept = len(range(copies)[: call.num_out_tokens or None])
    return Result((kept, call.tokens.shape[1]), call.tokens.dtype), Result((copies,), torch.int32)


def _permute(call: Call) -> tuple[Tensor, Tensor]:
    order = call.indices.flatten().argsort(stable=True)
    per_token = call.indices.shape[1:].numel()
    return call.tokens[order[: call.num_out_tokens or None] // max(per_token, 1)], order.argsort()


def _describe_permute_gradient(call: Call) -> Result:
    require_rank(call, "grad_permuted_tokens", 2)
    require_shape(call, "sorted_indices", (call.tokens * call.per_token,))
    return Result((call.tokens, call.grad_permuted_tokens.shape[1]), call.grad_permuted_tokens.dtype)


def _permute_gradient(call: Call) -> Tensor:
    return _rows_at(call.grad_permuted_tokens, call.sorted_indices.reshape(call.tokens, call.per_token)).sum(1)


def _permute_backward(call: Call, upstream: Tensor, _: None) -> dict[str, Tensor | None]:
    shape = call.shapes["indices"]
    return {"tokens": torch.ops.npu.npu_moe_token_permute_grad(upstream, call.inverse, shape[0], shape[1:].numel())}


def _describe_unpermute(call: Call) -> Result:
    require_type(call, "permuted_tokens probs", FLOATS)
    require_type(call, "sorted_indices", (torch.int32,))
    require_rank(call, "permuted_tokens probs", 2)
    require_rank(call, "sorted_indices", 1)
    tokens = len(call.sorted_indices)
    if call.probs is not None:
        require_shape(call, "sorted_indices", (call.probs.numel(),))
        tokens = len(call.probs)
    return Result((tokens, call.permuted_tokens.shape[1]), call.permuted_tokens.dtype)


def _places_and_weights(call: Call) -> tuple[Tensor, Tensor]:
    """Return where each token's rows lie, (T, K), and their weights. A row that `num_out_tokens` cut counts as zero."""
    indices = call.sorted_indices
    check_indices("sorted_indices", indices, 0, max(len(call.permuted_tokens), len(indices)) - 1)
    weights = torch.ones(len(indices), 1) if call.probs is None else wide(call.probs)
    return indices.reshape(weights.shape).long(), weights[..., None]


def _unpermute(call: Call) -> Tensor:
    places, weights = _places_and_weights(call)
    return (_rows_at(call.permuted_tokens, places) * weights).sum(1)


def _describe_unpermute_gradients(call: Call) -> tuple[Result, Result]:
    require_shape(call, "grad_unpermuted_tokens", _describe_unpermute(call).shape)
    return like(call.permuted_tokens), Result((0,), torch.float32) if call.probs is None else like(call.probs)


def _unpermute_gradients(call: Call) -> tuple[Tensor, Tensor | None]:
    places, weights = _places_and_weights(call)
    upstream = wide(call.grad_unpermuted_tokens)[:, None]
    is_there = places < len(call.permuted_tokens)
    of_rows = torch.zeros(call.permuted_tokens.shape).index_add_(0, places[is_there], (upstream * weights)[is_there])
    return of_rows, None if call.probs is None else (_rows_at(call.permuted_tokens, places) * upstream).sum(2)


def _unpermute_backward(call: Call, upstream: Tensor) -> dict[str, Tensor | None]:
    operands = call.permuted_tokens, upstream, call.sorted_indices, call.probs
    return dict(zip(("permuted_tokens", "probs"), torch.ops.npu.npu_moe_token_unpermute_grad(*operands), strict=True))


def _active_experts(call: Call) -> range:
    if call.active_expert_range:
        return range(*call.active_expert_range)
    return range(call.expert_num if call.expert_num > 0 else _LARGEST_ID)


def _check_routing(call: Call) -> None:
    require_type(call, "x", (*FLOATS, torch.int8))
    require_type(call, "expert_idx", (torch.int32,))
    require_type(call, "scale offset", (torch.float32,))
    require_rank(call, "x expert_idx", 2)
    tokens, width = call.x.shape
    require_shape(call, "expert_idx", (tokens, call.expert_idx.shape[1]))
    require_choice(call, "drop_pad_mode", 0, 1)
    require_choice(call, "row_idx_type", 0, 1)
    require_choice(call, "expert_tokens_num_type", 0, 1, 2)
    require_choice(call, "quant_mode", _NO_QUANTISING, _STATIC, _DYNAMIC)
    if bounds := call.active_expert_range:
        last = call.expert_num if call.expert_num > 0 else _LARGEST_ID
        is_range = len(bounds) == 2 and 0 <= bounds[0] < bounds[1] <= last
        require(is_range, f"active_expert_range is {bounds}, but must be a start and a stop among the experts")
    if call.drop_pad_mode or (call.expert_tokens_num_flag and not bounds):
        require(call.expert_num > 0, "it needs expert_num, to count or to pad the rows of each expert")
    if call.drop_pad_mode:
        require_range(call, "expert_capacity", 1, tokens)
        require(len(_active_experts(call)) == call.expert_num, "drop_pad_mode 1 needs all experts to be active")
        require_choice(call, "row_idx_type", 0)
    if call.quant_mode == _STATIC:
        require(call.scale is not None and call.offset is not None, "quant_mode 0 needs scale and offset")
        require_shape(call, "scale offset", (1,))
    elif call.quant_mode == _DYNAMIC:
        require_shape(call, "scale", (1, width), (len(_active_experts(call)), width))
    else:
        require_shape(call, "scale", (tokens,))


def _describe_routing(call: Call) -> tuple[Result, ...]:
    _check_routing(call)
    copies = call.expert_idx.numel()
    count = min(call.active_num, copies) if call.active_num > 0 else copies
    leading = (call.expert_num, call.expert_capacity) if call.drop_pad_mode else (count,)
    experts = len(_active_experts(call)) if call.active_expert_range or call.expert_num > 0 else 0
    return (
        Result((*leading, call.x.shape[1]), call.x.dtype if call.quant_mode == _NO_QUANTISING else torch.int8),
        Result((copies,), torch.int32),
        Result((experts, 2) if call.expert_tokens_num_type == 2 else (experts,), torch.int64),
        Result((torch.Size(leading).numel(),), torch.float32),
    )


def _counts(call: Call, experts: Tensor, length: int) -> Tensor:
    """Return the number of rows of each active expert, in the form that the call asks for."""
    first = _active_experts(call).start
    counts = torch.bincount(experts - first, minlength=length) if length else experts[:0]
    if call.expert_tokens_num_type != 2:
        return counts if call.expert_tokens_num_type else counts.cumsum(0)
    pairs = torch.stack([torch.arange(length) + first, counts], 1)[counts > 0]
    return torch.nn.functional.pad(pairs, (0, 0, 0, length - len(pairs)))


def _route(call: Call) -> tuple[Tensor, ...]:
    described_rows, _, described_counts, described_scales = _describe_routing(call)
    room = described_scales.shape[0]
    active = _active_experts(call)
    ids = call.expert_idx.flatten().long()
    is_active = (ids >= active.start) & (ids < active.stop)
    order = ids.masked_fill(~is_active, _LARGEST_ID).argsort(stable=True)[: int(is_active.sum())]
    places = torch.arange(len(order))
    counts = _counts(call, ids[order], described_counts.shape[0])
    if call.drop_pad_mode:
        within_expert = places - torch.searchsorted(ids[order], ids[order])
        places = torch.where(
            within_expert < call.expert_capacity, ids[order] * call.expert_capacity + within_expert, room
        )
    order, places = order[places < room], places[places < room]

    tokens = order // max(call.expert_idx.shape[1], 1)
    values = call.x[tokens]
    scales = torch.zeros(room)
    if call.quant_mode == _STATIC:
        values = rounded(wide(values) * call.scale + call.offset)
    elif call.quant_mode == _DYNAMIC:
        if call.scale is not None:
            values = wide(values) * (call.scale if len(call.scale) == 1 else call.scale[ids[order] - active.start])
        values, found = quantised_rows(wide(values))
        scales[places] = found[:, 0]
    elif call.scale is not None:
        scales[places] = call.scale[tokens]
    rows = torch.zeros(room, call.x.shape[1], dtype=described_rows.dtype)
    rows[places] = values
    row_idx = torch.full_like(ids, -1)
    if call.row_idx_type:
        row_idx[places] = order
    else:
        row_idx[order] = places
    return rows, row_idx, counts, scales


def _describe_finalize(call: Call) -> Result:
    require_one_type(call, "expanded_permuted_rows skip1 skip2 bias", FLOATS)
    require_type(call, "scales", FLOATS)
    require_type(call, "expanded_src_to_dst_row export_for_source_row", (torch.int32,))
    require_choice(call, "drop_pad_mode", 0, 1, 2, 3)
    require_rank(call, "expanded_permuted_rows", 2, 3)
    require_rank(call, "expanded_src_to_dst_row", 1)
    require_rank(call, "scales bias", 2)
    width = call.expanded_permuted_rows.shape[-1]
    tokens, per_token = (len(call.expanded_src_to_dst_row), 1) if call.scales is None else call.scales.shape
    require_shape(call, "expanded_src_to_dst_row", (tokens * per_token,))
    require_shape(call, "export_for_source_row", (tokens, per_token))
    require_shape(call, "skip1 skip2", (tokens, width))
    if call.bias is not None:
        require_shape(call, "bias", (len(call.bias), width))
        require(call.export_for_source_row is not None, "bias needs export_for_source_row, each token's experts")
    return Result((tokens, width), call.expanded_permuted_rows.dtype)


def _finalize(call: Call) -> Tensor:
    rows = call.expanded_permuted_rows.flatten(0, -2)
    places = call.expanded_src_to_dst_row
    check_indices("expanded_src_to_dst_row", places, -1 if call.drop_pad_mode % 2 else 0, len(rows) - 1)
    weights = torch.ones(len(places), 1) if call.scales is None else wide(call.scales)
    places = places.reshape(weights.shape) if call.drop_pad_mode > 1 else places.reshape(weights.T.shape).T
    terms = _rows_at(rows, places)
    if call.bias is not None:
        check_indices("export_for_source_row", call.export_for_source_row, 0, len(call.bias) - 1, places >= 0)
        terms += _rows_at(call.bias, call.export_for_source_row.masked_fill(places < 0, -1))
    result = (terms * weights[..., None]).sum(1)
    for skip in (call.skip1, call.skip2):
        if skip is not None:
            result += wide(skip)
    return result


OPERATORS = (
    Fused(
        "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) "
        "-> (Tensor rows, Tensor inverse)",
        _describe_permute,
        _permute,
        Backward(("inverse",), _permute_backward, ("inverse",)),
        unsimulated=("padded_mode",),
    ),
    Fused(
        "npu_moe_token_permute_grad(Tensor grad_permuted_tokens, Tensor sorted_indices, int tokens, int per_token) "
        "-> Tensor",
        _describe_permute_gradient,
        _permute_gradient,
    ),
    Fused(
        "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
        "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
        _describe_unpermute,
        _unpermute,
        Backward(("permuted_tokens", "sorted_indices", "probs"), _unpermute_backward),
        unsimulated=("padded_mode",),
    ),
    Fused(
        "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
        "Tensor? probs=None) -> (Tensor, Tensor)",
        _describe_unpermute_gradients,
        _unpermute_gradients,
    ),
    Fused(
        "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
        "int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, "
        "int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode=-1, "
        "int[] active_expert_range=[], int row_idx_type=0) -> (Tensor, Tensor, Tensor, Tensor)",
        _describe_routing,
        _route,
    ),
    Fused(
        "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, Tensor? bias, "
        "Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, int drop_pad_mode=0) -> Tensor",
        _describe_finalize,
        _finalize,
    ),
)
