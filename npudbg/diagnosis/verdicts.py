"""Why an allocation failed: exactly one of fragmentation, external, leak and capacity."""

from typing import NamedTuple

from npudbg.text import size


class Verdict(NamedTuple):
    verdict: str
    arithmetic: str
    advice: str


def judge(requested: int, total: int, external: int, allocated: int, largest_free: int, leaked: int) -> Verdict:
    """`leaked` is what a line that keeps allocating and never frees has piled up, or 0."""
    free = total - external - allocated
    held = f" − {size(external)} held by others" if external else ""
    sum_ = f"{size(total)}{held} − {size(allocated)} allocated = {size(free)} free"
    if requested <= free:
        why = f"the largest free block is {size(largest_free)}"
        why = (
            why if largest_free < requested else "the allocator cannot use it, for rounding, a limit or another stream"
        )
        advice = "Allocate long-lived buffers first or together, and keep a large buffer in place of freeing it."
        return Verdict("fragmentation", f"{sum_}, which covers the {size(requested)} requested, but {why}", advice)
    short = f"{sum_}, less than the {size(requested)} requested"
    if requested <= free + leaked and leaked > external:
        advice = "Free those buffers in each round, or reuse one."
        return Verdict("leak", f"{short}, because one line has piled up {size(leaked)}", advice)
    if requested <= free + external:
        advice = "Stop the other processes on this device, or use another."
        return Verdict("external", f"{short}; without the others it would fit", advice)
    advice = f"Hold {size(requested - free)} less at once, with a smaller batch or type, or use a larger device."
    return Verdict("capacity", short, advice)
