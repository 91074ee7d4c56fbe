"""The operators of PyTorch that touch only the rows or elements that their indices name."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from npudbg.frontends.pytorch.storage import View
from npudbg.kernels import indexing
from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.operator import Problem
from npudbg.kernels.tensors import Shape

# How each operator's indices are meant. One that writes is listed only in place: otherwise it copies its whole table.
_FORMS = {
    "rows": "index_select|index_(copy|add|fill|reduce)_|embedding|embedding_renorm_|_embedding_bag(_forward_only)?",
    "elements": "gather|scatter_|scatter_(add|reduce)_",
    "flat": "take|put_",
    "axes": "(_unsafe_)?index|index_put_|_index_put_impl_",
}


def form_of(name: str) -> str | None:
    return next((form for form, names in _FORMS.items() if re.fullmatch(f"aten::({names})", name)), None)


def with_indices_on_device(arguments: Sequence[Any]) -> Sequence[Any]:
    """Upload the indices that a program gives as CPU tensors, as a card needs them."""
    table, indices, *rest = arguments
    if table.is_cpu or not any(index is not None and index.is_cpu for index in indices):
        return arguments
    return table, [index if index is None else index.to(table.device) for index in indices], *rest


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


@lru_cache(4096)
def _indexing(form: str, tables: tuple[int, ...], slots: tuple[int | None, ...], axis: int, rank: int) -> Indexing:
    """Equal uses get the same object, so that they share a plan."""
    index_slots = tuple(slot for slot in slots if slot is not None)
    return Indexing(tables, index_slots, partial(_pick, form, slots, axis, rank))


def indexing_of(form: str, lowered: Mapping[str, Any], inputs: list[View], is_in_place: bool) -> Indexing | None:
    """Describe how one call indexes. `lowered` has its arguments as CPU tensors, which are those of `inputs`."""
    table = lowered.get("self", lowered.get("weight"))
    given = lowered.get("index", lowered.get("indices"))
    indices = given if isinstance(given, list) else [given]
    hosts = [view.host for view in inputs]
    # The table is the first input if it is read, and the first output if it is changed.
    tables: tuple[int, ...] = (0,) if hosts and hosts[0] is table else ()
    if is_in_place:
        tables += (len(inputs),)
    if not tables or not isinstance(table, Tensor) or not (table.dim() and table.numel()):
        return None
    if any(index is not None and not index.numel() for index in indices):
        return Indexing(tables, (), _nothing)
    slots = [next((slot for slot, host in enumerate(hosts) if host is index), None) for index in indices]
    if any(slot is None and index is not None for slot, index in zip(slots, indices, strict=True)):
        return None
    return _indexing(form, tables, tuple(slots), lowered.get("dim", 0), table.dim())
