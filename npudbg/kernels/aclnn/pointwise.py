"""The aclnn operators that work element by element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from npudbg.kernels import registry
from npudbg.kernels.aclnn import signatures
from npudbg.kernels.aclnn.definition import Call, Definition, Kernel, named_type, require, require_choice, require_type
from npudbg.kernels.aclnn.promotion import as_float, computing, converted, promoted, type_of
from npudbg.kernels.operator import bad_type, broadcast
from npudbg.kernels.tensors import EVERY_TYPE, FLOATS, NUMBERS, Array, Spec, widened

_MUTABLE_IN_PLACE = ("Cos", "Div", "Divs", "Exp", "Mul", "Muls", "Relu", "Sin", "Sub", "Subs", "Threshold")
_WITHOUT_IN_PLACE = (
    *("Abs", "Clamp", "ClampMin", "Gelu", "GeluV2", "Maximum", "Minimum", "PowScalarTensor", "SWhere", "Sign"),
    *("Silu", "Softplus", "Cast", "Sum"),
)
_NARROW = ("float16", "bfloat16")
_MASKS = ("bool", "uint8")


def graph_function(op_type: str, **attrs: Any) -> Callable[..., Any]:
    """Return what one of the registry's elementwise operators does to arrays of one type, which are not narrow."""
    operator = registry.find(op_type)
    assert operator.function
    attrs = {**operator.defaults, **attrs}
    return partial(operator.function, **attrs) if attrs else operator.function


@dataclass(frozen=True)
class _Scaled:
    """A sum or a difference whose second operand is first multiplied by alpha."""

    unscaled: Callable[..., Any]

    def __call__(self, x: Array, other: Array, alpha: Array) -> Any:
        return self.unscaled(x, other if alpha.item() == 1 else other * alpha)


def _shape(*operands: Any) -> tuple[int, ...]:
    return broadcast(*(one.shape for one in operands if hasattr(one, "shape")))


def _pointwise(
    name: str,
    signature: str,
    function: Callable[..., Any],
    dtypes: Sequence[str] = EVERY_TYPE,
    gives: str = "",
    factors: str = "",
    header: str = "",
) -> Definition:
    """Build an operator from a function, which takes all tensors and scalars in their common type.

    `gives` is `float` if integers are computed as floats, `bool` for a test, and empty otherwise. The scalars named in
    `factors` have no say in the common type, unless they have a fraction.
    """
    names = [one.name for one in signatures.parse(signature) if one.is_read or one.kind == "scalar"]
    is_factor = [name in factors.split() for name in names]

    def common_type(operands: list[Any]) -> str:
        pairs = zip(operands, is_factor, strict=True)
        dtype = promoted(*(one for one, factor in pairs if not (factor and float(one).is_integer())))
        return as_float(dtype) if gives == "float" else dtype

    def infer(call: Call) -> Spec:
        operands = [getattr(call, name) for name in names]
        dtype = common_type(operands)
        if promoted(*(one for one in operands if isinstance(one, Spec))) not in dtypes:
            given = ", ".join(
                f"{name} is {one.dtype}" for name, one in zip(names, operands, strict=True) if hasattr(one, "dtype")
            )
            raise bad_type(f"{given}, but it takes {', '.join(dtypes)}")
        return Spec("bool" if gives == "bool" else dtype, _shape(*operands))

    def specialise(call: Call) -> Kernel:
        operands = [getattr(call, name) for name in names]
        dtype = common_type(operands)
        prepare = partial(_for_a_test if gives == "bool" else computing, dtype=dtype)
        places = [at for at, one in enumerate(operands) if isinstance(one, Spec)]
        known = [one if one is None or at in places else prepare(one) for at, one in enumerate(operands)]
        is_ready = dtype not in _NARROW and all(operands[at].dtype == dtype for at in places)

        if is_ready and len(places) == len(operands):
            return lambda arrays: function(*arrays)
        if is_ready and len(places) == 2 and isinstance(function, _Scaled) and call.alpha == 1:
            return lambda arrays: function.unscaled(*arrays)

        def kernel(arrays: Sequence[Array]) -> Any:
            given = known.copy()
            for at, array in zip(places, arrays, strict=True):
                given[at] = array if is_ready else prepare(array)
            result = function(*given)
            return converted(result, dtype) if dtype in _NARROW and gives != "bool" else result

        return kernel

    return Definition(name, signature, infer, None, header, is_elementwise=True, specialise=specialise)


def _for_a_test(values: Any, dtype: str) -> Array:
    """Return an operand of a test. A number that an integer type cannot hold is not wrapped into it."""
    return widened(converted(values, dtype)) if dtype in FLOATS else np.asarray(values)


