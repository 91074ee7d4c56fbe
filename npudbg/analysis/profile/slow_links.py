"""Finds links that carry their bytes much more slowly than others of their kind."""

from collections import defaultdict
from statistics import median_high
from typing import NamedTuple

from npudbg.diagnosis.groups import Members
from npudbg.trace.queries import links as queries
from npudbg.trace.queries.links import StoredLink
from npudbg.trace.reader import Trace

SLOWER = 1.5
"""A link is slow if its bytes take this many times as long as the usual link's."""
_FEWEST_COMPARED = 3


class SlowLink(NamedTuple):
    rank: int
    peer: int | None
    link: str
    gbps: float
    usual_gbps: float
    excess_ns: int


def slow_links(trace: Trace, ranks: dict[int, int], least_ns: float) -> list[SlowLink]:
    """Return the links that lose at least this much time. Small transfers are slow, so like sizes are compared."""
    uses = [use for use in queries.link_uses(trace) if use.size_bytes > 0 and use.transit_ns > 0]
    alike: dict[tuple[str, int], list[float]] = defaultdict(list)
    by_group: dict[str | None, list[StoredLink]] = defaultdict(list)
    for use in uses:
        by_group[use.group].append(use)
        for nearby in (-1, 0, 1):
            alike[use.link, use.size_bytes.bit_length() + nearby].append(use.size_bytes / use.transit_ns)
    usual = {key: median_high(speeds) for key, speeds in alike.items() if len(speeds) >= _FEWEST_COMPARED}
    found = []
    for group in by_group.values():
        known = {use.member: ranks.get(use.device, use.device) for use in group}
        size = 1 + max(max(use.member, use.peer) for use in group)
        members = Members(known, size, max(ranks.values(), default=0) + 1)
        for use in group:
            gbps = use.size_bytes / use.transit_ns
            usual_gbps = usual.get((use.link, use.size_bytes.bit_length()), gbps)
            excess_ns = use.transit_ns - round(use.size_bytes / usual_gbps)
            if SLOWER * gbps <= usual_gbps and excess_ns >= least_ns:
                peer = members.global_rank(use.peer) if use.peer_rank is None else use.peer_rank
                found.append(SlowLink(ranks.get(use.device, use.device), peer, use.link, gbps, usual_gbps, excess_ns))
    return sorted(found, key=lambda link: -link.excess_ns)
