"""The operators that choose each token's experts."""

import math

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    Call,
    Fused,
    Result,
    require,
    require_choice,
    require_range,
    require_rank,
    require_shape,
    require_type,
    wide,
)


def _largest(scores: Tensor, count: int) -> Tensor:
    """Return the places of the largest scores of each row. Of equal ones, the first wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _describe_softmax(call: Call) -> tuple[Result, ...]:
    require_type(call, "x", FLOATS)
    require_type(call, "finished", (torch.bool,))
    require_rank(call, "x", 2, 3)
    *tokens, experts = call.x.shape
    require_shape(call, "finished", tokens)
    require_range(call, "k", 1, experts)
    shape = *tokens, call.k
    return Result(shape, call.x.dtype), Result(shape, torch.int32), Result(shape, torch.int32)


def _top_of_softmax(call: Call) -> tuple[Tensor, ...]:
    scores = wide(call.x).softmax(-1).flatten(0, -2)
    chosen = _largest(scores, call.k)
    weights = scores.gather(1, chosen)
    if call.finished is not None:  # A finished token goes to an expert that does not exist.
        chosen = chosen.masked_fill(call.finished.reshape(-1, 1), scores.shape[1])
    return weights, chosen, torch.arange(chosen.numel()).view(call.k, len(scores)).T


def _describe_grouped(call: Call) -> tuple[Result, ...]:
    require_type(call, "x bias", FLOATS)
    require_rank(call, "x", 2)
    tokens, experts = call.x.shape
    require_shape(call, "bias", (experts,))
    for name in ("group_select_mode", "renorm", "norm_type"):
        require_choice(call, name, 0, 1)
    require_range(call, "group_count", 1, experts)
    require(experts % call.group_count == 0, f"{experts} experts do not make {call.group_count} equal groups")
    require_range(call, "k_group", 1, call.group_count)
    require_range(call, "k", 1, experts // call.group_count * call.k_group)
    shape = tokens, call.k
    return Result(shape, call.x.dtype), Result(shape, torch.int32), Result(call.x.shape, torch.float32)


def _top_of_groups(call: Call) -> tuple[Tensor, ...]:
    scores = wide(call.x).sigmoid() if call.norm_type else wide(call.x).softmax(-1)
    biased = scores if call.bias is None else scores + wide(call.bias)
    groups = biased.unflatten(1, (call.group_count, scores.shape[1] // call.group_count))
    merits = groups.gather(2, _largest(groups, 2 if call.group_select_mode else 1)).sum(2)
    is_dropped = torch.ones_like(merits, dtype=torch.bool).scatter(1, _largest(merits, call.k_group), False)
    chosen = _largest(groups.masked_fill(is_dropped[..., None], -math.inf).flatten(1), call.k)
    weights = scores.gather(1, chosen)
    if call.norm_type or call.renorm:
        weights = weights / (weights.sum(1, keepdim=True) + call.eps)
    return weights * call.routed_scaling_factor, chosen, scores


OPERATORS = (
    Fused(
        "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)",
        _describe_softmax,
        _top_of_softmax,
    ),
    Fused(
        "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, int k_group=1, int group_count=1, "
        "int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False, "
        "float routed_scaling_factor=1., float eps=1e-20) -> (Tensor, Tensor, Tensor)",
        _describe_grouped,
        _top_of_groups,
    ),
)
