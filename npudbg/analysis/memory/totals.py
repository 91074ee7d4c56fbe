"""The memory of a profile: each component's totals over time, with no addresses."""

from typing import Any

import numpy as np

from npudbg.analysis.memory.picture import BANDS, SAMPLES, Overview, peaks_between
from npudbg.trace.queries import memory as queries
from npudbg.trace.reader import Trace

NO_ADDRESSES = (
    "A profile has memory totals but no addresses, so free blocks and fragmentation are unknown. For those, open a "
    "snapshot from torch.npu.memory._dump_snapshot."
)
_UNKNOWN_KEYS = ("requested_bytes", "waste_bytes", "largest_free_bytes", "fragmentation")


def _series_ids(trace: Trace) -> dict[tuple[int, str], dict[str, int]]:
    """Return the ids of the series of each device and component."""
    ids: dict[tuple[int, str], dict[str, int]] = {}
    for device, component, series, series_id in queries.total_series(trace):
        ids.setdefault((device, component), {})[series] = series_id
    return ids


def pools_at(trace: Trace, time_ns: int) -> list[dict[str, Any]]:
    """Describe each component as a pool. Components overlap, so their figures must never be added up."""
    pools = []
    for (device, component), ids in _series_ids(trace).items():
        pool = {"device": device, "name": component, "nested": False}
        for key in ("allocated_bytes", "reserved_bytes"):
            pool[key] = queries.latest_sample(trace, ids.get(key), time_ns)
            pool[f"peak_{key}"] = queries.peak_sample(trace, ids.get(key))
        if pool["peak_allocated_bytes"] or pool["peak_reserved_bytes"]:  # The profiler lists dozens that hold nothing.
            pools.append(pool | dict.fromkeys(_UNKNOWN_KEYS))
    return pools


def overview(trace: Trace, pool: dict[str, Any]) -> Overview:
    """Return a component's curves over the whole profile. Its peak is that of allocated bytes, if it has those."""
    ids = _series_ids(trace)[pool["device"], pool["name"]]
    end_ns = trace.extent[1] + 1
    curves = {}
    peak_ns = 0
    for key in ("reserved_bytes", "allocated_bytes"):
        times, values = np.array([(0, 0), *queries.samples(trace, ids.get(key))], np.int64).T
        cuts = np.searchsorted(times, np.linspace(0, end_ns, SAMPLES + 1), "right") - 1
        curves[key] = peaks_between(values, cuts)
        if values.any():
            peak_ns = int(times[values.argmax()])
    no_addresses = np.full((BANDS, SAMPLES), -1.0)
    return Overview(0, end_ns, curves["allocated_bytes"], curves["reserved_bytes"], None, no_addresses, peak_ns)
