"""Operators for which PyTorch expects a device's own kernel, made here of others that autograd knows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch.fused import fuse
from npudbg.frontends.pytorch.session import current

_aten = torch.ops.aten


class _Draws:
    """The random numbers of a forward pass, which its backward one draws again."""

    state: Tensor | None = None


def _by_formula(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: tuple[Any, ...]) -> Any:
    dropout, is_causal, scale, enable_gqa, draws = settings
    with torch.random.fork_rng([], enabled=bool(draws and draws.state is not None), device_type="npu"):
        if draws:
            if draws.state is None:
                draws.state = torch.get_rng_state()
            torch.set_rng_state(draws.state)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal, **options)[:1]


_fused_attention = fuse("aten::scaled_dot_product_attention", _by_formula)


def _suits_the_cpus_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool
) -> bool:
    for tensor in (query, key, value):
        if tensor.dim() != 4 or not tensor.numel() or tensor.stride(3) != 1 or tensor.dtype != query.dtype:
            return False
    batch, heads, _, width = query.shape
    key_batch, key_heads, _, key_width = key.shape
    if key.shape != value.shape or (batch, width) != (key_batch, key_width):
        return False
    if heads != key_heads and not (enable_gqa and heads % key_heads == 0):
        return False
    return mask is None or (not mask.requires_grad and not is_causal and mask.dtype == query.dtype)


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
    """Run attention as one kernel that keeps no square matrix: the CPU's own, or else the formula as one task."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -math.inf)
    if not dropout_p and _suits_the_cpus_kernel(query, key, value, attn_mask, is_causal, enable_gqa):
        mask = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    draws = _Draws() if dropout_p and not current().timing_only else None
    settings = dropout_p, is_causal, scale, enable_gqa, draws
    is_fused = query.dim() == 4 and not torch._C._are_functorch_transforms_active()
    run = _fused_attention if is_fused else _by_formula
    return run(query, key, value, attn_mask, settings)[0]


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


COMPOSITES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
