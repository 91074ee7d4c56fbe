"""Queries on what passes between devices."""

from collections.abc import Iterator
from typing import NamedTuple

from npudbg.trace.columns import Numbers, table
from npudbg.trace.reader import Trace


class StoredPart(NamedTuple):
    """One rank's part in a collective."""

    name: str
    group: str | None
    device: int
    start_ns: int
    dur_ns: int
    transit_ns: int | None
    size_bytes: int | None
    step: str | None
    peer_waits: str | None
    """Its member's number, the peer's, the peer's global rank or -1, and the wait; for each peer, with commas."""


def collective_parts(trace: Trace) -> Iterator[StoredPart]:
    """Yield all parts of collectives, by name and then by start."""
    sql = """SELECT name, "group", coalesce(device, 0), start_ns, dur_ns, transit_ns, size_bytes, step,
                    (SELECT group_concat(member || ',' || peer || ',' || coalesce(peer_rank, -1) || ',' || wait_ns)
                     FROM _peer_wait WHERE collective_id = c.id)
             FROM _collective c ORDER BY name, start_ns"""
    return map(StoredPart._make, trace.rows(sql))


class StoredLink(NamedTuple):
    device: int
    group: str | None
    member: int
    peer: int
    peer_rank: int | None
    link: str
    size_bytes: int
    transit_ns: int


def link_uses(trace: Trace) -> list[StoredLink]:
    sql = """SELECT device, "group", member, peer, peer_rank, link, CAST(total(size_bytes) AS INTEGER),
                    CAST(total(transit_ns) AS INTEGER) FROM _link_use GROUP BY 1, 2, 3, 4, 5, 6"""
    return trace.all(StoredLink, sql)


def ranks_by_device(trace: Trace) -> dict[int, int]:
    """Return the global rank of each device that one rank used alone."""
    sql = """SELECT device, min(rank) FROM (
               SELECT device, rank FROM _rank
               UNION SELECT s.device, p.rank FROM _stream s JOIN _process p ON p.id = s.process_id)
             WHERE rank NOT NULL AND device NOT NULL GROUP BY 1 HAVING count(*) = 1"""
    return dict(trace.rows(sql))


def transfers(trace: Trace) -> Numbers:
    """Return the sources, targets, starts, ends and bytes of all transfers, as five arrays."""
    return table(trace, "SELECT source, target, start_ns, end_ns, size_bytes FROM _transfer", 5)


def remote_kernels(trace: Trace) -> Numbers:
    """Return three arrays on the kernels that reach into another die: task ids, time beyond the plan's, and bytes."""
    sql = """SELECT t.id, t.end_ns - t.start_ns - p.base_ns, sum(size_bytes) FROM _transfer x
             JOIN _task t ON t.id = x.task_id JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.kind = 'kernel' AND t.status = 0 GROUP BY t.id"""
    return table(trace, sql, 3)
