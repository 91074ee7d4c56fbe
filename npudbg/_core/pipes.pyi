import numpy as np
from numpy.typing import NDArray

def run(
    code: NDArray[np.int64],
    block_starts: list[int],
    loose_pipes: int,
    times: NDArray[np.int64],
    seen: NDArray[np.int32],
) -> None: ...
