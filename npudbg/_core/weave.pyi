from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

@disjoint_base
class Weaver:
    tasks: list[int]
    calls: list[int]
    spans: list[Any]
    counted: list[tuple[int, int]]
    def __init__(self, lookup: object, origin_ns: int) -> None: ...
    def weave(self, rows: NDArray[Any], order: NDArray[Any]) -> None: ...
