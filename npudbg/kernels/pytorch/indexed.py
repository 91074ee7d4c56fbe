"""The operators of PyTorch that touch only the rows or elements that their indices name."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npudbg.kernels import indexing
from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.operator import Problem
from npudbg.kernels.pytorch.calls import Call, TensorArgument
from npudbg.kernels.pytorch.fused_access import PICKS, Rows
from npudbg.kernels.tensors import Shape

# How each operator's indices are meant. One that writes is listed only in place: otherwise it copies its whole table.
_FORMS = {
    "rows": "index_select|index_(copy|add|fill|reduce)_|embedding|embedding_renorm_|_embedding_bag(_forward_only)?",
    "elements": "gather|scatter_|scatter_(add|reduce)_",
    "flat": "take|put_",
    "axes": "(_unsafe_)?index|index_put_|_index_put_impl_",
}


def _form_of(name: str) -> str | None:
    return next((form for form, names in _FORMS.items() if re.fullmatch(f"aten::({names})", name)), None)


def _with_masks_as_bool(index: Any) -> Any:
    return index != 0 if index is not None and index.dtype == np.uint8 else index


def _pick(
    form: str, slots: tuple[int | None, ...], axis: int, rank: int, _: Problem, inputs: Sequence[Any], shape: Shape
) -> Pick:
    """`rank` is the table's own, since a complex table has one more axis as an operand."""
    indices = [None if slot is None else inputs[slot] for slot in slots]
    own_shape = shape[:rank]
    if form == "axes":
        pick = indexing.by_axes(own_shape, list(map(_with_masks_as_bool, indices)))
    elif form == "rows":
        pick = indexing.rows(own_shape, axis, np.asarray(indices[0]))
    elif form == "elements":
        pick = indexing.elements(own_shape, axis, np.atleast_1d(np.asarray(indices[0])))
    else:
        pick = indexing.flat_elements(own_shape, np.asarray(indices[0]))
    return pick + (slice(None),) * (len(shape) - rank)


def _nothing(_: Problem, __: Sequence[Any], shape: Shape) -> Pick:
    return (slice(0),) * len(shape)


def _positions(call: Call, table: TensorArgument) -> tuple[int, ...]:
    """Return a table's positions among the operands: as an input, as an output, or as both."""
    input_count = sum(tensor.input is not None for tensor in call.tensors())
    positions = () if table.input is None else (table.input,)
    return positions if table.output is None else (*positions, input_count + table.output)


def _of_fused(call: Call, rows: Rows) -> Indexing | None:
    named = call.named
    tables = [table for name in rows.tables if isinstance(table := named.get(name), TensorArgument) and table.elements]
    slots = {
        name: index.input
        for name in rows.indices
        if isinstance(index := named.get(name), TensorArgument) and index.input is not None
    }
    if not tables or rows.indices[0] not in slots:
        return None

    def pick(_: Problem, inputs: Sequence[Any], shape: Shape) -> Pick:
        return rows.pick(named | {name: inputs[slot] for name, slot in slots.items()}, shape)

    return Indexing(tuple(at for table in tables for at in _positions(call, table)), tuple(slots.values()), pick)


def indexing_of(call: Call) -> Indexing | None:
    """Describe how a call indexes, or return None if it touches its operands whole."""
    if call.name in PICKS:
        return _of_fused(call, PICKS[call.name])
    form = _form_of(call.name)
    named = call.named
    table = named.get("self", named.get("weight"))
    if form is None or not isinstance(table, TensorArgument) or not (table.shape and table.elements):
        return None
    tables = _positions(call, table)
    given = named.get("index", named.get("indices"))
    slots = []
    for index in given if isinstance(given, tuple) else (given,):
        if index is not None and not isinstance(index, TensorArgument):
            return None
        if index is not None and not index.elements:
            return Indexing(tables, (), _nothing)
        slots.append(None if index is None else index.input)
    axis = named.get("dim", 0)
    assert isinstance(axis, int)
    pick = partial(_pick, form, tuple(slots), axis, len(table.shape))
    return Indexing(tables, tuple(slot for slot in slots if slot is not None), pick)
