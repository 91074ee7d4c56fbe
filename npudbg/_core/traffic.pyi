from collections.abc import Callable, Iterable
from typing import final

from npudbg._core.engine import Task

@final
class Line: ...

@final
class Bus:
    on_delay: Callable[[Task, int, int], object] | None
    on_start: Callable[[Task, int, int], object] | None
    def __new__(cls, bytes_per_ns: float, l2_bytes: int) -> Bus: ...
    def line(self, address: int) -> Line: ...

@final
class Demand:
    def __new__(
        cls,
        bus: Bus,
        reads: Iterable[tuple[int, int]],
        writes: Iterable[tuple[int, int]],
        moved_bytes: int,
        cold_bytes: int,
        cold_ns: int,
    ) -> Demand: ...
