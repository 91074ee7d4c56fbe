"""The types that describe a fused operator, and the helpers with which one checks its arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npudbg.kernels.operator import KernelFault, bad_index

Call = SimpleNamespace
"""The arguments of one call, each under its name in the schema."""

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)


class Result(NamedTuple):
    """The shape and type of a new tensor that an operator returns."""

    shape: Sequence[int]
    dtype: torch.dtype


class Backward(NamedTuple):
    """How an operator's gradients follow from those of its results."""

    keeps: tuple[str, ...]
    """The tensors that stay alive until the backward pass: arguments, and results by their names in the schema."""
    gradients: Callable[..., Mapping[str, Tensor | None]]
    """Takes the call and the gradient of each result. The call's `shapes` has the shape of each tensor argument."""
    constant: tuple[str, ...] = ()
    """The results through which no gradient flows."""


@dataclass(frozen=True)
class Fused:
    """One overload of an operator in the namespace `npu`."""

    schema: str
    describe: Callable[[Call], Any]
    """Checks the arguments, reading no values, and returns a `Result` or an argument for each result."""
    compute: Callable[[Call], Any]
    """Returns the results' values, in any type, or writes them in place."""
    backward: Backward | None = None
    unsimulated: tuple[str, ...] = ()
    """The arguments that must keep their defaults."""

    @property
    def name(self) -> str:
        """The operator's name, with a dot and the overload's name unless that is the default."""
        return self.schema.partition("(")[0]


class Refusal(Exception):
    """A call that a card refuses. The program gets a RuntimeError with the operator's name and the code's trailer."""

    def __init__(self, message: str, code: str = "ERR01001") -> None:
        super().__init__(message)
        self.code = code


def like(tensor: Tensor) -> Result:
    return Result(tensor.shape, tensor.dtype)


def wide(tensor: Tensor) -> Tensor:
    """Return the tensor in float32, in which the cores compute."""
    return tensor.float()


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


def _listed(words: Sequence[object]) -> str:
    *others, last = (str(word).removeprefix("torch.") for word in words)
    return f"{', '.join(others)} or {last}" if others else last


def _given(call: Call, names: str) -> list[tuple[str, Tensor]]:
    """Return the tensors that the call has for these names, which spaces separate. A list gives each of its members."""
    found = []
    for name in names.split():
        value = getattr(call, name)
        found += [(name, one) for one in (value if isinstance(value, list) else [value]) if one is not None]
    return found


def require_type(call: Call, names: str, dtypes: Sequence[torch.dtype]) -> None:
    for name, tensor in _given(call, names):
        if tensor.dtype not in dtypes:
            raise Refusal(f"{name} is {_listed([tensor.dtype])}, but must be {_listed(dtypes)}", "ERR01002")


def require_one_type(call: Call, names: str, dtypes: Sequence[torch.dtype]) -> None:
    """Require the first tensor to have one of these types, and the others to have the first's."""
    (first_name, first), *others = _given(call, names)
    require_type(call, first_name, dtypes)
    for name, tensor in others:
        if tensor.dtype != first.dtype:
            types = f"{name} is {_listed([tensor.dtype])}, but {first_name} is {_listed([first.dtype])}"
            raise Refusal(f"{types}. Cast them to one type", "ERR01002")


def require_rank(call: Call, names: str, *ranks: int) -> None:
    for name, tensor in _given(call, names):
        wrong = f"{name} has the shape {list(tensor.shape)}, but must have {_listed(ranks)} dimensions"
        require(tensor.dim() in ranks, wrong)


def require_shape(call: Call, names: str, *shapes: Sequence[int]) -> None:
    allowed = list(dict.fromkeys(str(list(shape)) for shape in shapes))
    for name, tensor in _given(call, names):
        shape = str(list(tensor.shape))
        require(shape in allowed, f"{name} has the shape {shape}, but must have {_listed(allowed)}")


def require_broadcast(call: Call, names: str, shape: Sequence[int]) -> None:
    for name, tensor in _given(call, names):
        pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
        fits = tensor.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)
        require(fits, f"{name} has the shape {list(tensor.shape)}, which does not broadcast to {list(shape)}")


def require_choice(call: Call, name: str, *choices: object) -> None:
    value = getattr(call, name)
    if value not in choices:
        raise Refusal(f"{name} is {value!r}, but must be {_listed([repr(one) for one in choices])}", "ERR01003")


def require_range(call: Call, name: str, lowest: float, highest: float) -> None:
    value = getattr(call, name)
    if not lowest <= value <= highest:
        raise Refusal(f"{name} is {value}, but must be from {lowest} to {highest}", "ERR01003")


def check_indices(name: str, indices: Tensor, lowest: int, highest: int, is_used: Tensor | None = None) -> None:
    """Fail the task if an index that the kernel uses is out of range. A card does not check these at the launch."""
    is_bad = (indices < lowest) | (indices > highest)
    if is_used is not None:
        is_bad &= is_used
    if is_bad.any():
        fault = bad_index(0, indices.numpy(), is_bad.numpy(), lowest, highest)
        raise KernelFault(f"{name}: {fault}", **fault.details, argument=name)


def group_ends(name: str, groups: Tensor, are_counts: bool, rows: int) -> list[int]:
    """Return where each group of rows ends. Fail the task if a group runs backwards, or past the last row."""
    ends: list[int] = []
    for at, value in enumerate(groups.tolist()):
        start = ends[-1] if ends else 0
        lowest, highest = (0, rows - start) if are_counts else (start, rows)
        if not lowest <= value <= highest:
            check_indices(name, groups, lowest, highest, torch.arange(len(groups)) == at)
        ends.append(start + value if are_counts else value)
    return ends


def sum_to(gradient: Tensor, operand: Tensor) -> Tensor:
    """Sum a gradient over the axes along which its operand was broadcast."""
    return gradient.sum_to_size(operand.shape)
