"""Memory of a profile: each component's totals over time, with no addresses."""

from typing import Any

import numpy as np

from npudbg.analysis.memory.picture import BANDS, SAMPLES, Overview
from npudbg.trace.reader import Trace

NO_ADDRESSES = (
    "A profile has memory totals but no addresses, so free blocks and fragmentation are unknown. For those, open a "
    "snapshot from torch.npu.memory._dump_snapshot."
)


def _series(trace: Trace) -> dict[tuple[int, str], dict[str, int]]:
    """The framework's own allocator first."""
    sql = """SELECT device, name, series, id FROM _series WHERE series IN ('allocated_bytes', 'reserved_bytes')
             ORDER BY device, name != 'PTA', name"""
    found: dict[tuple[int, str], dict[str, int]] = {}
    for device, name, series, series_id in trace.rows(sql):
        found.setdefault((device, name), {})[series] = series_id
    return found


def pools_at(trace: Trace, time_ns: int) -> list[dict[str, Any]]:
    """Components overlap, so they are never to be added."""
    latest = "SELECT value FROM _sample WHERE series_id = ? AND time_ns <= ? ORDER BY time_ns DESC, rowid DESC LIMIT 1"
    pools = []
    for (device, name), ids in _series(trace).items():
        pool = {"device": device, "name": name, "nested": False}
        for key in ("allocated_bytes", "reserved_bytes"):
            pool[key] = trace.value(latest, ids.get(key), time_ns)
            pool[f"peak_{key}"] = trace.value("SELECT max(value) FROM _sample WHERE series_id = ?", ids.get(key))
        pools.append(pool | dict.fromkeys(("requested_bytes", "waste_bytes", "largest_free_bytes", "fragmentation")))
    return pools


def overview(trace: Trace, pool: dict[str, Any]) -> Overview:
    ids, end_ns = _series(trace)[pool["device"], pool["name"]], trace.extent[1] + 1
    curves, peak_ns = [], 0
    for key in ("reserved_bytes", "allocated_bytes"):
        sql = "SELECT time_ns, value FROM _sample WHERE series_id = ? ORDER BY time_ns, rowid"
        times, values = np.array([(0, 0), *trace.rows(sql, (ids.get(key),))], np.int64).T
        cuts = np.searchsorted(times, np.linspace(0, end_ns, SAMPLES + 1), "right") - 1
        curves.append(np.maximum(np.maximum.reduceat(values, cuts[:-1]), values[cuts[1:]]))
        peak_ns = int(times[values.argmax()]) if values.any() else peak_ns
    return Overview(0, end_ns, curves[1], curves[0], None, np.full((BANDS, SAMPLES), -1.0), peak_ns)
