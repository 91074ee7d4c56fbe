"""The aclnn operators that read or write the rows or elements that indices name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npudbg.kernels import indexing
from npudbg.kernels.aclnn.definition import (
    Call,
    Definition,
    axis_in,
    computed_by,
    inferred_by,
    require,
    require_rank,
    require_type,
    spec_of,
    with_size,
)
from npudbg.kernels.aclnn.promotion import converted, type_of
from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.operator import Problem, bad_index
from npudbg.kernels.tensors import Array, Shape, Spec

_INDICES = ("int32", "int64")


def _rows(problem: Problem, arrays: Sequence[Any], shape: Shape) -> Pick:
    return indexing.rows(shape, problem.attrs.get("dim", 0), arrays[1])


def _gathering(name: str, signature: str, table: str, index: str) -> Definition:
    def attrs(call: Call) -> dict[str, Any]:
        return {"axis": getattr(call, "dim", 0), "negative_index_support": name == "GatherV2"}

    def infer(call: Call) -> Spec:
        require_type(call, index, _INDICES)
        if name == "IndexSelect":
            require_rank(call, index, 0, 1)
        elif name == "Embedding":
            require_rank(call, table, 2)
        return inferred_by("GatherV2", getattr(call, table), getattr(call, index), **attrs(call))

    def compute(call: Call) -> Array:
        return computed_by("GatherV2", getattr(call, table), getattr(call, index), **attrs(call))[0]

    return Definition(name, signature, infer, compute, indexing=Indexing((0,), (1,), _rows))


def _check_range(indices: Array, length: int) -> None:
    is_bad = (indices < 0) | (indices >= length)
    if is_bad.any():
        raise bad_index(1, indices, is_bad, 0, length - 1)


def _infer_gather(call: Call) -> Spec:
    require_type(call, "index", _INDICES)
    require_rank(call, "self", *range(1, 9))
    require_rank(call, "index", len(call.self.shape))
    axis = axis_in(call.self, call.dim)
    pairs = enumerate(zip(call.index.shape, call.self.shape, strict=True))
    wrong = f"index has the shape {list(call.index.shape)}, which exceeds self's {list(call.self.shape)} beside dim"
    require(all(at == axis or size <= limit for at, (size, limit) in pairs), wrong)
    return Spec(call.self.dtype, call.index.shape)


def _gather(call: Call) -> Any:
    _check_range(call.index, call.self.shape[call.dim])
    coordinates = list(np.indices(call.index.shape, sparse=True))
    coordinates[call.dim] = call.index
    return call.self[tuple(coordinates)]


def _elements(problem: Problem, arrays: Sequence[Any], shape: Shape) -> Pick:
    return indexing.elements(shape, problem.attrs["dim"], arrays[1])


def _with_rows(call: Call, rows: Any, values: Array) -> Array:
    """Return a copy of the table in which these rows have these values."""
    table: Array = call.selfRef.copy()
    table[(slice(None),) * axis_in(table, call.dim) + (rows,)] = values
    return table


def _infer_copy(call: Call) -> Spec:
    require_type(call, "index", _INDICES)
    require_type(call, "source", (call.selfRef.dtype,))
    require_rank(call, "selfRef", *range(1, 9))
    require_rank(call, "index", 0, 1)
    wanted = with_size(call.selfRef, axis_in(call.selfRef, call.dim), call.index.elements).shape
    require(
        call.source.shape == wanted, f"source has the shape {list(call.source.shape)}, but must have {list(wanted)}"
    )
    return spec_of(call.selfRef)


def _copy(call: Call) -> Array:
    _check_range(call.index, call.selfRef.shape[call.dim])
    return _with_rows(call, call.index.reshape(-1), call.source)


def _infer_fill(call: Call) -> Spec:
    require_rank(call, "selfRef", *range(1, 9))
    length = call.selfRef.shape[axis_in(call.selfRef, call.dim)]
    for at, row in enumerate(call.index):
        require(-length <= row < length, f"index[{at}] is {row}, but the axis has {length} elements")
    return spec_of(call.selfRef)


def _fill(call: Call) -> Array:
    return _with_rows(call, np.array(call.index, np.int64), converted(call.value, type_of(call.selfRef)))


def _listed_rows(problem: Problem, _: object, shape: Shape) -> Pick:
    return indexing.rows(shape, problem.attrs["dim"], np.array(problem.attrs["index"], np.int64))


DEFINITIONS = [
    _gathering("Embedding", "weight, indices, const_out out", "weight", "indices"),
    _gathering("GatherV2", "self, int64_t dim, index, out out", "self", "index"),
    _gathering("IndexSelect", "self, int64_t dim, index, out out", "self", "index"),
    Definition(
        "Gather", "self, int64_t dim, index, out out", _infer_gather, _gather, indexing=Indexing((0,), (1,), _elements)
    ),
    Definition(
        "InplaceIndexCopy",
        "inout selfRef, int64_t dim, index, source",
        _infer_copy,
        _copy,
        indexing=Indexing((0, 3), (1,), _rows),
        kept_inputs=(0,),
    ),
    Definition(
        "InplaceIndexFillTensor",
        "inout selfRef, int64_t dim, ints index, scalar value",
        _infer_fill,
        _fill,
        indexing=Indexing((0, 1), (), _listed_rows),
        kept_inputs=(0,),
    ),
]
