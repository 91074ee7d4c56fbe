from collections.abc import Callable

from typing_extensions import disjoint_base

def show_native_frames(
    describe: Callable[[tuple[int, ...]], list[tuple[str, int, str]]], is_native: bool, switch: int
) -> None: ...

@disjoint_base
class Stacks:
    def __new__(cls, resolve: Callable[[list[tuple[str, int, str]]], int]) -> Stacks: ...
    def capture(self) -> int: ...
