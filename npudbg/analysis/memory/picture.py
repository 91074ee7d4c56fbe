"""A device's addresses laid end to end, for the map and for the picture of addresses against time."""

from typing import NamedTuple

import numpy as np

from npudbg.analysis.memory.history import RESERVE, History, Layout, Pool, fragmentation, hole_sizes
from npudbg.kernels.tensors import Array

SAMPLES, BANDS = 96, 64


def covered(starts: Array, stops: Array, points: Array) -> Array:
    """How many bytes of these sorted ranges lie below each point."""
    if len(starts) == 0:
        return np.zeros(len(points), np.int64)
    before, at = np.concatenate([[0], np.cumsum(stops - starts)]), np.maximum(np.searchsorted(starts, points) - 1, 0)
    return np.asarray(before[at] + np.clip(points - starts[at], 0, (stops - starts)[at]))


class Axis:
    """Every address that was ever reserved, without the gaps, so that stepping moves nothing sideways."""

    def __init__(self, history: History, pool_ids: list[int]) -> None:
        events = history.events
        ranges = np.flatnonzero((events["action"] == RESERVE) & np.isin(events["pool"], pool_ids))
        ranges = ranges[np.argsort(history.address[ranges], kind="stable")]
        starts, reach = history.address[ranges], np.maximum.accumulate(history.address[ranges] + history.size[ranges])
        opens = np.flatnonzero(starts > np.concatenate([[-1], reach[:-1]])[: len(starts)])
        self.starts, self.stops = starts[opens], reach[np.append(opens[1:], len(starts))[: len(opens)] - 1]
        self.offsets = np.concatenate([[0], np.cumsum(self.stops - self.starts)])
        self.length = int(self.offsets[-1])

    def addresses(self, offsets: Array) -> Array:
        """Past its end, offsets go on above the last range."""
        if self.length == 0:
            return offsets
        at = np.clip(np.searchsorted(self.offsets, offsets, "right") - 1, 0, len(self.starts) - 1)
        return np.asarray(self.starts[at] + offsets - self.offsets[at])


class Cells(NamedTuple):
    """For each stretch between two addresses: bytes taken, bytes reserved, and a block's alloc event or -1."""

    taken: Array
    reserved: Array
    block: Array


def cells(history: History, layouts: list[Layout], edges: Array) -> Cells:
    count = len(edges) - 1
    taken, reserved, block = np.zeros(count, np.int64), np.zeros(count, np.int64), np.full(count, -1)
    for layout in layouts:
        reserved += np.diff(covered(*layout.reserved, edges))
        if len(layout.blocks):
            starts = history.address[layout.blocks]
            stops = starts + history.actual[layout.blocks]
            here = np.diff(covered(starts, stops, edges))
            middle = np.minimum(np.searchsorted(stops, (edges[:-1] + edges[1:]) // 2, "right"), len(starts) - 1)
            first = np.minimum(np.searchsorted(stops, edges[:-1], "right"), len(starts) - 1)
            inside = (starts[middle] < edges[1:]) & (stops[middle] > edges[:-1])
            block = np.where(here > taken, layout.blocks[np.where(inside, middle, first)], block)
            taken += here
    return Cells(taken, reserved, block)


class Overview(NamedTuple):
    """A device over the whole run, in SAMPLES equal stretches of time."""

    start_ns: int
    end_ns: int
    allocated: Array
    """The most in each stretch, like `reserved`."""
    reserved: Array
    fragmentation: Array | None
    occupancy: Array
    """BANDS of addresses by SAMPLES: the share that is taken, or -1 where nothing is reserved."""
    peak_ns: int


def overview(history: History, pools: list[Pool], axis: Axis) -> Overview:
    allocated, reserved = history.running_totals(pools)
    start, end = int(history.time[0]), int(history.time[-1]) + 1
    counts = np.searchsorted(history.time, np.linspace(start, end, SAMPLES + 1))
    edges = axis.addresses(np.arange(BANDS + 1) * axis.length // BANDS)
    occupancy, split = np.zeros((BANDS, SAMPLES)), np.zeros(SAMPLES)
    for sample, count in enumerate(counts[1:]):
        if sample == 0 or count != counts[sample]:
            layouts = [history.layout(pool, int(count)) for pool in pools]
            found, share = cells(history, layouts, edges), fragmentation(hole_sizes(layouts))
            column = np.where(found.reserved > 0, found.taken / max(axis.length / BANDS, 1), -1)
        occupancy[:, sample], split[sample] = column, share
    most = [np.maximum(np.maximum.reduceat(curve, counts[:-1]), curve[counts[1:]]) for curve in (allocated, reserved)]
    return Overview(
        start, end, most[0], most[1], split, occupancy, int(history.time[max(int(allocated.argmax()) - 1, 0)])
    )
