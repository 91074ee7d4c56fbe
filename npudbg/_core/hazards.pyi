from typing import Any

import numpy as np
from numpy.typing import NDArray

from npudbg._core.instructions import Tables

def find(
    tables: Tables, seen: NDArray[np.int32], by_block: NDArray[np.int64], in_effect: NDArray[np.int64], blocks: int
) -> tuple[list[list[Any]], list[tuple[int, int, int, int, int, bool]]]: ...
