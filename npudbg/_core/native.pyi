from collections.abc import Callable
from typing import Any, final

DISPATCH: object

@final
class Argument:
    def __init__(
        self,
        name: str,
        index: int,
        letter: str,
        size_bytes: int,
        is_indirect: bool,
        count_index: int,
        is_optional: bool,
        layout: object,
    ) -> None: ...

@final
class Binding:
    def __init__(
        self,
        entry: Callable[..., Any],
        refuse: Callable[[bool, str], object] | None,
        inputs: tuple[Argument, ...],
        outputs: tuple[Argument, ...],
        result: str,
        fallback: object,
        failure_type: type[Exception],
        repeats: bool,
    ) -> None: ...

def serve(find: Callable[[str], Binding], failed: Callable[[str, BaseException], int]) -> None: ...
def watch_calls(listener: Callable[[list[tuple[str, int, str]]], object] | None) -> None: ...
