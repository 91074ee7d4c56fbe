"""A device's addresses laid end to end, for the map and for the picture of addresses against time."""

from typing import NamedTuple

import numpy as np

from npudbg.analysis.memory.history import RESERVE, History, Layout, Pool, fragmentation, hole_sizes
from npudbg.analysis.profile.intervals import Intervals
from npudbg.kernels.tensors import Array

SAMPLES = 96
"""The number of stretches into which an overview divides the time."""
BANDS = 64
"""The number of bands into which an overview divides the addresses."""


def covered(starts: Array, stops: Array, points: Array) -> Array:
    """Return how many bytes of these sorted ranges lie below each point."""
    if len(starts) == 0:
        return np.zeros(len(points), np.int64)
    sizes = stops - starts
    bytes_before = np.concatenate([[0], np.cumsum(sizes)])
    last = np.maximum(np.searchsorted(starts, points) - 1, 0)
    return np.asarray(bytes_before[last] + np.clip(points - starts[last], 0, sizes[last]))


def peaks_between(curve: Array, cuts: Array) -> Array:
    """Return the highest value of a curve from each of these indices to the next, both included."""
    return np.asarray(np.maximum(np.maximum.reduceat(curve, cuts[:-1]), curve[cuts[1:]]))


class Axis:
    """Every address that was ever reserved, without the gaps, so that stepping moves nothing sideways."""

    def __init__(self, history: History, pool_ids: list[int]) -> None:
        events = history.events
        ranges = np.flatnonzero((events["action"] == RESERVE) & np.isin(events["pool"], pool_ids))
        starts = history.address[ranges]
        self.starts, self.stops = Intervals.covering(starts, starts + history.size[ranges])
        self.offsets = np.concatenate([[0], np.cumsum(self.stops - self.starts)])
        self.length = int(self.offsets[-1])

    def addresses(self, offsets: Array) -> Array:
        """Return the addresses at these offsets along the axis. Past its end, they go on above the last range."""
        if self.length == 0:
            return offsets
        at = np.clip(np.searchsorted(self.offsets, offsets, "right") - 1, 0, len(self.starts) - 1)
        return np.asarray(self.starts[at] + offsets - self.offsets[at])


class Cells(NamedTuple):
    """What lies in each stretch between two addresses."""

    taken: Array
    reserved: Array
    block: Array
    """The block that stands for the cell, or -1."""


def cells(history: History, layouts: list[Layout], edges: Array) -> Cells:
    """Return the cells between these addresses. A cell stands for the block at its middle, or else for its first."""
    count = len(edges) - 1
    taken = np.zeros(count, np.int64)
    reserved = np.zeros(count, np.int64)
    block = np.full(count, -1)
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
    """The most that was allocated in each stretch."""
    reserved: Array
    """The most that was reserved in each stretch."""
    fragmentation: Array | None
    occupancy: Array
    """BANDS of addresses by SAMPLES: the share that is taken, or -1 where nothing is reserved."""
    peak_ns: int


def overview(history: History, pools: list[Pool], axis: Axis) -> Overview:
    allocated, reserved = history.running_totals(pools)
    start_ns = int(history.time[0])
    end_ns = int(history.time[-1]) + 1
    counts = np.searchsorted(history.time, np.linspace(start_ns, end_ns, SAMPLES + 1))
    edges = axis.addresses(np.arange(BANDS + 1) * axis.length // BANDS)
    band_bytes = max(axis.length / BANDS, 1)
    occupancy = np.zeros((BANDS, SAMPLES))
    fragmentations = np.zeros(SAMPLES)
    for sample, count in enumerate(counts[1:]):
        if sample == 0 or count != counts[sample]:  # Otherwise nothing has changed since the sample before.
            layouts = [history.layout(pool, int(count)) for pool in pools]
            bands = cells(history, layouts, edges)
            column = np.where(bands.reserved > 0, bands.taken / band_bytes, -1)
            share = fragmentation(hole_sizes(layouts))
        occupancy[:, sample] = column
        fragmentations[sample] = share
    return Overview(
        start_ns=start_ns,
        end_ns=end_ns,
        allocated=peaks_between(allocated, counts),
        reserved=peaks_between(reserved, counts),
        fragmentation=fragmentations,
        occupancy=occupancy,
        peak_ns=int(history.time[max(int(allocated.argmax()) - 1, 0)]),
    )
