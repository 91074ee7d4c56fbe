"""MatMul, in tiles."""

from math import ceil, prod

from npudbg.chips.chip import Chip
from npudbg.kernels.cube import is_transposed, matrix_sizes
from npudbg.kernels.operator import Problem
from npudbg.kernels.tensors import FLOATS
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.define import Tiling
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor

LIMITS = "each side must have the whole batch or none, and a bias must be one row"


def feed(part: Tensor, in_l1: Queue, in_l0: Queue) -> Tensor:
    """Bring a part of a matrix through l1 to the cube."""
    here = slice(part.shape[0]), slice(part.shape[1])
    staged = in_l1.alloc()
    tile.copy(staged[here], part)
    in_l1.push(staged)
    staged = in_l1.pop()
    near = in_l0.alloc()
    tile.copy(near[here], staged[here])
    in_l1.free(staged)
    in_l0.push(near)
    return in_l0.pop()[here]


def _matrix(batched: Tensor, item: int, is_flipped: bool) -> Tensor:
    """Return one matrix of a batch. A batch of one serves every item."""
    matrix = batched[item % len(batched)]
    return matrix.T if is_flipped else matrix


def matmul(
    a: Tensor, b: Tensor, *rest: Tensor, sizes: tuple[int, ...], steps: tuple[int, ...], flips: list[bool]
) -> None:
    """Multiply in tiles. `rest` holds an optional bias and then the output, and `flips` says what is transposed."""
    batch, m, k, n = sizes
    tile_m, tile_k, tile_n = steps
    a = a.reshape(-1, *a.shape[-2:])
    b = b.reshape(-1, *b.shape[-2:])
    out = rest[-1].reshape(batch, m, n)
    a1 = Queue("a1", (tile_m, tile_k), a.dtype)
    b1 = Queue("b1", (tile_k, tile_n), b.dtype)
    a2 = Queue("a2", (tile_m, tile_k), a.dtype)
    b2 = Queue("b2", (tile_k, tile_n), b.dtype)
    depth = 2 if 8 * tile_m * tile_n <= tile.capacity("l0c") else 1
    sums = Queue("co1", (tile_m, tile_n), "float32" if a.dtype in FLOATS else "int32", depth)
    bias = None
    if len(rest) > 1 and rest[0] is not None:
        bias = tile.alloc("l1", n, rest[0].dtype)
        tile.copy(bias, rest[0].reshape(n))
        tile.set_flag("mte2", "cube")
        tile.wait_flag("mte2", "cube")
    down = ceil(m / tile_m)
    across = ceil(n / tile_n)
    for share in tile.tiles(batch * down * across, 1):
        item = share.start // (down * across)
        top = share.start // across % down * tile_m
        left = share.start % across * tile_n
        rows = slice(top, min(top + tile_m, m))
        columns = slice(left, min(left + tile_n, n))
        x = _matrix(a, item, flips[0])
        y = _matrix(b, item, flips[1])

        total = sums.alloc()[: rows.stop - top, : columns.stop - left]
        for start in range(0, k, tile_k):
            inner = slice(start, min(start + tile_k, k))
            left_part = feed(x[rows, inner], a1, a2)
            right_part = feed(y[inner, columns], b1, b2)
            first_bias = None if bias is None or start else bias[columns]
            tile.matmul(total, left_part, right_part, accumulate=start > 0, bias=first_bias)
            a2.free(left_part)
            b2.free(right_part)
        sums.push(total)

        sums.pop()
        tile.fixpipe(out[item, rows, columns], total)
        sums.free(total)


def tiling(chip: Chip, problem: Problem) -> Tiling | None:
    batch_shape, m, k, n = matrix_sizes(problem)
    batch = prod(batch_shape)
    item_bytes = problem.input(0).item_bytes
    bias = problem.optional(2)
    buffers = chip.buffers
    if any(prod(problem.input(slot).shape[:-2]) not in (1, batch) for slot in (0, 1)):
        return None
    if bias and (bias.elements != n or bias.shape[-1:] != (n,) or bias.size_bytes > buffers.l1_bytes // 2):
        return None
    # Take the largest tile that fits in l0c and still gives most cores some work.
    for tile_m, tile_n in ((128, 256), (128, 128), (64, 64)):
        count = batch * ceil(m / tile_m) * ceil(n / tile_n)
        if count >= chip.cores.cube * 3 // 4 and 4 * tile_m * tile_n <= buffers.l0c_bytes:
            break
    tile_k = min(buffers.l0a_bytes // tile_m, buffers.l0b_bytes // tile_n) // (2 * item_bytes)
    if (
        tile_k < 1
        or 4 * tile_m * tile_n > buffers.l0c_bytes
        or 4 * (tile_m + tile_n) * tile_k * item_bytes > buffers.l1_bytes
    ):
        return None
    steps = min(tile_m, m), min(tile_k, k), min(tile_n, n)
    flips = [is_transposed(problem, slot) for slot in (0, 1)]
    return Tiling(
        matmul, True, min(chip.cores.cube, count), {"sizes": (batch, m, k, n), "steps": steps, "flips": flips}
    )
