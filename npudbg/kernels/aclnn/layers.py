"""The aclnn operators for normalisations, gated activations and rotary embeddings."""

from math import prod
from typing import Any

import numpy as np

from npudbg.kernels.aclnn.definition import (
    Call,
    Definition,
    axis_in,
    computed_by,
    require,
    require_choice,
    require_shape,
    require_type,
    spec_of,
    with_size,
)
from npudbg.kernels.aclnn.pointwise import GELUS, graph_function
from npudbg.kernels.aclnn.promotion import converted, type_of
from npudbg.kernels.aclnn.reductions import partial_results
from npudbg.kernels.operator import broadcast
from npudbg.kernels.tensors import FLOATS, Array, Shape, Spec, widened

_silu = graph_function("Swish")


def _statistics(x: Spec, normalised: Shape, name: str) -> Spec:
    """Describe a value for each row that is normalised. `normalised` must be the last axes of x."""
    wrong = f"{name} is {list(normalised)}, which is not the last axes of {list(x.shape)}"
    require(normalised and x.shape[-len(normalised) :] == tuple(normalised), wrong)
    return Spec("float32", (*x.shape[: -len(normalised)], *[1] * len(normalised)))


def _normalised(x: Array, first_axis: int, epsilon: float) -> tuple[Array, Array, Array]:
    """Return x normalised over the axes from one on, its mean, and the reciprocal of its deviation."""
    y, mean, variance = computed_by("LayerNorm", widened(x), begin_norm_axis=first_axis, epsilon=max(epsilon, 0.0))
    return y, mean, 1 / np.sqrt(variance + epsilon)


def _affine(y: Array, weight: Array | None, bias: Array | None, shape: Shape) -> Array:
    if weight is not None:
        y = y * widened(weight).reshape(shape)
    return y if bias is None else y + widened(bias).reshape(shape)


def _infer_layer_norm(call: Call) -> tuple[Spec, ...]:
    require_type(call, "input weight bias", FLOATS)
    require_shape(call, "weight bias", call.normalizedShape)
    statistics = _statistics(call.input, call.normalizedShape, "normalizedShape")
    return spec_of(call.input), statistics, statistics


def _layer_norm(call: Call) -> tuple[Array, ...]:
    y, mean, rstd = _normalised(call.input, -len(call.normalizedShape), call.eps)
    return _affine(y, call.weight, call.bias, call.normalizedShape), mean, rstd


def _infer_group_norm(call: Call) -> tuple[Spec, ...]:
    require_type(call, "self gamma beta", FLOATS)
    shape = call.self.shape
    fits = len(shape) >= 2 and (call.N, call.C, call.HxW) == (shape[0], shape[1], prod(shape[2:]))
    require(fits, f"N, C and HxW are {call.N}, {call.C} and {call.HxW}, but self has the shape {list(shape)}")
    require(call.group > 0 and call.C % call.group == 0, f"{call.C} channels do not make {call.group} equal groups")
    require_shape(call, "gamma beta", (call.C,))
    statistics = Spec(call.self.dtype, (call.N, call.group))
    return spec_of(call.self), statistics, statistics


