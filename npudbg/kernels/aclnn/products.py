"""The aclnn operators for matrix products."""

from typing import Any

import numpy as np

from npudbg.kernels.aclnn.definition import (
    PACKED_AXIS,
    Call,
    Definition,
    computed_by,
    inferred_by,
    require,
    require_choice,
    require_rank,
    require_shape,
    require_type,
    spec_of,
    with_size,
)
from npudbg.kernels.aclnn.promotion import computing, converted, promoted, type_of
from npudbg.kernels.operator import broadcast
from npudbg.kernels.tensors import FLOATS, Array, Spec, widened

CUBE_TYPES = ("float16", "bfloat16", "float32")
_USE_FLOAT16, _USE_HF32 = 2, 3
_BITS_THAT_HF32_DROPS = 12
_TILE_BYTES = 16 * 16 * 4
_CUBE_CORES = 24


def tiles_in_flight(_: Call) -> int:
    """Return the room for a tile of results from each cube core."""
    return _TILE_BYTES * _CUBE_CORES


def require_cube(call: Call, names: str) -> None:
    require_type(call, names, CUBE_TYPES)
    require_choice(call, "cubeMathType", *range(5))


def for_the_cube(call: Call, *arrays: Array) -> list[Array]:
    """Return operands in float32, rounded as `cubeMathType` demands. Where it only allows rounding, none is done."""
    dtype = promoted(*arrays)
    found = [computing(array, dtype) for array in arrays]
    if dtype == "float32" and call.cubeMathType == _USE_FLOAT16:
        return [widened(converted(array, "float16")) for array in found]
    if dtype == "float32" and call.cubeMathType == _USE_HF32:
        step = 1 << _BITS_THAT_HF32_DROPS
        rounded = [((array.view(np.uint32) + step // 2) // step * step).view(np.float32) for array in found]
        return [np.where(np.isfinite(old), new, old) for old, new in zip(found, rounded, strict=True)]
    return found


def _product_of(left: Spec, right: Spec, **attrs: bool) -> Spec:
    """Describe a product. A vector counts as one row on the left and as one column on the right."""
    require(left.shape and right.shape, "a tensor of no dimensions cannot be multiplied")
    dtype = promoted(left, right)
    rows = left.shape if len(left.shape) > 1 else (1, *left.shape)
    columns = right.shape if len(right.shape) > 1 else (*right.shape, 1)
    *batch, height, width = inferred_by("MatMul", Spec(dtype, rows), Spec(dtype, columns), **attrs).shape
    kept = [size for size, operand in ((height, left), (width, right)) if len(operand.shape) > 1]
    return Spec(dtype, (*batch, *kept))


def _product(call: Call, left: Array, right: Array, **attrs: bool) -> Array:
    left, right = for_the_cube(call, np.atleast_2d(left), right if right.ndim > 1 else right[:, None])
    return computed_by("MatMul", left, right, **attrs)[0]


def _plain(name: str, second: str, ranks: tuple[int, int] | None, header: str = "") -> Definition:
    def infer(call: Call) -> Spec:
        require_cube(call, f"self {second}")
        if ranks:
            require_rank(call, "self", ranks[0])
            require_rank(call, second, ranks[1])
        return _product_of(call.self, getattr(call, second))

    def compute(call: Call) -> Array:
        return _product(call, call.self, getattr(call, second))

    signature = f"self, {second}, out out, int8_t cubeMathType"
    return Definition(name, signature, infer, compute, header, tiles_in_flight)


def _with_addend(product: Spec, addend: Spec, name: str) -> Spec:
    wrong = f"{name} has the shape {list(addend.shape)}, which does not broadcast to {list(product.shape)}"
    require(broadcast(addend.shape, product.shape) == product.shape, wrong)
    return Spec(promoted(product, addend), product.shape)


def _scaled_sum(call: Call, product: Array, addend: Array) -> Any:
    """A beta of 0 leaves the addend out, with any NaN in it."""
    return product * call.alpha + widened(addend) * call.beta if call.beta else product * call.alpha


def _adding(name: str, left: str, right: str, rank: int) -> Definition:
    def infer(call: Call) -> Spec:
        require_cube(call, f"self {left} {right}")
        require_rank(call, f"{left} {right}", rank)
        return _with_addend(_product_of(getattr(call, left), getattr(call, right)), call.self, "self")

    def compute(call: Call) -> Any:
        return _scaled_sum(call, _product(call, getattr(call, left), getattr(call, right)), call.self)

    signature = f"self, {left}, {right}, scalar beta, scalar alpha, out out, int8_t cubeMathType"
    return Definition(name, signature, infer, compute, scratch=tiles_in_flight)


def _transposes(call: Call) -> dict[str, bool]:
    return {"transpose_x1": bool(call.transA), "transpose_x2": bool(call.transB)}


def _infer_gemm(call: Call) -> Spec:
    require_cube(call, "A B C")
    require_rank(call, "A B", 2)
    return _with_addend(_product_of(call.A, call.B, **_transposes(call)), call.C, "C")


def _infer_quantised(call: Call) -> Spec:
    require_type(call, "x", ("float16", "bfloat16"))
    require_type(call, "antiquantScale antiquantOffset bias", FLOATS)
    require_type(call, "quantScale", ("float32", "uint64"))
    require_rank(call, "x weight", 2)
    weight = call.weight
    if (axis := getattr(call, PACKED_AXIS, None)) is None:
        require_type(call, "weight", ("int8",))
    else:
        weight = with_size(weight, axis, 2 * weight.shape[axis])
    inner, width = weight.shape
    require(call.antiquantGroupSize >= 0, "antiquantGroupSize cannot be negative")
    by_column = (1,), (1, 1), (width,), (1, width)
    by_group = [(-(-inner // call.antiquantGroupSize), width)] if call.antiquantGroupSize else by_column
    require_shape(call, "antiquantScale antiquantOffset", *by_group)
    require_shape(call, "quantScale quantOffset bias", *by_column)
    product = _product_of(call.x, weight._replace(dtype=call.x.dtype))
    return product._replace(dtype="int8") if call.quantScale else product


def _unpacked(packed: Array, axis: int) -> Array:
    """Return the two signed numbers of each byte, the lower four bits first."""
    signed = packed.view(np.int8)
    pairs = np.stack([signed << 4 >> 4, signed >> 4], axis + 1)
    return pairs.reshape(with_size(packed, axis, 2 * packed.shape[axis]).shape)


def _quantised(call: Call) -> Any:
    axis = getattr(call, PACKED_AXIS, None)
    weight = (call.weight if axis is None else _unpacked(call.weight, axis)).astype(np.float32)

    def for_each_row(values: Array) -> Array:
        values = widened(values)
        return values.repeat(call.antiquantGroupSize, 0)[: len(weight)] if call.antiquantGroupSize else values

    if call.antiquantOffset is not None:
        weight += for_each_row(call.antiquantOffset)
    weight *= for_each_row(call.antiquantScale)
    (y,) = computed_by("MatMul", widened(call.x), weight)
    if call.bias is not None:
        y = y + widened(call.bias)
    if call.quantScale is None:
        return y
    scale = call.quantScale
    if type_of(scale) == "uint64":  # Its lower half holds the bits of a float32.
        scale = scale.astype(np.uint32).view(np.float32)
    return np.rint(y * scale + (0 if call.quantOffset is None else widened(call.quantOffset))).clip(-128, 127)


def _infer_layout(call: Call) -> Spec:
    require_type(call, "mmWeightRef", (*CUBE_TYPES, "int8"))
    require_rank(call, "mmWeightRef", *range(2, 7))
    return spec_of(call.mmWeightRef)


def _infer_solve(call: Call) -> tuple[Spec, Spec]:
    require_type(call, "self A", ("float32", "float64"))
    right, square = call.self.shape, call.A.shape
    fits = len(right) >= 2 and square[-2:] == (right[-2], right[-2])
    require(fits, f"A has the shape {list(square)}, which is no square matrix for self's {list(right)}")
    batch = broadcast(right[:-2], square[:-2])
    dtype = promoted(call.self, call.A)
    return Spec(dtype, (*batch, *right[-2:])), Spec(dtype, (*batch, *square[-2:]))


def _solve(call: Call) -> tuple[Array, Array]:
    solution, matrices = _infer_solve(Call(self=spec_of(call.self), A=spec_of(call.A)))
    x = np.array(np.broadcast_to(converted(call.self, solution.dtype), solution.shape))
    matrix = call.A.swapaxes(-1, -2) if call.transpose else call.A
    size = matrix.shape[-1]
    is_upper = call.upper != call.transpose
    for row in reversed(range(size)) if is_upper else range(size):
        solved = slice(row + 1, size) if is_upper else slice(row)
        x[..., row, :] -= (matrix[..., row : row + 1, solved] @ x[..., solved, :])[..., 0, :]
        if not call.unitriangular:
            x[..., row, :] /= matrix[..., row, row, None]
    return x, np.broadcast_to(call.A, matrices.shape)


_ADDING = _adding("Addmm", "mat1", "mat2", 2), _adding("Baddbmm", "batch1", "batch2", 3)
DEFINITIONS = [
    _plain("Matmul", "mat2", None),
    _plain("Mm", "mat2", (2, 2)),
    _plain("BatchMatMul", "mat2", (3, 3), "batch_matmul"),
    _plain("Mv", "vec", (2, 1)),
    *_ADDING,
    *(definition.in_place() for definition in _ADDING),
    Definition(
        "Gemm",
        "A, B, C, float alpha, float beta, int64_t transA, int64_t transB, out out, int8_t cubeMathType",
        _infer_gemm,
        lambda call: _scaled_sum(call, _product(call, call.A, call.B, **_transposes(call)), call.C),
        scratch=tiles_in_flight,
    ),
    Definition(
        "WeightQuantBatchMatmulV2",
        "x, weight, antiquantScale, antiquantOffset?, quantScale?, quantOffset?, bias?, int antiquantGroupSize, "
        "const_out y",
        _infer_quantised,
        _quantised,
        scratch=tiles_in_flight,
    ),
    # The bytes keep their order here, and products read a weight in the format FRACTAL_NZ by its strides.
    Definition(
        "TransMatmulWeight",
        "inout mmWeightRef",
        _infer_layout,
        lambda call: call.mmWeightRef,
        scratch=lambda call: call.mmWeightRef.size_bytes,
    ),
    Definition(
        "TriangularSolve",
        "self, A, bool upper, bool transpose, bool unitriangular, out xOut, out mOut",
        _infer_solve,
        _solve,
        scratch=lambda call: call.A.size_bytes,
    ),
]
