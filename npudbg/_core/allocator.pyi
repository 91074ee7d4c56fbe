from enum import IntEnum
from typing import Any, ClassVar, Self

from numpy.typing import NDArray
from typing_extensions import disjoint_base

class Pages(IntEnum):
    HUGE_FIRST = 0
    HUGE_ONLY = 1
    NORMAL_ONLY = 2
    GIANT = 3
    UNPADDED = 4

@disjoint_base
class Budget:
    capacity: int
    reserved_bytes: int
    peak_bytes: int
    def __new__(cls, capacity: int, base: int, window: int) -> Self: ...
    def claim_from_top(self, size: int) -> int | None: ...

@disjoint_base
class Allocator:
    tiers: ClassVar[tuple[str, ...]]
    budget: Budget
    allocated_bytes: int
    reserved_bytes: int
    changes: list[tuple[bool, int, int, int]] | None
    def __new__(cls, budget: Budget, *_: Any, **__: Any) -> Self: ...
    def allocate(self, size: int, stream: int = 0, pages: int = ...) -> tuple[int, int, int] | None: ...
    def release(self, address: int) -> None: ...
    def trim(self, keep_bytes: int = 0) -> None: ...
    def replay(self, requests: NDArray[Any], addresses: NDArray[Any], results: NDArray[Any] | None) -> bool: ...

@disjoint_base
class BestFit(Allocator): ...

@disjoint_base
class Tiered(BestFit): ...
