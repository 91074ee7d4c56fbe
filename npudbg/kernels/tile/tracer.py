"""Lists the instructions that a kernel's Python asks for. Its tensors and scalars are symbols with no values."""

from __future__ import annotations

import linecache
import re
import sys
from collections import defaultdict
from contextvars import ContextVar
from math import prod
from operator import index
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn

from npudbg.chips.chip import Chip
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tile.building import Builder
from npudbg.kernels.tile.program import (
    ALIGNMENT_BYTES,
    CUBE,
    FIXPIPE,
    MOST_INSTRUCTIONS,
    MTE1,
    MTE3,
    ON_CHIP,
    PIPES,
    PLAIN,
    SCALAR,
    VECTOR,
    Buffer,
    Layout,
    Program,
    Register,
    Source,
    View,
    dense,
)

_OWN_FILES = {
    str(Path(__file__).parent / name)
    for name in ("tracer.py", "language.py", "queues.py", "models/terms.py", "models/serial.py")
}
"""The files whose lines are no part of a kernel."""
_PACKAGE = str(Path(__file__).parents[3]) + "/"
ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class TooLong(NpuError):
    """A kernel has more instructions than npudbg lists."""


class Flag(NamedTuple):
    """A flag from one pipe to another. Its note says what it stands for, and a queue's has its buffer's view."""

    source: int
    target: int
    note: str
    views: tuple[View, ...] = ()


def current() -> Tracer:
    tracer = ACTIVE.get()
    if tracer is None:
        raise NpuError(Code.INVALID_PARAM, "this works only inside a kernel. Launch the kernel by its name")
    return tracer


def refuse(message: str) -> NoReturn:
    """Raise an error that names the kernel's current line."""
    tracer = current()
    file, line, _ = tracer.sites[tracer.site()]
    raise NpuError(Code.INVALID_PARAM, f"{file.rpartition('/')[2]}:{line}: {message}")


def capacities(chip: Chip) -> dict[str, int]:
    return {space: getattr(chip.buffers, f"{space}_bytes") for space in ON_CHIP}


