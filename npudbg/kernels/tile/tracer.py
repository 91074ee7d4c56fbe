"""Lists the instructions that a kernel's Python asks for. Its tensors and scalars stand for values to come."""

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
from typing import Any, NoReturn

from npudbg.chips.chip import Chip
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tile.program import (
    ALIGNMENT_BYTES,
    CUBE,
    FIXPIPE,
    MOST_INSTRUCTIONS,
    MTE1,
    MTE3,
    PIPES,
    SCALAR,
    VECTOR,
    Buffer,
    Instruction,
    Program,
    Register,
    Source,
    View,
)

_OWN_FILES = {str(Path(__file__).with_name(name)) for name in ("tracer.py", "language.py", "queues.py")}
_PACKAGE = str(Path(__file__).parents[3]) + "/"
ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class TooLong(NpuError):
    pass


def current() -> Tracer:
    tracer = ACTIVE.get()
    if tracer is None:
        raise NpuError(Code.INVALID_PARAM, "this works only inside a kernel. Launch the kernel by its name")
    return tracer


def refuse(message: str) -> NoReturn:
    tracer = current()
    file, line, _ = tracer.program.sites[tracer.site()]
    raise NpuError(Code.INVALID_PARAM, f"{file.rpartition('/')[2]}:{line}: {message}")


def contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Tracer:
    def __init__(self, chip: Chip, program: Program, blocks: int) -> None:
        self.chip, self.program, self.blocks = chip, program, blocks
        self._sites: dict[tuple[str, int], int] = {}
        self._used: dict[str, int] = defaultdict(int)
        self._names: set[str] = set()
        self._flags: dict[object, tuple[list[int], list[int]]] = {}
        foreign = (VECTOR,) if program.on_cube else (MTE1, CUBE, FIXPIPE)
        self._foreign_pipes = foreign if chip.split else ()

    @property
    def block(self) -> int:
        return len(self.program.block_starts) - 1

    def begin_block(self) -> None:
        self.program.block_starts.append(len(self.program.instructions))
        self._used.clear()
        self._names.clear()
        self._flags.clear()

    def end_block(self) -> None:
        """The n-th wait for a flag passes with its n-th set."""
        for sets, waits in self._flags.values():
            for setter, waiter in zip(sets, waits, strict=False):
                self.program.instructions[waiter].partner = setter

    def site(self) -> int:
        frame = sys._getframe(1)
        while frame.f_code.co_filename in _OWN_FILES and frame.f_back:
            frame = frame.f_back
        key = frame.f_code.co_filename, frame.f_lineno
        if key not in self._sites:
            file = key[0].removeprefix(_PACKAGE) if self.program.is_built_in else key[0]
            self._sites[key] = len(self.program.sites)
            self.program.sites.append((file, key[1], frame.f_code.co_name))
            if file not in self.program.sources:
                self.program.sources[file] = "".join(linecache.getlines(key[0], frame.f_globals))
        return self._sites[key]

    def emit(
        self, op: str, pipe: int, target: View | None = None, sources: tuple[Source, ...] = (), note: str = ""
    ) -> int:
        instructions = self.program.instructions
        if pipe in self._foreign_pipes:
            kind, other = ("cube", "vector") if self.program.on_cube else ("vector", "cube")
            refuse(f'{self.chip.name} has no {PIPES[pipe]} pipe in its {kind} cores. That needs core="{other}"')
        if target is not None and target.buffer < self.program.inputs:
            refuse(f"{self.program.buffers[target.buffer].name} is an input, which a kernel may not write")
        if len(instructions) >= MOST_INSTRUCTIONS:
            raise TooLong(Code.INVALID_PARAM, f"it has over {MOST_INSTRUCTIONS:,} instructions. Use larger tiles")
        pipe = MTE3 if pipe == FIXPIPE and not self.chip.features.fixpipe else pipe
        instructions.append(Instruction(op, pipe, self.site(), target, sources, note))
        return len(instructions) - 1

    def flag(self, is_wait: bool, source: int, target: int, key: object, note: str) -> None:
        number = self.emit("wait_flag" if is_wait else "set_flag", target if is_wait else source, note=note)
        self._flags.setdefault((source, target, key), ([], []))[is_wait].append(number)

    def name_here(self, wanted: str | None, space: str) -> str:
        """The variable that the line assigns to, unless a name is given."""
        file, line, _ = self.program.sites[self.site()]
        text = "".join(self.program.sources[file].split("\n", line)[line - 1 : line])
        found = re.match(r"\s*(?:self\.)?(\w+)\s*=[^=]", text)
        name = stem = wanted or (found[1] if found else space)
        while name in self._names:
            name = f"{stem}{len(self._names)}_" if name != stem else f"{stem}_{len(self._names)}"
            stem = name
        self._names.add(name)
        return name

    def allocate(self, name: str, space: Any, dtype: str, shape: tuple[int, ...]) -> Tensor:
        buffer = Buffer(name, space, dtype, shape, self._used[space])
        self._used[space] += -(-buffer.size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        self.program.buffers.append(buffer)
        tensor = Tensor(buffer, View(len(self.program.buffers) - 1, 0, shape, contiguous(shape)))
        self.emit("alloc", SCALAR, None, (tensor.view,))
        return tensor


def source_of(value: object) -> Source:
    if isinstance(value, Tensor | Scalar):
        return value.view if isinstance(value, Tensor) else value.register
    number = value.item() if hasattr(value, "item") and getattr(value, "ndim", 1) == 0 else value
    if not isinstance(number, int | float) or (isinstance(number, int) and abs(number) >= 1 << 63):
        refuse(f"a {type(value).__name__} is no operand. Use a tensor of the kernel, or a number")
    return number if isinstance(number, float) else int(number)


def _arithmetic(op: str, swapped: bool = False) -> Any:
    def method(self: Scalar, other: object) -> Scalar:
        if isinstance(other, Tensor):
            refuse("a scalar and a tensor are joined by tile.add, tile.mul and the like")
        sources = (self.register, source_of(other))[:: -1 if swapped else 1]
        return Scalar(current().emit(op, SCALAR, None, sources))

    return method


class Scalar:
    """A number that the scalar unit reads or computes while the kernel runs. It can index, but not branch."""

    __array_ufunc__ = None

    def __init__(self, instruction: int) -> None:
        self.register = Register(instruction)

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", True)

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
        self._buffer, self.view = buffer, view
        self.shape, self.dtype, self.space = view.shape, buffer.dtype, buffer.space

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

    def _as(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        return Tensor(self._buffer, View(self.view.buffer, self.view.offset, shape, strides, self.view.register))

    @property
    def T(self) -> Tensor:
        return self._as(self.shape[::-1], self.view.strides[::-1])

    def reshape(self, *shape: Any) -> Tensor:
        sizes = tuple(map(index, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape))
        rest = self.size // max(prod(n for n in sizes if n != -1), 1)
        sizes = tuple(rest if n == -1 else n for n in sizes)
        dense = zip(self.shape, self.view.strides, contiguous(self.shape), strict=True)
        if prod(sizes) != self.size or min(sizes, default=0) < 0 or any(n > 1 and a != b for n, a, b in dense):
            refuse(f"{self} cannot take the shape {list(sizes)}: it needs as many elements, and no gaps")
        return self._as(sizes, contiguous(sizes))

    def broadcast_to(self, shape: tuple[int, ...]) -> Tensor:
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(own not in (1, n) for own, n in zip(self.shape, shape[extra:], strict=True)):
            refuse(f"{self} does not fit the shape {list(shape)}")
        steps = [step * (n > 1) for n, step in zip(self.shape, self.view.strides, strict=True)]
        return self._as(tuple(shape), (0,) * extra + tuple(steps))

    def __getitem__(self, where: Part | tuple[Part, ...]) -> Tensor:
        view, parts = self.view, list(where) if type(where) is tuple else [where]
        spare = len(view.shape) - sum(part is not None and part is not ... for part in parts)
        if spare < 0:
            refuse(f"{self} has too few dimensions for that index")
        at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        parts[at : at + 1] = [slice(None)] * spare
        offset, axes, kept = view.offset, iter(zip(view.shape, view.strides, strict=True)), []
        moved = None if view.register is None else Scalar(view.register)
        for part in parts:
            size, stride = (1, 0) if part is None else next(axes)
            start: Any = part.start if type(part) is slice else part
            if isinstance(start, Scalar):
                moved = start * stride if moved is None else moved + start * stride
            elif start is not None:
                offset += index(start) * stride
            if type(part) is slice:
                kept.append(_sliced(part, size, stride))
            elif part is None:
                kept.append((1, 0))
        shape, strides = zip(*kept, strict=True) if kept else ((), ())
        if abs(offset) >= 1 << 48:
            refuse(f"that index of {self} is past any memory")
        return Tensor(
            self._buffer,
            View(view.buffer, offset, shape, strides, None if moved is None else moved.register.instruction),
        )

    def _element(self, where: Any) -> View:
        one = self[where]
        if one.size != 1 or self.space not in ("gm", "ub"):
            refuse(f"the scalar unit takes one element from gm or ub, not {one}")
        return one.view

    def get(self, *where: int | Scalar) -> Scalar:
        """Read an element with the scalar unit."""
        return Scalar(current().emit("get", SCALAR, None, (self._element(where),)))

    def set(self, where: int | Scalar | tuple[int | Scalar, ...], value: float | Scalar) -> None:
        """Write an element with the scalar unit."""
        current().emit("set", SCALAR, self._element(where), (source_of(value),))


def _sliced(part: slice, size: int, stride: int) -> tuple[int, int]:
    if isinstance(part.start, Scalar) and part.stop is not None:
        refuse("write a slice from a scalar as x[start:][:count]")
    start = 0 if part.start is None or isinstance(part.start, Scalar) else index(part.start)
    stop, step = size if part.stop is None else index(part.stop), 1 if part.step is None else index(part.step)
    if stop < start or step < 1 or stop - start > 1 << 48:
        refuse(f"the slice {start}:{stop} runs backwards. In a kernel, a negative index does not count from the end")
    return len(range(start, stop, step)), stride * step
