"""Draws who waits for whom as a tree, with the ranks that hold the others up at its roots."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npudbg.text import counted, ranks_text

_MOST_LINES = 40
_DEEPEST = 8

Wait = Mapping[str, Any]


def _where(wait: Wait) -> str:
    """Return the words that say in what a rank waits, or for how long."""
    if wait.get("text"):
        return f" {wait['text']}"
    parts = [wait.get("collective"), f"#{wait['seq']}" if wait.get("seq") is not None else None]
    text = " ".join(part for part in parts if part)
    if wait.get("group"):
        text = f"{text} of {wait['group']}" if text else wait["group"]
    return f" in {text}" if text else ""


class _Tree:
    def __init__(self, waits: Sequence[Wait]) -> None:
        self.waiters: dict[int, list[Wait]] = defaultdict(list)
        for wait in waits:
            for peer in wait["waits_for"]:
                self.waiters[peer].append(wait)
        self.drawn: set[int | None] = set()

    def _behind(self, rank: int) -> list[int]:
        """Mark and return all ranks that wait for this one, directly or not."""
        found = [rank]
        for one in found:
            later = [wait["rank"] for wait in self.waiters[one] if wait["rank"] not in self.drawn]
            self.drawn.update(later)
            found += later
        return [one for one in found[1:] if one is not None]

    def branches(self, ranks: Sequence[int], indent: str = "") -> Iterator[str]:
        """Yield the lines of those that wait for these ranks. Ranks that nobody waits for share a line."""
        rows: dict[tuple[str, int | None], list[int | None]] = defaultdict(list)
        for wait in (wait for rank in ranks for wait in self.waiters[rank] if wait["rank"] not in self.drawn):
            self.drawn.add(wait["rank"])
            rows[_where(wait), wait["rank"] if self.waiters.get(wait["rank"]) else None].append(wait["rank"])
        for index, ((where, awaited), members) in enumerate(rows.items(), 1):
            known = [rank for rank in members if rank is not None]
            who = ranks_text(known) if known else "a rank"
            is_last = index == len(rows)
            yield f"{indent}{'└─' if is_last else '├─'} {who} {'wait' if len(known) > 1 else 'waits'}{where}"
            deeper = indent + ("   " if is_last else "│  ")
            if awaited is not None and len(deeper) < 3 * _DEEPEST:
                yield from self.branches([awaited], deeper)
            elif awaited is not None and (rest := self._behind(awaited)):
                yield f"{deeper}└─ and behind it {ranks_text(rest)}"


def as_tree(waits: Sequence[Wait], suspects: Sequence[int]) -> list[str]:
    """Return the lines of the tree. A wait has a `rank`, the ranks that it `waits_for`, and perhaps a collective."""
    tree = _Tree(waits)
    own_waits = {wait["rank"]: wait for wait in waits if wait["waits_for"]}
    roots: dict[tuple[int | None, ...], list[int]] = defaultdict(list)
    for rank in sorted(tree.waiters):
        if rank not in own_waits:  # Ranks that the same others wait for share a root.
            roots[tuple(wait["rank"] for wait in tree.waiters[rank])].append(rank)
    lines = []
    for ranks in sorted(roots.values(), key=lambda ranks: ranks[0] not in suspects):
        tree.drawn.update(ranks)
        lines += [f"{'✖' if ranks[0] in suspects else '•'} {ranks_text(ranks)}", *tree.branches(ranks)]
    for rank in sorted((rank for rank in own_waits if rank is not None), key=lambda rank: rank not in suspects):
        if rank not in tree.drawn:
            wait = own_waits[rank]
            tree.drawn.add(rank)
            lines += [f"↻ rank {rank} waits for {ranks_text(wait['waits_for'])}{_where(wait)}", *tree.branches([rank])]
    unplaced: dict[str, list[int]] = defaultdict(list)
    for wait in waits:
        if wait["rank"] is not None and wait["rank"] not in tree.drawn:
            unplaced[_where(wait)].append(wait["rank"])
    if lines or len(unplaced) > 1:
        lines += [f"? {ranks_text(ranks)}{where}" for where, ranks in unplaced.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {counted(len(lines) - _MOST_LINES, 'more line')}; --json has all waits"]
    return lines