class Tracer:
    """Lists what a kernel's Python asks for, block by block. `buffers` are its inputs and then its outputs."""

    def __init__(
        self, chip: Chip, buffers: list[Buffer], inputs: int, on_cube: bool, blocks: int, is_built_in: bool
    ) -> None:
        self.chip = chip
        self.capacities = capacities(chip)
        self.buffers = buffers
        self.blocks = blocks
        self.block = 0
        self.builder = Builder()
        self.most_instructions = MOST_INSTRUCTIONS
        self.sites: list[tuple[str, int, str]] = []
        self._inputs = inputs
        self._outputs = len(buffers) - inputs
        self._on_cube = on_cube
        self._is_built_in = is_built_in
        self._sources: dict[str, str] = {}
        self._site_numbers: dict[tuple[str, int], int] = {}
        self._used_bytes: dict[str, int] = defaultdict(int)
        self._names: set[str] = set()
        # For each flag of the current block, the instructions that set it and those that wait for it.
        self._sets: dict[object, list[int]] = defaultdict(list)
        self._waits: dict[object, list[int]] = defaultdict(list)
        of_the_other_core = (VECTOR,) if on_cube else (MTE1, CUBE, FIXPIPE)
        self._missing_pipes = of_the_other_core if chip.split and not is_built_in else ()

    def begin_block(self, block: int) -> None:
        self.block = block
        self.builder.begin_block()
        self._used_bytes.clear()
        self._names.clear()
        self._sets.clear()
        self._waits.clear()

    def end_block(self) -> None:
        """Pair each flag's n-th wait with its n-th set."""
        for flag, waits in self._waits.items():
            for setter, waiter in zip(self._sets[flag], waits, strict=False):
                self.builder.pair(waiter, setter)

    def program(self) -> Program:
        return self.builder.program(
            on_cube=self._on_cube,
            is_built_in=self._is_built_in,
            capacities=self.capacities,
            inputs=self._inputs,
            outputs=self._outputs,
            buffers=self.buffers,
            sites=self.sites,
            sources=self._sources,
        )

    def site(self) -> int:
        """Return the number of the kernel's current source line, within the program's sites."""
        frame = sys._getframe(2)
        while frame.f_code.co_filename in _OWN_FILES and frame.f_back:
            frame = frame.f_back
        key = frame.f_code.co_filename, frame.f_lineno
        if key not in self._site_numbers:
            path, line = key
            file = path.removeprefix(_PACKAGE) if self._is_built_in else path
            self._site_numbers[key] = len(self.sites)
            self.sites.append((file, line, frame.f_code.co_name))
            if file not in self._sources:
                self._sources[file] = "".join(linecache.getlines(path, frame.f_globals))
        return self._site_numbers[key]

    def emit(
        self,
        op: str,
        pipe: int,
        target: View | None = None,
        sources: tuple[Source, ...] = (),
        note: str = "",
        mode: int = 0,
    ) -> int:
        """Append an instruction, and return its number."""
        if pipe in self._missing_pipes:
            kind, other = ("cube", "vector") if self._on_cube else ("vector", "cube")
            refuse(f'{self.chip.name} has no {PIPES[pipe]} pipe in its {kind} cores. That needs core="{other}"')
        if target is not None and target.buffer < self._inputs:
            refuse(f"{self.buffers[target.buffer].name} is an input, which a kernel may not write")
        if self.builder.count >= self.most_instructions:
            raise TooLong(Code.INVALID_PARAM, f"it has over {self.most_instructions:,} instructions. Use larger tiles")
        if pipe == FIXPIPE and not self.chip.features.fixpipe:
            pipe = MTE3
        return self.builder.add(op, pipe, self.site(), target, sources, note, mode)

    def set_flag(self, flag: Flag, event: int = PLAIN) -> None:
        self._sets[flag].append(self.emit("set_flag", flag.source, None, flag.views, flag.note, event))

    def wait_flag(self, flag: Flag, event: int = PLAIN) -> None:
        self._waits[flag].append(self.emit("wait_flag", flag.target, None, flag.views, flag.note, event))

    def name_here(self, wanted: str | None, space: str) -> str:
        """Return a new buffer's name: the wanted one, or the variable that the line assigns to, made unique."""
        file, line, _ = self.sites[self.site()]
        text = "".join(self._sources[file].split("\n", line)[line - 1 : line])
        found = re.match(r"\s*(?:self\.)?(\w+)\s*=[^=]", text)
        name = wanted or (found[1] if found else space)
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return name

    def allocate(self, name: str, space: Any, dtype: str, shape: tuple[int, ...], queue: str = "") -> Tensor:
        buffer = Buffer(name, space, dtype, shape, self._used_bytes[space], queue)
        self._used_bytes[space] += (buffer.size_bytes + ALIGNMENT_BYTES - 1) // ALIGNMENT_BYTES * ALIGNMENT_BYTES
        self.buffers.append(buffer)
        tensor = Tensor(buffer, View(len(self.buffers) - 1, 0, dense(dtype, shape)))
        self.emit("alloc", SCALAR, None, (tensor.view,))
        return tensor


def source_of(value: object) -> Source:
    """Convert an operand of the tile language to the form that an instruction stores."""
    if isinstance(value, Tensor):
        return value.view
    if isinstance(value, Scalar):
        return value.register
    number = value.item() if hasattr(value, "item") and getattr(value, "ndim", 1) == 0 else value
    if not isinstance(number, int | float) or (isinstance(number, int) and abs(number) >= 1 << 63):
        refuse(f"a {type(value).__name__} is no operand. Use a tensor of the kernel, or a number")
    return number if isinstance(number, float) else int(number)


def _arithmetic(op: str, swapped: bool = False) -> Any:
    def method(self: Scalar, other: object) -> Scalar:
        if isinstance(other, Tensor):
            refuse("a scalar and a tensor are joined by tile.add, tile.mul and the like")
        sources = (source_of(other), self.register) if swapped else (self.register, source_of(other))
        return Scalar(current().emit(op, SCALAR, None, sources))

    return method


class Scalar:
    """A number that the scalar unit reads or computes while the kernel runs. It can index, but not branch."""

    __array_ufunc__ = None

    def __init__(self, instruction: int) -> None:
        self.register = Register(instruction)

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", swapped=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", swapped=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", swapped=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", swapped=True)

    def _unknown(self, *_: object) -> Any:
        refuse(
            "a value from a tensor is not known while the kernel is specialised, so Python cannot test or count by it"
        )

    __bool__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _unknown
    __hash__ = object.__hash__


Part = int | slice | Scalar | EllipsisType | None


