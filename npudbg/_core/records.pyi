from collections.abc import Callable
from typing import Any

from typing_extensions import disjoint_base

@disjoint_base
class Ring:
    @property
    def interrupts(self) -> int: ...

@disjoint_base
class Recorder(Ring):
    def __init__(self, memory: Any, on_full: Callable[[], object] | None = None) -> None: ...
    def put_packed(self, packed: bytes) -> None: ...
    def count_interrupt(self) -> None: ...
    def detach(self) -> None: ...

@disjoint_base
class Rows:
    count: int
    def flat(self, names: tuple[str, ...]) -> tuple[tuple[str, ...], list[int]]: ...

@disjoint_base
class Batch:
    tasks: Rows
    tasks_again: Rows
    calls: Rows
    calls_again: Rows
    packed: list[bytes]

@disjoint_base
class Drain(Ring):
    def __init__(self, memory: Any) -> None: ...
    @property
    def backlog(self) -> int: ...
    def abandon(self) -> None: ...
    def take(self, limit: int) -> Batch: ...
    def take_pending(self, everything: bool) -> Batch: ...
