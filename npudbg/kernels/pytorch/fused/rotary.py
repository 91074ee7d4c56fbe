"""Rotary position embeddings."""

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    HALVES,
    Backward,
    Call,
    Fused,
    Result,
    like,
    require,
    require_broadcast,
    require_choice,
    require_one_type,
    require_rank,
    require_shape,
    require_type,
    sum_to,
    wide,
)

_INTERLEAVED_WIDTH = 64
_HEAD_AXES = {"BSND": 2, "BSH": 2, "SBND": 2, "BNSD": 1, "TND": 1}


def _turned(x: Tensor, mode: str) -> Tensor:
    """Turn each pair of elements by a quarter. A pair is two neighbours, or one element of each half."""
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.tensor_split(2, -1)
    return torch.cat([-second, first], -1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    return wide(x) * wide(cos) + _turned(wide(x), mode) * wide(sin)


def _describe(call: Call) -> Result:
    require_type(call, "self r1 r2 rotate", FLOATS)
    require_rank(call, "self", 3, 4)
    require_choice(call, "rotary_mode", "half", "interleave")
    width = call.self.shape[-1]
    require(width % 2 == 0, f"the last axis of self has {width} elements, but must have an even number")
    require_broadcast(call, "r1 r2", call.self.shape)
    require_shape(call, "rotate", (width, width))
    return like(call.self)


def _rotary_mul(call: Call) -> Tensor:
    if call.rotate is None:
        return _rotated(call.self, call.r1, call.r2, call.rotary_mode)
    return wide(call.self) * wide(call.r1) + wide(call.self) @ wide(call.rotate) * wide(call.r2)


def _describe_gradients(call: Call) -> tuple[Result, ...]:
    require_shape(call, "grad", call.self.shape)
    return _describe(call), like(call.r1), like(call.r2)


def _gradients(call: Call) -> tuple[Tensor, ...]:
    x, upstream = wide(call.self), wide(call.grad)
    of_turned = upstream * wide(call.r2)
    if call.rotate is None:
        turned, turned_back = _turned(x, call.rotary_mode), -_turned(of_turned, call.rotary_mode)
    else:
        turned, turned_back = x @ wide(call.rotate), of_turned @ wide(call.rotate).T
    return upstream * wide(call.r1) + turned_back, sum_to(upstream * x, call.r1), sum_to(upstream * turned, call.r2)


def _backward(call: Call, upstream: Tensor) -> dict[str, Tensor | None]:
    operands = call.self, call.r1, call.r2, call.rotary_mode, call.rotate
    return dict(zip(("self", "r1", "r2"), torch.ops.npu.npu_rotary_mul_backward(upstream, *operands), strict=True))


def _describe_in_place(call: Call) -> tuple[Tensor, Tensor]:
    require_one_type(call, "query key cos sin", FLOATS)
    require_choice(call, "layout", *_HEAD_AXES)
    require_choice(call, "rotary_mode", "half", "interleave")
    require_rank(call, "query key", 3 if call.layout == "TND" else 4)
    shape = list(call.query.shape)
    require(shape[-1] in (64, 128), f"the heads are {shape[-1]} wide, but must be 64 or 128")
    head_axis = _HEAD_AXES[call.layout]
    shape[head_axis] = call.key.shape[head_axis]
    require_shape(call, "key", shape)
    shape[head_axis] = 1
    for_one_batch = [
        1 if axis == "B" else size for axis, size in zip(call.layout.replace("H", "ND"), shape, strict=True)
    ]
    require_shape(call, "cos sin", shape, for_one_batch)
    return call.query, call.key


def _rotate_in_place(call: Call) -> tuple[Tensor, ...]:
    return tuple(x.copy_(_rotated(x, call.cos, call.sin, call.rotary_mode)) for x in (call.query, call.key))


def _describe_interleaved(call: Call) -> Result:
    require_one_type(call, "x cos sin", HALVES)
    require_rank(call, "x", 4)
    batch, heads, length, _ = call.x.shape
    require_shape(call, "x", (batch, heads, length, _INTERLEAVED_WIDTH))
    require_shape(call, "cos sin", (batch, 1, length, _INTERLEAVED_WIDTH), (batch, 1, 1, _INTERLEAVED_WIDTH))
    return like(call.x)


def _interleaved(call: Call) -> Tensor:
    return _rotated(torch.cat([call.x[..., ::2], call.x[..., 1::2]], -1), call.cos, call.sin, "half")


_OPERANDS = 'Tensor self, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None'
OPERATORS = (
    Fused(
        f"npu_rotary_mul({_OPERANDS}) -> Tensor",
        _describe,
        _rotary_mul,
        Backward(("self", "r1", "r2", "rotate"), _backward),
    ),
    Fused(
        f"npu_rotary_mul_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
        _describe_gradients,
        _gradients,
    ),
    Fused(
        'npu_apply_rotary_pos_emb(Tensor(a!) query, Tensor(b!) key, Tensor cos, Tensor sin, str layout="BSND", '
        'str rotary_mode="half") -> (Tensor(a!), Tensor(b!))',
        _describe_in_place,
        _rotate_in_place,
    ),
    Fused("npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor", _describe_interleaved, _interleaved),
)
