"""A kernel's instructions for one problem or launch.

Traces store a program as plain data, and built kernels hold its numbers, so every list here may only be appended to.
core/instructions.pxd has the same numbers.
"""

from math import prod
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES

PIPES = ("scalar", "mte2", "mte1", "cube", "vector", "fixpipe", "mte3")
SCALAR, MTE2, MTE1, CUBE, VECTOR, FIXPIPE, MTE3 = range(len(PIPES))
ON_CHIP = ("ub", "l1", "l0a", "l0b", "l0c")
CHIP_MEMORIES = (*ON_CHIP, "bias")
SPACES = (*CHIP_MEMORIES, "gm")
ALIGNMENT_BYTES = 32
MOST_INSTRUCTIONS = 1_000_000
MOST_BLOCKS = 65535
FRESH_BYTE = 0x4B
"""What an Ascend C kernel finds in on-chip memory that it has not written. A tile kernel finds zeros."""

OPS = (
    *("set_flag", "wait_flag", "barrier", "pipe_barrier", "arrive", "meet", "alloc", "scalar_code", "print", "stop"),
    *("load", "store", "copy", "get", "set", "+", "-", "*", "/", "//", "%"),
    *("add", "sub", "mul", "div", "maximum", "minimum", "exp", "log", "sqrt", "tanh", "absolute", "fill", "cast"),
    *("reduce_sum", "reduce_max", "matmul", "fixpipe", "fixpipe_relu", "copy_pad", "rsqrt", "reciprocal", "relu"),
    *("leaky_relu", "mul_add", "mul_add_relu", "add_relu", "sub_relu", "bit_and", "bit_or", "bit_xor", "bit_not"),
    *("shift_left", "shift_right", "sigmoid", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "erf"),
    *("log2", "log10", "power", "floor", "ceil", "trunc", "rint", "sign", "count_up", "convert", "compare"),
    *("select", "gather", "reduce_min", "find_max", "find_min", "mmad", "dequantise", "test", "where", "sort"),
    *("merge", "total"),
)
OP_NUMBERS = {name: number for number, name in enumerate(OPS)}
SET_FLAG, WAIT_FLAG, BARRIER, PIPE_BARRIER, ARRIVE, MEET, ALLOC, SCALAR_CODE, PRINT, STOP, LOAD, STORE, COPY = range(13)
"""Only the operations from LOAD on touch their operands. An `arrive` counts towards a meeting of blocks, and a `meet`
waits for all of that meeting's arrivals."""
WAITS = (WAIT_FLAG, BARRIER, PIPE_BARRIER, MEET)

COLUMNS = ("op", "pipe", "block", "site", "note", "mode", "partner", "first", "targets", "count", "cycles", "latency")
OP, PIPE, BLOCK, SITE, NOTE, MODE, PARTNER, FIRST, TARGETS, COUNT, CYCLES, LATENCY = range(len(COLUMNS))
"""The columns of `Program.code`. An instruction has COUNT operands from row FIRST on, of which TARGETS, 0 or 1, are
written. NOTE is an index into the notes, or -1. `Instruction` describes the rest."""
OPERAND_COLUMNS = ("buffer", "layout", "offset", "register")
BUFFER, LAYOUT, OFFSET, REGISTER = range(len(OPERAND_COLUMNS))
INTEGER, REAL, IN_REGISTER = -1, -2, -3
"""What BUFFER holds for an operand that is no view. OFFSET then has the number's bits, or the register."""

ATOMIC, LOOSE_TARGET, CACHED = 1, 2, 4
"""The bits of the mode of an access: it combines with global memory, its target need not be aligned, or the scalar
unit's cache serves it."""
EVENTS = ("plain", "take", "push", "pop", "free", "implied")
PLAIN, TAKE, PUSH, POP, FREE, IMPLIED = range(len(EVENTS))
"""The low four bits of the mode of a flag: what a queue does with it, or that the compiler has added it. The next four
hold the other pipe, and the rest the flag's number."""
REMARKS = ("used_after_free", "lost_tail", "set_twice", "queue_full")

