"""A kernel specialised for one problem. It is plain data, which traces store; so fields may only be appended."""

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
    """Within its on-chip memory."""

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
        """From its first element to just past its last."""
        return (
            sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)) + 1 if all(self.shape) else 0
        )


Source = View | Register | int | float


class Instruction(Struct, array_like=True, gc=False):
    op: str
    pipe: Annotated[int, Meta(ge=0, lt=len(PIPES))]
    site: Index
    target: View | None = None
    sources: tuple[Source, ...] = ()
    note: str = ""
    """What a flag stands for."""
    partner: int = -1
    """For a wait, the instruction that sets its flag."""
    cycles: int = 0
    latency: int = 0

    @property
    def views(self) -> list[View]:
        """The target first."""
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
    """File, line and function."""
    sources: dict[str, str]
    cores: Annotated[int, Meta(ge=1)] = 1
    """Block b runs on core b modulo this."""

    def block(self, number: int) -> range:
        starts = self.block_starts
        return range(starts[number], starts[number + 1] if number + 1 < len(starts) else len(self.instructions))

    def check(self) -> None:
        """Raises ValueError if it refers to what it does not have."""
        starts, count = self.block_starts, len(self.instructions)
        sound = starts[:1] == [0] and starts == sorted(starts) and starts[-1] <= count and count > 0
        sound = sound and set(ON_CHIP) <= set(self.capacities) and self.inputs + self.outputs <= len(self.buffers)
        for one in self.instructions if sound else ():
            sound = sound and one.site < len(self.sites)
            for view in one.views:
                sound = sound and view.buffer < len(self.buffers) and len(view.shape) == len(view.strides)
        if not sound:
            raise ValueError("it refers to a block, line or buffer that it does not have")
