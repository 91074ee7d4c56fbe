"""Quantities and untrusted strings as text for people."""

import re
from collections.abc import Iterable
from decimal import Decimal
from difflib import get_close_matches

from npudbg.errors import NpudbgError

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
FORMULA = re.compile(r"\s*[=@]|[\t\r]|\s*[+-](?![\d.]+(e[+-]?\d+)?$)", re.IGNORECASE)
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", re.IGNORECASE)


def plain(text: object) -> str:
    """One line that a terminal shows and never obeys: control characters become escapes."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def plain_lines(text: str) -> str:
    return "\n".join(plain(line) for line in text.split("\n"))


def storable(text: str) -> str:
    """The text with lone surrogates escaped, since UTF-8 cannot hold them."""
    return text.encode("utf-8", "backslashreplace").decode()


def time_unit(ns: float) -> tuple[int, str]:
    for scale, unit in ((10**9, "s"), (10**6, "ms"), (10**3, "µs")):
        if abs(ns) >= scale:
            return scale, unit
    return 1, "ns"


def duration(ns: float) -> str:
    scale, unit = time_unit(ns)
    return f"{ns / scale:.{0 if scale == 1 else 1 if scale == 1000 else 2}f} {unit}"


def size(count: float) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"


def parse_size(text: str) -> int:
    """Bytes from `4096`, `64MiB`, `64M` (both binary) or `64MB` (decimal)."""
    found = _SIZE.fullmatch(text)
    if not found:
        raise NpudbgError(f"{text!r} is not a size. Write it like 4096, 64MiB or 1.5GiB.")
    number, prefix, suffix = found.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return int(Decimal(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))


def parse_duration(text: str) -> int:
    """Nanoseconds from `500ns`, `20us`, `1.5ms` or `2s`."""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([nuµm]?)s\s*", text)
    if not found:
        raise NpudbgError(f"{text!r} is not a time. Write it like 20us or 1.5ms.")
    return int(Decimal(found[1]) * {"n": 1, "u": 10**3, "µ": 10**3, "m": 10**6, "": 10**9}[found[2]])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """` Did you mean X?` for the nearest known word, or nothing."""
    by_lower = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), [name for name in by_lower if by_lower[name] != word], n=1)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def sentence(text: str) -> str:
    """With a capital, unless it starts with a name such as in0 or aten::mm."""
    return text if re.match(r"(in|out)\d|\w+::", text) else text[:1].upper() + text[1:]


def csv_cell(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return plain_lines("'" + text if FORMULA.match(text) else text)
