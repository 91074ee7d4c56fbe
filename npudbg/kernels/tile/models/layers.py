"""Softmax, norms, reductions and their gradients."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from npudbg.kernels import reduction
from npudbg.kernels.tile.models.given import Given, Model, Stage, named, require
from npudbg.kernels.tile.models.rows import by_rows
from npudbg.kernels.tile.models.terms import Term, scaled, shifted

_FIRST = "self input x in0"
_GRADIENT = "grad_output grad_out dy"


def _softmax(x: Term) -> Any:
    raised = Term("exp", x - x.max())
    return raised / raised.sum()


def _log_softmax(x: Term) -> Any:
    lowered = x - x.max()
    return lowered - Term("log", Term("exp", lowered).sum())


def _along_one_axis(formula: Callable[..., Any], *names: str) -> Model:
    def model(given: Given) -> list[Stage]:
        axes = reduction.softmax_axes(given.problem) if given.is_graph_operator else [given.get("dim")]
        return by_rows(given, formula, [given.get(one) for one in names], given.outputs, given.outputs[0].shape, axes)

    return model


def _reduced_axes(given: Given, rank: int) -> Sequence[int]:
    if given.is_graph_operator:
        return reduction.reduction_axes(given.problem)
    axes = given.get("dim dims")
    if isinstance(axes, int):
        return [axes]
    return axes or range(rank)


def _reduction(formula: Callable[[Term, int], Any]) -> Model:
    """Return the model of a formula of a tensor and of the number of elements in a row."""

    def model(given: Given) -> list[Stage]:
        x = given.get(_FIRST)
        require(len(given.outputs) == 1 and given.get("ord p", 2) == 2)
        given.get("in1")
        axes = _reduced_axes(given, len(x.shape))
        count = x.size // given.outputs[0].size
        return by_rows(given, lambda x: formula(x, count), [x], given.outputs, x.shape, axes)

    return model


def _normalised(x: Term, weight: Any, bias: Any, count: int, epsilon: float) -> tuple[Any, ...]:
    mean = x.sum() / count
    centred = x - mean
    variance = (centred * centred).sum() / count
    inverse = Term("rsqrt", variance + epsilon)
    return shifted(scaled(centred * inverse, weight), bias), mean, inverse, variance


def _layer_norm(given: Given) -> list[Stage]:
    x = given.get(_FIRST)
    axes = (
        reduction.layer_axes(given.problem)
        if given.is_graph_operator
        else range(-len(given.get("normalized_shape")), 0)
    )
    arguments = [
        x,
        given.get("weight in1"),
        given.get("bias in2"),
        prod(x.shape[axis] for axis in axes),
        given.get("eps epsilon"),
    ]
    outputs = given.outputs
    if given.is_graph_operator and len(outputs) > 2:  # Its third output is the variance.
        outputs = [*outputs[:2], None, outputs[2]]
    return by_rows(given, _normalised, arguments, outputs, x.shape, axes)


def _input_gradient(grad: Term, x: Term, mean: Term, inverse: Term, weight: Any, count: int) -> Any:
    normal = (x - mean) * inverse
    weighted = scaled(grad, weight)
    return inverse * (weighted - weighted.sum() / count - normal * ((weighted * normal).sum() / count))


def _scale_gradients(grad: Term, x: Term, mean: Term, inverse: Term) -> tuple[Any, ...]:
    return (grad * (x - mean) * inverse).sum(), grad.sum()


def _layer_norm_backward(given: Given) -> list[Stage]:
    tensors = [given.get(name) for name in (_GRADIENT, "input", "mean", "rstd")]
    given.get("bias")
    shape = tensors[1].shape
    kept = len(shape) - len(given.get("normalized_shape"))
    arguments = [*tensors, given.get("weight"), prod(shape[kept:])]
    stages = by_rows(given, _input_gradient, arguments, given.outputs[:1], shape, range(kept, len(shape)))
    return stages + by_rows(given, _scale_gradients, tensors, given.outputs[1:], shape, range(kept))


def _reshaped(given: Given, names: str, *shape: int) -> Any:
    """Return an operand in another shape, or None if it is not given."""
    tensor = given.get(names)
    return None if tensor is None else tensor.reshape(shape)


def _per_channel(given: Given, names: str, rank: int) -> Any:
    return _reshaped(given, names, -1, *[1] * (rank - 2))


def _with_known_statistics(x: Term, weight: Any, bias: Any, mean: Term, variance: Term, epsilon: float) -> Any:
    return shifted(scaled((x - mean) * Term("rsqrt", variance + epsilon), weight), bias)


def _batch_norm(given: Given) -> list[Stage]:
    x = given.get(_FIRST)
    names = "weight in1", "bias in2", "running_mean in3", "running_var in4"
    weight, bias, mean, variance = (_per_channel(given, name, len(x.shape)) for name in names)
    epsilon = given.get("eps epsilon")
    if not given.get("training"):
        require(not given.is_graph_operator or given.problem.input(0).format != "NHWC")
        return by_rows(
            given, _with_known_statistics, [x, weight, bias, mean, variance, epsilon], given.outputs[:1], x.shape
        )
    axes = [0, *range(2, len(x.shape))]
    return by_rows(given, _normalised, [x, weight, bias, x.size // x.shape[1], epsilon], given.outputs, x.shape, axes)


def _batch_norm_backward(given: Given) -> list[Stage]:
    require(given.get("train"))
    grad, x = given.get(_GRADIENT), given.get("input")
    names = "save_mean", "save_invstd", "weight", "running_mean", "running_var"
    mean, inverse, weight, *_ = (_per_channel(given, name, len(x.shape)) for name in names)

    def gradients(*terms: Any) -> tuple[Any, ...]:
        return _input_gradient(*terms), *_scale_gradients(*terms[:4])

    arguments = [grad, x, mean, inverse, weight, x.size // x.shape[1]]
    return by_rows(given, gradients, arguments, given.outputs, x.shape, [0, *range(2, len(x.shape))])


def _instance_norm(given: Given) -> list[Stage]:
    x = given.get(_FIRST)
    weight, bias = (_per_channel(given, name, len(x.shape)) for name in ("in1", "in2"))
    arguments = [x, weight, bias, prod(x.shape[2:]), given.get("epsilon")]
    return by_rows(given, _normalised, arguments, given.outputs, x.shape, range(2, len(x.shape)))


def _group_shape(given: Given) -> tuple[int, int, int, int]:
    """Return the sizes of a group norm's axes: the batch, the groups, a group's channels and their places."""
    groups = given.get("group")
    return given.get("N"), groups, given.get("C") // groups, given.get("HxW")


def _group_norm(given: Given) -> list[Stage]:
    shape = _group_shape(given)
    weight, bias = (_reshaped(given, names, *shape[1:3], 1) for names in ("weight gamma", "bias beta"))
    arguments = [_reshaped(given, _FIRST, *shape), weight, bias, prod(shape[2:]), given.get("eps")]
    return by_rows(given, _normalised, arguments, given.outputs, shape, (2, 3))


def _group_norm_backward(given: Given) -> list[Stage]:
    shape = _group_shape(given)
    tensors = [_reshaped(given, names, *shape) for names in (_GRADIENT, "input")]
    tensors += [_reshaped(given, name, *shape[:2], 1, 1) for name in ("mean", "rstd")]
    arguments = [*tensors, _reshaped(given, "weight", *shape[1:3], 1), prod(shape[2:])]
    stages = by_rows(given, _input_gradient, arguments, given.outputs[:1], shape, (2, 3))
    return stages + by_rows(given, _scale_gradients, tensors, given.outputs[1:], shape, (0, 3))


def _dot(given: Given) -> list[Stage]:
    x, y = given.get("self"), given.get("tensor")
    return by_rows(given, lambda x, y: (x * y).sum(), [x, y], given.outputs, x.shape, [0])


def _rms_normalised(x: Term, gamma: Term, count: int, epsilon: float) -> tuple[Any, ...]:
    inverse = Term("rsqrt", (x * x).sum() / count + epsilon)
    return x * inverse * gamma, inverse


def _rms_norm(given: Given) -> list[Stage]:
    x, weight = given.get(_FIRST), given.get("gamma weight in1")
    arguments = [x, weight, weight.size, given.get("epsilon eps")]
    return by_rows(given, _rms_normalised, arguments, given.outputs, x.shape, range(-len(weight.shape), 0))


def _add_rms_norm(given: Given) -> list[Stage]:
    one, other, weight = (given.get(name) for name in ("x1", "x2", "gamma"))

    def formula(one: Term, other: Term, gamma: Term) -> tuple[Any, ...]:
        x = one + other
        return *_rms_normalised(x, gamma, weight.size, given.get("epsilon")), x

    return by_rows(given, formula, [one, other, weight], given.outputs, one.shape, range(-len(weight.shape), 0))


def _rms_norm_backward(given: Given) -> list[Stage]:
    grad, x, weight, inverse = (given.get(name) for name in (_GRADIENT, _FIRST, "gamma weight", "rstd"))
    kept = len(x.shape) - len(weight.shape)

    def to_input(grad: Term, x: Term, inverse: Term, gamma: Term) -> Any:
        weighted = grad * gamma
        normal = x * inverse
        return inverse * (weighted - normal * ((weighted * normal).sum() / weight.size))

    stages = by_rows(given, to_input, [grad, x, inverse, weight], given.outputs[:1], x.shape, range(kept, len(x.shape)))
    return stages + by_rows(
        given,
        lambda *terms: prod(terms[1:], start=terms[0]).sum(),
        [grad, x, inverse],
        given.outputs[1:],
        x.shape,
        range(kept),
    )


MODELS = named(
    {
        "softmax SoftmaxV2": _along_one_axis(_softmax, _FIRST),
        "log_softmax LogSoftmaxV2": _along_one_axis(_log_softmax, _FIRST),
        "_softmax_backward_data": _along_one_axis(lambda grad, y: y * (grad - (grad * y).sum()), _GRADIENT, "output"),
        "_log_softmax_backward_data": _along_one_axis(
            lambda grad, y: grad - Term("exp", y) * grad.sum(), _GRADIENT, "output"
        ),
        "sum ReduceSum ReduceSumD": _reduction(lambda x, count: x.sum()),
        "mean ReduceMean ReduceMeanD": _reduction(lambda x, count: x.sum() / count),
        "max amax ReduceMax ReduceMaxD": _reduction(lambda x, count: x.max()),
        "min amin ReduceMin ReduceMinD": _reduction(lambda x, count: x.min()),
        "any": _reduction(lambda x, count: x.differs(0).max()),
        "all": _reduction(lambda x, count: x.differs(0).min()),
        "dot": _dot,
        "linalg_vector_norm norm": _reduction(lambda x, count: Term("sqrt", (x * x).sum())),
        "native_layer_norm LayerNorm LayerNormV3": _layer_norm,
        "native_layer_norm_backward": _layer_norm_backward,
        "native_batch_norm BatchNorm BNInfer": _batch_norm,
        "native_batch_norm_backward": _batch_norm_backward,
        "native_group_norm GroupNorm": _group_norm,
        "native_group_norm_backward": _group_norm_backward,
        "InstanceNorm": _instance_norm,
        "add_rms_norm": _add_rms_norm,
        "rms_norm": _rms_norm,
        "rms_norm_backward": _rms_norm_backward,
    }
)
