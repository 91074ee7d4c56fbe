from collections.abc import Callable

from typing_extensions import disjoint_base

@disjoint_base
class Stacks:
    def __init__(self, resolve: Callable[[list[tuple[str, int, str]]], int]) -> None: ...
    def capture(self) -> int: ...
