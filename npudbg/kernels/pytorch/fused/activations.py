"""Activations, with their gradients."""

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    Backward,
    Call,
    Fused,
    Result,
    like,
    require,
    require_range,
    require_shape,
    require_type,
    wide,
)


def _describe_swiglu(call: Call) -> Result:
    require_type(call, "self", FLOATS)
    require_range(call, "dim", -call.self.dim(), call.self.dim() - 1)
    shape = list(call.self.shape)
    require(shape[call.dim] % 2 == 0, f"it halves dimension {call.dim}, but its size is {shape[call.dim]}")
    shape[call.dim] //= 2
    return Result(shape, call.self.dtype)


def _swiglu(call: Call) -> Tensor:
    gate, value = wide(call.self).tensor_split(2, call.dim)
    return torch.nn.functional.silu(gate) * value


def _describe_swiglu_gradient(call: Call) -> Result:
    require_shape(call, "grad_output", _describe_swiglu(call).shape)
    return like(call.self)


def _swiglu_gradient(call: Call) -> Tensor:
    gate, value = wide(call.self).tensor_split(2, call.dim)
    upstream = wide(call.grad_output)
    opening = gate.sigmoid()
    return torch.cat([upstream * value * opening * (1 + gate * (1 - opening)), upstream * gate * opening], call.dim)


def _swiglu_backward(call: Call, upstream: Tensor) -> dict[str, Tensor | None]:
    return {"self": torch.ops.npu.npu_swiglu_backward(upstream, call.self, call.dim)}


OPERATORS = (
    Fused(
        "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
        _describe_swiglu,
        _swiglu,
        Backward(("self",), _swiglu_backward),
    ),
    Fused(
        "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
        _describe_swiglu_gradient,
        _swiglu_gradient,
    ),
)
