"""Operators that work element by element."""

from collections.abc import Callable
from functools import partial
from math import pi, sqrt
from typing import Any

from npudbg.kernels.tile.models.given import Given, Model, Stage, named, require
from npudbg.kernels.tile.models.rows import by_rows
from npudbg.kernels.tile.models.terms import Term, scaled

_FIRST = "self selfRef input x in0"
_SECOND = "other scalar scalars exponent in1"
_GRADIENT = "grad_output grad_out"
_TANH_SCALE = sqrt(2 / pi)
_TANH_CUBE = 0.044715


def _gelu(x: Term, approximate: Any) -> Any:
    if approximate in ("tanh", 1):
        return 0.5 * x * (1 + Term("tanh", _TANH_SCALE * (x + _TANH_CUBE * x * x * x)))
    return 0.5 * x * (1 + Term("erf", x / sqrt(2)))


def _gelu_backward(grad: Term, x: Term, approximate: Any) -> Any:
    square = x * x
    if approximate in ("tanh", 1):
        tanh = Term("tanh", _TANH_SCALE * x * (1 + _TANH_CUBE * square))
        return 0.5 * grad * (1 + tanh + x * (1 - tanh * tanh) * _TANH_SCALE * (1 + 3 * _TANH_CUBE * square))
    return grad * (0.5 * (1 + Term("erf", x / sqrt(2))) + x * Term("exp", -0.5 * square) / sqrt(2 * pi))


def _silu(x: Term) -> Any:
    return x * Term("sigmoid", x)


def _silu_backward(grad: Term, x: Term) -> Any:
    gate = Term("sigmoid", x)
    return grad * gate * (1 + x * (1 - gate))


def _clamp(x: Term, low: Any, high: Any) -> Any:
    x = x if low is None else Term("maximum", x, low)
    return x if high is None else Term("minimum", x, high)


def _hard_sigmoid(x: Term, slope: float | None, offset: float | None) -> Any:
    slope = 1 / 6 if slope is None else slope
    return _clamp(x * slope + (0.5 if offset is None else offset), 0, 1)


def _divide(x: Term, other: Any, rounding: str | None) -> Any:
    return Term(rounding, x / other) if rounding else x / other


def _unary(op: str, x: Term, base: Any, scale: Any, shift: Any) -> Term:
    require(base in (None, -1) and scale in (None, 1) and not shift)
    return Term(op, x)


def _elementwise(formula: Callable[..., Any], *names: str) -> Model:
    """Return the model of a formula of the arguments with these names. Front ends' other names follow after a space."""

    def model(given: Given) -> list[Stage]:
        return by_rows(given, formula, [given.get(one) for one in names], given.outputs[:1], given.outputs[0].shape)

    return model


def _halves(given: Given, tensor: Any) -> list[Any]:
    axis = given.get("dim", -1) % len(tensor.shape)
    middle = tensor.shape[axis] // 2
    return [tensor[(slice(None),) * axis + (part,)] for part in (slice(0, middle), slice(middle, 2 * middle))]


def _swiglu(given: Given) -> list[Stage]:
    halves = _halves(given, given.get(_FIRST))
    return by_rows(given, lambda gate, x: _silu(gate) * x, halves, given.outputs, halves[0].shape)


def _swiglu_backward(given: Given) -> list[Stage]:
    def formula(grad: Term, gate: Term, x: Term) -> tuple[Any, ...]:
        return _silu_backward(grad * x, gate), grad * gate * Term("sigmoid", gate)

    grad = given.get(_GRADIENT)
    arguments = [grad, *_halves(given, given.get(_FIRST))]
    return by_rows(given, formula, arguments, _halves(given, given.outputs[0]), grad.shape)


def _geglu(given: Given) -> list[Stage]:
    def formula(gate: Term, x: Term) -> tuple[Any, ...]:
        opened = _gelu(gate, given.get("approximate"))
        return opened * x, opened

    halves = _halves(given, given.get(_FIRST))
    if not given.get("activate_left"):
        halves.reverse()
    return by_rows(given, formula, halves, given.outputs, halves[0].shape)


def _joined(given: Given) -> list[Stage]:
    """Copy each of some tensors into its part of the output."""
    out = given.outputs[0]
    axis = given.get("dim", 0) % len(out.shape)
    stages = []
    start = 0
    for part in (part for part in given.get("tensors") if part is not None):
        shape = part.shape if len(part.shape) == len(out.shape) else (*part.shape[:axis], 1, *part.shape[axis:])
        target = out[(slice(None),) * axis + (slice(start, start + shape[axis]),)]
        stages += by_rows(given, lambda x: x, [part.reshape(shape)], [target], shape)
        start += shape[axis]
    return stages


