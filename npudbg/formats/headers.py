"""Finds the header of a CSV file, and tells from it which of the profiler's tables the file is."""

import csv
import re
import unicodedata
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

REQUIRED_COLUMNS = {
    "op_summary": ("Task Start Time|Start Time", "Task Duration|Duration", "Op Name|Name"),
    "task_time": ("task_start", "task_time", "kernel_name"),
    "op_statistic": ("OP Type", "Count", "Total Time"),
    "cluster_step_trace_time": ("Computing", "Free", "Step", "Type", "Index"),
    "step_trace_time": ("Computing", "Free", "Step"),
    "operator_memory": ("Allocation Time", "Size", "Name"),
    "memory_record": ("Component", "Timestamp", "Total Reserved"),
    "op_basic_info": ("Op Name", "Task Duration", "Block Dim", "Pid|Current Freq|Rated Freq"),
    "op_blocks": ("block_id", "sub_block_id"),
    "memscope_table": ("Event", "Event Type", "Timestamp", "Ptr", "Attr"),
}
"""The columns that each kind of table must have. A bar separates the titles that one column goes by."""
UNITS = r"s|ms|us|ns|b|[kmg]i?b|%"
_UNIT_IN_TITLE = re.compile(rf"\s*[(\[]\s*({UNITS})\s*[)\]]$")
_ONLY_WHOLE = ("cluster_step_trace_time", "op_basic_info", "op_blocks")
"""A table that is nearly of one of these kinds is more likely of another."""
_MOST_LINES_ABOVE = 30
_LONGEST_HEADER = 20_000
_DELIMITERS = ",;\t|"


def folded(text: str) -> str:
    """Return the text in lower case, with full-width characters made plain and the Greek letter of µs made a u."""
    return unicodedata.normalize("NFKC", text).strip().lower().replace("μ", "u")


def key_of(title: str) -> str:
    """Return what is left of a column's title without its unit, letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", _UNIT_IN_TITLE.sub("", folded(title)))


def unit_of(title: str) -> str | None:
    found = _UNIT_IN_TITLE.search(folded(title))
    return found[1] if found else None


_REQUIRED_KEYS = {
    kind: {names: {key_of(name) for name in names.split("|")} for names in columns}
    for kind, columns in REQUIRED_COLUMNS.items()
}


class Header(NamedTuple):
    kind: str
    lines_above: int
    delimiter: str
    titles: list[str]
    missing: str | None = None
    """The one required column that is missing, if the table is only nearly of this kind."""


def _split(line: str, delimiter: str) -> list[str]:
    try:
        rows = csv.reader([line[:_LONGEST_HEADER].strip("\r\n")], delimiter=delimiter, skipinitialspace=True)
        return [title.strip() for title in next(rows, [])]
    except csv.Error:
        return []


def find_header(lines: Iterable[str]) -> Header | None:
    """Return the first line that is the header of a known table, or else the first that nearly is."""
    nearly = None
    for number, line in enumerate(islice(lines, _MOST_LINES_ABOVE)):
        for delimiter in _DELIMITERS:
            titles = _split(line, delimiter)
            keys = set(map(key_of, titles))
            for kind, required in _REQUIRED_KEYS.items():
                missing = [names for names, aliases in required.items() if keys.isdisjoint(aliases)]
                if not missing:
                    return Header(kind, number, delimiter, titles)
                if nearly is None and len(missing) == 1 and len(titles) > len(required) and kind not in _ONLY_WHOLE:
                    nearly = Header(kind, number, delimiter, titles, missing[0].partition("|")[0])
    return nearly
