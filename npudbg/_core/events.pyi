from collections.abc import Callable
from typing import Any

from typing_extensions import disjoint_base

class ScanError(ValueError): ...

def scaled(text: str, digits: int) -> int | None: ...

@disjoint_base
class Scanner:
    events: int
    damaged: int
    unused: int
    offset: int
    def __init__(
        self,
        ids: dict[Any, int],
        texts: list[Any],
        about: frozenset[bytes],
        track_of: Callable[[bytes, bytes], int],
        on_metadata: Callable[[bytes], object],
        on_header: Callable[[bytes, bytes], object],
    ) -> None: ...
    @property
    def is_complete(self) -> bool: ...
    def feed(self, piece: bytes) -> bytearray: ...
