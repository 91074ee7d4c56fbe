"""Reads the out-of-memory messages of torch_npu and MindSpore."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from npudbg.diagnosis.kinds import MINDSPORE_POOL, WORKSPACE_POOL
from npudbg.text import parse_size

MARK = r"NPU out of memory|NPUWorkspaceAllocator|memory isn.t enough and alloc failed"
"""A pattern that the first line of each such message matches."""
_MOST_LINES = 6
"""The most lines over which a terminal or an editor may have wrapped a message."""

_MARK = re.compile(MARK)
_LONGEST_LINE = 20_000
# A line may have been wrapped anywhere, so the patterns below are for text with all white space taken out.
_AMOUNT = r"(\d{1,15}(?:\.\d{1,9})?(?:[KMGT]iB|bytes|B))"
_AMOUNTS = {
    "requested": rf"riedtoallocate{_AMOUNT}|allocsize:{_AMOUNT}",
    "capacity": rf"{_AMOUNT}totalcapacity|totalcapacityof{_AMOUNT}",
    "allocated": rf"{_AMOUNT}alreadyallocated|{_AMOUNT}isallocatedbyPyTorch",
    "active": rf"{_AMOUNT}currentactive",
    "free": rf"{_AMOUNT}(?:is)?free",
    "allowed": rf"{_AMOUNT}allowed",
    "reserved": rf"{_AMOUNT}reservedintotal",
    "cached": rf"{_AMOUNT}isreservedbyPyTorchbutunallocated",
}
_DEVICE = r"\(NPU(\d{1,6});|NPU(\d{1,6})hasatotal|Device\(id:(\d{1,6})\)"
_KERNEL = r"kernelname:([^,]{1,500}),"


class MemoryMessage(NamedTuple):
    sizes: dict[str, int]
    """The bytes that the message gives, of which `requested` is always there."""
    device: int | None
    kernel: str | None
    pool: str | None
    """The allocator that failed, unless it is PyTorch's main one."""


def _first(pattern: str, text: str) -> str | None:
    """Return the one group that the first match of a pattern fills."""
    found = re.search(pattern, text)
    return found[found.lastindex or 0] if found else None


def _whole_message(line: str, following: Iterable[str]) -> str:
    """Return a line and those after it, up to the next message, with no white space."""
    lines = [line]
    for later in islice(following, _MOST_LINES - 1):
        if _MARK.search(later) and _first(_AMOUNTS["requested"], "".join("".join(lines).split())):
            break
        lines.append(later[:_LONGEST_LINE])
    return "".join("".join(lines).split())


def begins_in(line: str) -> bool:
    return _MARK.search(line) is not None


def read(line: str, following: Iterable[str]) -> MemoryMessage | None:
    """Return the message that begins in this line, or None if none does."""
    if not begins_in(line):
        return None
    text = _whole_message(line, following)
    amounts = {name: _first(pattern, text) for name, pattern in _AMOUNTS.items()}
    sizes = {name: parse_size(amount.replace("bytes", "")) for name, amount in amounts.items() if amount}
    if "requested" not in sizes:
        return None
    cached = sizes.pop("cached", None)
    if cached is not None and "allocated" in sizes:
        sizes["reserved"] = sizes["allocated"] + cached
    device = _first(_DEVICE, text)
    pool = kernel = None
    if "NPUWorkspaceAllocator" in text:
        pool = WORKSPACE_POOL
    elif "alloc failed" in line:
        pool = MINDSPORE_POOL
        kernel = _first(_KERNEL, text)
    return MemoryMessage(sizes, None if device is None else int(device), kernel, pool)
