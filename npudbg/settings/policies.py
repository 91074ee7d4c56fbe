"""The allocators that a user can choose, as `--allocator` and `--what-if` name them."""

import math
from typing import NamedTuple

from npudbg._core.allocator import Allocator, BestFit, Budget, Tiered
from npudbg._core.caching import Caching, Expandable
from npudbg.errors import NpudbgError
from npudbg.text import suggestion

POLICIES: dict[str, type[Allocator]] = {
    "tiered": Tiered,
    "best-fit": BestFit,
    "caching": Caching,
    "expandable": Expandable,
}
# Each option's policies, and its least and greatest value.
_OPTIONS = {
    "max_split_size_mb": (("caching",), 20, 1 << 30),
    "garbage_collection_threshold": (("caching", "expandable"), 0.001, 0.999),
    "memory_fraction": (("caching", "expandable"), 0.001, 1),
    "segment_size_mb": (("expandable",), 2, 512),
}


class Policy(NamedTuple):
    name: str
    options: dict[str, float]

    @property
    def caches(self) -> bool:
        """Whether freed memory stays reserved and mapped."""
        return issubclass(POLICIES[self.name], Caching)

    def build(self, budget: Budget) -> Allocator:
        return POLICIES[self.name](budget, **self.options)


def parse_policy(text: str) -> Policy:
    """`caching,max_split_size_mb=64`. A colon may stand for `=`, as in PYTORCH_NPU_ALLOC_CONF."""
    name, *settings = (part.strip() for part in text.lower().split(","))
    if name not in POLICIES:
        raise NpudbgError(f"{name!r} is no allocator.{suggestion(name, POLICIES)} Choose {', '.join(POLICIES)}.")
    known, options = [option for option, (owners, *_) in _OPTIONS.items() if name in owners], {}
    for setting in settings:
        option, _, given = (part.strip() for part in setting.replace(":", "=").partition("="))
        if option not in known:
            raise NpudbgError(f"{name} has no option {option!r}. It has: {', '.join(known) or 'none'}.")
        _, least, greatest = _OPTIONS[option]
        try:
            options[option] = float(given)
        except ValueError:
            options[option] = math.nan
        if not least <= options[option] <= greatest:
            raise NpudbgError(f"{option} must be a number from {least} to {greatest}, not {given!r}.")
    return Policy(name, options)
