"""Add, in tiles."""

from math import ceil, prod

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
    """Add two matrices piece by piece. `shapes` are those of x, y and out as matrices."""
    whole = shapes[2]
    x = x.reshape(shapes[0]).broadcast_to(whole)
    y = y.reshape(shapes[1]).broadcast_to(whole)
    out = out.reshape(shapes[2]).broadcast_to(whole)
    xs = Queue("vec_in", piece, x.dtype)
    ys = Queue("vec_in", piece, y.dtype)
    sums = Queue("vec_out", piece, out.dtype)
    down = ceil(whole[0] / piece[0])
    across = ceil(whole[1] / piece[1])
    for share in tile.tiles(down * across, 1):
        top = share.start // across * piece[0]
        left = share.start % across * piece[1]
        rows = min(piece[0], whole[0] - top)
        width = min(piece[1], whole[1] - left)
        in_gm = slice(top, top + rows), slice(left, left + width)
        in_ub = slice(rows), slice(width)

        a, b = xs.alloc(), ys.alloc()
        tile.copy(a[in_ub], x[in_gm])
        tile.copy(b[in_ub], y[in_gm])
        xs.push(a)
        ys.push(b)

        a, b = xs.pop(), ys.pop()
        total = sums.alloc()
        tile.add(total[in_ub], a[in_ub], b[in_ub])
        sums.push(total)
        xs.free(a)
        ys.free(b)

        total = sums.pop()
        tile.copy(out[in_gm], total[in_ub])
        sums.free(total)


def _as_matrices(problem: Problem) -> list[Matrix] | None:
    """Return the shapes of both inputs and the output as matrices that still broadcast, or None if there are none."""
    rank = max(len(problem.input(slot).shape) for slot in (0, 1))
    x, y = ((1,) * (rank - len(shape)) + shape for shape in (problem.input(0).shape, problem.input(1).shape))
    out = tuple(map(max, x, y))
    for axis in range(rank + 1):
        shapes = [(prod(shape[:axis]), prod(shape[axis:])) for shape in (x, y, out)]
        if all(size in (1, full) for shape in shapes for size, full in zip(shape, shapes[2], strict=True)):
            return shapes
    return None


def tiling(chip: Chip, problem: Problem) -> Tiling | None:
    shapes = _as_matrices(problem)
    if shapes is None:
        return None
    rows, columns = shapes[2]
    out = problem.outputs[0]
    _, cores = resource_for(chip, False)
    share_of_a_core = max(ceil(out.elements / (cores * 256)) * 256, 1024)
    fitting_in_ub = chip.buffers.ub_bytes // 12 // out.item_bytes  # Six tensors in queues take half of it.
    elements = min(share_of_a_core, fitting_in_ub)
    width = max(min(columns, elements), 1)
    height = max(min(elements // width, rows), 1)
    pieces = ceil(rows / height) * ceil(columns / width)
    return Tiling(add, False, min(cores, pieces), {"shapes": shapes, "piece": (height, width)})
