from typing import Any

from numpy.typing import NDArray

def read(
    descriptor: int,
    page_bytes: int,
    pages: int,
    root: int,
    columns: list[int],
    out: NDArray[Any],
    null: int,
    first_key: int,
) -> int | None: ...
