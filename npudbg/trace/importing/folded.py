"""The rows of one rank's trace that a folded job keeps: all that concerns other ranks, and its summaries."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from npudbg.trace.reader import Trace

Row = Sequence[Any]


class FoldedRows(NamedTuple):
    collectives: list[Row]
    """These have their files' own times."""
    peer_waits: list[Row]
    by_device: dict[str, list[Row]]
    """The rows of the tables whose first column is the device."""


def folded_rows(trace: Trace, summaries: list[Row], step_at: Callable[[int], str | None]) -> FoldedRows:
    """Return the rows to keep. `step_at` tells the step of a collective that has none, from its start."""
    sql = """SELECT id, device, name, op_type, start_ns, dur_ns, step, kind, "group", transit_ns, wait_ns, idle_ns,
                    size_bytes FROM _collective"""
    collectives: list[Row] = [
        (own_id, device, name, op_type, start_ns + trace.origin_ns, dur_ns, step or step_at(start_ns), *rest)
        for own_id, device, name, op_type, start_ns, dur_ns, step, *rest in trace.rows(sql)
    ]
    by_device = {table: list(trace.rows(f"SELECT * FROM {table}")) for table in ("_link_use", "_step")}
    return FoldedRows(collectives, list(trace.rows("SELECT * FROM _peer_wait")), by_device | {"_summary": summaries})
