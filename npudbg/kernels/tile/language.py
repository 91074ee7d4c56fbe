"""The calls of the tile language. Each that moves or computes is one instruction on one pipe."""

from collections.abc import Iterator, Sequence
from math import ceil
from operator import index
from typing import Any

import numpy as np

from npudbg.kernels.tensors import EVERY_TYPE, FLOATS
from npudbg.kernels.tile.program import CUBE, FIXPIPE, MTE1, MTE2, MTE3, ON_CHIP, PIPES, SCALAR, VECTOR
from npudbg.kernels.tile.tracer import Flag, Scalar, Tensor, current, refuse, source_of

Value = Tensor | Scalar | float
_PATHS = {("gm", space): MTE2 for space in ("ub", "l1", "l0a", "l0b")}
_PATHS |= {("l1", "l0a"): MTE1, ("l1", "l0b"): MTE1, ("ub", "gm"): MTE3, ("ub", "l1"): MTE3, ("ub", "ub"): VECTOR}
_ACCUMULATORS = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "int8": "int32", "uint8": "int32"}


def block_index() -> int:
    """Which block this is, from 0."""
    return current().block


def block_count() -> int:
    """How many blocks the kernel has."""
    return current().blocks


def capacity(space: str) -> int:
    """The bytes that one core has in ub, l1, l0a, l0b or l0c."""
    if space not in ON_CHIP:
        refuse(f"{space!r} is no on-chip memory. Use one of {', '.join(ON_CHIP)}")
    return current().capacities[space]


def tiles(total: int, size: int) -> Iterator[slice]:
    """This block's share of `total` items, in slices of `size`. The very last may be shorter."""
    if size < 1:
        refuse("a tile needs a size of at least 1")
    count = ceil(total / size)
    first = count * block_index() // block_count()
    stop = count * (block_index() + 1) // block_count()
    return (slice(number * size, min((number + 1) * size, total)) for number in range(first, stop))


def checked(space: str, shape: int | Sequence[int], dtype: Any) -> tuple[str, tuple[int, ...]]:
    """Validate the description of an on-chip tensor, and return its type's name and its shape."""
    capacity(space)
    sizes = tuple(map(index, shape if isinstance(shape, Sequence) else (shape,)))
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in EVERY_TYPE or not all(0 <= size <= 1 << 40 for size in sizes):
        refuse(f"there can be no tensor of {name}{list(sizes)}")
    return name, sizes


def alloc(space: str, shape: int | Sequence[int], dtype: Any, name: str | None = None) -> Tensor:
    """An on-chip tensor that lasts as long as the block."""
    return current().allocate(current().name_here(name, space), space, *checked(space, shape, dtype))


def _require_tensors(*given: object) -> None:
    for operand in given:
        if not isinstance(operand, Tensor):
            refuse(f"a {type(operand).__name__} stands where a tensor of the kernel is needed")


def _same_shape(dst: Tensor, src: Tensor) -> Tensor:
    """Return `src` if it has the shape of `dst`, apart from axes of size 1, and refuse it otherwise."""
    if [n for n in dst.shape if n != 1] != [n for n in src.shape if n != 1]:
        refuse(f"{src} and {dst} differ in shape. Slice the larger one")
    return src


def copy(dst: Tensor, src: Tensor) -> None:
    """Move a tile: from gm on MTE2, from l1 to l0a or l0b on MTE1, out of ub on MTE3, within ub on the vector pipe."""
    _require_tensors(dst, src)
    if (src.space, dst.space) not in _PATHS:
        advice = ". Use tile.fixpipe" if src.space == "l0c" else ""
        refuse(f"no pipe copies from {src.space} to {dst.space}{advice}")
    if src.dtype != dst.dtype:
        refuse(f"{src} and {dst} differ in type, and a copy does not convert. Use tile.cast in ub")
    current().emit("copy", _PATHS[src.space, dst.space], dst.view, (_same_shape(dst, src).view,))


def _vector(op: str, dst: Tensor, *values: Value, converts: bool = False) -> None:
    _require_tensors(dst)
    for operand in (dst, *values):
        if isinstance(operand, Tensor) and operand.space != "ub":
            refuse(f"the vector unit works in ub, so copy {operand} there first")
        if isinstance(operand, Tensor) and operand.dtype != dst.dtype and not converts:
            refuse(f"{operand} and {dst} differ in type. Use tile.cast")
    if op in ("div", "exp", "log", "sqrt", "rsqrt", "reciprocal", "tanh") and dst.dtype not in FLOATS:
        refuse(f"{op} needs floats, not {dst.dtype}")
    if "reduce" not in op:
        values = tuple(value.broadcast_to(dst.shape) if isinstance(value, Tensor) else value for value in values)
    current().emit(op, VECTOR, dst.view, tuple(map(source_of, values)))


