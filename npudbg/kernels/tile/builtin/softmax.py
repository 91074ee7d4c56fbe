"""Softmax, in tiles."""

from npudbg.chips.chip import Chip
from npudbg.kernels.operator import Problem
from npudbg.kernels.reduction import softmax_axes
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.builtin.rows import by_rows
from npudbg.kernels.tile.define import Tiling
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor

LIMITS = "it must run along the last axis, and a row must fit in ub"


def softmax(x: Tensor, out: Tensor, *, height: int, width: int) -> None:
    x, out = x.reshape(-1, width), out.reshape(-1, width)
    scores = Queue("vec_in", (height, width), x.dtype)
    probabilities = Queue("vec_out", (height, width), out.dtype)
    work = tile.alloc("ub", (height, width), "float32")
    per_row = tile.alloc("ub", (height, 1), "float32")
    for rows in tile.tiles(len(x), height):
        n = rows.stop - rows.start
        loaded = scores.alloc()
        tile.copy(loaded[:n], x[rows])
        scores.push(loaded)

        loaded = scores.pop()
        tile.cast(work[:n], loaded[:n])
        scores.free(loaded)
        tile.reduce_max(per_row[:n], work[:n])
        tile.sub(work[:n], work[:n], per_row[:n])
        tile.exp(work[:n], work[:n])
        tile.reduce_sum(per_row[:n], work[:n])
        tile.div(work[:n], work[:n], per_row[:n])
        result = probabilities.alloc()
        tile.cast(result[:n], work[:n])
        probabilities.push(result)

        result = probabilities.pop()
        tile.copy(out[rows], result[:n])
        probabilities.free(result)


def tiling(chip: Chip, problem: Problem) -> Tiling | None:
    x = problem.input(0)
    if softmax_axes(problem) != (len(x.shape) - 1,):
        return None
    width = x.shape[-1]
    # Each row takes two tensors in each queue, one of float32 to work in, and its maximum or sum.
    row_bytes = width * (2 * x.item_bytes + 2 * problem.outputs[0].item_bytes + 4) + 4
    return by_rows(chip, softmax, x.elements // width, width, row_bytes)
