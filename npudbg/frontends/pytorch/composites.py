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
            draws.state = torch.get_rng_state() if draws.state is None else draws.state
            torch.set_rng_state(draws.state)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal, **options)[:1]


_fused_attention = fuse("aten::scaled_dot_product_attention", _by_formula)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """One kernel that keeps no square matrix, as on a card: the CPU's own, or else the formula as one task."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -math.inf)
    tensors = query, key, value
    fits = all(one.dim() == 4 and one.numel() and one.stride(3) == 1 and one.dtype == query.dtype for one in tensors)
    fits = fits and key.shape == value.shape and query.shape[::3] == key.shape[::3] and not dropout_p
    fits = fits and (query.shape[1] == key.shape[1] or (enable_gqa and query.shape[1] % key.shape[1] == 0))
    if fits and attn_mask is not None:
        fits = not (attn_mask.requires_grad or is_causal) and attn_mask.dtype == query.dtype
    if fits:
        mask = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
        return _aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, is_causal, attn_mask=mask, scale=scale)[
            0
        ]
    settings = dropout_p, is_causal, scale, enable_gqa, _Draws() if dropout_p and not current().timing_only else None
    is_fused = query.dim() == 4 and not torch._C._are_functorch_transforms_active()
    return (_fused_attention if is_fused else _by_formula)(*tensors, attn_mask, settings)[0]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    given: Tensor, hidden: Tensor, cell: Tensor, given_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(given, given_bias) + _biased(hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    given: Tensor, hidden: Tensor, state: Tensor, given_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    ours, theirs = _biased(given, given_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = ((ours[gate] + theirs[gate]).sigmoid() for gate in (0, 1))
    candidate = (ours[2] + reset * theirs[2]).tanh()
    return (state - candidate) * update + candidate, candidate


COMPOSITES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
