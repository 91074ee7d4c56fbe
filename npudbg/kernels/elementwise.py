"""Operators that work element by element."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npudbg._core.special import erf
from npudbg.kernels.operator import Attrs, Operator, Problem, bad_attr, bad_type, broadcast
from npudbg.kernels.tensors import (
    EVERY_TYPE,
    FLOATS,
    INTEGERS,
    NUMBERS,
    NUMPY_TYPES,
    TYPE_NAMES,
    Array,
    Spec,
    widened,
)


def _infer(problem: Problem) -> list[Spec]:
    slots = range(len(problem.inputs))
    return [Spec(problem.same_type(*slots), broadcast(*(problem.input(slot).shape for slot in slots)))]


def _variant(problem: Problem) -> str:
    return "broadcast" if len({spec.shape for spec in problem.inputs if spec}) > 1 else ""


def _operator(
    names: str,
    arity: int,
    dtypes: Sequence[str],
    function: Callable[..., Any],
    output_type: str | None = None,
    **defaults: Any,
) -> Operator:
    """Build an operator from a NumPy function, which takes the inputs and then the attributes in `defaults`.

    The result has the inputs' type, unless `output_type` names another.
    """

    def compute(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
        return [function(*map(widened, arrays), **{name: problem.attrs[name] for name in defaults})]

    def infer(problem: Problem) -> list[Spec]:
        _check_attrs(problem.attrs, defaults)
        return [spec._replace(dtype=output_type or spec.dtype) for spec in _infer(problem)]

    return Operator(
        tuple(names.split()),
        (arity, arity),
        dtypes,
        infer,
        compute,
        defaults,
        variant=_variant,
        any_format=True,
        function=function,
    )


def _check_attrs(attrs: Attrs, defaults: Attrs) -> None:
    if "base" in defaults and attrs["base"] != -1 and attrs["base"] <= 0:
        raise bad_attr("base must be positive, or -1 for e")
    if "approximate" in defaults and attrs["approximate"] not in ("none", "tanh"):
        raise bad_attr("approximate must be 'none' or 'tanh'")


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.name not in INTEGERS:
        return a / b
    return (a - np.fmod(a, b)) // b  # Integers round towards zero, as in C.


def _exp(x: Array, base: float, scale: float, shift: float) -> Any:
    power = x if (scale, shift) == (1, 0) else x * scale + shift
    return np.exp(power if base == -1 else power * math.log(base))


def _gelu(x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def _erf(x: Array) -> Array:
    result = np.array(x, order="C")
    erf(result.reshape(-1))
    return result


def _power(x: Array, exponent: Array) -> Any:
    return np.power(x, exponent.item() if exponent.size == 1 else exponent)  # A scalar has fast paths.


def _hard_sigmoid(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Any:
    return np.clip(x * alpha + beta, 0, 1)


def _infer_cast(problem: Problem) -> list[Spec]:
    number = problem.attrs.get("dst_type")
    if number is None and not problem.outputs:
        raise bad_attr("the attribute dst_type is missing")
    dtype = problem.outputs[0].dtype if number is None else TYPE_NAMES.get(number, str(number))
    if dtype not in EVERY_TYPE:
        raise bad_type(f"it cannot produce {dtype}")
    return [Spec(dtype, problem.input(0).shape)]


def _cast(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x, target = widened(arrays[0]), problem.outputs[0].dtype
    if x.dtype.kind == "f" and target in INTEGERS:
        return [float_to_integer(x, NUMPY_TYPES[target])]
    if problem.attrs["truncate"] and x.dtype.kind == "f" and target in FLOATS:
        nearest = x.astype(NUMPY_TYPES[target])
        bits = nearest.view(f"u{nearest.itemsize}")
        # Where rounding went away from zero, the float just before it is the truncated value.
        rounded_up = np.abs(widened(nearest)) > np.abs(x)
        return [np.where(rounded_up, bits - bits.dtype.type(1), bits).view(nearest.dtype)]
    return [x]


def float_to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    """Round towards zero, clamp to the type's range, and make NaN 0. NumPy leaves such cases to the processor."""
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
    too_high = wide >= float(limits.max)
    inside = np.where(too_high, 0, np.maximum(wide, float(limits.min))).astype(dtype)
    return np.where(too_high, dtype.type(limits.max), inside)


def _condition_shape(problem: Problem, by_row: bool) -> tuple[int, ...]:
    """Return the shape as which the condition broadcasts. In Select, but not SelectV2, a vector picks whole rows."""
    condition, x = problem.input(0).shape, problem.input(1).shape
    if by_row and len(x) > 1 and condition == x[:1]:
        return condition + (1,) * (len(x) - 1)
    return condition