Table = NDArray[np.int64]
Index = Annotated[int, Meta(ge=0, lt=1 << 60)]
Size = Annotated[int, Meta(ge=0, le=1 << 56)]
Space = Literal["gm", "ub", "l1", "l0a", "l0b", "l0c", "bias"]


def _item_bytes(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else NUMPY_TYPES[dtype].itemsize  # That type's module is slow to import.


class Buffer(Struct, array_like=True, gc=False):
    """An operand in global memory, or a tensor that each block may have on the chip."""

    name: str
    space: Space
    dtype: str
    shape: tuple[Size, ...]
    address: Index = 0
    """The buffer's offset in bytes within its on-chip memory."""
    queue: str = ""
    """The queue that it belongs to, if any."""
    bounds: tuple[int, int] | None = None
    """In global memory: the offsets at which its allocation starts and stops, if a kernel can run past those."""
    origin: tuple[tuple[str, int, str], ...] = ()
    """The stack of that allocation."""

    def __post_init__(self) -> None:
        if self.dtype not in EVERY_TYPE:
            raise ValueError(f"{self.dtype} is no element type")

    @property
    def item_bytes(self) -> int:
        return _item_bytes(self.dtype)

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


class Layout(Struct, array_like=True, frozen=True, gc=False):
    """How the elements of a view lie. Strides count bytes."""

    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    picks: tuple[Size, ...] = ()
    """For a masked view: the offset of each element along the last axis, in place of that axis's stride."""

    @property
    def item_bytes(self) -> int:
        return _item_bytes(self.dtype)

    @property
    def span(self) -> int:
        """The distance in bytes from its start to just past its last element."""
        if not all(self.shape):
            return 0
        axes = list(zip(self.shape, self.strides, strict=True))
        if self.picks:
            axes.pop()
        return sum((size - 1) * stride for size, stride in axes) + max(self.picks, default=0) + self.item_bytes


def dense(dtype: str, shape: tuple[int, ...]) -> Layout:
    return Layout(dtype, shape, tuple(prod(shape[axis + 1 :]) * _item_bytes(dtype) for axis in range(len(shape))))


class Register(NamedTuple):
    """The result of a scalar instruction."""

    instruction: int


class View(NamedTuple):
    """A part of a buffer, from an offset in bytes. A register's value, in elements, is added to that."""

    buffer: int
    offset: int
    layout: Layout
    register: int | None = None


Source = View | Register | int | float


class Instruction(NamedTuple):
    """One row of a program's code, with its operands."""

    op: str
    pipe: int
    block: int
    site: int
    target: View | None
    sources: tuple[Source, ...]
    note: str
    mode: int
    partner: int
    """For a wait, the instruction that releases it, or -1. For `arrive` and `meet`, the meeting."""
    cycles: int
    """How long it keeps its pipe busy. Its result is there after the further cycles of its latency."""

    @property
    def operands(self) -> tuple[Source, ...]:
        return self.sources if self.target is None else (self.target, *self.sources)

    @property
    def event(self) -> int:
        return self.mode & 15 if self.op in ("set_flag", "wait_flag") else PLAIN


class Remark(Struct, array_like=True, gc=False):
    """A mistake that shows in a kernel's calls, and not in its instructions. `kind` is one of REMARKS."""

    kind: str
    instruction: Index
    other: int
    """An earlier instruction that has a part in it, or -1."""
    amount: Index


class Stop(Struct, array_like=True):
    """Why a kernel ended at an instruction, while it was listed."""

    instruction: Index
    text: str
    bit: str | None = None
    details: dict[str, int | bool | str] = {}


class Program(Struct, kw_only=True):
    language: Literal["tile", "ascendc"] = "tile"
    on_cube: bool
    is_built_in: bool = False
    capacities: dict[str, Annotated[int, Meta(ge=0, le=1 << 38)]]
    inputs: Index
    outputs: Index
    """The buffers begin with the inputs, then the outputs."""
    buffers: list[Buffer]
    layouts: list[Layout]
    code: Any
    """A table with a row for each instruction, block after block."""
    operands: Any
    notes: list[str]
    block_starts: list[Index]
    sites: list[tuple[str, int, str]]
    """The source lines that instructions come from: file, line and function."""
    sources: dict[str, str] = {}
    calls: list[str] = []
    """For each site of an Ascend C kernel, the name of the call."""
    cores: Annotated[int, Meta(ge=1)] = 1
    """Block b runs on core b modulo this number."""
    lanes: Annotated[int, Meta(ge=1, le=3)] = 1
    """In a mixed kernel, the blocks that stand for each one of the launch: a cube core's, then its vector cores'."""
    remarks: list[Remark] = []
    stop: Stop | None = None
    gap: str = ""
    """Why running the instructions does not give the kernel's results, if it does not."""
    polls: bool = False
    """Whether a block has waited for another by reading global memory, which is an order that is not listed."""
    stretch: Annotated[float, Meta(ge=1, le=1e12)] = 1
    """How many times the listed work the whole kernel does."""

    @property
    def is_native(self) -> bool:
        return self.language == "ascendc"

    def block(self, number: int) -> range:
        starts = self.block_starts
        return range(starts[number], starts[number + 1] if number + 1 < len(starts) else len(self.code))

    def _source(self, buffer: int, layout: int, offset: int, register: int) -> Source:
        if buffer >= 0:
            return View(buffer, offset, self.layouts[layout], register if register >= 0 else None)
        if buffer == REAL:
            return float(np.int64(offset).view(np.float64))
        return offset if buffer == INTEGER else Register(offset)

    def instruction(self, number: int) -> Instruction:
        op, pipe, block, site, note, mode, partner, first, targets, count, cycles, _ = self.code[number].tolist()
        operands = [self._source(*row) for row in self.operands[first : first + count].tolist()]
        target = operands.pop(0) if targets else None
        assert target is None or isinstance(target, View)
        text = self.notes[note] if note >= 0 else ""
        return Instruction(OPS[op], pipe, block, site, target, tuple(operands), text, mode, partner, cycles)

    def call_of(self, number: int) -> str:
        """Return what the kernel's source calls an instruction."""
        op, site = self.code[number, [OP, SITE]].tolist()
        return (self.calls[site] if self.calls else "") or OPS[op]

    def owners(self) -> Table:
        """Return the instruction that each row of the operands belongs to."""
        return np.repeat(np.arange(len(self.code)), self.code[:, COUNT])

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=np.ndarray.tobytes)

    @classmethod
    def decode(cls, data: bytes) -> "Program":
        program = msgspec.msgpack.decode(data, type=cls)
        program.code = np.frombuffer(program.code, np.int64).reshape(-1, len(COLUMNS)).copy()
        program.operands = np.frombuffer(program.operands, np.int64).reshape(-1, len(OPERAND_COLUMNS))
        return program

    def check(self) -> None:
        """Raise ValueError if the program refers to something that it does not have. The core checks the operands."""
        code = self.code
        starts = self.block_starts
        named = [one.instruction for one in self.remarks] + [one.other for one in self.remarks]
        is_sound = (
            starts[:1] == [0]
            and starts == sorted(starts)
            and starts[-1] <= len(code) > max(named, default=0)
            and np.array_equal(code[:, BLOCK], np.repeat(np.arange(len(starts)), np.diff([*starts, len(code)])))
            and np.array_equal(code[:, FIRST], np.cumsum(code[:, COUNT]) - code[:, COUNT])
            and code[:, COUNT].sum() == len(self.operands)
            and set(ON_CHIP) <= set(self.capacities)
            and self.inputs + self.outputs <= len(self.buffers)
            and all(one.space == "gm" for one in self.buffers[: self.inputs + self.outputs])
            and len(self.calls) in (0, len(self.sites))
            and all(layout.dtype in EVERY_TYPE for layout in self.layouts)
            and code[:, [OP, SITE, MODE]].min() >= 0
            and (code[:, [OP, SITE, NOTE]].max(0) < (len(OPS), len(self.sites), len(self.notes))).all()
            and (self.stop is None or self.stop.instruction < len(code))
        )
        if not is_sound:
            raise ValueError("it refers to a block, line or buffer that it does not have")
