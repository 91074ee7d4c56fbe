"""Follows who waits for whom, to the ranks that hold the others up.

HCCL and the watchdog number the ranks within a group. Those numbers become global ranks by way of the processes that
tell both of their own.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from npudbg.diagnosis.groups import IN_A_RING, Members
from npudbg.formats.logs.fault import Fault, Wait

KINDS = ("collective-timeout", "link-timeout", "collective-mismatch")
"""The kinds of faults in which ranks wait for each other."""
_MOST_RANKS = 1_000_000
_GATHERS = re.compile(r"all_?gather|reduce_?scatter", re.IGNORECASE)

Stuck = tuple[int | None, Mapping[str, str]]
"""A process's global rank, and the facts of its report."""


def _number(facts: Mapping[str, str], name: str) -> int | None:
    """Return a rank or a count. HCCL writes 4294967295 for a peer that it does not know."""
    return int(facts[name]) if name in facts and (name == "seq" or int(facts[name]) < _MOST_RANKS) else None


def _members_of(reports: Sequence[Stuck], world_size: int) -> Members:
    known: dict[int, int] = {}
    for rank, facts in reports:
        if (member := _number(facts, "group_rank")) is not None:
            known.setdefault(member, member if rank is None else rank)
    is_world = all(member == rank for member, rank in known.items())
    least_size = max(max(known, default=-1) + 1, world_size if is_world else 0)
    return Members(known, max(_stated_size(facts) for _, facts in reports) or least_size, world_size)


def _silent_ranks(group: Members) -> list[int]:
    """Return the members that report nothing, unless they are the most, as in a log that is only a part."""
    if not group.known or group.size > 2 * len(group.known):
        return []
    ranks = (group.global_rank(member) for member in range(group.size) if member not in group.known)
    return [rank for rank in ranks if rank is not None]


def _is_a_glimpse(reports: Sequence[Stuck], group: Members) -> bool:
    """Return whether all that is known of a subgroup is one member, which tells neither its size nor its ranks."""
    is_a_subgroup = any(member != rank for member, rank in group.known.items())
    return is_a_subgroup and len(group.known) == 1 and not any(_stated_size(facts) for _, facts in reports)


