from collections.abc import Mapping
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from npudbg._core.instructions import Tables

class Unsound(Exception): ...

@final
class Machine:
    registers: dict[int, Any]
    current: int
    def __new__(
        cls,
        tables: Tables,
        functions: list[Any],
        types: Mapping[str, np.dtype[Any]],
        pointers: NDArray[np.int64],
        chips: NDArray[np.int64],
    ) -> Self: ...
    def run(self, order: NDArray[np.int64]) -> None: ...
    def run_between(self, first: int, stop: int) -> None: ...
