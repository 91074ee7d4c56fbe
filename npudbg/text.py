"""Turns quantities and untrusted strings into text for people, and parses the quantities that people type."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from difflib import get_close_matches

from npudbg.errors import NpudbgError

FORMULA = re.compile(r"\s*[=@]|[\t\r]|\s*[+-](?![\d.]+(e[+-]?\d+)?$)", re.IGNORECASE)
"""Matches a text that a spreadsheet would run as a formula."""
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", re.IGNORECASE)
_POWERS_BY_PREFIX = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_DECIMALS_BY_TIME_UNIT = {"ns": 0, "µs": 1, "ms": 2, "s": 2}
_MOST_LISTED = 4
_ENCODINGS = ["utf_16", "utf_8", "gb18030", "utf_16_le", "utf_16_be"]
"""The encodings that are read. Of those that fit a file, the first counts."""


def encoding_of(data: bytes) -> str:
    """Return the encoding of a user's text."""
    import charset_normalizer  # A command that reads no such text need not wait for it.

    fitting = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS)
    return min((match.encoding for match in fitting), key=_ENCODINGS.index, default="utf_8")


def plain(text: object) -> str:
    """Return the text as one line that a terminal shows and never obeys: control characters become escapes."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def plain_lines(text: str) -> str:
    """Return the text as `plain` does, but keep its line breaks."""
    return "\n".join(plain(line) for line in text.split("\n"))


def storable(text: str) -> str:
    """Return the text with lone surrogates escaped, since UTF-8 cannot hold them."""
    return text.encode("utf-8", "backslashreplace").decode()


def time_unit(ns: float) -> tuple[int, str]:
    """Return the unit that suits a time: its length in nanoseconds, and its name."""
    for scale, unit in ((10**9, "s"), (10**6, "ms"), (10**3, "µs")):
        if abs(ns) >= scale:
            return scale, unit
    return 1, "ns"


def duration(ns: float) -> str:
    scale, unit = time_unit(ns)
    return f"{ns / scale:.{_DECIMALS_BY_TIME_UNIT[unit]}f} {unit}"


def size(count: float) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"


def parse_size(text: str) -> int:
    """Return the bytes in a size like `4096`, `64MiB`, `64M` (both binary) or `64MB` (decimal)."""
    found = _SIZE.fullmatch(text)
    if not found:
        raise NpudbgError(f"{text!r} is not a size. Write it like 4096, 64MiB or 1.5GiB.")
    number, prefix, suffix = found.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return int(Decimal(number) * base ** _POWERS_BY_PREFIX[(prefix or "").lower()])


def parse_duration(text: str) -> int:
    """Return the nanoseconds in a time like `500ns`, `20us`, `1.5ms` or `2s`."""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([nuµm]?)s\s*", text)
    if not found:
        raise NpudbgError(f"{text!r} is not a time. Write it like 20us or 1.5ms.")
    return int(Decimal(found[1]) * {"n": 1, "u": 10**3, "µ": 10**3, "m": 10**6, "": 10**9}[found[2]])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    """Return the first few items with commas between them, and how many more there are."""
    if len(items) <= _MOST_LISTED:
        return ", ".join(items)
    return f"{', '.join(items[: _MOST_LISTED - 1])} and {len(items) - _MOST_LISTED + 1:,} more"


def ranks_text(ranks: Iterable[int], most_runs: int = 8) -> str:
    """Return ranks as in `rank 3` or `ranks 0–5, 7`."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:most_runs]]
    rest = sum(map(len, runs[most_runs:]))
    more = f" and {rest:,} more" if rest else ""
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}{more}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest known word, or an empty text if none is near."""
    by_lower = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), [name for name in by_lower if by_lower[name] != word], n=1)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def sentence(text: str) -> str:
    """Return the text with a capital first letter, unless it starts with a name such as in0 or aten::mm."""
    return text if re.match(r"(in|out)\d|\w+::|aclnn", text) else text[:1].upper() + text[1:]


def csv_cell(text: str) -> str:
    """Return the text for a CSV cell. One that a spreadsheet would run as a formula gets a leading apostrophe."""
    return plain_lines("'" + text if FORMULA.match(text) else text)