def _unary(name: str, op_type: str = "", dtypes: Sequence[str] = EVERY_TYPE, gives: str = "float") -> Definition:
    first = "input" if name in ("Acos", "Atan", "Cos") else "self"
    out = "const_out out" if name in ("Hardswish", "Log2", "Relu") else "out out"
    return _pointwise(name, f"{first}, {out}", graph_function(op_type or name), dtypes, gives)


def _rounding(name: str) -> Definition:
    function = graph_function(name)
    return _pointwise(name, "self, out out", lambda x: function(x) if x.dtype.kind == "f" else x, NUMBERS)


def _tensor_and_scalar(name: str, function: Callable[..., Any], more: str = "", **options: Any) -> list[Definition]:
    """Return the forms of an arithmetic operator whose second operand is a tensor, and a scalar."""
    return [
        _pointwise(name, f"self, other, {more}out out", function, **options),
        _pointwise(f"{name}s", f"self, scalar other, {more}out out", function, header=name.lower(), **options),
    ]


def _comparison(name: str, op_type: str) -> list[Definition]:
    function = graph_function(op_type)
    return [
        _pointwise(f"{name}Tensor", "self, other, out out", function, gives="bool"),
        _pointwise(f"{name}Scalar", "self, scalar other, out out", function, gives="bool"),
    ]


_float_power = graph_function("Pow")


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return _float_power(np.broadcast_to(base, np.broadcast_shapes(base.shape, exponent.shape)), exponent)
    # Of the integers, only 1 and -1 have a negative power that is not rounded to 0.
    whole = np.power(base, np.where(exponent < 0, exponent % 2, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


_larger, _smaller = graph_function("Maximum"), graph_function("Minimum")


def _clamp(x: Array, lowest: Array | None, highest: Array | None) -> Any:
    raised = x if lowest is None else _larger(x, lowest)
    return raised if highest is None else _smaller(raised, highest)


def _elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x * input_scale)) * scale


_softplus = graph_function("Softplus")
GELUS = graph_function("Gelu"), graph_function("Gelu", approximate="tanh")
"""The exact GELU and the approximate one, by aclnn's numbers for them."""


def _infer_gelu(call: Call) -> Spec:
    require_type(call, "x", FLOATS)
    require_choice(call, "approximate", 0, 1)
    return Spec(call.x.dtype, call.x.shape)


def _infer_where(call: Call) -> Spec:
    require_type(call, "condition", _MASKS)
    return Spec(promoted(call.self, call.other), _shape(call.condition, call.self, call.other))


def _where(call: Call) -> Array:
    dtype = promoted(call.self, call.other)
    return np.where(call.condition, converted(call.self, dtype), converted(call.other, dtype))


def _infer_masked_fill(call: Call) -> Spec:
    require_type(call, "mask", _MASKS)
    return Spec(call.selfRef.dtype, _shape(call.selfRef, call.mask))


def _masked_fill(call: Call) -> Array:
    return np.where(call.mask, converted(call.value, type_of(call.selfRef)), call.selfRef)


def _infer_sum(call: Call) -> Spec:
    require(call.tensors, "the list has no tensors")
    return Spec(promoted(*call.tensors), _shape(*call.tensors))


def _sum(call: Call) -> Any:
    dtype = promoted(*call.tensors)
    return reduce(np.add, [computing(one, dtype) for one in call.tensors])


def _filling(name: str, signature: str, value: Callable[[Call], Any], header: str = "") -> Definition:
    """Build an operator that overwrites its first operand with a value, which broadcasts to it."""

    def infer(call: Call) -> Spec:
        out = call.outputs[0]
        require(name != "FillTensor" or call.value.elements == 1, "value must have one element")
        return Spec(out.dtype, out.shape if name == "FillTensor" else _shape(out, value(call)))

    def compute(call: Call) -> Array:
        out = call.outputs[0]
        values = converted(value(call), out.dtype)
        return np.broadcast_to(values.reshape(()) if values.size == 1 else values, out.shape)

    return Definition(f"Inplace{name}", signature, infer, compute, header, is_elementwise=True)


