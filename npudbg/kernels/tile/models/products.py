"""Matrix products and convolutions on the cube. A convolution is a sum of products over the places in its window."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from npudbg.kernels import cube
from npudbg.kernels.tensors import FLOATS
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.models.given import Given, Stage, named, permuted, require
from npudbg.kernels.tile.models.rows import Cuts, by_rows, elements_of, shaped
from npudbg.kernels.tile.program import CUBE, FIXPIPE, LOOSE_TARGET, MTE1, MTE2
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor, current

_SIDE = 128
_INSTRUCTIONS_OF_A_STEP = 22


class Step(NamedTuple):
    """One product that is added to a tile of the output. Both factors are in global memory."""

    left: Tensor
    right: Tensor
    inside: tuple[tuple[int, ...], tuple[slice, ...]] | None = None
    """If padding surrounds the right factor: the shape with it, and the factor's place in that."""


class Piece(NamedTuple):
    """A tile of the output, whose first axis is its rows."""

    out: Tensor
    steps: Iterable[Step]
    bias: Tensor | None = None


def _feed(part: Tensor, shape: tuple[int, int], in_l1: Queue, in_l0: Queue, inside: Any = None) -> Tensor:
    """Bring a factor through l1 to the cube."""
    staged = target = shaped(in_l1.alloc(), *shape)
    if inside:
        current().emit("fill", MTE2, staged.view, (0,))
        target = shaped(staged, *inside[0])[inside[1]]
    current().emit("copy", MTE2, target.view, (part.view,), mode=LOOSE_TARGET)
    in_l1.push(staged)
    in_l1.pop()
    near = shaped(in_l0.alloc(), *shape)
    current().emit("copy", MTE1, near.view, (staged.view,))
    in_l1.free(staged)
    in_l0.push(near)
    in_l0.pop()
    return near


