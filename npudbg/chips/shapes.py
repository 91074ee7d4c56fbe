"""The types with which the cost model describes tensors and work, and sums over tensors' shapes."""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Literal, NamedTuple, Protocol

CUBE_STEP = 16


class Shaped(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> str: ...


class Product(NamedTuple):
    """Some matrix products of one size: `rows` by `depth` times `depth` by `columns`."""

    matrices: int
    rows: int
    columns: int
    depth: int


class Work(NamedTuple):
    """The amount of work in one kernel, which is all that the cost model looks at."""

    family: str
    core: Literal["cube", "vector", "aicpu"]
    read_bytes: int
    written_bytes: int
    operations: int
    """Multiply-adds on a cube core, else steps on single elements."""
    elements: int
    """The elements of the largest tensor that it goes through."""
    dtype: str
    variant: str | None = None
    pieces: int = 0
    """Into how many parts the work falls that one core each must do, such as rows. 0 means as many as one likes."""
    product: Product | None = None
    least: "Work | None" = None
    """The least that the work can be, if values that the shapes do not show decide it. Then this is the most."""


def item_bytes(dtype: str) -> float:
    bits = re.search(r"\d+", dtype)
    return min(max(int(bits[0][:4]), 1), 128) / 8 if bits else 1


def elements_of(tensor: Shaped) -> int:
    return prod(abs(size) for size in tensor.shape)


def bytes_of(tensors: Sequence[Shaped]) -> int:
    return int(sum(elements_of(tensor) * item_bytes(tensor.dtype) for tensor in tensors))


def from_ends(ends: Sequence[int]) -> list[int]:
    """Return the lengths of parts that lie one after the other and end at these places."""
    return [stop - start for start, stop in pairwise([0, *ends])]


def padded(size: int) -> int:
    """Round a size up to whole tiles of the cube."""
    return (abs(size) + CUBE_STEP - 1) // CUBE_STEP * CUBE_STEP
