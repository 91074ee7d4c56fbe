"""Activations, with their gradients."""

import torch
from torch import Tensor
from torch.nn.functional import gelu

from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    Backward,
    Call,
    Fused,
    Result,
    like,
    require,
    require_broadcast,
    require_choice,
    require_range,
    require_rank,
    require_shape,
    require_type,
    wide,
)

_FAST_GELU_SLOPE = 1.702
_MASKED_SCORE = -10_000.0


def _describe_halved(call: Call) -> Result:
    require_type(call, "self", FLOATS)
    require_range(call, "dim", -call.self.dim(), call.self.dim() - 1)
    shape = list(call.self.shape)
    require(shape[call.dim] % 2 == 0, f"it halves dimension {call.dim}, but its size is {shape[call.dim]}")
    shape[call.dim] //= 2
    return Result(shape, call.self.dtype)


def _swiglu(call: Call) -> Tensor:
    gate, value = wide(call.self).tensor_split(2, call.dim)
    return torch.nn.functional.silu(gate) * value


def _describe_gradient_of_halved(call: Call) -> Result:
    require_shape(call, "grad_output", _describe_halved(call).shape)
    return like(call.self)


def _swiglu_gradient(call: Call) -> Tensor:
    gate, value = wide(call.self).tensor_split(2, call.dim)
    upstream = wide(call.grad_output)
    opening = gate.sigmoid()
    return torch.cat([upstream * value * opening * (1 + gate * (1 - opening)), upstream * gate * opening], call.dim)


def _swiglu_backward(call: Call, upstream: Tensor) -> dict[str, Tensor | None]:
    return {"self": torch.ops.npu.npu_swiglu_backward(upstream, call.self, call.dim)}


def _describe_geglu(call: Call) -> tuple[Result, Result]:
    require_choice(call, "approximate", 0, 1)
    return _describe_halved(call), _describe_halved(call)


def _gate_and_value(call: Call) -> tuple[Tensor, Tensor]:
    left, right = wide(call.self).tensor_split(2, call.dim)
    return (left, right) if call.activate_left else (right, left)


def _geglu(call: Call) -> tuple[Tensor, Tensor]:
    gate, value = _gate_and_value(call)
    opened = gelu(gate, approximate="tanh" if call.approximate else "none")
    return opened * value, opened


def _geglu_gradient(call: Call) -> Tensor:
    gate, value = _gate_and_value(call)
    upstream = wide(call.grad_output)
    of_gate = torch.ops.aten.gelu_backward(upstream * value, gate, approximate="tanh" if call.approximate else "none")
    of_value = upstream * call.gelu
    return torch.cat([of_gate, of_value] if call.activate_left else [of_value, of_gate], call.dim)


def _geglu_backward(call: Call, upstream: Tensor, _: None) -> dict[str, Tensor | None]:
    options = call.dim, call.approximate, call.activate_left
    return {"self": torch.ops.npu.npu_geglu_grad(upstream, call.self, call.gelu, *options)}


def _describe_same(call: Call) -> Result:
    require_type(call, "self", FLOATS)
    return like(call.self)


def _fast_gelu(call: Call) -> Tensor:
    return wide(call.self) * (_FAST_GELU_SLOPE * wide(call.self)).sigmoid()


def _fast_gelu_gradient(call: Call) -> Tensor:
    scaled = _FAST_GELU_SLOPE * wide(call.self)
    opening = scaled.sigmoid()
    return wide(call.grad) * opening * (1 + scaled * (1 - opening))


def _fast_gelu_backward(call: Call, upstream: Tensor) -> dict[str, Tensor | None]:
    return {"self": torch.ops.npu.npu_fast_gelu_backward(upstream, call.self)}


def _describe_softmax(call: Call, name: str) -> Result:
    require_type(call, name, FLOATS)
    require_type(call, "mask", (torch.bool,))
    require_rank(call, f"{name} mask", 4)
    require_broadcast(call, "mask", getattr(call, name).shape)
    return like(getattr(call, name))


def _masked_softmax(call: Call) -> Tensor:
    return (wide(call.x) * call.scale).masked_fill(call.mask, _MASKED_SCORE).softmax(-1)


def _masked_softmax_gradient(call: Call) -> Tensor:
    weighted = wide(call.y_grad) * wide(call.y)
    return ((weighted - wide(call.y) * weighted.sum(-1, keepdim=True)) * call.scale).masked_fill(call.mask, 0)


def _masked_softmax_backward(call: Call, upstream: Tensor) -> dict[str, Tensor | None]:
    return {"x": torch.ops.npu.npu_scaled_masked_softmax_backward(upstream, call.y, call.mask, call.scale)}


OPERATORS = (
    Fused(
        "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
        _describe_halved,
        _swiglu,
        Backward(("self",), _swiglu_backward),
    ),
    Fused(
        "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
        _describe_gradient_of_halved,
        _swiglu_gradient,
    ),
    Fused(
        "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor y, Tensor gelu)",
        _describe_geglu,
        _geglu,
        Backward(("self", "gelu"), _geglu_backward, ("gelu",)),
    ),
    Fused(
        "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int approximate=1, "
        "bool activate_left=False) -> Tensor",
        _describe_gradient_of_halved,
        _geglu_gradient,
    ),
    Fused("npu_fast_gelu(Tensor self) -> Tensor", _describe_same, _fast_gelu, Backward(("self",), _fast_gelu_backward)),
    Fused("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor", _describe_same, _fast_gelu_gradient),
    Fused(
        "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> (Tensor y)",
        lambda call: _describe_softmax(call, "x"),
        _masked_softmax,
        Backward(("y", "mask"), _masked_softmax_backward),
        unsimulated=("fixed_triu_mask",),
    ),
    Fused(
        "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale, "
        "bool fixed_triu_mask=False) -> Tensor",
        lambda call: _describe_softmax(call, "y"),
        _masked_softmax_gradient,
        unsimulated=("fixed_triu_mask",),
    ),
)
