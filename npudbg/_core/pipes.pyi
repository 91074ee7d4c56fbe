import numpy as np
from numpy.typing import NDArray

def run(code: NDArray[np.int64], first: int, stop: int, times: NDArray[np.int64], seen: NDArray[np.int32]) -> None: ...
