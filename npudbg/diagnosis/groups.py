"""Turns the numbers of a group's members into global ranks. HCCL's logs and profiles count only within a group."""

IN_A_RING = "waiting in a ring"
"""How a suspicion begins when every suspect waits for another."""


class Members:
    """A group of which some members' global ranks are known. Parallel groups are evenly spread, which gives all."""

    def __init__(self, known: dict[int, int], size: int, world_size: int) -> None:
        self.known = known
        self.size = size
        self.is_assumed = False
        """Whether a rank was placed on the assumption that the group's ranks are consecutive."""
        self._stride = self._even_stride()
        self._is_sure = len(known) > 1 or (size >= world_size and all(member == rank for member, rank in known.items()))

    def _even_stride(self) -> int | None:
        """Return the distance between neighbours, if the known members are evenly spread."""
        pairs = sorted(self.known.items())
        if len(pairs) < 2:
            return 1 if all((rank - member) % max(self.size, 1) == 0 for member, rank in pairs) else None
        (first, base), (last, top) = pairs[0], pairs[-1]
        stride = (top - base) // (last - first)
        return stride if all(rank == base + (member - first) * stride for member, rank in pairs) else None

    def global_rank(self, member: int) -> int | None:
        if member in self.known or not self.known:
            return self.known.get(member, member)
        if self._stride is None:
            return None
        self.is_assumed |= not self._is_sure
        known_member, known_rank = next(iter(self.known.items()))
        rank = known_rank + (member - known_member) * self._stride
        return rank if rank >= 0 else None
