"""What a task does to its operands. A live run, a replay and the debugger's view of memory all compute here."""

import json
import math
import os
import platform
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import xxhash

from npudbg._core.special import absolute_sum
from npudbg.kernels import registry
from npudbg.kernels.indexing import Indexing, Pick, TooManyIndices
from npudbg.kernels.media import operators as media
from npudbg.kernels.operator import Foreign, KernelFault, Problem
from npudbg.kernels.tensors import FLOATS, NUMPY_TYPES, Array, Spec, float_limits, widened
from npudbg.kernels.tile.interpreter import Run, TiledKernel

T = TypeVar("T")
_json_of = lru_cache(4096)(json.dumps)
_BYTE = np.dtype(np.uint8)
_MOST_PIECES = 1 << 14
_LARGE_TABLE_BYTES = 1 << 20


class _OperandFields(NamedTuple):
    spec: Spec
    space: str
    address: int | None = None
    pitch: int | None = None
    strides: tuple[int, ...] | None = None


class _remembered(Generic[T]):
    """A property that is computed once. Python 3.11's `cached_property` takes a lock, which costs more than these."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, owner: Any, kind: type | None = None) -> T:
        value = owner.__dict__[self._compute.__name__] = self._compute(owner)
        return value


class Operand(_OperandFields):
    """A tensor and where it lies. `space` is device, pinned, pageable or constant.

    `pitch` is the distance between the rows of a 2-D copy. `strides` are given for a view that is not contiguous.
    They count bytes, and none is negative. Launches that share one object share what has been worked out for it.
    """

    view: Array | None = None
    """An array over its bytes in a run's device memory, once a task has needed one."""
    mapped_at = -1
    """The engine's epoch when its addresses were last found mapped."""

    @_remembered
    def size_bytes(self) -> int:
        """The distance from its first byte to just past its last, with any gaps."""
        if self.strides and self.spec.elements:
            steps = zip(self.spec.shape, self.strides, strict=True)
            return sum((size - 1) * stride for size, stride in steps) + self.spec.item_bytes
        if self.pitch is None:
            return self.spec.size_bytes
        height, width = self.spec.shape
        return (height - 1) * self.pitch + width

    @_remembered
    def columns(self) -> tuple[object, ...]:
        """The operand's row in a trace from `dtype` to `pitch`, and then the JSON of its strides."""
        spec = self.spec
        place = self.space, self.address, self.size_bytes, self.pitch
        return spec.dtype, _json_of(spec.shape), spec.format, *place, _json_of(self.strides) if self.strides else None

    @_remembered
    def runs(self) -> list[tuple[int, int, int, int]]:
        """The bytes that it covers, as evenly spaced rows: (start, width, pitch, rows).

        A view that falls into too many pieces counts as one row, gaps included.
        """
        start = self.address or 0
        whole = self.size_bytes
        if self.pitch is not None and self.pitch != self.spec.shape[1]:
            return [(start, self.spec.shape[1], self.pitch, self.spec.shape[0])]
        if not self.strides or not whole:
            return [(start, whole, 0, 1)]
        axes = sorted(zip(self.strides, self.spec.shape, strict=True))
        axes = [(stride, size) for stride, size in axes if stride and size > 1]
        # The innermost axes that leave no gap make up one row.
        width = self.spec.item_bytes
        while axes and axes[0][0] <= width:
            stride, size = axes.pop(0)
            width += stride * (size - 1)
        if not axes or math.prod(size for _, size in axes) > _MOST_PIECES:
            return [(start, whole, 0, 1)]
        pitch, rows = axes[0]
        starts = [start]
        for stride, size in axes[1:]:
            if stride == pitch * rows and len(starts) == 1:
                rows *= size
            else:
                starts = [first + stride * index for index in range(size) for first in starts]
        return [(first, width, pitch, rows) for first in starts]

    def ranges(self) -> list[tuple[int, int]]:
        """Return the (start, stop) addresses of each row that it covers."""
        return [
            (start + row * pitch, start + row * pitch + width)
            for start, width, pitch, rows in self.runs
            for row in range(rows)
        ]

    def over(self, buffer: Any, offset: int = 0) -> Array:
        """Return the tensor as a view of a buffer, starting at `offset`."""
        dtype = NUMPY_TYPES[self.spec.dtype]
        if self.spec.elements == 0:
            return np.empty(self.spec.shape, dtype)
        strides = self.strides if self.pitch is None else (self.pitch, 1)
        return np.ndarray(self.spec.shape, dtype, buffer, offset, strides)


