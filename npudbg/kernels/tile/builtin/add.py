"""Add, in tiles."""

from math import prod

from npudbg.chips.chip import Chip
from npudbg.chips.cost import resource_for
from npudbg.kernels.operator import Problem
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.define import Tiling
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor

LIMITS = "each input must be whole, or repeat along the leading or the trailing axes"
Matrix = tuple[int, int]


def add(x: Tensor, y: Tensor, out: Tensor, *, shapes: list[Matrix], piece: Matrix) -> None:
    whole = shapes[2]
    x, y, out = (one.reshape(shape).broadcast_to(whole) for one, shape in zip((x, y, out), shapes, strict=True))
    xs = Queue("vec_in", piece, x.dtype)
    ys = Queue("vec_in", piece, y.dtype)
    sums = Queue("vec_out", piece, out.dtype)
    across = -(-whole[1] // piece[1])
    for one in tile.tiles(-(-whole[0] // piece[0]) * across, 1):
        top, left = one.start // across * piece[0], one.start % across * piece[1]
        rows, width = min(piece[0], whole[0] - top), min(piece[1], whole[1] - left)
        there, here = (slice(top, top + rows), slice(left, left + width)), (slice(rows), slice(width))

        a, b = xs.alloc(), ys.alloc()
        tile.copy(a[here], x[there])
        tile.copy(b[here], y[there])
        xs.push(a)
        ys.push(b)

        a, b, total = xs.pop(), ys.pop(), sums.alloc()
        tile.add(total[here], a[here], b[here])
        sums.push(total)
        xs.free(a)
        ys.free(b)

        total = sums.pop()
        tile.copy(out[there], total[here])
        sums.free(total)


def tiling(chip: Chip, problem: Problem) -> Tiling | None:
    rank, out = max(len(problem.input(slot).shape) for slot in (0, 1)), problem.outputs[0]
    given = [(1,) * (rank - len(shape)) + shape for shape in (problem.input(0).shape, problem.input(1).shape)]
    given.append(tuple(map(max, *given)) if rank else ())
    for axis in range(rank + 1):
        shapes = [(prod(shape[:axis]), prod(shape[axis:])) for shape in given]
        if all(n in (1, full) for shape in shapes for n, full in zip(shape, shapes[2], strict=True)):
            cores = resource_for(chip, False)[1]
            size = min(
                max(-(-out.elements // (cores * 256)) * 256, 1024), chip.buffers.ub_bytes // 12 // out.item_bytes
            )
            width = max(min(shapes[2][1], size), 1)
            piece = max(min(size // width, shapes[2][0]), 1), width
            count = prod(-(-n // step) for n, step in zip(shapes[2], piece, strict=True))
            return Tiling(add, False, min(cores, count), {"shapes": shapes, "piece": piece})
    return None