class Tensor:
    """A view of global or on-chip memory. As in C, an index is neither clamped nor counted from the end."""

    def __init__(self, buffer: Buffer, view: View) -> None:
        self._buffer = buffer
        self.view = view
        self.shape = view.layout.shape
        self.strides = view.layout.strides
        self.dtype = buffer.dtype
        self.space = buffer.space

    def __repr__(self) -> str:
        return f"{self._buffer.name} ({self.dtype}{list(self.shape)} in {self.space})"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self._buffer.item_bytes

    def viewed_as(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        view = self.view
        return Tensor(self._buffer, View(view.buffer, view.offset, Layout(self.dtype, shape, strides), view.register))

    @property
    def T(self) -> Tensor:
        return self.viewed_as(self.shape[::-1], self.strides[::-1])

    def reshape(self, *shape: Any) -> Tensor:
        if len(shape) == 1 and isinstance(shape[0], tuple | list):
            shape = tuple(shape[0])
        sizes = tuple(map(index, shape))
        rest = self.size // max(prod(n for n in sizes if n != -1), 1)
        sizes = tuple(rest if n == -1 else n for n in sizes)
        axes = zip(self.shape, self.strides, dense(self.dtype, self.shape).strides, strict=True)
        if sizes == self.shape:
            return self
        has_gaps = any(size > 1 and stride != dense_stride for size, stride, dense_stride in axes)
        if prod(sizes) != self.size or min(sizes, default=0) < 0 or has_gaps:
            refuse(f"{self} cannot take the shape {list(sizes)}: it needs as many elements, and no gaps")
        return self.viewed_as(sizes, dense(self.dtype, sizes).strides)

    def broadcast_to(self, shape: tuple[int, ...]) -> Tensor:
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(own not in (1, n) for own, n in zip(self.shape, shape[extra:], strict=True)):
            refuse(f"{self} does not fit the shape {list(shape)}")
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.viewed_as(tuple(shape), (0,) * extra + tuple(strides))

    def _for_every_axis(self, where: Part | tuple[Part, ...]) -> list[Part]:
        """Expand an index with whole slices, in place of its ellipsis or else at its end."""
        parts: list[Any] = list(where) if type(where) is tuple else [where]
        indexed = [part for part in parts if part is not None and part is not ...]
        if len(indexed) > len(self.shape):
            refuse(f"{self} has too few dimensions for that index")
        ellipsis = next((position for position, part in enumerate(parts) if part is ...), len(parts))
        parts[ellipsis : ellipsis + 1] = [slice(None)] * (len(self.shape) - len(indexed))
        return parts

    def __getitem__(self, where: Part | tuple[Part, ...]) -> Tensor:
        view = self.view
        axes = iter(zip(self.shape, self.strides, strict=True))
        kept = []  # The size and stride of each axis of the result.
        offset = view.offset
        moved = None if view.register is None else Scalar(view.register)  # The part of the offset that values decide.
        for part in self._for_every_axis(where):
            size, stride = (1, 0) if part is None else next(axes)
            start: Any = part.start if type(part) is slice else part
            if isinstance(start, Scalar):
                elements = start * (stride // self.itemsize)
                moved = elements if moved is None else moved + elements
            elif start is not None:
                offset += index(start) * stride
            if type(part) is slice:
                kept.append(_sliced(part, size, stride))
            elif part is None:
                kept.append((1, 0))
        shape, strides = zip(*kept, strict=True) if kept else ((), ())
        if abs(offset) >= 1 << 51:
            refuse(f"that index of {self} is past any memory")
        register = None if moved is None else moved.register.instruction
        return Tensor(self._buffer, View(view.buffer, offset, Layout(self.dtype, shape, strides), register))

    def _element(self, where: Any) -> View:
        element = self[where]
        if element.size != 1 or self.space not in ("gm", "ub"):
            refuse(f"the scalar unit takes one element from gm or ub, not {element}")
        return element.view

    def get(self, *where: int | Scalar) -> Scalar:
        """Read an element with the scalar unit."""
        return Scalar(current().emit("get", SCALAR, None, (self._element(where),)))

    def set(self, where: int | Scalar | tuple[int | Scalar, ...], value: float | Scalar) -> None:
        """Write an element with the scalar unit."""
        current().emit("set", SCALAR, self._element(where), (source_of(value),))


def _sliced(part: slice, size: int, stride: int) -> tuple[int, int]:
    """Return the size and stride of an axis after slicing it."""
    if isinstance(part.start, Scalar) and part.stop is not None:
        refuse("write a slice from a scalar as x[start:][:count]")
    start = 0 if part.start is None or isinstance(part.start, Scalar) else index(part.start)
    stop = size if part.stop is None else index(part.stop)
    step = 1 if part.step is None else index(part.step)
    if stop < start or step < 1 or stop - start > 1 << 48:
        refuse(f"the slice {start}:{stop} runs backwards. In a kernel, a negative index does not count from the end")
    return len(range(start, stop, step)), stride * step
