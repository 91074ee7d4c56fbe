from collections.abc import Callable

from typing_extensions import disjoint_base

@disjoint_base
class Stacks:
    def __new__(cls, resolve: Callable[[list[tuple[str, int, str]]], int]) -> Stacks: ...
    def capture(self) -> int: ...