def _group_norm(call: Call) -> tuple[Array, ...]:
    y, mean, rstd = _normalised(call.self.reshape(call.N, call.group, call.C // call.group * call.HxW), 2, call.eps)
    return _affine(y.reshape(call.N, call.C, call.HxW), call.gamma, call.beta, (call.C, 1)), mean, rstd


def _infer_batch_norm(call: Call) -> tuple[Spec, ...]:
    per_channel = "weight bias runningMean runningVar"
    require_type(call, f"input {per_channel}", FLOATS)
    require(len(call.input.shape) >= 2, f"input has the shape {list(call.input.shape)}, which has no channels")
    statistics = Spec("float32", call.input.shape[1:2])
    require_shape(call, per_channel, statistics.shape)
    require(call.training or (call.runningMean and call.runningVar), "outside training it needs the running statistics")
    return statistics, statistics, spec_of(call.input), statistics, statistics


def _batch_norm(call: Call) -> tuple[Any, ...]:
    x = widened(call.input)
    running = [one if one is None else widened(one) for one in (call.runningMean, call.runningVar)]
    mean, variance = running
    if call.training:
        axes = (0, *range(2, x.ndim))
        mean, variance = x.mean(axes), x.var(axes)
        count = x.size // max(x.shape[1], 1)
        seen = mean, variance * count / max(count - 1, 1)
        running = [
            old if old is None else old + (new - old) * call.momentum for old, new in zip(running, seen, strict=True)
        ]
    assert mean is not None
    assert variance is not None
    (y,) = computed_by("BNInfer", x, np.ones_like(mean), np.zeros_like(mean), mean, variance, epsilon=call.eps)
    y = _affine(y, call.weight, call.bias, (-1, *[1] * (x.ndim - 2)))
    return *running, y, mean, 1 / np.sqrt(variance + call.eps)


def _infer_rms_norm(x: Spec, call: Call) -> tuple[Spec, Spec]:
    require_type(call, "gamma", FLOATS)
    require(call.epsilon >= 0, f"epsilon is {call.epsilon}, but cannot be negative")
    shape = call.gamma.shape
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    require(len(call.gamma.shape) <= len(x.shape), "gamma has more dimensions than x")
    return spec_of(x), _statistics(x, shape, "gamma's shape")


def _infer_plain_rms_norm(call: Call) -> tuple[Spec, Spec]:
    require_type(call, "x", FLOATS)
    return _infer_rms_norm(call.x, call)


def _rms_norm(x: Array, call: Call) -> list[Array]:
    return computed_by("RmsNorm", widened(x), call.gamma, epsilon=call.epsilon)


def _infer_add_rms_norm(call: Call) -> tuple[Spec, ...]:
    require_type(call, "x1 x2", FLOATS)
    require_type(call, "x2", (call.x1.dtype,))
    require_shape(call, "x2", call.x1.shape)
    return *_infer_rms_norm(call.x1, call), spec_of(call.x1)


def _add_rms_norm(call: Call) -> list[Array]:
    total = converted(widened(call.x1) + widened(call.x2), type_of(call.x1))
    return [*_rms_norm(total, call), total]


def _halved(call: Call, name: str) -> Spec:
    require_type(call, name, FLOATS)
    x = getattr(call, name)
    axis = axis_in(x, call.dim)
    require(x.shape and x.shape[axis] % 2 == 0, f"axis {axis} of {list(x.shape)} cannot be halved")
    return with_size(x, axis, x.shape[axis] // 2)


def _swi_glu(call: Call) -> Any:
    gate, value = np.split(widened(call.x), 2, call.dim)
    return _silu(gate) * value


def _infer_ge_glu(call: Call) -> tuple[Spec, Spec]:
    require_choice(call, "approximate", 0, 1)
    return _halved(call, "self"), _halved(call, "self")


def _ge_glu(call: Call) -> tuple[Array, Array]:
    left, right = np.split(widened(call.self), 2, call.dim)
    gate, value = (left, right) if call.activateLeft else (right, left)
    activated = GELUS[call.approximate](gate)
    return activated * value, activated


def _infer_rotary(call: Call) -> Spec:
    require_type(call, "x cos sin", FLOATS)
    require_choice(call, "mode", 0, 1)
    shape = call.x.shape
    require(shape and shape[-1] % 2 == 0, f"the last axis of {list(shape)} cannot be halved")
    require(broadcast(shape, call.cos.shape, call.sin.shape) == shape, "cos and sin must broadcast to x")
    return spec_of(call.x)


def _rotary(call: Call) -> Any:
    x = widened(call.x)
    if call.mode == 0:
        first, second = np.split(x, 2, -1)
        turned = np.concatenate([-second, first], -1)
    else:
        turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * widened(call.cos) + turned * widened(call.sin)


DEFINITIONS = [
    Definition(
        "LayerNorm",
        "input, ints normalizedShape, weight?, bias?, double eps, out out, out meanOut?, out rstdOut?",
        _infer_layer_norm,
        _layer_norm,
    ),
    Definition(
        "GroupNorm",
        "self, gamma?, beta?, int64_t N, int64_t C, int64_t HxW, int64_t group, double eps, "
        "out out, out meanOut, out rstdOut",
        _infer_group_norm,
        _group_norm,
    ),
    Definition(
        "BatchNorm",
        "input, weight?, bias?, inout runningMean?, inout runningVar?, bool training, double momentum, double eps, "
        "out output, out saveMean?, out saveInvstd?",
        _infer_batch_norm,
        _batch_norm,
        scratch=partial_results,
        writes_inout_if="training",
    ),
    Definition(
        "RmsNorm",
        "x, gamma, double epsilon, const_out yOut, const_out rstdOut",
        _infer_plain_rms_norm,
        lambda call: _rms_norm(call.x, call),
        scratch=partial_results,
    ),
    Definition(
        "AddRmsNorm",
        "x1, x2, gamma, double epsilon, out yOut, out rstdOut, out xOut",
        _infer_add_rms_norm,
        _add_rms_norm,
        scratch=partial_results,
    ),
    Definition("SwiGlu", "x, int64_t dim, const_out out", lambda call: _halved(call, "x"), _swi_glu),
    Definition(
        "GeGluV3",
        "self, int64_t dim, int64_t approximate, bool activateLeft, out out, out outGelu",
        _infer_ge_glu,
        _ge_glu,
        "geglu",
    ),
    Definition("RotaryPositionEmbedding", "x, cos, sin, int64_t mode, const_out yOut", _infer_rotary, _rotary),
]
