"""LayerNorm, in tiles."""

from math import prod

from npudbg.chips.chip import Chip
from npudbg.kernels.operator import Problem
from npudbg.kernels.reduction import layer_axes
from npudbg.kernels.tile import language as tile
from npudbg.kernels.tile.builtin.rows import by_rows
from npudbg.kernels.tile.define import Tiling
from npudbg.kernels.tile.queues import Queue
from npudbg.kernels.tile.tracer import Tensor

LIMITS = "gamma and beta must cover the normalised axes, and a row must fit in ub"


def _load_row(row: Tensor, name: str) -> Tensor:
    raw = tile.alloc("ub", row.size, row.dtype, f"{name}_raw")
    wide = tile.alloc("ub", row.size, "float32", name)
    tile.copy(raw, row.reshape(-1))
    tile.set_flag("mte2", "vector")
    tile.wait_flag("mte2", "vector")
    tile.cast(wide, raw)
    return wide


def _store(queue: Queue, out: Tensor, values: Tensor) -> None:
    result = queue.alloc()
    tile.cast(result[: len(values)], values)
    queue.push(result)
    result = queue.pop()
    tile.copy(out, result[: len(values)])
    queue.free(result)


def layer_norm(x: Tensor, *rest: Tensor | None, inputs: int, height: int, width: int, epsilon: float) -> None:
    x = x.reshape(-1, width)
    given = zip(("gamma", "beta"), rest[: inputs - 1], strict=False)
    scales = {name: _load_row(row, name) for name, row in given if row is not None}
    outs = [out.reshape(len(x), -1) for out in rest[inputs - 1 :] if out is not None]
    values = Queue("vec_in", (height, width), x.dtype)
    results = [Queue("vec_out", (height, out.shape[1]), out.dtype, name=f"result{n}") for n, out in enumerate(outs)]
    work = tile.alloc("ub", (height, width), "float32")
    squares = tile.alloc("ub", (height, width), "float32")
    mean = tile.alloc("ub", (height, 1), "float32")
    variance = tile.alloc("ub", (height, 1), "float32")
    spread = tile.alloc("ub", (height, 1), "float32")
    for rows in tile.tiles(len(x), height):
        n = rows.stop - rows.start
        loaded = values.alloc()
        tile.copy(loaded[:n], x[rows])
        values.push(loaded)

        loaded = values.pop()
        tile.cast(work[:n], loaded[:n])
        values.free(loaded)
        tile.reduce_sum(mean[:n], work[:n])
        tile.div(mean[:n], mean[:n], width)
        tile.sub(work[:n], work[:n], mean[:n])
        tile.mul(squares[:n], work[:n], work[:n])
        tile.reduce_sum(variance[:n], squares[:n])
        tile.div(variance[:n], variance[:n], width)
        tile.add(spread[:n], variance[:n], epsilon)
        tile.sqrt(spread[:n], spread[:n])
        tile.div(work[:n], work[:n], spread[:n])
        if "gamma" in scales:
            tile.mul(work[:n], work[:n], scales["gamma"])
        if "beta" in scales:
            tile.add(work[:n], work[:n], scales["beta"])

        for queue, out, computed in zip(results, outs, (work, mean, variance), strict=False):
            _store(queue, out[rows], computed[:n])


def tiling(chip: Chip, problem: Problem) -> Tiling | None:
    x = problem.input(0)
    normalised = [x.shape[axis] for axis in layer_axes(problem)]
    width = prod(normalised)
    scales = [spec for spec in problem.inputs[1:] if spec]
    if any(spec.elements != width or prod(spec.shape[-len(normalised) :]) != width for spec in scales):
        return None
    # Each row takes four tensors in queues, two of float32 to work in, and its statistics.
    row_bytes = width * (4 * x.item_bytes + 8) + 44
    scale_bytes = sum(width * (spec.item_bytes + 4) for spec in scales)
    keywords = {"inputs": len(problem.inputs), "epsilon": problem.attrs["epsilon"]}
    return by_rows(chip, layer_norm, x.elements // width, width, row_bytes, scale_bytes, **keywords)