_UNARY = "exp log sqrt rsqrt reciprocal tanh sigmoid sin cos tan erf floor ceil trunc sign relu log2 log10 sinh cosh"
_COMPARISONS = ("lt Less", "gt Greater", "eq Equal", "le LessEqual", "ge GreaterEqual", "ne NotEqual")
MODELS = named(
    {
        **{op: _elementwise(partial(_unary, op), _FIRST, "base", "scale", "shift") for op in _UNARY.split()},
        **{
            f"{names} {names[:2]}Tensor {names[:2]}Scalar": _elementwise(
                partial(lambda mode, x, y: Term("test", x, y, mode), mode), _FIRST, _SECOND
            )
            for mode, names in enumerate(_COMPARISONS)
        },
        "add Adds AddV2": _elementwise(lambda x, y, alpha: x + scaled(y, alpha), _FIRST, _SECOND, "alpha"),
        "sub Subs": _elementwise(lambda x, y, alpha: x - scaled(y, alpha), _FIRST, _SECOND, "alpha"),
        "rsub": _elementwise(lambda x, y, alpha: y - scaled(x, alpha), _FIRST, _SECOND, "alpha"),
        "mul Muls": _elementwise(lambda x, y: x * y, _FIRST, _SECOND),
        "div Divs RealDiv": _elementwise(_divide, _FIRST, _SECOND, "rounding_mode"),
        "pow PowTensorScalar PowTensorTensor": _elementwise(lambda x, y: Term("power", x, y), _FIRST, _SECOND),
        "maximum": _elementwise(lambda x, y: Term("maximum", x, y), _FIRST, _SECOND),
        "minimum": _elementwise(lambda x, y: Term("minimum", x, y), _FIRST, _SECOND),
        "neg": _elementwise(lambda x: -x, _FIRST),
        "abs": _elementwise(lambda x: Term("absolute", x), _FIRST),
        "clamp clamp_min clamp_max hardtanh ClipByValue": _elementwise(
            _clamp, _FIRST, "min min_val clipValueMin in1", "max max_val clipValueMax in2"
        ),
        "lerp": _elementwise(lambda x, end, weight: x + weight * (end - x), _FIRST, "end tensors1", "weight weights"),
        "addcmul": _elementwise(
            lambda x, a, b, value: x + scaled(a * b, value), _FIRST, "tensor1", "tensor2", "value scalars"
        ),
        "addcdiv": _elementwise(
            lambda x, a, b, value: x + scaled(a / b, value), _FIRST, "tensor1", "tensor2", "value scalars"
        ),
        "where SWhere Select SelectV2": _elementwise(
            lambda on, a, b: Term("where", on, a, b), "condition in0", "self in1", "other in2"
        ),
        "masked_fill MaskedFillScalar": _elementwise(
            lambda x, on, value: Term("where", on, value, x), "self selfRef", "mask", "value"
        ),
        "gelu GeluV2": _elementwise(_gelu, _FIRST, "approximate"),
        "gelu_backward": _elementwise(_gelu_backward, _GRADIENT, "self", "approximate"),
        "silu": _elementwise(_silu, _FIRST),
        "Swish": _elementwise(lambda x, scale: x * Term("sigmoid", scaled(x, scale)), _FIRST, "scale"),
        "silu_backward": _elementwise(_silu_backward, _GRADIENT, "self"),
        "leaky_relu": _elementwise(lambda x, slope: Term("leaky_relu", x, slope), _FIRST, "negative_slope"),
        "hardswish": _elementwise(lambda x: x * _clamp(x + 3, 0, 6) / 6, _FIRST),
        "hardsigmoid": _elementwise(_hard_sigmoid, _FIRST, "alpha", "beta"),
        "mish": _elementwise(lambda x: x * Term("tanh", Term("log", 1 + Term("exp", x))), _FIRST),
        "_prelu_kernel PRelu": _elementwise(lambda x, slope: Term("where", x < 0, x * slope, x), _FIRST, "weight in1"),
        "swiglu": _swiglu,
        "swiglu_backward": _swiglu_backward,
        "geglu": _geglu,
        "logical_and": _elementwise(lambda x, y: x.differs(0) * y.differs(0), _FIRST, _SECOND),
        "logical_or": _elementwise(lambda x, y: Term("maximum", x.differs(0), y.differs(0)), _FIRST, _SECOND),
        "logical_not": _elementwise(lambda x: x.equals(0), _FIRST),
        "threshold_backward": _elementwise(
            lambda grad, x, low: Term("where", x <= low, 0, grad), _GRADIENT, "self", "threshold"
        ),
        "sigmoid_backward": _elementwise(lambda grad, y: grad * y * (1 - y), _GRADIENT, "output"),
        "tanh_backward": _elementwise(lambda grad, y: grad * (1 - y * y), _GRADIENT, "output"),
        "native_dropout_backward": _elementwise(lambda grad, on, scale: grad * on * scale, _GRADIENT, "mask", "scale"),
        "copy _to_copy clone Cast": _elementwise(lambda x: x, f"src {_FIRST}"),
        "fill FillScalar": _elementwise(lambda value: value, "value"),
        "zero": _elementwise(lambda: 0),
        "cat stack": _joined,
    }
)