_GIVING_FLOATS = (
    "Acos Asin Atan Cos Cosh Erf Exp Expm1 Log Log10 Log1p Log2 Reciprocal Rsqrt Sigmoid Sin Sinh Sqrt Tan Tanh"
)
_COMPARISONS = {"Eq": "Equal", "Ne": "NotEqual", "Gt": "Greater", "Ge": "GreaterEqual", "Lt": "Less", "Le": "LessEqual"}
_THREE_AND_A_FACTOR = "self, tensor1, tensor2, scalar value"
_OUT_OF_PLACE = [
    *map(_unary, _GIVING_FLOATS.split()),
    *map(_rounding, ("Ceil", "Floor", "Round", "Trunc")),
    _unary("Abs", gives=""),
    _unary("Neg", dtypes=NUMBERS, gives=""),
    _unary("Relu", dtypes=NUMBERS, gives=""),
    _unary("Gelu", dtypes=FLOATS),
    _unary("Silu", "Swish", FLOATS),
    _unary("Hardsigmoid", "HardSigmoid", NUMBERS),
    _unary("Hardswish", "HardSwish", FLOATS),
    _unary("LogicalNot", gives="bool"),
    _pointwise("Sign", "self, out result", lambda x: x if x.dtype.kind == "b" else np.sign(x)),
    *_tensor_and_scalar("Add", _Scaled(graph_function("Add")), "scalar alpha, ", factors="alpha"),
    *_tensor_and_scalar("Sub", _Scaled(graph_function("Sub")), "scalar alpha, ", factors="alpha", dtypes=NUMBERS),
    *_tensor_and_scalar("Mul", graph_function("Mul")),
    *_tensor_and_scalar("Div", graph_function("RealDiv"), gives="float"),
    *(definition for pair in _COMPARISONS.items() for definition in _comparison(*pair)),
    *(
        _pointwise(name, "self, other, out out", graph_function(name), gives="bool")
        for name in ("LogicalAnd", "LogicalOr")
    ),
    _pointwise("Maximum", "self, other, out out", _larger),
    _pointwise("Minimum", "self, other, out out", _smaller),
    _pointwise("Addcmul", f"{_THREE_AND_A_FACTOR}, out out", lambda x, a, b, k: x + k * a * b, NUMBERS, "", "value"),
    _pointwise("Addcdiv", f"{_THREE_AND_A_FACTOR}, const_out out", lambda x, a, b, k: x + k * a / b, NUMBERS, "float"),
    _pointwise("PowTensorTensor", "self, exponent, out out", _power, NUMBERS),
    _pointwise("PowTensorScalar", "self, scalar exponent, const_out out", _power, NUMBERS, header="pow"),
    _pointwise("PowScalarTensor", "scalar self, exponent, const_out out", _power, NUMBERS, header="pow"),
    _pointwise("Clamp", "self, scalar clipValueMin?, scalar clipValueMax?, out out", _clamp, NUMBERS),
    _pointwise("ClampMax", "self, scalar clipValueMax, out out", _smaller, NUMBERS, header="clamp"),
    _pointwise("ClampMin", "self, scalar clipValueMin, out out", _larger, NUMBERS, header="clamp"),
    _pointwise("Elu", "self, scalar alpha, scalar scale, scalar inputScale, out out", _elu, FLOATS),
    _pointwise("LeakyRelu", "self, scalar negativeSlope, out out", graph_function("PRelu"), FLOATS),
    _pointwise(
        "Softplus",
        "self, scalar beta, scalar threshold, out out",
        lambda x, beta, threshold: np.where(x * beta > threshold, x, _softplus(x * beta) / beta),
        FLOATS,
    ),
    _pointwise(
        "Threshold",
        "self, scalar threshold, scalar value, out out",
        lambda x, threshold, value: np.where(x <= threshold, value, x),
        NUMBERS,
        factors="threshold value",
    ),
    Definition(
        "GeluV2",
        "x, int64_t approximate, out y",
        _infer_gelu,
        lambda call: GELUS[call.approximate](widened(call.x)),
        is_elementwise=True,
    ),
    Definition("SWhere", "condition, self, other, out out", _infer_where, _where, is_elementwise=True),
    Definition("Sum", "tensors tensors, out out", _infer_sum, _sum, is_elementwise=True),
    Definition(
        "Cast",
        "self, dtype dtype, out out",
        lambda call: Spec(named_type(call.dtype), call.self.shape),
        lambda call: converted(call.self, named_type(call.dtype)),
        is_elementwise=True,
    ),
]
DEFINITIONS = [
    *_OUT_OF_PLACE,
    *(
        one.in_place("inout" if one.name in _MUTABLE_IN_PLACE else "const_inout")
        for one in _OUT_OF_PLACE
        if one.name not in _WITHOUT_IN_PLACE
    ),
    _filling("Copy", "out selfRef, src", lambda call: call.src),
    _filling("FillScalar", "out selfRef, scalar value", lambda call: call.value),
    _filling("FillTensor", "out selfRef, value", lambda call: call.value),
    _filling("One", "const_out selfRef", lambda _: 1, "ones"),
    _filling("Zero", "out selfRef", lambda _: 0),
    Definition(
        "InplaceMaskedFillScalar",
        "inout selfRef, mask, scalar value",
        _infer_masked_fill,
        _masked_fill,
        is_elementwise=True,
        kept_inputs=(0,),
    ),
]
