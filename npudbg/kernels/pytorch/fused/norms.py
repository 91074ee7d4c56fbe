"""RMS normalisation with its gradients, and the filter of logits."""

import math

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
    require_one_type,
    require_rank,
    require_shape,
    require_type,
    sum_to,
    wide,
)


def _describe_norm(call: Call, name: str) -> tuple[Result, Result]:
    x = getattr(call, name)
    require_type(call, name, FLOATS)
    require_type(call, "gamma", tuple(dict.fromkeys((x.dtype, torch.float32))))
    axes = call.gamma.dim()
    wrong = f"gamma has the shape {list(call.gamma.shape)}, but must equal the last axes of {list(x.shape)}"
    require(axes and x.shape[-axes:] == call.gamma.shape, wrong)
    return like(x), Result((*x.shape[:-axes], *[1] * axes), torch.float32)


def _mean_like(values: Tensor, gamma: Tensor) -> Tensor:
    return values.mean(tuple(range(-gamma.dim(), 0)), keepdim=True)


def _normalised(x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    rstd = (_mean_like(wide(x).square(), call.gamma) + call.epsilon).rsqrt()
    return wide(x) * rstd * call.gamma, rstd


def _gemma_norm(call: Call) -> tuple[Tensor, Tensor]:
    return _normalised(call.self, Call(gamma=1 + wide(call.gamma), epsilon=call.epsilon))


def _describe_norm_gradients(call: Call) -> tuple[Result, Result]:
    x, rstd = _describe_norm(call, "self")
    require_shape(call, "dy", x.shape)
    require_shape(call, "rstd", rstd.shape)
    return x, like(call.gamma)


def _norm_gradients(call: Call) -> tuple[Tensor, Tensor]:
    unit = wide(call.self) * call.rstd
    of_unit = wide(call.dy) * call.gamma
    of_x = (of_unit - unit * _mean_like(of_unit * unit, call.gamma)) * call.rstd
    return of_x, sum_to(wide(call.dy) * unit, call.gamma)


def _norm_backward(call: Call, upstream: Tensor, _: None) -> dict[str, Tensor | None]:
    of_x, of_gamma = torch.ops.npu.npu_rms_norm_backward(upstream, call.self, call.gamma, call.rstd)
    return {"self": of_x, "gamma": of_gamma}


def _describe_add_norm(call: Call) -> tuple[Result, ...]:
    require_one_type(call, "x1 x2 gamma", FLOATS)
    require_shape(call, "x2", call.x1.shape)
    return *_describe_norm(call, "x1"), like(call.x1)


def _add_norm(call: Call) -> tuple[Tensor, ...]:
    x = call.x1 + call.x2
    return *_normalised(x, call), x


def _add_norm_backward(call: Call, of_y: Tensor | None, _: None, of_x: Tensor | None) -> dict[str, Tensor | None]:
    of_gamma = None
    if of_y is not None:
        through_norm, of_gamma = torch.ops.npu.npu_rms_norm_backward(of_y, call.x, call.gamma, call.rstd)
        of_x = through_norm if of_x is None else of_x + through_norm
    return {"x1": of_x, "x2": of_x, "gamma": of_gamma}


def _describe_filter(call: Call) -> Result:
    require_type(call, "logits p", FLOATS)
    require_type(call, "k", INDICES)
    require_rank(call, "logits", 2)
    require_shape(call, "p k", call.logits.shape[:1])
    require(call.p is not None or call.k is not None, "it needs p, k or both")
    return like(call.logits)


def _filtered(call: Call) -> Tensor:
    ascending, order = wide(call.logits).sort(stable=True)
    words = ascending.shape[1]
    if call.k is not None:
        check_indices("k", call.k, 1, words)
        kth_largest = ascending.gather(1, words - call.k.long()[:, None])
        ascending = ascending.masked_fill(ascending < kth_largest, -math.inf)
    if call.p is not None:
        is_dropped = ascending.softmax(1).cumsum(1) <= 1 - wide(call.p)[:, None]
        is_dropped[:, -1:] = False
        ascending = ascending.masked_fill(is_dropped, -math.inf)
    return ascending.scatter(1, order, ascending)


OPERATORS = (
    Fused(
        "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor y, Tensor rstd)",
        lambda call: _describe_norm(call, "self"),
        lambda call: _normalised(call.self, call),
        Backward(("self", "gamma", "rstd"), _norm_backward, ("rstd",)),
    ),
    Fused(
        "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
        _describe_norm_gradients,
        _norm_gradients,
    ),
    Fused(
        "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) "
        "-> (Tensor y, Tensor rstd, Tensor x)",
        _describe_add_norm,
        _add_norm,
        Backward(("x", "gamma", "rstd"), _add_norm_backward, ("rstd",)),
    ),
    Fused(
        "npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
        lambda call: _describe_norm(call, "self"),
        _gemma_norm,
    ),
    Fused("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor", _describe_filter, _filtered),
)
