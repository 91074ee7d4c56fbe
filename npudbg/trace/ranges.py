"""Sets of addresses."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]


class Ranges:
    """Half-open ranges, kept as one sorted list of the edges where membership changes."""

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []
        self.add(ranges)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def _paint(self, ranges: Iterable[Range], inside: bool) -> None:
        for start, stop in ranges:
            if start < stop:
                low, high = bisect_left(self._edges, start), bisect_right(self._edges, stop)
                self._edges[low:high] = [start] * (low % 2 != inside) + [stop] * (high % 2 != inside)

    def add(self, ranges: Iterable[Range]) -> None:
        self._paint(ranges, True)

    def remove(self, ranges: Iterable[Range]) -> None:
        self._paint(ranges, False)

    def overlaps(self, ranges: Iterable[Range]) -> bool:
        for start, stop in ranges:
            low = bisect_right(self._edges, start)
            if start < stop and (low % 2 or bisect_left(self._edges, stop) > low):
                return True
        return False
