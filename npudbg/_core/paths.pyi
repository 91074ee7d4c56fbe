from typing import Any

from numpy.typing import NDArray

def follow(before: NDArray[Any], at: int, path: NDArray[Any]) -> int: ...
