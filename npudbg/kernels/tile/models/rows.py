"""Computes a formula on the vector unit, tile by tile. A row is the elements that its reductions go over.

A row that is too long for the unified buffer is loaded once for each reduction, and once more for the results.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from npudbg.kernels.tensors import FLOATS
from npudbg.kernels.tile.models.given import Given, Stage
from npudbg.kernels.tile.models.terms import Term, in_order
from npudbg.kernels.tile.program import MTE2, MTE3, VECTOR, dense
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor, current, source_of

_COMBINE = {"reduce_sum": "add", "reduce_max": "maximum", "reduce_min": "minimum"}
_SPARE_BYTES = 8192
_FEWEST_ELEMENTS = 1024


class Cuts:
    """Cuts a box into boxes of at most some elements, whose last axes are whole as far as they fit."""

    def __init__(self, shape: Sequence[int], most: int) -> None:
        self._shape = shape
        self._steps: list[int] = []
        for size in reversed(shape):
            self._steps.insert(0, max(min(size, most), 1))
            most = most // size if size else 0
        self._counts = [-(-size // step) for size, step in zip(shape, self._steps, strict=True)]
        self.count = prod(self._counts)
        self.elements = prod(self._steps)

    def box(self, number: int) -> tuple[slice, ...]:
        found = []
        for size, step, count in reversed(list(zip(self._shape, self._steps, self._counts, strict=True))):
            number, at = divmod(number, count)
            found.append(slice(at * step, min(at * step + step, size)))
        return tuple(reversed(found))


def elements_of(box: Sequence[slice]) -> int:
    return prod(part.stop - part.start for part in box)


def shaped(buffer: Tensor, *shape: int) -> Tensor:
    """Return the start of an on-chip buffer as a dense tensor."""
    return buffer.viewed_as(shape, dense(buffer.dtype, shape).strides)


def _merged(tensors: list[Tensor], axes: list[int]) -> list[list[int]]:
    """Group the neighbouring axes along which every tensor can be walked as along one."""
    groups: list[list[int]] = []
    for axis in (axis for axis in axes if tensors[0].shape[axis] != 1):
        if groups and all(one.strides[groups[-1][-1]] == one.strides[axis] * one.shape[axis] for one in tensors):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


class _Block:
    """The on-chip tensors of one block: a queue for each operand, and a tile for each term."""

    def __init__(self, results: list[tuple[Term, Tensor]], dtype: str, rows: Cuts, columns: Cuts) -> None:
        self._results = results
        self._rows = rows
        self._columns = columns
        self._terms = in_order([term for term, _ in results])
        self._tiles: dict[Term, Tensor] = {}
        self._queues: dict[object, Queue] = {}
        self._known: set[Term] = set()
        self._box: tuple[slice, ...] = ()
        self._size = 0, 0
        for number, term in enumerate(self._terms):
            room = rows.elements * (1 if term.is_per_row else columns.elements)
            self._tiles[term] = current().allocate(f"{term.op}{number}", "ub", dtype, (room,))
            if term.op == "load":
                self._queues[term] = Queue("vec_in", room, term.parts[0].dtype, name=f"load{number}_queue")
        for slot, (term, out) in enumerate(results):
            self._queues[slot] = Queue("vec_out", self._tiles[term].size, out.dtype, name=f"result{slot}")
        self._part = current().allocate("part", "ub", dtype, (rows.elements,))

    def _tile(self, term: Term, buffer: Tensor | None = None) -> Tensor:
        height, width = self._size
        return shaped(self._tiles[term] if buffer is None else buffer, height, 1 if term.is_per_row else width)

    def _in_gm(self, term: Term, tensor: Tensor) -> Tensor:
        kept = len(self._rows.box(0))
        return tensor[self._box[:kept] + (0,) * (len(self._box) - kept) if term.is_per_row else self._box]

    def _load(self, term: Term) -> None:
        queue = self._queues[term]
        loaded = self._tile(term, queue.alloc())
        current().emit("copy", MTE2, loaded.view, (self._in_gm(term, term.parts[0]).view,))
        queue.push(loaded)
        queue.pop()
        current().emit("cast", VECTOR, self._tile(term).view, (loaded.view,))
        queue.free(loaded)

    def _value(self, term: Any) -> Any:
        """Compute a term for the present box, unless that is done, and return its tile."""
        if not isinstance(term, Term):
            return term
        if term not in self._known:
            self._known.add(term)
            if term.op == "load":
                self._load(term)
            else:
                sources = [source_of(self._value(part)) for part in term.parts]
                current().builder.add(term.op, VECTOR, term.site, self._tile(term).view, sources)
        return self._tile(term)

    def _move_to(self, piece: int, chunk: int) -> None:
        rows = self._rows.box(piece)
        columns = self._columns.box(chunk)
        if rows + columns != self._box:
            self._known = {term for term in self._known if term.is_per_row}
        self._box = rows + columns
        self._size = elements_of(rows), elements_of(columns)

    def _store(self, slot: int, term: Term, out: Tensor) -> None:
        value = self._value(term)
        queue = self._queues[slot]
        result = self._tile(term, queue.alloc())
        current().emit("cast", VECTOR, result.view, (value.view,))
        queue.push(result)
        queue.pop()
        current().emit("copy", MTE3, self._in_gm(term, out).view, (result.view,))
        queue.free(result)

    def run(self, piece: int) -> None:
        self._known = set()
        add = current().builder.add
        for term in (term for term in self._terms if term.is_reduction):
            for chunk in range(self._columns.count):
                self._move_to(piece, chunk)
                total = self._tile(term).view
                part = self._tile(term, self._part).view
                add(
                    term.op,
                    VECTOR,
                    term.site,
                    part if chunk else total,
                    [self._value(term.parts[0]).broadcast_to(self._size).view],
                )
                if chunk:
                    add(_COMBINE[term.op], VECTOR, term.site, total, [total, part])
            self._known.add(term)
        is_per_row = all(term.is_per_row for term, _ in self._results)
        for chunk in range(1 if is_per_row else self._columns.count):
            self._move_to(piece, chunk)
            for slot, (term, out) in enumerate(self._results):
                if chunk == 0 or not term.is_per_row:
                    self._store(slot, term, out)


def by_rows(
    given: Given,
    formula: Callable[..., Any],
    arguments: Sequence[Any],
    outputs: Sequence[Any],
    shape: Sequence[int],
    axes: Sequence[int] = (),
) -> list[Stage]:
    """Return the stage that computes a formula of some arguments, whose tensors broadcast to `shape`.

    Reductions go over `axes`. The formula gives a term for each output. One for a missing output is left out.
    """
    shape = tuple(shape)
    axes = sorted({axis % len(shape) for axis in axes}) if shape else []
    if not all(shape) or all(out is None for out in outputs):
        return []
    per_row = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    outputs = [out if out is None else out.reshape(shape if out.size == prod(shape) else per_row) for out in outputs]
    spread = [one.broadcast_to(shape) if isinstance(one, Tensor) else one for one in (*arguments, *outputs)]
    tensors = [one for one in spread if isinstance(one, Tensor)]
    kept, reduced = (_merged(tensors, some) for some in ([at for at in range(len(shape)) if at not in axes], axes))
    sizes = tuple(prod(shape[axis] for axis in group) for group in kept + reduced)
    spread = [
        one.viewed_as(sizes, tuple(one.strides[group[-1]] for group in kept + reduced))
        if isinstance(one, Tensor)
        else one
        for one in spread
    ]

    def results() -> list[tuple[Term, Tensor]]:
        terms = formula(
            *(
                Term.of(one, not any(one.strides[len(kept) :])) if isinstance(one, Tensor) else one
                for one in spread[: len(arguments)]
            )
        )
        pairs = zip(terms if isinstance(terms, tuple) else (terms,), spread[len(arguments) :], strict=False)
        return [(term if isinstance(term, Term) else Term("fill", term), out) for term, out in pairs if out is not None]

    types = {one.dtype for one in tensors}
    dtype = "float64" if "float64" in types else "float32" if types & set(FLOATS) else "int64"
    terms = in_order([term for term, _ in results()])
    element_bytes = (len(terms) + 1) * dense(dtype, ()).item_bytes + 2 * sum(one.itemsize for one in tensors)
    room = max((given.chip.buffers.ub_bytes - _SPARE_BYTES) // element_bytes, 1)
    columns = Cuts(sizes[len(kept) :], room)
    share = max(prod(sizes) // max(given.chip.cores.vector, given.chip.cores.cube), _FEWEST_ELEMENTS)
    rows = Cuts(sizes[: len(kept)], max(min(room, share) // columns.elements, 1))

    def body(pieces: range) -> None:
        block = _Block(results(), dtype, rows, columns)
        for piece in pieces:
            block.run(piece)

    return [Stage(rows.count, (len(terms) + 6 * len(tensors)) * columns.count, body)]
