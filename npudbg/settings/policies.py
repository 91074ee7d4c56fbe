"""The allocators that a user can choose, as `--allocator` and `--what-if` name them."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
LEAST_FRACTION = 0.000001
_SIZE_BANDS = 16
_MOST_MIB = 1 << 30


def number_from(least: float, greatest: float, text: str) -> float:
    """Parse an option's value. As every parser here does, it raises ValueError with what the value must be."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= greatest:
        raise ValueError(f"a number from {least} to {greatest}")
    return value


def _switch(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError("True or False")
    return text == "true"


def _page_size(text: str) -> str:
    if text != "1g":
        raise ValueError("1g")
    return text


def _power_of_two(text: str, least: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least or int(text).bit_count() > 1:
        raise ValueError("a power of two, or a list of them by MiB such as [256:1,512:2,>:8]")
    return int(text)


def _divisions(text: str) -> tuple[int, ...]:
    """Return the steps between two powers of two, for each doubling of the size from 1 MiB up. 0 is no rounding.

    An entry of a list covers the doubling that starts at its size. The first entry also covers all smaller sizes, and
    the entry `>` all that are larger than the entry before it.
    """
    if not (text.startswith("[") and text.endswith("]")):
        return (_power_of_two(text, 0),) * _SIZE_BANDS
    bands = [0] * _SIZE_BANDS
    covered = 0
    for entry in text[1:-1].replace(" ", "").split(","):
        size, _, steps = entry.partition(":")
        if size == ">":
            start, stop = covered, _SIZE_BANDS
        else:
            stop = min(_power_of_two(size, 1).bit_length(), _SIZE_BANDS)
            start = stop - 1 if covered else 0
        bands[start:stop] = [_power_of_two(steps, 0)] * (stop - start)
        covered = stop
    return tuple(bands)


class _Option(NamedTuple):
    policies: tuple[str, ...]
    parse: Callable[[str], Any]


_BOTH = ("caching", "expandable")
OPTIONS = {
    "max_split_size_mb": _Option(("caching",), partial(number_from, 20, _MOST_MIB)),
    "max_non_split_rounding_mb": _Option(("caching",), partial(number_from, 1, _MOST_MIB)),
    "garbage_collection_threshold": _Option(_BOTH, partial(number_from, 0.000001, 0.999999)),
    "memory_fraction": _Option(_BOTH, partial(number_from, LEAST_FRACTION, 1)),
    "large_segment_size_mb": _Option(_BOTH, partial(number_from, 11, 1 << 20)),
    "roundup_power2_divisions": _Option(_BOTH, _divisions),
    "page_size": _Option(_BOTH, _page_size),
    "throw_on_npumalloc_oom": _Option(_BOTH, _switch),
    "segment_size_mb": _Option(("expandable",), partial(number_from, 2, 512)),
    "base_addr_aligned_kb": _Option(("expandable",), partial(number_from, 0, 16)),
}


class Policy(NamedTuple):
    name: str
    options: dict[str, Any]

    @property
    def caches(self) -> bool:
        """Whether freed memory stays reserved and mapped."""
        return issubclass(POLICIES[self.name], Caching)

    def build(self, budget: Budget) -> Allocator:
        return POLICIES[self.name](budget, **self.options)


def split_settings(text: str) -> list[str]:
    """Split at the commas, apart from those within square brackets."""
    return [part.strip() for part in re.split(r",(?![^\[]*\])", text)]


def parse_option(name: str, text: str) -> Any:
    try:
        return OPTIONS[name].parse(text.lower())
    except ValueError as wanted:
        raise NpudbgError(f"{name} must be {wanted}, not {text!r}.") from None


def parse_policy(text: str) -> Policy:
    """Parse a text such as `caching,max_split_size_mb=64`. A colon may stand for `=`, as in PYTORCH_NPU_ALLOC_CONF."""
    name, *settings = split_settings(text.lower())
    if name not in POLICIES:
        raise NpudbgError(f"{name!r} is no allocator.{suggestion(name, POLICIES)} Choose {', '.join(POLICIES)}.")
    known = [option for option in OPTIONS if name in OPTIONS[option].policies]
    options = {}
    for setting in settings:
        option, _, given = (part.strip() for part in re.sub("[:=]", "=", setting, count=1).partition("="))
        if option not in known:
            raise NpudbgError(f"{name} has no option {option!r}. It has: {', '.join(known) or 'none'}.")
        options[option] = parse_option(option, given)
    if options.get("large_segment_size_mb", 0) > options.get("max_split_size_mb", math.inf):
        raise NpudbgError("large_segment_size_mb must not be above max_split_size_mb.")
    return Policy(name, options)
