"""Sets of addresses."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]


def _is_inside(edges_below: int) -> bool:
    return edges_below % 2 == 1


class Ranges:
    """A set of addresses, made of half-open ranges.

    The ranges' starts and stops alternate in one sorted list. So an address is in the set if an odd number of those
    edges lie at or below it.
    """

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []
        self.add(ranges)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def _set_membership(self, ranges: Iterable[Range], is_member: bool) -> None:
        for start, stop in ranges:
            if start < stop:
                first = bisect_left(self._edges, start)
                last = bisect_right(self._edges, stop)
                edges = []
                if _is_inside(first) != is_member:
                    edges.append(start)
                if _is_inside(last) != is_member:
                    edges.append(stop)
                self._edges[first:last] = edges

    def add(self, ranges: Iterable[Range]) -> None:
        self._set_membership(ranges, True)

    def remove(self, ranges: Iterable[Range]) -> None:
        self._set_membership(ranges, False)

    def overlaps(self, ranges: Iterable[Range]) -> bool:
        for start, stop in ranges:
            edges_below = bisect_right(self._edges, start)
            if start < stop and (_is_inside(edges_below) or bisect_left(self._edges, stop) > edges_below):
                return True
        return False
