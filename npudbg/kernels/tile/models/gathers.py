"""Picking the slices of a table that indices name, and the largest value of each window."""

from itertools import product
from math import inf, prod

import numpy as np

from npudbg.kernels.movement import gather_axes
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.models.given import Given, Stage, named, require
from npudbg.kernels.tile.models.products import Window
from npudbg.kernels.tile.models.rows import Cuts, shaped
from npudbg.kernels.tile.models.serial import Core
from npudbg.kernels.tile.program import MTE2, MTE3
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor

_TILE_BYTES = 32768
_TILE_ELEMENTS = 4096


def _gather(given: Given) -> list[Stage]:
    table, indices = given.get("weight self in0"), given.get("indices index in1")
    if "gather" in given.op_type.lower() and not given.is_graph_operator:
        return _gather_elements(given, table, indices)
    given.get("in2")
    axis, batch_axes = (
        gather_axes(given.problem) if given.is_graph_operator else (given.get("dim", 0) % len(table.shape), 0)
    )
    require(not batch_axes)
    return _gather_slices(given, table, indices.reshape(-1), axis, given.get("negative_index_support"))


def _index(given: Given) -> list[Stage]:
    """Index one axis with one tensor of integers."""
    *others, indices = given.get("indices")
    require(all(one is None for one in others) and indices.dtype.startswith("int"))
    return _gather_slices(given, given.get("self"), indices.reshape(-1), len(others), wraps=True)


def _gather_elements(given: Given, table: Tensor, indices: Tensor) -> list[Stage]:
    """Pick each element on its own, with the scalar unit."""
    axis = given.get("dim") % len(table.shape)

    def body(pieces: range) -> None:
        for piece in pieces:
            place = tuple(map(int, np.unravel_index(piece, indices.shape)))
            given.outputs[0].set(place, table.get(*place[:axis], indices.get(*place), *place[axis + 1 :]))

    return [Stage(indices.size, 4, body)]


def _gather_slices(given: Given, table: Tensor, indices: Tensor, axis: int, wraps: bool) -> list[Stage]:
    table = table.reshape(prod(table.shape[:axis]), table.shape[axis], -1)
    out = given.outputs[0].reshape(len(table), indices.size, -1)
    parts = Cuts((len(table), table.shape[2]), _TILE_BYTES // table.itemsize)

    def body(pieces: range) -> None:
        picked = Queue("vec_through", parts.elements, table.dtype)
        for at in pieces:
            index = indices.get(at)
            index = index % table.shape[1] if wraps else index
            for before, after in map(parts.box, range(parts.count)):
                row = shaped(picked.alloc(), *out[before, at, after].shape)
                tile.copy(row, table[before, index, after])
                picked.push(row)
                picked.pop()
                tile.copy(out[before, at, after], row)
                picked.free(row)

    return [Stage(indices.size, 9 * parts.count, body)]


def _max_pool(given: Given) -> list[Stage]:
    """Pool two axes of PyTorch's images. The indices of the maxima, which it also gives, are not modelled."""
    x, out = (one.reshape(-1, *one.shape[-2:]) for one in (given.get("self"), given.outputs[0]))
    lists = (
        given.get("kernel_size"),
        given.get("stride") or given.get("kernel_size"),
        given.get("padding"),
        given.get("dilation"),
    )
    sizes, *steps = (tuple(np.broadcast_to(one, 2).tolist()) for one in lists)
    window = Window(*steps)
    boxes = Cuts(out.shape, _TILE_ELEMENTS)

    def body(pieces: range) -> None:
        core = Core(_TILE_ELEMENTS, _TILE_ELEMENTS)
        for planes, *box in map(boxes.box, pieces):
            target = out[planes, *box]
            best = core.compute("fill", shaped(core.tile("best", 1, 2, dtype=x.dtype), *target.shape), -inf)
            for place in product(*map(range, sizes)):
                if pair := window.pairs(place, box, [slice(0, size) for size in x.shape[1:]]):
                    seen = core.compute("fill", shaped(core.tile("seen", 1, 2, dtype=x.dtype), *target.shape), -inf)
                    within = (
                        slice(one.start - edge.start, one.stop - edge.start)
                        for one, edge in zip(pair[0], box, strict=True)
                    )
                    core.emit("copy", MTE2, seen[:, *within], x[planes, *pair[1]])
                    core.compute("maximum", best, best, seen)
            core.emit("copy", MTE3, target, best)

    return [Stage(boxes.count, 8 * prod(sizes), body)]


MODELS = named(
    {"embedding index_select Gather GatherV2 GatherV2D": _gather, "index": _index, "max_pool2d_with_indices": _max_pool}
)