def add(dst: Tensor, a: Value, b: Value) -> None:
    """dst = a + b. Here and below, an operand may be a number, a scalar or a tensor that broadcasts."""
    _vector("add", dst, a, b)


def sub(dst: Tensor, a: Value, b: Value) -> None:
    """dst = a - b."""
    _vector("sub", dst, a, b)


def mul(dst: Tensor, a: Value, b: Value) -> None:
    """dst = a * b."""
    _vector("mul", dst, a, b)


def div(dst: Tensor, a: Value, b: Value) -> None:
    """dst = a / b."""
    _vector("div", dst, a, b)


def maximum(dst: Tensor, a: Value, b: Value) -> None:
    """The larger of a and b."""
    _vector("maximum", dst, a, b)


def minimum(dst: Tensor, a: Value, b: Value) -> None:
    """The smaller of a and b."""
    _vector("minimum", dst, a, b)


def exp(dst: Tensor, src: Tensor) -> None:
    """e to the power of src."""
    _vector("exp", dst, src)


def log(dst: Tensor, src: Tensor) -> None:
    """The natural logarithm."""
    _vector("log", dst, src)


def sqrt(dst: Tensor, src: Tensor) -> None:
    """The square root."""
    _vector("sqrt", dst, src)


def tanh(dst: Tensor, src: Tensor) -> None:
    """The hyperbolic tangent."""
    _vector("tanh", dst, src)


def absolute(dst: Tensor, src: Tensor) -> None:
    """The absolute value."""
    _vector("absolute", dst, src)


def fill(dst: Tensor, value: Value) -> None:
    """Set every element."""
    _vector("fill", dst, value)


def cast(dst: Tensor, src: Tensor) -> None:
    """Convert to dst's type."""
    _vector("cast", dst, src, converts=True)


def _reduce(op: str, dst: Tensor, src: Tensor) -> None:
    _require_tensors(dst, src)
    if not src.shape or not src.shape[-1]:
        refuse(f"{src} has no elements to reduce")
    _same_shape(dst, src[..., 0])
    _vector(op, dst, src)


def reduce_sum(dst: Tensor, src: Tensor) -> None:
    """The sum along the last axis."""
    _reduce("reduce_sum", dst, src)


def reduce_max(dst: Tensor, src: Tensor) -> None:
    """The largest element along the last axis."""
    _reduce("reduce_max", dst, src)


def matmul(c: Tensor, a: Tensor, b: Tensor, accumulate: bool = False, bias: Tensor | None = None) -> None:
    """c = a @ b, or c += a @ b, on the cube pipe: a in l0a, b in l0b, c in l0c, and one row of bias in l1."""
    _require_tensors(c, a, b)
    if (a.space, b.space, c.space) != ("l0a", "l0b", "l0c") or (bias is not None and bias.space != "l1"):
        refuse("the cube multiplies a tensor in l0a by one in l0b, into one in l0c. A bias is in l1")
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0] and c.shape == (a.shape[0], b.shape[1])):
        refuse(f"{a} times {b} does not give {c}")
    if a.dtype != b.dtype or _ACCUMULATORS.get(a.dtype) != c.dtype:
        refuse(f"the cube takes two floats of one type into float32, or int8 into int32; not {a} and {b} into {c}")
    sources = [a, b]
    if accumulate:
        sources.append(c)
    if bias is not None:
        sources.append(bias.broadcast_to(c.shape))
    current().emit("matmul", CUBE, c.view, tuple(tensor.view for tensor in sources))


def fixpipe(dst: Tensor, src: Tensor, relu: bool = False) -> None:
    """Move a result from l0c to gm or l1, converting it to dst's type."""
    _require_tensors(dst, src)
    # Where cube and vector units share a core, the result can also go to ub.
    targets = ("gm", "l1") if current().chip.split else ("gm", "l1", "ub")
    if src.space != "l0c" or dst.space not in targets:
        refuse(f"fixpipe moves from l0c to gm or l1, not from {src.space} to {dst.space}")
    current().emit("fixpipe_relu" if relu else "fixpipe", FIXPIPE, dst.view, (_same_shape(dst, src).view,))


def pipe_number(name: str) -> int:
    if name not in PIPES:
        refuse(f"{name!r} is no pipe. Use one of {', '.join(PIPES)}")
    return PIPES.index(name)


def _flag(source: str, target: str, number: int) -> Flag:
    return Flag(pipe_number(source), pipe_number(target), f"flag {number} from {source} to {target}")


def set_flag(source: str, target: str, number: int = 0) -> None:
    """Once the source pipe has done all that it was given so far, raise a flag for the target pipe."""
    current().set_flag(_flag(source, target, number))


def wait_flag(source: str, target: str, number: int = 0) -> None:
    """Hold the target pipe until that flag is raised, and lower it."""
    current().wait_flag(_flag(source, target, number))


def barrier() -> None:
    """Issue nothing more until every pipe of this core is done."""
    current().emit("barrier", SCALAR, note="every pipe to finish")
