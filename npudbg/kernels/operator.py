"""The types that describe an operator and one use of it, and helpers for checking its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import index
from typing import TYPE_CHECKING, Any

import numpy as np

from npudbg.chips.chip import Chip
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.indexing import Indexing
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Shape, Spec

if TYPE_CHECKING:
    from npudbg.kernels.pytorch.calls import Call
    from npudbg.kernels.tile.define import Tiling

Attrs = Mapping[str, Any]


class KernelFault(Exception):
    """A kernel met values that it cannot work on. `details` go into the trace beside the message."""

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.details = details


def too_large() -> KernelFault:
    return KernelFault("this machine has too little memory to compute it; try --timing-only", on_host=True)


class UnknownValue(Exception):
    """A shape depends on an input that is still in device memory."""


@dataclass(frozen=True)
class Problem:
    """One use of an operator. An omitted optional input is None.

    `outputs` is what the caller declared. It is empty when shapes are being inferred.
    """

    inputs: Sequence[Spec | None]
    attrs: Attrs
    outputs: Sequence[Spec] = ()
    numbers: tuple[int | float, ...] = ()
    """The plain numbers of one task of a framework, such as a learning rate or a seed."""

    @cached_property
    def memo(self) -> dict[str, Any]:
        """What a kernel has worked out from the problem alone, for the next task that has the same one."""
        return {}

    def input(self, slot: int) -> Spec:
        spec = self.optional(slot)
        if spec is None:
            raise bad_input(f"in{slot} is missing")
        return spec

    def optional(self, slot: int) -> Spec | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def integers(self, slot: int, *attr_names: str) -> list[int] | None:
        """Return a list of integers that is given as an input or as an attribute, or None if it is neither."""
        spec = self.optional(slot)
        if spec is None:
            given = next((self.attrs[name] for name in attr_names if self.attrs.get(name) is not None), None)
            return None if given is None else [index(item) for item in np.ravel(given).tolist()]
        if spec.dtype not in ("int32", "int64"):
            raise bad_type(f"in{slot} is {spec.dtype}, but must be int32 or int64")
        if spec.elements == 0:
            return []
        if spec.constant is None:
            raise UnknownValue(f"in{slot}")
        return [int(item) for item in np.frombuffer(spec.constant, NUMPY_TYPES[spec.dtype])]

    def same_type(self, *slots: int) -> str:
        """Return the type that these inputs share, or raise if they differ."""
        found = {spec.dtype for slot in slots if (spec := self.optional(slot))}
        if len(found) > 1:
            raise bad_input(f"its inputs mix {' and '.join(sorted(found))}; cast them to one type")
        return self.input(slots[0]).dtype

    def declared_type(self, allowed: Sequence[str], default: str, slot: int = 0) -> str:
        """Return the declared type of an output if it is among `allowed`, and otherwise `default`."""
        declared = self.outputs[slot].dtype if slot < len(self.outputs) else default
        return declared if declared in allowed else default


Infer = Callable[[Problem], Sequence[Spec]]
Compute = Callable[[Problem, Sequence[Any]], Sequence[Array]]


@dataclass(frozen=True, eq=False)
class Foreign:
    """A kernel whose code no trace holds. Unless it has a `call`, what it writes is recorded as data.

    `run` takes the problem, the inputs and what the outputs hold, and returns the outputs.
    """

    run: Callable[[Problem, Sequence[Array | None], Sequence[Array]], Sequence[Array]]
    on_aicpu: bool = False
    indexing: Indexing | None = None
    weights: tuple[int, ...] = ()
    """The slots of the outputs that are a model's parameters."""
    call: "Call | None" = None
    """The operator of PyTorch that it is, if that is one which may run again from a trace."""


def no_parameters(_: Problem) -> Sequence[int]:
    return ()


@dataclass(frozen=True)
class Operator:
    """An entry of the registry. `infer` validates a problem and describes its outputs; `compute` gives their values."""

    names: tuple[str, ...]
    inputs: tuple[int, int]
    """The fewest and the most inputs that it takes."""
    dtypes: Sequence[str]
    """The types that the input in slot `typed_by` may have."""
    infer: Infer
    compute: Compute | None
    """The NumPy function. Results are cast to the outputs' types. A user's kernel has `tiling` or `foreign` instead."""
    defaults: Attrs = field(default_factory=dict)
    other_attrs: tuple[str, ...] = ()
    """The attributes that it reads, but that have no default."""
    parameters: Callable[[Problem], Sequence[int]] = no_parameters
    """The inputs whose values decide shapes."""
    workspace: Callable[[Problem], int] = lambda _: 0
    """The bytes of scratch memory that it needs."""
    variant: Callable[[Problem], str] = lambda _: ""
    """A suffix for the kernel's name, such as `unaligned`."""
    typed_by: int = 0
    any_format: bool = False
    """Whether it also takes the tiled formats, such as FRACTAL_NZ."""
    indexing: Indexing | None = None
    """Which part of an input it reads, if not all."""
    function: Callable[..., Any] | None = None
    """For an elementwise operator, what it does to arrays. It takes the attributes in `defaults` by name."""
    kept_inputs: tuple[int, ...] = ()
    """The inputs that it only changes in part and passes on, so that they need not have been written."""
    tiling: Callable[[Chip, Problem], "Tiling"] | None = None
    foreign: Foreign | None = None


def bad_input(message: str) -> NpuError:
    return NpuError(Code.OP_INPUT_NOT_MATCH, message)


def bad_attr(message: str) -> NpuError:
    return NpuError(Code.OP_ATTR_NOT_MATCH, message)


def bad_type(message: str) -> NpuError:
    return NpuError(Code.UNSUPPORTED_DATA_TYPE, message)


def bad_index(slot: int, indices: Array, is_bad: Array, lowest: int, highest: int) -> KernelFault:
    """Return the fault for the first of an input's indices that `is_bad` marks."""
    positions = np.flatnonzero(is_bad)
    element = [int(axis_index) for axis_index in np.unravel_index(positions[0], indices.shape)]
    value = int(indices[tuple(element)])
    where = str(element) if element else ""
    others = f" ({positions.size - 1:,} more are out of range)" if positions.size > 1 else ""
    return KernelFault(
        f"index in{slot}{where} = {value} is outside the valid range {lowest}..{highest}{others}",
        operand=f"in{slot}",
        element=element,
        value=value,
        valid=[lowest, highest],
        position=int(positions[0]),
    )


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = set(sizes) - {1}
        if len(others) > 1:
            raise bad_input(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(others.pop() if others else 1)
    return tuple(result)


def axis_of(axis: int, rank: int) -> int:
    """Return the axis counted from the front. A scalar counts as having one dimension."""
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise bad_attr(f"axis {axis} is outside a tensor of {rank} dimensions")
    return int(axis) % max(rank, 1)
