"""A kernel specialised for one problem. Traces store it as plain data, so fields may only be appended."""

from math import prod
from typing import Annotated, Literal

from msgspec import Meta, Struct

from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES

PIPES = ("scalar", "mte2", "mte1", "cube", "vector", "fixpipe", "mte3")
SCALAR, MTE2, MTE1, CUBE, VECTOR, FIXPIPE, MTE3 = range(len(PIPES))
ON_CHIP = ("ub", "l1", "l0a", "l0b", "l0c")
ALIGNMENT_BYTES = 32
MOST_INSTRUCTIONS = 1_000_000

Index = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=0, le=1 << 48)]


class Buffer(Struct, array_like=True, gc=False):
    """An operand in global memory, or a block's own tensor on the chip."""

    name: str
    space: Literal["gm", "ub", "l1", "l0a", "l0b", "l0c"]
    dtype: str
    shape: tuple[Size, ...]
    address: Index = 0
    """The buffer's offset in bytes within its on-chip memory."""

    def __post_init__(self) -> None:
        if self.dtype not in EVERY_TYPE:
            raise ValueError(f"{self.dtype} is no element type")

    @property
    def item_bytes(self) -> int:
        return NUMPY_TYPES[self.dtype].itemsize

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


class Register(Struct, array_like=True, frozen=True, gc=False, tag=0):
    """The result of a scalar instruction."""

    instruction: Index


class View(Struct, array_like=True, frozen=True, gc=False, tag=1):
    """A part of a buffer, counted in elements. A register's value is added to the offset."""

    buffer: Index
    offset: int
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    register: Index | None = None

    @property
    def reach(self) -> int:
        """The distance in elements from its first to just past its last."""
        if not all(self.shape):
            return 0
        return sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)) + 1


Source = View | Register | int | float


class Instruction(Struct, array_like=True, gc=False):
    op: str
    pipe: Annotated[int, Meta(ge=0, lt=len(PIPES))]
    site: Index
    target: View | None = None
    sources: tuple[Source, ...] = ()
    note: str = ""
    """What a flag or a barrier waits for, in words."""
    partner: int = -1
    """For a wait, the instruction that sets its flag."""
    cycles: int = 0
    """How long it keeps its pipe busy."""
    latency: int = 0
    """The further cycles until its result is there."""

    @property
    def views(self) -> list[View]:
        """The views among its operands, the target first."""
        return [view for view in (self.target, *self.sources) if type(view) is View]


class Program(Struct, array_like=True):
    on_cube: bool
    is_built_in: bool
    capacities: dict[str, Annotated[int, Meta(ge=0, le=1 << 38)]]
    inputs: Index
    outputs: Index
    """The buffers begin with the inputs, then the outputs."""
    buffers: list[Buffer]
    instructions: list[Instruction]
    block_starts: list[Index]
    sites: list[tuple[str, int, str]]
    """The source lines that instructions come from: file, line and function."""
    sources: dict[str, str]
    cores: Annotated[int, Meta(ge=1)] = 1
    """Block b runs on core b modulo this number."""

    def block(self, number: int) -> range:
        starts = self.block_starts
        return range(starts[number], starts[number + 1] if number + 1 < len(starts) else len(self.instructions))

    def check(self) -> None:
        """Raise ValueError if the program refers to something that it does not have."""
        starts = self.block_starts
        has_blocks = starts[:1] == [0] and starts == sorted(starts) and starts[-1] <= len(self.instructions)
        has_buffers = set(ON_CHIP) <= set(self.capacities) and self.inputs + self.outputs <= len(self.buffers)
        if not (self.instructions and has_blocks and has_buffers and all(map(self._is_sound, self.instructions))):
            raise ValueError("it refers to a block, line or buffer that it does not have")

    def _is_sound(self, instruction: Instruction) -> bool:
        return instruction.site < len(self.sites) and all(
            view.buffer < len(self.buffers) and len(view.shape) == len(view.strides) for view in instruction.views
        )
