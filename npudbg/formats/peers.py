"""What a rank's files tell of its peers: how long it waited for each, and what went over the links to each.

HCCL numbers the ranks within a group. profiler_metadata.json lists the global ranks of each group by its name, and the
other files know a group only by a hash of that name.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from npudbg._core.events import scaled
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.formats.runs import Run, small_number
from npudbg.trace.importing.records import LinkUse, PeerWait

PIECE_KEYS = ("src rank", "dst rank", "size(Byte)", "link type")
"""The arguments of a timeline's slice that is a piece of a collective."""
_GROUP_IN_NAME = re.compile(r"__(\d{1,3})_\d+(?:_\d+)?$")
_MOST_OVERLAPPING = 16
_LOCAL_LINKS = ("LOCAL", "ON_CHIP", "INVALID_TYPE", "N/A", "")


class Piece(NamedTuple):
    """A wait for a peer, or a transfer with one. `owner` tells the collectives that it may belong to from others."""

    start_ns: int
    end_ns: int
    member: int
    peer: int
    is_wait: bool
    size_bytes: int
    link: str
    owner: object


def piece_of(name: str, start_ns: int, duration_ns: int, facts: Sequence[object], owner: object) -> Piece | None:
    """Return a piece from the values of PIECE_KEYS, or None if it concerns no peer."""
    member, peer = small_number(facts[0]), small_number(facts[1])
    size_bytes = max(scaled(str(facts[2]), 0) or 0, 0)
    is_wait = name.lower().replace("_", " ") == "notify wait"
    link = str(facts[3] or "").upper()
    if member is None or peer is None or member == peer or not (is_wait or (size_bytes and link not in _LOCAL_LINKS)):
        return None
    return Piece(start_ns, start_ns + duration_ns, member, peer, is_wait, size_bytes, link, owner)


def group_hash(name: str) -> str:
    """Return the number that the profiler makes of a group's name. A collective's name has its last three digits."""
    upper = lower = 0
    for character in map(ord, name):
        upper = (upper * 29 + character) & 0xFFFFFFFF
        lower = (lower * 131 + character) & 0xFFFFFFFF
    return str(upper << 32 | lower)


def group_in(name: str) -> str | None:
    """Return the digits by which a collective's name tells its group."""
    found = _GROUP_IN_NAME.search(name)
    return found[1].zfill(3) if found else None


def global_rank(run: Run, group: str | None, member: int, peer: int) -> int | None:
    """Return a peer's global rank, if all the run's groups that fit agree on it."""
    fitting = {
        digest: ranks[peer]
        for digest, ranks in run.groups.items()
        if max(member, peer) < len(ranks) and run.rank in (None, ranks[member])
    }
    by_hash = {rank for digest, rank in fitting.items() if group and digest.endswith(group)}
    ranks = by_hash or set(fitting.values())
    return ranks.pop() if len(ranks) == 1 else None


def read_groups(run: Run, info: Any) -> None:
    """Take the groups from a profiler_metadata.json."""
    for name, group in (info.get("parallel_group_info") or {}).items():
        run.groups[group_hash(name)] = [int(rank) for rank in group["global_ranks"]]
    if run.rank is None:
        run.rank = small_number((info.get("distributed_args") or {}).get("rank"))


def _covered_ns(pieces: Iterable[Piece]) -> int:
    """Return the time in which any of the pieces ran. A rank waits for one peer on several planes at once."""
    total_ns = reached_ns = 0
    for piece in sorted(pieces, key=lambda piece: piece.start_ns):
        total_ns += max(piece.end_ns - max(piece.start_ns, reached_ns), 0)
        reached_ns = max(reached_ns, piece.end_ns)
    return total_ns


class Stretch(NamedTuple):
    """A collective, as far as is needed to find its pieces."""

    start_ns: int
    end_ns: int
    id: int
    device: int
    group: str | None
    owner: object


def write_pieces(builder: Builder, run: Run, collectives: list[Stretch], pieces: list[Piece]) -> None:
    """Sum a run's pieces by the collective that they lie in, and by peer. The collectives are in order of time."""
    starts = [collective.start_ns for collective in collectives]
    waits: dict[tuple[Stretch, int], list[Piece]] = defaultdict(list)
    transfers: dict[tuple[int, str | None, int, int, str], list[Piece]] = defaultdict(list)
    for piece in pieces:
        middle_ns = (piece.start_ns + piece.end_ns) // 2
        begun = bisect_right(starts, middle_ns)
        around = [one for one in collectives[max(begun - _MOST_OVERLAPPING, 0) : begun] if one.end_ns >= middle_ns]
        if not around:
            continue
        collective = max(around, key=lambda one: (one.owner == piece.owner, one.start_ns))
        if piece.is_wait:
            waits[collective, piece.peer].append(piece)
        elif (
            not run.of_kind("communication_matrix") and "ROCE" not in piece.link
        ):  # A send over RoCE only rings a bell.
            transfers[collective.device, collective.group, piece.member, piece.peer, piece.link].append(piece)
    for (collective, peer), own in waits.items():
        member = own[0].member
        wait = PeerWait(peer, member, global_rank(run, collective.group, member, peer), _covered_ns(own))
        builder.add_peer_wait(collective.id, wait)
    for (device, group, member, peer, link), own in transfers.items():
        size_bytes = min(sum(piece.size_bytes for piece in own), 1 << 62)
        peer_rank = global_rank(run, group, member, peer)
        builder.add_link_use(device, LinkUse(group, member, peer, peer_rank, link, size_bytes, _covered_ns(own)))


def _links_in(value: dict[str, Any]) -> Iterator[tuple[str, int, int, dict[str, Any]]]:
    """Yield the group, the two ends and the facts of each link's total, under whatever steps and kinds they stand."""
    for key, inner in value.items():
        name, _, group = key.partition("@")
        if name.endswith("-total"):
            for pair, facts in inner.items():
                source, target = map(int, pair.split("-"))
                yield group, source, target, facts
        elif not group and name != "Total Op Info":
            yield from _links_in(inner)


def read_matrix(builder: Builder, run: Run, source: Source) -> None:
    """Read a communication_matrix.json. That of a whole cluster has global ranks, and a rank's own has members."""
    try:
        for group, member, peer, facts in _links_in(json.loads(source.text(), parse_float=str)):
            size_bytes = scaled(str(facts.get("Transit Size(MB)")), 6)
            transit_ns = scaled(str(facts.get("Transit Time(ms)")), 6)
            link = str(facts.get("Transport Type", "")).upper()
            if member == peer or link in _LOCAL_LINKS or not (size_bytes and transit_ns):
                continue
            is_global = run.has_all_ranks
            peer_rank = peer if is_global else global_rank(run, group, member, peer)
            use = LinkUse(group or None, member, peer, peer_rank, link, size_bytes, transit_ns)
            builder.add_link_use(builder.device(run, member if is_global else None), use)
            builder.note(source, "read", "links", 1)
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        source.kind = "unreadable"
        source.reason = f"the file is damaged ({type(error).__name__}: {error}), so a slow link may go unseen"
