from typing import Any

from typing_extensions import disjoint_base

from npudbg._core.allocator import Allocator, Budget

@disjoint_base
class Caching(Allocator):
    placements: list[tuple[int, int]]
    @property
    def allowed(self) -> int: ...
    def __init__(self, budget: Budget, *args: Any, **options: Any) -> None: ...
    def segment_for(self, size: int) -> int: ...

@disjoint_base
class Expandable(Caching): ...

class Chunked(Caching): ...
