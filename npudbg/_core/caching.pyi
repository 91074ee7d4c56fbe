from typing_extensions import disjoint_base

from npudbg._core.allocator import Allocator, Budget

@disjoint_base
class Caching(Allocator):
    placements: list[tuple[int, int]]
    def __init__(self, budget: Budget, *args: float | None, **options: float | None) -> None: ...

@disjoint_base
class Expandable(Caching): ...

class Chunked(Caching): ...
