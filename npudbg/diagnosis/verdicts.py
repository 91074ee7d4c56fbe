"""Why an allocation failed: exactly one of fragmentation, external, leak and capacity."""

from typing import NamedTuple

from npudbg.text import size


class Verdict(NamedTuple):
    verdict: str
    arithmetic: str
    advice: str


def judge(
    requested: int,
    total: int,
    external: int,
    allocated: int,
    largest_free: int | None,
    leaked: int,
    blames_others: bool = True,
) -> Verdict:
    """`leaked` is what a line that keeps allocating and never frees has piled up, or 0."""
    free = total - external - allocated
    held = f" − {size(external)} held by others" if external else ""
    sum_ = f"{size(total)}{held} − {size(allocated)} allocated = {size(free)} free"
    if requested <= free:
        why = "the allocator cannot use it, for rounding, a limit or another stream"
        advice = "Allocate long-lived buffers first or together, and keep a large buffer in place of freeing it."
        if largest_free is None:
            why, advice = "not in one piece", f"Try PYTORCH_NPU_ALLOC_CONF=expandable_segments:True. Or: {advice}"
        elif largest_free < requested:
            why = f"the largest free block is {size(largest_free)}"
        return Verdict("fragmentation", f"{sum_}, which covers the {size(requested)} requested, but {why}", advice)
    short = f"{sum_}, less than the {size(requested)} requested"
    if requested <= free + leaked and leaked > external:
        advice = "Free those buffers in each round, or reuse one."
        return Verdict("leak", f"{short}, because one line still holds {size(leaked)} from earlier rounds", advice)
    if requested <= free + external and blames_others:
        advice = "Stop the other processes on this device, or use another."
        return Verdict("external", f"{short}; without the others it would fit", advice)
    advice = f"Hold over {size(requested - free)} less at once, with a smaller batch or type, or use a larger device."
    return Verdict("capacity", short, advice)