def _depth(given: Given, factor: Tensor) -> int:
    """Return how many products one step may sum."""
    return max(min(given.chip.buffers.l0a_bytes, given.chip.buffers.l0b_bytes) // (2 * _SIDE * factor.itemsize), 1)


def _on_the_cube(given: Given, factor: Tensor, count: int, steps: int, piece_at: Callable[[int], Piece]) -> list[Stage]:
    def body(pieces: range) -> None:
        room = _SIDE * _depth(given, factor)
        a1, b1, a2, b2 = (Queue(position, room, factor.dtype, name=position) for position in ("a1", "b1", "a2", "b2"))
        sums = Queue("co1", _SIDE * _SIDE, "float32" if factor.dtype in FLOATS else "int32")
        biases = None
        for out, terms, bias in map(piece_at, pieces):
            rows, columns = len(out), out.size // len(out)
            total = shaped(sums.alloc(), rows, columns)
            added: list[Any] = []
            if bias is not None:
                biases = tile.alloc("l1", _SIDE * _SIDE, bias.dtype) if biases is None else biases
                added = [shaped(biases, *bias.shape).view]
                tile.barrier()
                current().emit("copy", MTE2, added[0], (bias.view,))
            for left, right, inside in terms:
                depth = left.size // rows
                a = _feed(left, (rows, depth), a1, a2)
                b = _feed(right, (depth, columns), b1, b2, inside)
                current().emit("matmul", CUBE, total.view, (a.view, b.view, *added))
                added = [total.view]
                a2.free(a)
                b2.free(b)
            if added != [total.view]:  # No window reaches this tile, so it holds only the bias.
                if bias is None or biases is None:
                    current().emit("fill", MTE1, total.view, (0,))
                else:
                    tile.barrier()
                    spread = shaped(biases, *bias.shape).broadcast_to(total.shape)
                    current().emit("cast", MTE1, total.view, (spread.view,))
                tile.barrier()
            sums.push(total)
            sums.pop()
            current().emit("fixpipe", FIXPIPE, out.view, (total.view,))
            sums.free(total)

    return [Stage(count, steps * _INSTRUCTIONS_OF_A_STEP, body)]


def _slices(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _matrix_product(given: Given) -> list[Stage]:
    has_addend = given.get("mat1 batch1") is not None
    a, b = given.get("mat1 batch1 self input in0"), given.get("mat2 batch2 other vec weight in1")
    bias = given.get("self" if has_addend else "bias in2")
    require(given.get("alpha", 1) == 1 and given.get("beta", 1) == 1 and a.dtype == b.dtype)
    a = a[None] if len(a.shape) == 1 else a
    b = b[:, None] if len(b.shape) == 1 else b
    flips = [given.is_graph_operator and cube.is_transposed(given.problem, slot) for slot in (0, 1)]
    flips[1] |= given.get("weight") is not None
    a, b = (
        permuted(one, [*range(len(one.shape) - 2), -1, -2]) if flip else one
        for one, flip in zip((a, b), flips, strict=True)
    )
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (one.broadcast_to((*batch, *one.shape[-2:])) for one in (a, b))
    out = given.outputs[0].reshape(*batch, a.shape[-2], b.shape[-1])
    bias = None if bias is None else bias.broadcast_to(out.shape)
    down, across = (_slices(size, _SIDE) for size in out.shape[-2:])
    inner = _slices(a.shape[-1], _depth(given, a))
    grid = (*batch, len(down), len(across))

    def piece_at(number: int) -> Piece:
        *item, row, column = map(int, np.unravel_index(number, grid))
        steps = (Step(a[*item, down[row], part], b[*item, part, across[column]]) for part in inner)
        place = *item, down[row], across[column]
        return Piece(out[place], steps, None if bias is None else bias[place])

    return _on_the_cube(given, a, int(np.prod(grid)), len(inner), piece_at)


class Window(NamedTuple):
    """How a convolution moves along the height and the width."""

    strides: tuple[int, ...]
    pads: tuple[int, ...]
    dilations: tuple[int, ...]

    def pairs(self, place: tuple[int, ...], small: Iterable[slice], large: Iterable[slice]) -> tuple[Any, Any] | None:
        """Return the parts of two boxes, in the output and in the image, that a place in the window joins."""
        found = []
        for at, outer, image, stride, pad, dilation in zip(place, small, large, *self, strict=True):
            shift = at * dilation - pad
            first = max(outer.start, -((shift - image.start) // stride))
            stop = min(outer.stop, (image.stop - 1 - shift) // stride + 1)
            if first >= stop:
                return None
            found.append((slice(first, stop), slice(first * stride + shift, (stop - 1) * stride + shift + 1, stride)))
        return tuple(pair[0] for pair in found), tuple(pair[1] for pair in found)


def _whole(tensor: Tensor) -> list[slice]:
    return [slice(0, size) for size in tensor.shape[3:]]


def _slide(
    given: Given, source: Tensor, weight: Tensor, out: Tensor, bias: Any, window: Window, spreads: bool
) -> list[Stage]:
    """Convolve, or with `spreads` do the transpose of that. Axes are image, group, channel and then space."""
    channels = _slices(out.shape[2], _SIDE)
    inner = _slices(source.shape[2], _depth(given, source))
    boxes = Cuts(out.shape[3:], _SIDE)
    places = list(product(*map(range, weight.shape[3:])))
    grid = *out.shape[:2], len(channels), boxes.count

    def steps(image: int, group: int, made: slice, box: tuple[slice, ...]) -> Iterator[Step]:
        for place in places:
            pair = window.pairs(place, _whole(source), box) if spreads else window.pairs(place, box, _whole(source))
            for part in inner if pair else ():
                assert pair
                there, here = pair if spreads else pair[::-1]
                sizes = (part.stop - part.start, *(one.stop - one.start for one in box))
                within = (
                    slice(one.start - edge.start, one.stop - edge.start, one.step)
                    for one, edge in zip(here, box, strict=True)
                )
                right = source[image, group, part, *there]
                is_padded = right.size < elements_of([part, *box])
                yield Step(
                    weight[group, made, part, *place], right, (sizes, (slice(None), *within)) if is_padded else None
                )

    def piece_at(number: int) -> Piece:
        image, group, channel, box = map(int, np.unravel_index(number, grid))
        made = channels[channel]
        added = None if bias is None else bias.reshape(out.shape[1], -1, 1)[group, made]
        return Piece(out[image, group, made, *boxes.box(box)], steps(image, group, made, boxes.box(box)), added)

    return _on_the_cube(given, source, int(np.prod(grid)), len(places) * len(inner), piece_at)


def _weight_gradient(given: Given, grad: Tensor, x: Tensor, out: Tensor, window: Window) -> list[Stage]:
    down, across = (_slices(size, _SIDE) for size in out.shape[1:3])
    boxes = Cuts(grad.shape[3:], _depth(given, x))
    grid = len(out), len(down), len(across), *out.shape[3:]

    def steps(group: int, filters: slice, channels: slice, place: tuple[int, ...]) -> Iterator[Step]:
        for image, box in product(range(len(x)), range(boxes.count)):
            if pair := window.pairs(place, boxes.box(box), _whole(x)):
                seen = x[image, group, channels, *pair[1]]
                yield Step(grad[image, group, filters, *pair[0]], permuted(seen, [*range(1, len(seen.shape)), 0]))

    def piece_at(number: int) -> Piece:
        group, row, column, *place = map(int, np.unravel_index(number, grid))
        return Piece(
            out[group, down[row], across[column], *place], steps(group, down[row], across[column], tuple(place))
        )

    return _on_the_cube(given, x, int(np.prod(grid)), len(x) * boxes.count, piece_at)


def _grouped(tensor: Tensor, axis: int, groups: int) -> Tensor:
    """Split an axis into the groups and what each has."""
    size, stride = tensor.shape[axis] // groups, tensor.strides[axis]
    shape = (*tensor.shape[:axis], groups, size, *tensor.shape[axis + 1 :])
    return tensor.viewed_as(shape, (*tensor.strides[:axis], size * stride, stride, *tensor.strides[axis + 1 :]))


def _window_of(given: Given, rank: int) -> Window:
    lists = (tuple(given.get(name)) for name in ("stride", "padding", "dilation"))
    return Window(*(one * rank if len(one) == 1 else one[:: len(one) // rank] for one in lists))


def _swapped(weight: Tensor) -> Tensor:
    return permuted(weight, [0, 2, 1, *range(3, len(weight.shape))])


def _convolution(given: Given) -> list[Stage]:
    x, weight, out = given.get("input in0"), given.get("weight in1"), given.outputs[0]
    groups = given.get("groups")
    if given.is_graph_operator:
        sizes = cube.convolution_of(given.problem)
        x, weight, out = permuted(x, sizes.x_order), permuted(weight, sizes.filter_order), permuted(out, sizes.x_order)
        window = Window(sizes.strides, sizes.pads[::2], sizes.dilations)
    else:
        window = _window_of(given, len(x.shape) - 2)
    spreads = bool(given.get("transposed"))
    weight = _swapped(_grouped(weight, 0, groups)) if spreads else _grouped(weight, 0, groups)
    return _slide(
        given, _grouped(x, 1, groups), weight, _grouped(out, 1, groups), given.get("bias in2"), window, spreads
    )


def _convolution_backward(given: Given) -> list[Stage]:
    require(not given.get("transposed"))
    groups = given.get("groups")
    plain_grad = given.get("grad_output")
    grad, x, weight = (
        _grouped(plain_grad, 1, groups),
        _grouped(given.get("input"), 1, groups),
        _grouped(given.get("weight"), 0, groups),
    )
    window = _window_of(given, len(x.shape) - 3)
    to_input, to_weight, to_bias = given.outputs
    stages = []
    if to_input is not None:
        stages += _slide(given, grad, _swapped(weight), _grouped(to_input, 1, groups), None, window, True)
    if to_weight is not None:
        stages += _weight_gradient(given, grad, x, _grouped(to_weight, 0, groups), window)
    axes = [0, *range(2, len(plain_grad.shape))]
    return stages + by_rows(given, lambda grad: grad.sum(), [plain_grad], [to_bias], plain_grad.shape, axes)


MODELS = named(
    {
        "mm bmm mv addmm baddbmm linear matmul MatMulV2 BatchMatMul BatchMatMulV2": _matrix_product,
        "convolution Conv2D": _convolution,
        "convolution_backward": _convolution_backward,
    }
)
