"""Operators for which PyTorch expects a device's own kernel, made here of others that autograd knows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch import sync_batch_norm
from npudbg.kernels.pytorch import private
from npudbg.kernels.pytorch.fused.attention import MOST_HEADS, WIDEST_HEAD
from npudbg.kernels.pytorch.fused.definition import FLOATS

_ARGUMENTS_OF_A_CONVOLUTION = 9


def _can_be_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Whether a card runs attention as one kernel. That takes four dimensions, and a mask of bool or none."""
    for tensor in (query, key, value):
        if tensor.dim() != 4 or not tensor.numel() or tensor.dtype != query.dtype:
            return False
    batch, heads, _, width = query.shape
    key_batch, key_heads, _, key_width = key.shape
    if key.shape[:3] != value.shape[:3] or (batch, width) != (key_batch, key_width):
        return False
    if heads != key_heads and not (enable_gqa and heads % key_heads == 0):
        return False
    if query.dtype not in FLOATS or heads > MOST_HEADS or width > WIDEST_HEAD:
        return False
    return mask is None or mask.dtype == torch.bool


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)


def _hidden_keys(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor | None:
    """Return the mask as torch_npu's kernel takes it: true hides, and only the batch and the heads may be shared."""
    batch, heads, rows, _ = query.shape
    if is_causal:
        return query.new_ones(rows, key.shape[2], dtype=torch.bool).triu_(1)
    if mask is None:
        return None
    hidden = (~mask)[(None,) * (4 - mask.dim())]
    leading = (batch, heads) if hidden.shape[1] > 1 else hidden.shape[:2]
    return hidden.expand(*leading, rows, key.shape[2])


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Run attention as one kernel where a card does. Otherwise run its formula, which keeps the square of scores."""
    is_usual = 0 <= dropout_p < 1 and not (is_causal and attn_mask is not None)
    if is_usual and _can_be_fused(query, key, value, attn_mask, enable_gqa):
        # The CPU's own fused kernel gives the CPU's last bits, but it has no dropout.
        if not dropout_p and key.shape == value.shape and all(one.stride(3) == 1 for one in (query, key, value)):
            mask = _additive(attn_mask, query.dtype)
            mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
            return private.attention_of_the_cpu(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
        if not private.is_under_functorch():
            settings = {
                "atten_mask": _hidden_keys(query, key, attn_mask, is_causal),
                "scale": query.shape[3] ** -0.5 if scale is None else scale,
                "keep_prob": 1 - dropout_p,
            }
            return torch.ops.npu.npu_fusion_attention(query, key, value, query.shape[1], "BNSD", **settings)[0]
    mask = _additive(attn_mask, query.dtype)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return private.attention_by_formula(query, key, value, mask, dropout_p, is_causal, **options)[0]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    given: Tensor, hidden: Tensor, cell: Tensor, given_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(given, given_bias) + _biased(hidden, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    given: Tensor, hidden: Tensor, state: Tensor, given_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    from_input = _biased(given, given_bias).chunk(3, 1)
    from_state = _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = ((from_input[gate] + from_state[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    return (state - candidate) * update + candidate, candidate


def _convolution(*arguments: Any) -> Tensor:
    """Run the form that traced models hold. Its further arguments choose among other devices' algorithms."""
    return torch.convolution(*arguments[:_ARGUMENTS_OF_A_CONVOLUTION])


def _pad_circular(values: Tensor, pad: list[int]) -> Tensor:
    """Wrap each axis around. PyTorch's own way copies the corners before it has written them, which the checks see."""
    private.pad_circular(torch.empty_like(values, device="meta"), pad)  # It raises if the padding does not fit.
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = -1 - number
        kept = values.narrow(axis, max(-before, 0), values.shape[axis] + min(before, 0) + min(after, 0))
        tail = kept.narrow(axis, kept.shape[axis] - max(before, 0), max(before, 0))
        values = torch.cat([tail, kept, kept.narrow(axis, 0, max(after, 0))], axis)
    return values


COMPOSITES: dict[str, Callable[..., Any]] = {
    "_convolution": _convolution,
    "_pad_circular": _pad_circular,
    "scaled_dot_product_attention": _attention,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    **sync_batch_norm.STEPS,
}
