from typing import Any

from typing_extensions import disjoint_base

from npudbg._core.allocator import Allocator, Budget
from npudbg._core.tally import Tally

FIRST_PRIVATE_STREAM: int

@disjoint_base
class Caching(Allocator):
    placements: list[tuple[int, int]]
    tally: Tally | None
    released: set[int]
    @property
    def allowed(self) -> int: ...
    @property
    def max_split(self) -> int: ...
    @property
    def retries(self) -> int: ...
    def limit_to(self, fraction: float) -> None: ...
    def __init__(self, budget: Budget, *args: Any, **options: Any) -> None: ...
    def segment_for(self, size: int) -> int: ...

@disjoint_base
class Expandable(Caching): ...

class Chunked(Caching): ...
