"""Gather, in tiles."""

from math import ceil

from npudbg.chips.chip import Chip
from npudbg.kernels.movement import gather_axes
from npudbg.kernels.operator import Problem
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.builtin.rows import by_rows
from npudbg.kernels.tile.define import Tiling
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor

LIMITS = "it must pick along the first axis with no negative indices, and a row must fit in ub"


def gather(table: Tensor, indices: Tensor, *rest: Tensor, height: int, width: int) -> None:
    table = table.reshape(-1, width)
    indices = indices.reshape(-1)
    out = rest[-1].reshape(-1, width)
    pitch = ceil(width * table.itemsize / 32) * 32 // table.itemsize  # Each row in ub starts on a 32-byte block.
    ids = tile.alloc("ub", height, indices.dtype)
    picked = Queue("vec_through", (height, pitch), table.dtype)
    for rows in tile.tiles(len(out), height):
        n = rows.stop - rows.start
        tile.copy(ids[:n], indices[rows])
        tile.set_flag("mte2", "scalar")
        tile.wait_flag("mte2", "scalar")

        result = picked.alloc()
        for row in range(n):
            index = ids.get(row)
            tile.copy(result[row, :width], table[index])
        picked.push(result)

        result = picked.pop()
        tile.copy(out[rows], result[:n, :width])
        picked.free(result)


def tiling(chip: Chip, problem: Problem) -> Tiling | None:
    table = problem.input(0)
    if gather_axes(problem) != (0, 0) or problem.attrs["negative_index_support"]:
        return None
    width = table.elements // table.shape[0]
    row_bytes = 2 * (width * table.item_bytes + 32) + 8  # Two padded rows in the queue, and an index.
    return by_rows(chip, gather, problem.input(1).elements, width, row_bytes)