def _stated_size(facts: Mapping[str, str]) -> int:
    """Return the size of the group. A gather's or a scatter's counts give it away."""
    if size := _number(facts, "group_size"):
        return size
    small, large = sorted(int(facts.get(name, 0)) for name in ("count_in", "count_out"))
    is_whole = small > 0 and large % small == 0 and _GATHERS.search(facts.get("collective", ""))
    return min(large // small, _MOST_RANKS) if is_whole else 0


def _groups(stuck: Iterable[Stuck]) -> list[list[Stuck]]:
    """Sort the reports by communicator. Two ranks that claim one place in a group are in two groups of one name."""
    named: dict[object, list[Stuck]] = defaultdict(list)
    for rank, facts in stuck:
        named[facts.get("group") or facts.get("tag_group")].append((rank, facts))
    groups = []
    for reports in named.values():
        places = {(rank, facts["group_rank"]) for rank, facts in reports if "group_rank" in facts and rank is not None}
        if len({member for _, member in places}) == len(places):
            groups.append(reports)
            continue
        by_first_rank: dict[int, list[Stuck]] = defaultdict(list)
        for rank, facts in reports:
            by_first_rank[(rank or 0) - int(facts.get("group_rank", 0))].append((rank, facts))
        groups += by_first_rank.values()
    return groups


def odd_ones_out(calls: Mapping[int, Hashable]) -> list[int]:
    """Return the ranks whose call differs from that of the most. Where no call is the most common, that is all."""
    counts = Counter(calls.values()).most_common(2)
    if len(counts) < 2:
        return []
    is_tie = counts[0][1] == counts[1][1]
    return sorted(rank for rank, call in calls.items() if is_tie or call != counts[0][0])


def _cycle(waits: Sequence[Wait]) -> list[int]:
    """Return ranks that wait for each other in a ring."""
    peers = {wait.rank: wait.waits_for[0] for wait in waits if wait.waits_for and wait.rank is not None}
    visited: set[int] = set()
    for rank in peers:
        path = []
        while rank in peers and rank not in visited:
            visited.add(rank)
            path.append(rank)
            rank = peers[rank]
        if rank in path:
            return sorted(path[path.index(rank) :])
    return []


def ends_of(waits: Sequence[Wait]) -> tuple[list[int], str | None]:
    """Return the ranks at the ends of the chains of waits, and why they are suspected."""
    waiting = {wait.rank for wait in waits}
    if awaited := sorted({peer for wait in waits for peer in wait.waits_for} - waiting):
        return awaited, "waited for, with no wait of its own"
    if ring := _cycle(waits):
        return ring, f"{IN_A_RING}, as when collectives are called in different orders"
    return [], None


def _call_of(facts: Mapping[str, str]) -> tuple[str | None, ...]:
    """Return what all ranks' calls of one collective must agree on."""
    collective = facts.get("collective", "")
    if re.search("send|recv|coalesced", collective, re.IGNORECASE):
        return ()
    has_even_counts = not re.search("alltoall|^gather|^scatter", collective, re.IGNORECASE)
    return collective, facts.get("count_in") if has_even_counts else None


def _disagreeing(reports: Sequence[Stuck], group: Members) -> tuple[list[int], bool]:
    """Return the ranks that the watchdog shows in another call than the rest, and whether it has the same number."""
    calls = {}
    for _, facts in reports:
        member = _number(facts, "group_rank")
        if member is not None and "seq" in facts and _call_of(facts):
            calls[group.known[member]] = int(facts["seq"]), _call_of(facts)
    lowest = min((seq for seq, _ in calls.values()), default=0)
    if odd := odd_ones_out({rank: call for rank, (seq, call) in calls.items() if seq == lowest}):
        return odd, True
    behind = sorted(rank for rank, (seq, _) in calls.items() if seq == lowest)
    return (behind if len(behind) < len(calls) else []), False


def follow(fault: Fault, stuck: Sequence[Stuck], world_size: int, is_deduplicated: bool) -> None:
    """Give a fault its waits and its suspects."""
    named: set[int] = set()
    behind: list[int] = []
    is_assumed = False
    for reports in _groups(stuck):
        group = _members_of(reports, world_size)
        has_peers = any(_number(facts, "peer") is not None for _, facts in reports)
        is_silence_telling = not (has_peers or is_deduplicated or fault.kind == "collective-mismatch")
        silent = _silent_ranks(group) if is_silence_telling and not _is_a_glimpse(reports, group) else []
        for rank, facts in reports:
            member = _number(facts, "group_rank")
            peer = _number(facts, "peer")
            peers = silent if peer is None else [group.global_rank(peer)]
            name = facts.get("group") or facts.get("tag_group")
            own = member if rank is None else rank
            fault.waits.append(
                Wait(
                    own, [one for one in peers if one is not None], facts.get("collective"), name, _number(facts, "seq")
                )
            )
            absent = (group.global_rank(int(text[:6])) for text in re.findall(r"\d+", facts.get("absent", "")))
            named.update(one for one in absent if one is not None)
        odd, is_mismatch = _disagreeing(reports, group)
        if is_mismatch:
            fault.kind = "collective-mismatch"
            fault.suspect_ranks = odd
            fault.suspicion = "in another call than the rest, under the same number"
        behind += odd
        is_assumed |= group.is_assumed
    fault.waits = [wait for wait in fault.waits if wait.rank is not None or wait.waits_for]
    fault.ranks += [wait.rank for wait in fault.waits if wait.rank is not None]
    if fault.suspect_ranks:
        return
    fault.suspect_ranks, fault.suspicion = ends_of(fault.waits)
    if named:
        fault.suspect_ranks, fault.suspicion = sorted(named), "absent from the collective, as the log itself says"
    elif behind and not fault.suspect_ranks:
        fault.suspect_ranks, fault.suspicion = sorted(behind), "stuck in an earlier collective than the rest"
    if fault.suspicion and is_assumed:
        fault.suspicion += ", if the ranks of the group are consecutive"
    if fault.suspicion and is_deduplicated:
        fault.suspicion += ", though Ray has folded repeated lines (RAY_DEDUP_LOGS=0 keeps them)"
