"""What `npudbg memory` says, as JSON and as lines."""

from typing import Any

from npudbg.analysis.logged_dumps import logged_failures
from npudbg.analysis.memory import failures, holders, totals, what_if
from npudbg.analysis.memory.history import History, history_of
from npudbg.analysis.profile.summaries import Details, details_by_device
from npudbg.chips.chip import MAX_MEMORY_BYTES
from npudbg.errors import NpudbgError
from npudbg.settings.policies import parse_policy
from npudbg.text import counted, size
from npudbg.trace.queries.links import ranks_by_device
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID

MOST_FAILURES = 50
POOL_COLUMNS = {
    "reserved": "reserved_bytes",
    "allocated": "allocated_bytes",
    "requested": "requested_bytes",
    "waste": "waste_bytes",
    "largest free": "largest_free_bytes",
    "frag": "fragmentation",
    "peak": "peak_reserved_bytes",
}
_NO_POOLS = "These files hold no pools. Open a memory snapshot, or profile with profile_memory=True."
_BLAME_HEADINGS = {"fragmentation": "The free space is split by", "leak": "Never freed"}


def _pools_with_addresses(trace: Trace, histories: list[History]) -> dict[str, Any]:
    """Return the pools as they stood before teardown, and the peaks of the fullest device."""
    pools = [pool for history in histories for pool in history.pools_at(history.teardown)]
    curves = [
        history.device_totals(device)
        for history in histories
        for device in {pool.device for pool in history.pools} - {None}
    ]
    return {
        "pools": pools,
        "note": _NO_POOLS if trace.is_imported and not pools else None,
        "peak_allocated_bytes": max((int(allocated.max()) for allocated, _ in curves), default=0),
        "peak_reserved_bytes": max((int(reserved.max()) for _, reserved in curves), default=0),
    }


def _pools_of_a_profile(trace: Trace) -> dict[str, Any] | None:
    """Return the same from a profile's totals, or None if the trace has none."""
    pools = totals.pools_at(trace, LAST_ID)
    if not pools:
        return None
    return {
        "pools": pools,
        "note": totals.NO_ADDRESSES,
        "peak_allocated_bytes": max(pool["peak_allocated_bytes"] or 0 for pool in pools),
        "peak_reserved_bytes": max(pool["peak_reserved_bytes"] or 0 for pool in pools),
    }


def _holder_json(trace: Trace, holder: holders.Holder) -> dict[str, Any]:
    """Return a holder as JSON, with the file and line that allocated the holder's largest block."""
    frame = trace.telling_frame(holder.stack_id) if holder.stack_id else None
    place = {"file": frame.file if frame else None, "line": frame.line if frame else None}
    return {"name": holder.name, "size_bytes": holder.size_bytes, "blocks": holder.blocks or None} | place


def fullest_rank(trace: Trace) -> int:
    """Return the rank of a folded job that had the most allocated."""
    device, _ = max(
        details_by_device(trace, None), key=lambda pair: pair[1].peak_bytes, default=(0, Details({}, {}, []))
    )
    return ranks_by_device(trace).get(device, device)


def report(
    trace: Trace, policy: str | None = None, capacity: int | None = None, grouping: str | None = None
) -> dict[str, Any]:
    """Return what `memory --json` prints.

    `policy` is None for what was recorded, `all` for that with a comparison of allocators, or an allocator to replay.
    """
    recorded = history_of(trace)
    capacity = capacity or recorded.capacity or None
    result: dict[str, Any] = {"source": trace.meta.get("source"), "what_if": policy}
    if policy is not None:
        if trace.is_imported and not recorded.pools:
            raise NpudbgError(f"{trace.name_shown} has no allocations to replay. Open a memory snapshot.")
        compared = what_if.CANDIDATES if policy == "all" else (policy,)
        result |= what_if.compare(recorded, capacity or MAX_MEMORY_BYTES, compared)
        result["capacity_bytes"] = capacity
    histories = [recorded]
    summed = None
    is_as_recorded = policy is None or policy == "all"
    if policy is not None and not is_as_recorded:
        devices = what_if.requests_of(recorded)
        histories = [device.replayed(parse_policy(policy), capacity or MAX_MEMORY_BYTES) for device in devices]
    elif not any(pool.has_addresses for pool in recorded.pools):
        summed = _pools_of_a_profile(trace)
    result |= summed or _pools_with_addresses(trace, histories)
    at_peak = holders.holders_at_peak(trace, grouping)
    result["holders"] = [_holder_json(trace, holder) for holder in at_peak]
    result["holders_at_end"] = [_holder_json(trace, holder) for holder in holders.holders_at_end(trace, grouping)]
    failed = [(history, index) for history in histories for index in failures.failed(history)]
    ooms = [failures.failure(trace, history, index, is_as_recorded) for history, index in failed[:MOST_FAILURES]]
    result["ooms"] = ooms + list(logged_failures(trace))
    result["omitted_ooms"] = len(failed) - len(ooms)
    return result


def pool_name(pool: dict[str, Any]) -> str:
    owner = "host" if pool["device"] is None else f"d{pool['device']}"
    if pool.get("rank") is not None and not pool["name"].endswith(")"):
        owner = f"r{pool['rank']} {owner}"
    return f"{owner} {pool['name']}"


def _size_cell(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else size(size_bytes)


def pool_cell(pool: dict[str, Any], key: str) -> str:
    if key == "fragmentation" and pool[key] is not None:
        return f"{pool[key]:.0%}"
    return _size_cell(pool[key])


def comparison_rows(result: dict[str, Any]) -> list[list[str]]:
    """Return the table of a what-if, its header first."""
    capacity = result["capacity_bytes"]
    rows = [["allocator", f"on {size(capacity)}" if capacity else "with no limit", "peak reserved", "smallest device"]]
    for row in result["policies"]:
        sizes = _size_cell(row["peak_reserved_bytes"]), _size_cell(row["smallest_device_bytes"])
        rows.append([row["policy"], "fits" if row["fits"] else "fails", *sizes])
    return [*rows, ["lower bound: peak live bytes", "", size(result["lower_bound_bytes"]), ""]]


def blame(failure: dict[str, Any]) -> tuple[str, list[str]]:
    """Return a heading for the lines that are responsible for a failure, and a text for each."""
    texts = [
        f"{size(line['bytes'])} in {counted(line['blocks'], 'block')} from {line['site']}" for line in failure["lines"]
    ]
    return _BLAME_HEADINGS.get(failure["verdict"], "Held by"), texts
