"""Why an allocation failed: exactly one of `external`, `leak`, `fragmentation` and `capacity`.

The verdict names the largest part of the memory that could be won back: what others hold, what one site keeps adding,
or what is free but in pieces. A part counts only if it is a real share of the memory, and if the request would fit
once it was won back. Where no part counts, the verdict is `capacity`.
"""

from typing import NamedTuple

from npudbg.text import size

_GIB = 1 << 30
_REAL_SHARE = 20
"""A part must be at least a twentieth of the memory. On a busy card a little is always cached or held by the driver."""
_PART_NAMES = {"external": "held by others", "leak": "never freed", "fragmentation": "free but in pieces"}


class Figures(NamedTuple):
    """The bytes of one device at the moment at which a request failed."""

    requested: int
    total: int
    external: int
    """What is held outside the allocator that failed."""
    allocated: int
    in_pieces: int
    """What the allocator has reserved and not handed out. Memory that it has yet to reserve is in one piece."""
    largest_free: int | None = None
    leaked: int = 0
    """The part of `allocated` that loops keep adding to."""
    allowed: int | None = None
    """The most that the process lets itself reserve, if it has set such a cap."""

    @property
    def binding_cap(self) -> int | None:
        """The process's cap, if that is less than what the others leave of the device."""
        return self.allowed if self.allowed is not None and self.allowed < self.total - self.external else None

    @property
    def free(self) -> int:
        """What the process could still allocate if all of it were in one piece."""
        limit = self.total - self.external if self.binding_cap is None else self.binding_cap
        return max(limit - self.allocated, 0)


class Verdict(NamedTuple):
    verdict: str
    arithmetic: str
    advice: str


def precise_size(size_bytes: int) -> str:
    """Return a size with two decimals of a GiB, as torch_npu's messages have, so that the sums can be followed."""
    if size_bytes < _GIB:
        return size(size_bytes)
    return f"{size_bytes / _GIB:.2f}".rstrip("0").rstrip(".") + " GiB"


def _parts(figures: Figures) -> dict[str, int]:
    """Return the bytes that each verdict stands for. Under a binding cap, what others hold makes no difference."""
    return {
        "external": figures.external if figures.binding_cap is None else 0,
        "leak": figures.leaked,
        "fragmentation": figures.in_pieces,
    }


def _would_fit(figures: Figures, verdict: str) -> bool:
    """Return whether the request would fit once that part was won back."""
    if verdict == "external":
        figures = figures._replace(external=0)
    elif verdict == "leak":
        figures = figures._replace(allocated=figures.allocated - figures.leaked)
    return figures.requested <= figures.free


def _real_share(figures: Figures) -> int:
    return max((figures.binding_cap or figures.total) // _REAL_SHARE, 1)


def _sum(figures: Figures) -> str:
    """Return the subtraction that gives the free memory, set against the request."""
    if figures.binding_cap is not None:
        start = f"{precise_size(figures.binding_cap)} allowed by the process's own cap"
    elif figures.external:
        start = f"{precise_size(figures.total)} − {precise_size(figures.external)} held by others"
    else:
        start = precise_size(figures.total)
    relation = "which covers" if figures.requested <= figures.free else "less than"
    return (
        f"{start} − {precise_size(figures.allocated)} allocated = {precise_size(figures.free)} free, "
        f"{relation} the {precise_size(figures.requested)} requested"
    )


def _obstacle(figures: Figures) -> str:
    """Return why a request failed although the free memory covers it."""
    if figures.largest_free is None:
        return f"{precise_size(figures.in_pieces)} of that is cached in pieces"
    if figures.largest_free < figures.requested:
        return f"the largest free block is {precise_size(figures.largest_free)}"
    return "the allocator cannot use it, for rounding, a limit or another stream"


def _reasoning(figures: Figures, verdict: str) -> str:
    """Return the sentence that weighs the parts against each other."""
    parts = sorted(_parts(figures).items(), key=lambda part: -part[1])
    listed = {name: f"{precise_size(size_bytes)} {_PART_NAMES[name]}" for name, size_bytes in parts if size_bytes}
    if not listed:
        return "Nothing could be won back"
    if verdict == "capacity":
        whole = "the device" if figures.binding_cap is None else "the cap"
        return (
            f"No part that could be won back ({', '.join(listed.values())}) is both a twentieth of {whole} "
            f"({precise_size(_real_share(figures))}) and enough for the request"
        )
    chosen = listed.pop(verdict)
    others = f", beside {' and '.join(listed.values())}" if listed else ""
    return f"The largest part that could be won back to make it fit is the {chosen}{others}"


def _advice(figures: Figures, verdict: str) -> str:
    if verdict == "external":
        return "Stop the other processes on this device (`npu-smi info` lists them), or use another device."
    if verdict == "leak":
        return "Free those buffers in each round, or reuse one."
    if verdict == "fragmentation":
        return "Allocate long-lived buffers first or together, and keep a large buffer in place of freeing it."
    amount = f"over {precise_size(figures.requested - figures.free)} " if figures.requested > figures.free else ""
    larger = ", or use a larger device" if figures.binding_cap is None else ""
    return f"Hold {amount}less at once, with a smaller batch or type{larger}."


def _with_cap_advice(figures: Figures, verdict: str, advice: str) -> str:
    """Add the advice to raise the process's cap, where the request would fit without it."""
    if figures.binding_cap is None or not _would_fit(figures._replace(allowed=None), "fragmentation"):
        return advice
    unused = figures.total - figures.external - figures.allocated - figures.in_pieces
    on_cap = "Raise the process's own cap (set_per_process_memory_fraction)"
    on_cap += f": the device has {precise_size(unused)} free."
    return f"{on_cap} Or: {advice}" if verdict == "capacity" else f"{advice} Or: {on_cap}"


def judge(figures: Figures) -> Verdict:
    parts = _parts(figures)
    counting = [name for name, part in parts.items() if part >= _real_share(figures) and _would_fit(figures, name)]
    verdict = max(counting, key=lambda name: parts[name], default="capacity")
    obstacle = f", but {_obstacle(figures)}" if figures.requested <= figures.free else ""
    arithmetic = f"{_sum(figures)}{obstacle}. {_reasoning(figures, verdict)}"
    return Verdict(verdict, arithmetic, _with_cap_advice(figures, verdict, _advice(figures, verdict)))


def cause_text(verdict: str, binding_cap: int | None) -> str:
    """Return the verdict for a headline, with the process's own cap if that is what the request ran into."""
    return verdict if binding_cap is None else f"{verdict}, under the process's own cap of {size(binding_cap)}"
