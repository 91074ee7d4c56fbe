"""Tells what kind of file a source is, by its content."""

import re

from npudbg.formats.files import HEAD_BYTES, Refusal, Source, tidied
from npudbg.formats.headers import find_header
from npudbg.formats.logs.recognising import FLIGHT_RECORDER_MARKS, LOG_MARKS, tells_of_a_failure
from npudbg.trace.format import is_trace

_JSON_START = re.compile(r'^[ \t]*(\[\s*\{|\{\s*")', re.MULTILINE)
_JSON_MARKS = {
    "chrome": r'"traceEvents"\s*:|"ph"\s*:\s*"|"deviceProperties"\s*:',
    "flight_recorder": r'"(pg_config|collective_seq_id)"\s*:',
    "communication": r'"Communication Time Info"|"(p2p|collective)"\s*:\s*\{',
    "run_info": r'"platform_version"\s*:|"DeviceInfo"\s*:|"experimental_config"\s*:|"rank_id"\s*:|'
    r'"(parallel_group_info|distributed_args)"\s*:',
}
_CLUSTERS_START = re.compile(r'\{\s*"([(\[]\d|p2p"\s*:\s*\{\s*"step)')
_LOG_NAME = re.compile(r"\.(log|txt|out|err)(\.\d+)?$|^(std(out|err)|workerlog\.\d+)$", re.IGNORECASE)
_TABLE_NAME = re.compile("op_summary|kernel_details|task_time|op_statistic|operator_memory|memory_record")
_OTHER_ARCHIVE_MARKS = {"7z": b"7z\xbc\xaf", "RAR": b"Rar!", "Zstandard": b"\x28\xb5\x2f\xfd"}
_OLD_WORKBOOK_MARK = b"\xd0\xcf\x11\xe0"
_WHAT_IS_READ = "npudbg reads its own traces, and profiles, memory snapshots, error logs and dumps; see docs/imports.md"


def _binary_kind(head: bytes) -> str | None:
    if head.startswith(b"SQLite format 3"):
        if is_trace(head):
            return "trace"
        return "memscope" if re.search(rb"CREATE TABLE[^(]{1,30}(memscope|leaks)_dump", head) else "database"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if re.match(rb"ustar(\0|  \0)", head[257:]):
        return "tar"
    if re.match(rb"\x80[\x02-\x05]", head):  # A pickle starts with the number of its protocol.
        return "flight_recorder" if FLIGHT_RECORDER_MARKS.search(head) else "snapshot"
    header_bytes = int.from_bytes(head[:8], "little")
    starts_with_version = re.match(rb"\n[\x01-\x08]\d\.\d", head[8:])
    return "dump" if 0 < header_bytes < 1 << 26 and starts_with_version else None


def _is_text(start: str) -> bool:
    """Return False if much of a file's start is no text. A log that was rotated in place may begin with zeros."""
    sample = start.strip("\0")[:4096]
    return sample.count("\0") + sample.count("\ufffd") <= len(sample) // 10


def _json_kind(text: str) -> str | None:
    kind = next((kind for kind, mark in _JSON_MARKS.items() if re.search(mark, text)), None)
    if kind in (None, "communication") and re.search(r'"\d+-\d+"\s*:\s*\{[^{}]*"Transit Size', text):
        return "cluster_communication_matrix" if _CLUSTERS_START.match(text) else "communication_matrix"
    return "cluster_communication" if kind == "communication" and _CLUSTERS_START.match(text) else kind


def _text_kind(source: Source, is_given: bool) -> str | None:
    start = next(source.text_pieces(HEAD_BYTES))
    if not _is_text(start):
        return None
    lines = re.split(r"\r\n?|\n", tidied(start))
    text = "\n".join(lines).lstrip()
    json_start = _JSON_START.search(text)
    json_kind = _json_kind(text) if json_start else None
    is_json = json_start is not None and json_start.start() == 0
    if is_json and json_kind:
        return json_kind
    header = find_header(lines)
    if header and not header.missing:
        return header.kind
    if LOG_MARKS.search(text) and source.path.suffix != ".py":
        return "log"
    if json_kind:
        first_line = text.partition("\n")[0]
        raise source.refuse(f"has the text {first_line[:40]!r} before its JSON", "Remove all that is not JSON")
    if is_json and is_given and len(start) >= HEAD_BYTES - 1:
        return "chrome"  # A timeline may have a long header before its first event.
    if header and (is_given or _TABLE_NAME.match(source.path.name)):
        raise source.refuse(f"looks like a table of the kind {header.kind}, but has no column {header.missing!r}")
    if (is_given and source.path.suffix != ".py") or _LOG_NAME.search(source.unpacked_name):
        return "log" if tells_of_a_failure(source) else None
    return None


def kind_of(source: Source, is_given: bool) -> str | None:
    """Return the file's kind, or None if it has none that npudbg reads.

    A file that the user named, and did not merely leave in a folder, is searched to its end for the lines of a log.
    """
    return _binary_kind(source.head()) or _text_kind(source, is_given)


def unknown(source: Source) -> Refusal:
    """Return the error for a file of no known kind, with a hint where it is plain what the file is."""
    head = source.head()
    if not head.strip():
        return source.refuse("is empty")
    if source.path.suffix == ".py":
        return source.refuse("is not an npudbg trace", f"To record it, use `npudbg run {source.name}`")
    if head.startswith((b"NPUDBGOM", b"IMOD")) or source.path.suffix in (".om", ".onnx"):
        return source.refuse("is a model, not a trace", "Record a program that loads it; see docs/models.md")
    if head.startswith(_OLD_WORKBOOK_MARK):
        return source.refuse("is a workbook", "Save the sheet as CSV")
    for name, mark in _OTHER_ARCHIVE_MARKS.items():
        if head.startswith(mark):
            return source.refuse(f"is packed with {name}, which npudbg cannot unpack", "Unpack it first")
    if _TABLE_NAME.match(source.path.name):
        return source.refuse("has no header that npudbg knows near its top", "Remove the lines above the header")
    return source.refuse("is not an npudbg trace, nor any file that npudbg can import", _WHAT_IS_READ)
