"""Conv2D, in tiles: a product of the filters with the image's windows, which are unfolded on their way to the cube."""

from functools import lru_cache
from itertools import product
from math import ceil

from npudbg.chips.chip import Chip
from npudbg.kernels.cube import Convolution, convolution_of
from npudbg.kernels.operator import Problem
from npudbg.kernels.tensors import FLOATS
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.builtin.matmul import feed
from npudbg.kernels.tile.define import Tiling
from npudbg.kernels.tile.program import ALIGNMENT_BYTES, MOST_INSTRUCTIONS, MTE2
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor, current, source_of

LIMITS = "it must be of floats in NCHW, and the windows of one channel must fit in l0b"
_MOST_FILTERS = 128
_MOST_PIXELS = 128
_FEWEST_INSTRUCTIONS = 20
"""What one tile of the output takes at least."""
_NCHW = (0, 1, 2, 3)


def _reach(conv: Convolution, axis: int, outputs: int) -> int:
    """Return how many rows or columns of the padded image so many outputs read."""
    return (outputs - 1) * conv.strides[axis] + (conv.filter_shape[2 + axis] - 1) * conv.dilations[axis] + 1


def _in_blocks(elements: int, item_bytes: int) -> int:
    """Round a number of elements up to whole aligned blocks."""
    return ceil(elements * item_bytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES // item_bytes


def _load_patch(patch: Tensor, image: Tensor, top: int, left: int) -> None:
    """Copy a part of an image into l1. What lies beyond the image's edges is padding."""
    rows = range(max(top, 0), min(top + patch.shape[1], image.shape[1]))
    columns = range(max(left, 0), min(left + patch.shape[2], image.shape[2]))
    if (len(rows), len(columns)) != patch.shape[1:]:
        current().emit("fill", MTE2, patch.view, (source_of(0.0),))
    if rows and columns:
        inside = patch[:, rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
        tile.copy(inside, image[:, rows.start : rows.stop, columns.start : columns.stop])


def _unfold(image: Tensor, conv: Convolution, rows: range, columns: range, in_l1: Queue, in_l0: Queue) -> Tensor:
    """Bring the windows of some outputs to the cube, with one column for each output."""
    patch = in_l1.alloc().T[: len(image), : _reach(conv, 0, len(rows)), : _reach(conv, 1, len(columns))]
    top = rows.start * conv.strides[0] - conv.pads[0]
    _load_patch(patch, image, top, columns.start * conv.strides[1] - conv.pads[2])
    in_l1.push(patch)
    in_l1.pop()
    plane, row, column = patch.strides
    windows = patch.viewed_as(
        (len(image), *conv.filter_shape[2:], len(rows), len(columns)),
        (plane, row * conv.dilations[0], column * conv.dilations[1], row * conv.strides[0], column * conv.strides[1]),
    )
    unfolded = in_l0.alloc()[: windows.size]
    tile.copy(unfolded.reshape(windows.shape), windows)
    in_l1.free(patch)
    in_l0.push(unfolded)
    in_l0.pop()
    return unfolded.reshape(-1, len(rows) * len(columns))


def conv2d(x: Tensor, weights: Tensor, *rest: Tensor, conv: Convolution, steps: tuple[int, ...]) -> None:
    """Convolve in tiles. `rest` holds an optional bias and then the output."""
    batch, filters, height, width = conv.output_shape
    tile_filters, tile_channels, tile_rows, tile_columns = steps
    channels = conv.filter_shape[1]
    window = conv.filter_shape[2] * conv.filter_shape[3]
    weights = weights.reshape(filters, channels * window)
    out = rest[-1].reshape(batch, filters, height * width)
    a1 = Queue("a1", (tile_filters, tile_channels * window), x.dtype)
    a2 = Queue("a2", (tile_filters, tile_channels * window), x.dtype)
    # In l1 a pixel's channels lie together, in whole blocks, so that a copy can start at any pixel.
    depth = _in_blocks(tile_channels, x.itemsize)
    b1 = Queue("b1", (_reach(conv, 1, tile_columns), _reach(conv, 0, tile_rows), depth), x.dtype)
    b2 = Queue("b2", tile_channels * window * tile_rows * tile_columns, x.dtype)
    sums = Queue("co1", (tile_filters, tile_rows * tile_columns), "float32")
    bias = None
    if len(rest) > 1 and rest[0] is not None:
        bias = tile.alloc("l1", (filters, _in_blocks(1, rest[0].itemsize)), rest[0].dtype)[:, 0]
        tile.copy(bias, rest[0])
        tile.set_flag("mte2", "cube")
        tile.wait_flag("mte2", "cube")
    jobs = _jobs(conv, steps)
    for share in tile.tiles(len(jobs), 1):
        item, group, chosen, rows, columns = jobs[share.start]
        image = x[item, group * channels : (group + 1) * channels]

        total = sums.alloc()[: chosen.stop - chosen.start, : len(rows) * len(columns)]
        for start in range(0, channels, tile_channels):
            stop = min(start + tile_channels, channels)
            some_filters = feed(weights[chosen, start * window : stop * window], a1, a2)
            windows = _unfold(image[start:stop], conv, rows, columns, b1, b2)
            first_bias = None if bias is None or start else bias[chosen, None]
            tile.matmul(total, some_filters, windows, accumulate=start > 0, bias=first_bias)
            a2.free(some_filters)
            b2.free(windows)
        sums.push(total)

        sums.pop()
        first = rows.start * width + columns.start
        tile.fixpipe(out[item, chosen, first : first + total.shape[1]], total)
        sums.free(total)


def _parts(total: int, step: int) -> list[range]:
    return [range(start, min(start + step, total)) for start in range(0, total, step)]


@lru_cache(1)
def _jobs(conv: Convolution, steps: tuple[int, ...]) -> list[tuple[int, int, slice, range, range]]:
    """Return each tile of the output: its item of the batch, its group, its filters, its rows and its columns."""
    batch, filters, height, width = conv.output_shape
    each = filters // conv.groups
    parts = _parts(each, steps[0]), _parts(height, steps[2]), _parts(width, steps[3])
    return [
        (item, group, slice(group * each + own.start, group * each + own.stop), rows, columns)
        for item, group, own, rows, columns in product(range(batch), range(conv.groups), *parts)
    ]


def tiling(chip: Chip, problem: Problem) -> Tiling | None:
    conv = convolution_of(problem)
    x = problem.input(0)
    buffers = chip.buffers
    if conv.x_order != _NCHW or conv.filter_order != _NCHW or x.dtype not in FLOATS or problem.optional(3):
        return None
    batch, filters, height, width = conv.output_shape
    tile_filters = min(filters // conv.groups, _MOST_FILTERS)
    # A tile is whole rows or a part of one, so that its outputs lie side by side.
    tile_columns = min(width, _MOST_PIXELS)
    tile_rows = min(_MOST_PIXELS // tile_columns, height)
    pixels = tile_rows * tile_columns
    window = conv.filter_shape[2] * conv.filter_shape[3]
    needs = (buffers.l0a_bytes, tile_filters * window), (buffers.l0b_bytes, pixels * window)
    tile_channels = min(conv.filter_shape[1], *(room // (2 * x.item_bytes * each) for room, each in needs))
    steps = tile_filters, tile_channels, tile_rows, tile_columns
    patch = _reach(conv, 0, tile_rows) * _reach(conv, 1, tile_columns) * _in_blocks(tile_channels, x.item_bytes)
    l1_bytes = 2 * patch * x.item_bytes + buffers.l0a_bytes + (filters + 4) * ALIGNMENT_BYTES
    count = batch * conv.groups * ceil(filters // conv.groups / tile_filters)
    count *= ceil(height / tile_rows) * ceil(width / tile_columns)
    is_too_large = 8 * tile_filters * pixels > buffers.l0c_bytes or l1_bytes > buffers.l1_bytes
    if tile_channels < 1 or is_too_large or count > MOST_INSTRUCTIONS // _FEWEST_INSTRUCTIONS:
        return None
    return Tiling(conv2d, True, min(chip.cores.cube, count), {"conv": conv, "steps": steps})
