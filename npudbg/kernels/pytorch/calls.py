"""A call of a PyTorch operator as data: its name, its plain arguments, and which operand each tensor is.

The device's C++ writes a call's signature in JSON. The front end adds the slots and the results, and a trace stores
that. Numbers, such as a learning rate or a seed, are not part of a call: each task has its own.
"""

from collections.abc import Iterator
from functools import cache
from math import prod
from pathlib import Path
from typing import Literal

import msgspec

from npudbg.kernels.tensors import NUMPY_TYPES, STORED_TYPES, Shape, Spec, contiguous

Numbers = tuple[int | float, ...]
_REAL_TYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class TensorArgument(msgspec.Struct, tag="tensor", frozen=True, omit_defaults=True):
    """A tensor on the device. `strides` count elements. One with no elements, or that is not read, has no slot."""

    dtype: str
    shape: Shape
    strides: Shape
    is_conjugate: bool = False
    is_negative: bool = False
    is_weight: bool = False
    input: int | None = None
    output: int | None = None

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def is_complex(self) -> bool:
        return self.dtype in _REAL_TYPES

    @property
    def can_be_stored(self) -> bool:
        return self.is_complex or self.dtype in STORED_TYPES

    @property
    def spec(self) -> Spec:
        """The operand's type and shape. A complex number counts as two floats."""
        return Spec(_REAL_TYPES[self.dtype], (*self.shape, 2)) if self.is_complex else Spec(self.dtype, self.shape)

    @property
    def byte_strides(self) -> Shape | None:
        """The operand's strides, or None if its elements lie in order."""
        in_order = zip(self.shape, self.strides, contiguous(self.shape), strict=True)
        if all(size == 1 or stride == expected for size, stride, expected in in_order):
            return None
        item_bytes = NUMPY_TYPES[self.spec.dtype].itemsize
        if self.is_complex:
            return (*(2 * item_bytes * stride for stride in self.strides), item_bytes)
        return tuple(item_bytes * stride for stride in self.strides)


class Number(msgspec.Struct, tag="number", frozen=True, omit_defaults=True):
    """The task's number at `index`. A complex one takes two places. With a `dtype`, the kernel gets it as a tensor."""

    index: int
    kind: Literal["bool", "int", "float", "complex"]
    range: int
    """Tells apart numbers that may pass different argument checks. It is 0 for zero."""
    dtype: str | None = None
    is_wrapped: bool = False
    """Whether the program gave a plain number, which PyTorch made a tensor."""


class Device(msgspec.Struct, tag="device", frozen=True):
    """The device on which a result is to be made."""


class Generator(msgspec.Struct, tag="generator", frozen=True):
    """The source of random numbers. Its seed and offset are the last two of the task's numbers."""


Item = TensorArgument | Number | Device | Generator | bool | int | str | None
Argument = Item | tuple[Item, ...]


class Call(msgspec.Struct, frozen=True, eq=False, omit_defaults=True):
    name: str
    overload: str
    default_dtype: str
    arguments: tuple[Argument, ...]
    names: tuple[str, ...] = ()
    """The name of each argument."""
    keyword_count: int = 0
    """How many of the arguments, at the end, must be given by name."""
    results: tuple[TensorArgument | None, ...] = ()
    """For each leaf of what the kernel returns, the new tensor that it is, if it is one."""
    attributes: tuple[tuple[str, bool | int | str | tuple[bool | int | str, ...]], ...] = ()
    """What the task shows of its plain arguments."""
    updated: tuple[int, ...] = ()
    """The slots of the outputs whose new bytes depend on their old ones."""
    has_run_ahead: bool = False
    """Whether the kernel had to run at the launch. The task's last number then says where its results wait."""

    @property
    def named(self) -> dict[str, Argument]:
        return dict(zip(self.names, self.arguments, strict=True))

    @property
    def is_pure(self) -> bool:
        return is_pure(self.name)

    def items(self) -> Iterator[Item]:
        for argument in self.arguments:
            yield from argument if isinstance(argument, tuple) else (argument,)

    def tensors(self) -> list[TensorArgument]:
        """Return the tensors among the arguments, in the order in which a launch gives their addresses."""
        return [item for item in self.items() if isinstance(item, TensorArgument)]


decode = msgspec.json.Decoder(Call).decode
encode = msgspec.json.Encoder().encode


@cache
def is_pure(name: str) -> bool:
    """Return whether an operator may run again from a trace."""
    namespace, _, base = name.partition("::")
    if namespace == "npu":
        return base in _listed("fused_operators.txt")
    listed = _listed("pure_operators.txt")
    base = base.removeprefix("_foreach_")
    return namespace == "aten" and (base in listed or base.removesuffix("_") in listed)


@cache
def _listed(file_name: str) -> frozenset[str]:
    lines = Path(__file__).with_name(file_name).read_text().splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())