class Recipe(NamedTuple):
    """All that is needed to compute a task's outputs from its inputs. `op_type` is None unless `kind` is kernel."""

    kind: str
    op_type: str | None
    problem: Problem
    saturates: bool = False
    tiled: TiledKernel | None = None
    """The kernel's instructions, if it runs instruction by instruction."""
    foreign: Foreign | None = None

    @property
    def is_users(self) -> bool:
        """Whether a user wrote the kernel. It may leave outputs as they were, so they are recorded as data."""
        if self.foreign:
            return self.foreign.call is None
        return self.tiled is not None and not self.tiled.program.is_built_in

    @property
    def is_pytorchs(self) -> bool:
        """Whether it is an operator that PyTorch's own kernel can compute again."""
        return self.foreign is not None and self.foreign.call is not None

    @property
    def indexing(self) -> Indexing | None:
        """How the kernel indexes, if it touches only a part of an operand."""
        if self.foreign:
            return self.foreign.indexing
        operator = registry.OPERATORS.get(self.op_type or "") or media.OPERATORS.get(self.op_type or "")
        return operator.indexing if operator else None

    @property
    def kept_inputs(self) -> tuple[int, ...]:
        """The inputs that the kernel only changes in part and passes on."""
        operator = registry.OPERATORS.get(self.op_type or "")
        return operator.kept_inputs if operator else ()


def picks_of(recipe: Recipe, inputs: Sequence[Array | None]) -> dict[int, Pick]:
    """Return the part that a task touches of each of its tables, by position. Nothing is listed if that is unknown."""
    indexing = recipe.indexing
    problem = recipe.problem
    if indexing is None or any(problem.optional(slot) and inputs[slot] is None for slot in indexing.index_slots):
        return {}
    table = (*problem.inputs, *problem.outputs)[indexing.tables[0]]
    assert table is not None
    try:
        if recipe.op_type and not recipe.foreign:
            problem = registry.with_known_parameters(recipe.op_type, problem, inputs)
        return dict.fromkeys(indexing.tables, indexing.pick(problem, inputs, table.shape))
    except (KernelFault, TooManyIndices, IndexError, ValueError):  # The last two: indices that do not fit the table.
        return {}


class Result(NamedTuple):
    """What `evaluate` computed."""

    outputs: Sequence[Array]
    parts: Sequence[Array]
    """What `written_parts` gives for the outputs."""
    magnitude: float | None = None
    """The sum of the float outputs' absolute values: it tells rounding from a real difference."""
    overflowed: int = 0
    """How many values came out as Inf or NaN, before any saturation."""
    run: Run | None = None
    """The interpreter's state at the end, for a tiled kernel."""


def _run_tiled(recipe: Recipe, run: Run, arrays: Sequence[Array | None]) -> list[Array]:
    try:
        return run.finish()
    except KernelFault as fault:
        if not recipe.is_users and recipe.op_type:
            # The built-in's NumPy form knows what the values mean, so its message is the clearer one.
            try:
                registry.compute(recipe.op_type, recipe.problem, arrays)
            except KernelFault as clearer:
                instruction = fault.details["instruction"]
                raise KernelFault(str(clearer), **clearer.details, instruction=instruction) from None
        raise


def is_sparse_write(recipe: Recipe) -> bool:
    """Whether a task writes a few rows of a large table, so that only those rows are hashed and looked at."""
    how = recipe.indexing
    if how is None or not recipe.is_pytorchs or len(recipe.problem.inputs) not in how.tables:
        return False
    return recipe.problem.outputs[0].size_bytes >= _LARGE_TABLE_BYTES


