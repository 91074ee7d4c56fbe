"""The use of memory over a whole run, split by the source lines that hold the most at its peak."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from npudbg.analysis.memory.history import ALLOC, OOM, History, Pool
from npudbg.analysis.memory.holders import held_blocks
from npudbg.analysis.memory.picture import Overview
from npudbg.kernels.tensors import Array
from npudbg.trace.reader import Trace

_STRETCHES = 960


class Usage(NamedTuple):
    """Curves over equal stretches of time. Each stretch has the values of its fullest moment."""

    start_ns: int
    end_ns: int
    allocated: Array
    reserved: Array
    peak_ns: int
    layers: dict[str, Array]
    """The parts of `allocated` that some source lines hold."""
    failures_ns: list[int]

    @classmethod
    def of_totals(cls, totals: Overview) -> "Usage":
        return cls(totals.start_ns, totals.end_ns, totals.allocated, totals.reserved, totals.peak_ns, {}, [])


def _held_by(history: History, blocks: Array) -> Array:
    """Return the bytes that these blocks hold after each count of events."""
    changes = np.zeros(len(history.events) + 3, np.int64)
    changes[blocks + 1] = history.actual[blocks]
    changes[history.freed_at[blocks] + 1] -= history.actual[blocks]
    return np.cumsum(changes[:-2])


def usage_of(trace: Trace, history: History, pools: list[Pool], most_layers: int) -> Usage:
    allocated, reserved = history.running_totals(pools)
    start_ns = int(history.time[0])
    end_ns = int(history.time[-1]) + 1
    edges = np.searchsorted(history.time, np.linspace(start_ns, end_ns, _STRETCHES + 1)).tolist()
    fullest = np.array([first + allocated[first : last + 1].argmax() for first, last in pairwise(edges)])
    peak = int(allocated.argmax())

    events = history.events
    is_own = np.isin(events["pool"], [pool.id for pool in pools])
    blocks = np.flatnonzero(is_own & (events["action"] == ALLOC))
    stacks = events["stack"][blocks]
    sites = {stack_id: trace.site(stack_id) for stack_id in np.unique(stacks).tolist() if trace.stack(stack_id)}
    at_peak: dict[str, int] = {}
    for stack_id, _, size_bytes in history.by_stack(held_blocks(history, pools, peak)):
        if stack_id in sites:
            at_peak[sites[stack_id]] = at_peak.get(sites[stack_id], 0) + size_bytes
    layers = {}
    for site in sorted(at_peak, key=lambda site: -at_peak[site])[:most_layers]:
        own_stacks = [stack_id for stack_id in sites if sites[stack_id] == site]
        layers[site] = _held_by(history, blocks[np.isin(stacks, own_stacks)])[fullest]

    failures_ns = history.time[is_own & (events["action"] == OOM)].tolist()
    peak_ns = int(history.time[max(peak - 1, 0)])
    return Usage(start_ns, end_ns, allocated[fullest], reserved[fullest], peak_ns, layers, failures_ns)
