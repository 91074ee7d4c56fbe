"""Fused operators, and torch_npu's own. Each is one task forwards and one backwards, from its formula."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch import Unsupported
from npudbg.frontends.pytorch.operators import Operator

_UNLIMITED = 2**31 - 1
_STATISTICS_WIDTH = 8
_LAYOUTS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}


def fuse(name: str, formula: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Any]:
    """Make a formula one differentiable operator.

    The formula takes tensors or None, and then one tuple of settings. Gradients flow only from its first result.
    """

    def gradients(gradient: Tensor, *arguments: Any) -> list[Tensor]:
        *given, settings, wanted = arguments
        given = [one.detach().requires_grad_() if needs else one for one, needs in zip(given, wanted, strict=True)]
        with torch.enable_grad():
            result = formula(*given, settings)[0]
        return list(
            torch.autograd.grad(result, [one for one in given if one is not None and one.requires_grad], gradient)
        )

    forward_kernel = Operator(name, formula, tags=[torch.Tag.nondeterministic_seeded])
    backward_kernel = Operator(f"{name}_backward", gradients)

    def forward(context: Any, *arguments: Any) -> Any:
        context.save_for_backward(*arguments[:-1])
        context.settings = arguments[-1]
        results = forward_kernel(*arguments)
        context.mark_non_differentiable(*results[1:])
        context.set_materialize_grads(False)
        return results

    def backward(context: Any, gradient: Tensor, *_: None) -> Any:
        wanted = context.needs_input_grad[:-1]
        found = iter(backward_kernel(gradient, *context.saved_tensors, context.settings, wanted))
        return *(next(found) if needs else None for needs in wanted), None

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.partition("::")[2].title().replace("_", ""), (torch.autograd.Function,), members)

    def apply(*arguments: Any) -> Any:
        if arguments[0].device.type != "npu":
            raise NotImplementedError(f"{name} needs tensors on the npu, not on {arguments[0].device}")
        return function.apply(*arguments)

    return apply


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rms_norm(x: Tensor, gamma: Tensor, settings: tuple[float]) -> tuple[Tensor, ...]:
    scale = (_wide(x).square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + settings[0]).rsqrt()
    return (_wide(x) * scale * gamma).to(x.dtype), scale


def _swiglu(x: Tensor, settings: tuple[int]) -> tuple[Tensor, ...]:
    if x.size(settings[0]) % 2:
        raise RuntimeError(f"npu_swiglu halves dimension {settings[0]}, but its size is {x.size(settings[0])}")
    gate, value = _wide(x).chunk(2, settings[0])
    return ((torch.nn.functional.silu(gate) * value).to(x.dtype),)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, hidden: Tensor | None, settings: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    heads, layout, scale, keep, band, seed = settings
    order = _LAYOUTS[layout]
    width = query.shape[-1] // heads
    q, k, v = (_wide(x.unflatten(-1, (-1, width)) if "H" in layout else x).permute(order) for x in (query, key, value))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT + (0 if bias is None else bias)) * scale
    if band:
        before, after, from_the_end = band
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[2:])
        diagonal = len(columns) - len(rows) if from_the_end else 0
        ahead = columns - rows[:, None] - diagonal
        scores = scores.masked_fill((ahead > after) | (-ahead > before), -math.inf)
    elif hidden is not None:
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    peak = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    weights = weights / total.clamp(min=1)
    if keep < 1 and not weights.is_meta:
        is_kept = torch.empty_like(weights).bernoulli_(keep, generator=torch.Generator().manual_seed(seed))
        weights = weights * is_kept / keep
    result = (weights @ v).permute([order.index(axis) for axis in range(4)]).to(query.dtype)
    statistics = (x.float().expand(*x.shape[:3], _STATISTICS_WIDTH).contiguous() for x in (peak, total))
    return (result.flatten(2) if "H" in layout else result).contiguous(), *statistics


_run_rms_norm = fuse("npu::npu_rms_norm", _rms_norm)
_run_swiglu = fuse("npu::npu_swiglu", _swiglu)
_run_attention = fuse("npu::npu_fusion_attention", _attention)


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    return _run_rms_norm(self, gamma, (epsilon,))


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    return _run_swiglu(self, (dim,))[0]


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
) -> tuple[Any, ...]:
    """Compute attention. True in `atten_mask` hides a key; from sparse mode 2 on, the mode gives the pattern."""
    # For each mode: how many keys before and after its own a query sees, and whether the last query sees the last key.
    bands = {
        0: None,
        1: None,
        2: (_UNLIMITED, 0, False),
        3: (_UNLIMITED, 0, True),
        4: (pre_tockens, next_tockens, True),
    }
    if input_layout.upper() not in _LAYOUTS or sparse_mode not in bands:
        raise Unsupported(f"npu_fusion_attention with input_layout={input_layout!r} and sparse_mode={sparse_mode}")
    if any(one is not None for one in (padding_mask, prefix, actual_seq_qlen, actual_seq_kvlen)):
        raise Unsupported("npu_fusion_attention with padding_mask, prefix or actual_seq_qlen")
    band = None if atten_mask is None else bands[sparse_mode]
    seed = int(torch.randint(1 << 62, (), device="cpu")) if keep_prob < 1 else 0
    settings = head_num, input_layout.upper(), scale, keep_prob, band, seed
    result, peak, total = _run_attention(query, key, value, pse, atten_mask, settings)
    return result, peak, total, result.new_empty(0), seed, 0, 0
