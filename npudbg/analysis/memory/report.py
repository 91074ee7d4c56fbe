"""What `npudbg memory` says, as JSON and as lines."""

from typing import Any

from npudbg.analysis.memory import failures, what_if
from npudbg.analysis.memory.history import History, history_of
from npudbg.runtime.policies import parse_policy
from npudbg.text import counted, size
from npudbg.trace.reader import Trace

MOST_FAILURES = 50
POOL_COLUMNS = {
    "reserved": "reserved_bytes", "allocated": "allocated_bytes", "requested": "requested_bytes",
    "waste": "waste_bytes", "largest free": "largest_free_bytes", "frag": "fragmentation",
    "peak": "peak_reserved_bytes",
}  # fmt: skip


def report(trace: Trace, policy: str | None = None, capacity: int | None = None) -> dict[str, Any]:
    """`policy` is None for what was recorded, `all` for a comparison beside it, or an allocator to replay."""
    history = history_of(trace)
    capacity, histories, saved_by = capacity or history.capacity, [history], None
    result: dict[str, Any] = {"source": trace.meta.get("source"), "what_if": policy}
    if policy is not None:
        result |= what_if.compare(history, capacity, what_if.CANDIDATES if policy == "all" else (policy,))
    if policy not in (None, "all"):
        histories = [one.replayed(parse_policy(policy or ""), capacity) for one in what_if.requests_of(history)]
    elif failures.failed(history):
        saved_by = failures.saviours(history)
    failed = [(one, index) for one in histories for index in failures.failed(one)]
    return result | {
        "pools": [pool for one in histories for pool in one.pools_at(one.teardown)],
        "peak_allocated_bytes": max(map(_peak, histories), default=0),
        "ooms": [failures.failure(trace, one, index, saved_by) for one, index in failed[:MOST_FAILURES]],
        "omitted_ooms": max(len(failed) - MOST_FAILURES, 0),
    }


def _peak(history: History) -> int:
    devices = {pool.device for pool in history.pools} - {None}
    return max((int(history.device_totals(device)[0].max()) for device in devices), default=0)


def pool_name(pool: dict[str, Any]) -> str:
    return f"{'host' if pool['device'] is None else 'd' + str(pool['device'])} {pool['name']}"


def pool_cell(pool: dict[str, Any], key: str) -> str:
    return f"{pool[key]:.0%}" if key == "fragmentation" else size(pool[key])


def comparison_rows(result: dict[str, Any]) -> list[list[str]]:
    """With a header."""
    rows = [["allocator", f"on {size(result['capacity_bytes'])}", "peak reserved", "smallest device"]]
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