def _select(name: str, by_row: bool) -> Operator:
    def infer(problem: Problem) -> list[Spec]:
        if problem.input(0).dtype not in ("bool", "int8", "uint8"):
            raise bad_type(f"the condition is {problem.input(0).dtype}, but must be bool")
        shapes = _condition_shape(problem, by_row), problem.input(1).shape, problem.input(2).shape
        return [Spec(problem.same_type(1, 2), broadcast(*shapes))]

    def compute(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
        return [np.where(arrays[0].reshape(_condition_shape(problem, by_row)), arrays[1], arrays[2])]

    return Operator((name,), (3, 3), EVERY_TYPE, infer, compute, typed_by=1, any_format=True)


OPERATORS = [
    _operator("Add AddV2", 2, NUMBERS, np.add),
    _operator("Sub", 2, NUMBERS, np.subtract),
    _operator("Mul", 2, NUMBERS, np.multiply),
    _operator("RealDiv Div", 2, NUMBERS, _divide),
    _operator("Exp", 1, FLOATS, _exp, base=-1.0, scale=1.0, shift=0.0),
    _operator("Sqrt", 1, FLOATS, np.sqrt),
    _operator("Relu", 1, NUMBERS, lambda x: np.maximum(x, 0)),
    _operator("Gelu GeluV2", 1, FLOATS, _gelu, approximate="none"),
    _operator("Sigmoid", 1, FLOATS, lambda x: 1 / (1 + np.exp(-x))),
    _operator("Tanh", 1, FLOATS, np.tanh),
    _operator("Erf", 1, FLOATS, _erf),
    _operator("Log", 1, FLOATS, np.log),
    _operator("Sin", 1, FLOATS, np.sin),
    _operator("Cos", 1, FLOATS, np.cos),
    _operator("Tan", 1, FLOATS, np.tan),
    _operator("Asin", 1, FLOATS, np.arcsin),
    _operator("Acos", 1, FLOATS, np.arccos),
    _operator("Atan", 1, FLOATS, np.arctan),
    _operator("Sinh", 1, FLOATS, np.sinh),
    _operator("Cosh", 1, FLOATS, np.cosh),
    _operator("Expm1", 1, FLOATS, np.expm1),
    _operator("Log1p", 1, FLOATS, np.log1p),
    _operator("Log2", 1, FLOATS, np.log2),
    _operator("Log10", 1, FLOATS, np.log10),
    _operator("Rsqrt", 1, FLOATS, lambda x: 1 / np.sqrt(x)),
    _operator("Swish", 1, FLOATS, lambda x: x / (1 + np.exp(-x))),
    _operator("Round", 1, FLOATS, np.rint),
    _operator("Trunc", 1, FLOATS, np.trunc),
    _operator("Floor", 1, FLOATS, np.floor),
    _operator("Ceil", 1, FLOATS, np.ceil),
    _operator("Reciprocal", 1, FLOATS, np.reciprocal),
    _operator("Softplus", 1, FLOATS, lambda x: np.logaddexp(x, 0)),
    _operator("LeakyRelu", 1, FLOATS, lambda x, alpha: np.where(x < 0, x * alpha, x), alpha=0.01),
    _operator("HardSigmoid", 1, FLOATS, _hard_sigmoid, alpha=1 / 6, beta=0.5),
    _operator("HardSwish", 1, FLOATS, lambda x: x * _hard_sigmoid(x)),
    _operator("Abs", 1, NUMBERS, np.abs),
    _operator("Neg", 1, NUMBERS, np.negative),
    _operator("Pow", 2, FLOATS, _power),
    _operator("PRelu", 2, FLOATS, lambda x, slope: np.where(x < 0, x * slope, x)),
    _operator("Maximum", 2, NUMBERS, np.maximum),
    _operator("Minimum", 2, NUMBERS, np.minimum),
    _operator("ClipByValue", 3, NUMBERS, lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    _operator("Equal", 2, EVERY_TYPE, np.equal, "bool"),
    _operator("NotEqual", 2, EVERY_TYPE, np.not_equal, "bool"),
    _operator("Less", 2, NUMBERS, np.less, "bool"),
    _operator("LessEqual", 2, NUMBERS, np.less_equal, "bool"),
    _operator("Greater", 2, NUMBERS, np.greater, "bool"),
    _operator("GreaterEqual", 2, NUMBERS, np.greater_equal, "bool"),
    _operator("LogicalAnd", 2, EVERY_TYPE, np.logical_and, "bool"),
    _operator("LogicalOr", 2, EVERY_TYPE, np.logical_or, "bool"),
    _operator("LogicalNot", 1, EVERY_TYPE, np.logical_not, "bool"),
    Operator(
        ("Cast",),
        inputs=(1, 1),
        dtypes=EVERY_TYPE,
        infer=_infer_cast,
        compute=_cast,
        defaults={"truncate": False},
        other_attrs=("dst_type",),
        any_format=True,
    ),
    _select("Select", by_row=True),
    _select("SelectV2", by_row=False),
]
