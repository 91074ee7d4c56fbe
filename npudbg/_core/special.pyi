from typing import Any

from numpy.typing import NDArray

def erf(values: NDArray[Any]) -> None: ...
