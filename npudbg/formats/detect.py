"""Tells what a file is by its content."""

import re

from npudbg.errors import NpudbgError
from npudbg.formats.files import HEAD_BYTES, Source, decoded
from npudbg.formats.tables import find_header
from npudbg.trace.format import is_trace

LOG_MARKS = re.compile(
    r"^\[[A-Z]+\] ?[A-Z_]+\(\d+,[^)]*\):\d{4}-|\bE[A-Z][0-9]{4}\b[:\[)]|fault kernel_name|The error from device|"
    r"NPU out of memory|NPUWorkspaceAllocator|PTA call acl api|runtime result ?=|retCode=0x|"
    r"(?:error code|ErrCode|failed)(?: is|:|=) ?[125]0[07]\d{3}\b",
    re.MULTILINE,
)
_JSON_MARKS = {
    "chrome": r'"traceEvents"\s*:|"ph"\s*:\s*"|"deviceProperties"\s*:',
    "communication": r'"Communication Time Info"|"(p2p|collective)"\s*:\s*\{',
    "run_info": r'"platform_version"\s*:|"DeviceInfo"\s*:|"experimental_config"\s*:',
}
_WHAT_IS_READ = "npudbg reads its own traces, and profiles, memory snapshots, error logs and dumps; see docs/imports.md"


def _is_dump(head: bytes) -> bool:
    return 0 < int.from_bytes(head[:8], "little") < 1 << 26 and bool(re.match(rb"\n[\x01-\x08]\d\.\d", head[8:]))


def kind_of(source: Source, is_given: bool) -> str | None:
    """A file that was named by itself is searched to its end for the lines of a log."""
    head = source.head()
    if head.startswith(b"SQLite format 3"):
        return "trace" if is_trace(head) else "database"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "snapshot"
    if _is_dump(head):
        return "dump"
    start = next(source.text_pieces(HEAD_BYTES), b"")
    if b"\0" in start.strip(b"\0")[:4096]:
        return None
    lines = [decoded(line) for line in start.splitlines()]
    text = "\n".join(lines)
    if re.match(r'\s*(\[\s*\{|\{\s*")', text):
        kind = next((kind for kind, mark in _JSON_MARKS.items() if re.search(mark, text)), None)
        if kind == "communication" and "Communication Time Info" not in text and "Transit Size" in text:
            return None  # A communication matrix.
        if kind or (is_given and len(start) >= HEAD_BYTES and not LOG_MARKS.search(text)):
            return kind or "chrome"
    header = find_header(lines)
    if header and not header.missing:
        return header.kind
    if LOG_MARKS.search(text):
        return "log"
    if header and is_given:
        raise source.refuse(f"looks like a table of the kind {header.kind}, but has no column {header.missing!r}")
    is_searched = is_given or re.search(r"\.(log|txt|out|err)(\.gz)?$", source.path.name)
    return "log" if is_searched and any(map(LOG_MARKS.search, source.lines())) else None


def unknown(source: Source) -> NpudbgError:
    if not source.head().strip():
        return source.refuse("is empty")
    if source.path.suffix == ".py":
        return source.refuse("is not an npudbg trace", f"To record it, use `npudbg run {source.name}`")
    if source.head().startswith((b"NPUDBGOM", b"IMOD")) or source.path.suffix in (".om", ".onnx"):
        return source.refuse("is a model, not a trace", "Record a program that loads it; see docs/models.md")
    if source.head().startswith(b"PK\x03\x04") or source.head()[257:262] == b"ustar":
        return source.refuse("is an archive or a workbook", "Unpack it, or save the sheet as CSV")
    return source.refuse("is not an npudbg trace, nor any file that npudbg can import", _WHAT_IS_READ)