def written_parts(recipe: Recipe, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> Sequence[Array]:
    """Return what stands for a task's outputs in its hash and its magnitude, each as its elements in order."""
    picks = picks_of(recipe, inputs) if is_sparse_write(recipe) else {}
    return [(array[picks[at]] if at in picks else array).ravel() for at, array in enumerate(outputs, len(inputs))]


def evaluate(
    recipe: Recipe, arrays: Sequence[Array | None], before: Sequence[Array] = (), numbers: tuple[int | float, ...] = ()
) -> Result:
    """Compute a task's outputs. `before` is what the outputs held, which only a foreign or a user's kernel needs."""
    if recipe.kind == "copy":
        copied = [np.asarray(arrays[0])]
        return Result(copied, copied)
    if recipe.op_type is None:  # A memset.
        value = np.uint8(recipe.problem.attrs["value"])
        filled = [np.broadcast_to(value, recipe.problem.outputs[0].shape)]
        return Result(filled, filled)
    run = None
    if recipe.tiled and not recipe.foreign:
        before = before or [np.zeros(spec.shape, NUMPY_TYPES[spec.dtype]) for spec in recipe.problem.outputs]
        run = Run(recipe.tiled, arrays, before)
    with np.errstate(all="ignore"):
        outputs: Sequence[Array]
        if recipe.foreign:
            problem = recipe.problem
            if numbers:
                problem = Problem(problem.inputs, problem.attrs, problem.outputs, numbers)
            outputs = recipe.foreign.run(problem, arrays, before)
        elif run:
            outputs = _run_tiled(recipe, run, arrays)
        else:
            outputs = registry.compute(recipe.op_type, recipe.problem, arrays)
        parts = written_parts(recipe, arrays, outputs)
        magnitude = magnitude_of(recipe, parts)
        overflowed = 0
        if magnitude is not None and not math.isfinite(magnitude):
            overflowed = sum(array.size - int(np.count_nonzero(np.isfinite(array))) for array in parts)
        if overflowed and recipe.saturates:
            pairs = zip(recipe.problem.outputs, outputs, strict=True)
            outputs = [_saturated(array) if spec.dtype in FLOATS else array for spec, array in pairs]
            parts = written_parts(recipe, arrays, outputs)
            magnitude = magnitude_of(recipe, parts)
    return Result(outputs, parts, magnitude, overflowed, run)


def magnitude_of(recipe: Recipe, outputs: Sequence[Array]) -> float | None:
    """Return the sum of the float outputs' absolute values, or None if no output is a float."""
    specs = recipe.problem.outputs
    floats = [array for at, array in enumerate(outputs) if specs[at].dtype in FLOATS]
    total = absolute_sum(floats)
    if math.isinf(total) and all(np.isfinite(array).all() for array in floats):
        return float(np.finfo(np.float64).max)  # Only the sum overflowed.
    return total if floats else None


def _saturated(array: Array) -> Array:
    """Replace Inf by the type's largest value and NaN by 0, as chips that saturate do."""
    largest = float_limits(array.dtype.name)[0]
    clamped = np.nan_to_num(widened(array), nan=0.0, posinf=largest, neginf=-largest)
    return np.asarray(clamped).astype(array.dtype)


def raw_bytes(array: Array) -> memoryview:
    """Return the bytes of the elements in order. Only an array that is not contiguous is copied."""
    return array.ravel().view(_BYTE).data


def digest(recipe: Recipe, outputs: Sequence[Array]) -> int:
    """Return a 63-bit hash of the outputs' bytes."""
    hasher = xxhash.xxh3_64()
    if recipe.kind == "memset":
        hasher.update(f"{outputs[0].size} bytes of {outputs[0].flat[0]}".encode())
    else:
        for output in outputs:
            in_order: Any = output if output.flags.c_contiguous else output.ravel()
            hasher.update(in_order)
    return hasher.intdigest() >> 1


def input_digest(inputs: Sequence[Array | None]) -> int:
    """Return a 63-bit hash of the inputs' bytes."""
    hasher = xxhash.xxh3_64()
    for array in inputs:
        hasher.update(b"" if array is None else raw_bytes(array))
    return hasher.intdigest() >> 1


def magnitude_bits(magnitude: float | None) -> int:
    """Return the bits of the double as the integer that a trace stores, or -1 for None."""
    return -1 if magnitude is None else int.from_bytes(struct.pack(">d", magnitude), signed=True)


def only_rounding_apart(recipe: Recipe, bits: int | None, other_bits: int | None) -> bool:
    """Whether two magnitudes are so near that rounding in the outputs' last bits explains their difference."""
    if bits is None or other_bits is None or min(bits, other_bits) < 0:
        return False
    one, other = struct.unpack("2d", struct.pack("2q", bits, other_bits))
    step = max((float_limits(spec.dtype)[1] for spec in recipe.problem.outputs if spec.dtype in FLOATS), default=0)
    return math.isclose(one, other, rel_tol=max(step, 1e-5)) or (math.isnan(one) and math.isnan(other))


@cache
def arithmetic() -> str:
    """Return a hash of all that decides the last bits of floats on this machine: NumPy, its BLAS and the processor."""
    config = np.show_config("dicts")
    facts = (
        np.__version__,
        platform.machine(),
        platform.libc_ver(),
        os.cpu_count(),
        config.get("SIMD Extensions"),
    )
    return xxhash.xxh3_64_hexdigest(repr((facts, config.get("Build Dependencies"))).encode())
