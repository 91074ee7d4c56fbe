"""What `npudbg memory` says, as JSON and as lines."""

from typing import Any

from npudbg.analysis.logged_dumps import logged_failures
from npudbg.analysis.memory import failures, totals, what_if
from npudbg.analysis.memory.history import History, history_of
from npudbg.chips.chip import MAX_MEMORY_BYTES
from npudbg.errors import NpudbgError
from npudbg.settings.policies import parse_policy
from npudbg.text import counted, size
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID
from npudbg.trace.run_options import options_of

MOST_FAILURES = 50
POOL_COLUMNS = {
    "reserved": "reserved_bytes", "allocated": "allocated_bytes", "requested": "requested_bytes",
    "waste": "waste_bytes", "largest free": "largest_free_bytes", "frag": "fragmentation",
    "peak": "peak_reserved_bytes",
}  # fmt: skip


def report(trace: Trace, policy: str | None = None, capacity: int | None = None) -> dict[str, Any]:
    """`policy` is None for what was recorded, `all` for a comparison beside it, or an allocator to replay."""
    history = history_of(trace)
    is_known = bool(capacity or history.capacity)
    capacity, histories, saved_by = capacity or history.capacity or MAX_MEMORY_BYTES, [history], None
    if policy is not None and trace.is_imported and not history.pools:
        raise NpudbgError(f"{trace.name_shown} has no allocations to replay. Open a memory snapshot.")
    summed = (
        []
        if policy not in (None, "all") or any(p.has_addresses for p in history.pools)
        else totals.pools_at(trace, LAST_ID)
    )
    result: dict[str, Any] = {"source": trace.meta.get("source"), "what_if": policy}
    if policy is not None:
        result |= what_if.compare(history, capacity, what_if.CANDIDATES if policy == "all" else (policy,))
        result["capacity_bytes"] = capacity if is_known else None
    if policy not in (None, "all"):
        histories = [one.replayed(parse_policy(policy or ""), capacity) for one in what_if.requests_of(history)]
    elif failures.failed(history):
        saved_by = failures.saviours(history)
    failed = [(one, index) for one in histories for index in failures.failed(one)]
    pools = summed or [pool for one in histories for pool in one.pools_at(one.teardown)]
    peaks = [pool["peak_allocated_bytes"] or 0 for pool in summed] or [_peak(one, 0) for one in histories]
    nothing = (
        ""
        if pools or not trace.is_imported
        else "These files hold no pools. Open a memory snapshot, or profile with profile_memory=True."
    )
    ooms = [failures.failure(trace, one, index, saved_by) for one, index in failed[:MOST_FAILURES]]
    return result | {
        "pools": pools,
        "note": totals.NO_ADDRESSES if summed else nothing or None,
        "peak_allocated_bytes": max(peaks, default=0),
        "peak_reserved_bytes": max(
            [pool["peak_reserved_bytes"] or 0 for pool in summed] or [_peak(one, 1) for one in histories], default=0
        ),
        "ooms": ooms + list(logged_failures(trace)),
        "omitted_ooms": max(len(failed) - MOST_FAILURES, 0),
    }


def own_allocator(trace: Trace) -> str:
    if not trace.is_imported:
        return trace.meta.get("framework_allocator") or options_of(trace).allocator
    return "expandable" if any(pool.name == "expandable" for pool in history_of(trace).pools) else "caching"


def _peak(history: History, curve: int) -> int:
    devices = {pool.device for pool in history.pools} - {None}
    return max((int(history.device_totals(device)[curve].max()) for device in devices), default=0)


def pool_name(pool: dict[str, Any]) -> str:
    return f"{'host' if pool['device'] is None else 'd' + str(pool['device'])} {pool['name']}"


def pool_cell(pool: dict[str, Any], key: str) -> str:
    return "-" if pool[key] is None else f"{pool[key]:.0%}" if key == "fragmentation" else size(pool[key])


def comparison_rows(result: dict[str, Any]) -> list[list[str]]:
    """With a header."""
    capacity = result["capacity_bytes"]
    rows = [["allocator", f"on {size(capacity)}" if capacity else "with no limit", "peak reserved", "smallest device"]]
    for row in result["policies"]:
        sizes = [
            "-" if row[key] is None else size(row[key]) for key in ("peak_reserved_bytes", "smallest_device_bytes")
        ]
        rows.append([row["policy"], "fits" if row["fits"] else "fails", *sizes])
    return [*rows, ["lower bound: peak live bytes", "", size(result["lower_bound_bytes"]), ""]]


def blame(failure: dict[str, Any]) -> tuple[str, list[str]]:
    """A heading for the lines responsible, and those lines."""
    heading = {"fragmentation": "The free space is split by", "leak": "Never freed"}.get(failure["verdict"], "Held by")
    return heading, [
        f"{size(at['bytes'])} in {counted(at['blocks'], 'block')} from {at['site']}" for at in failure["lines"]
    ]
