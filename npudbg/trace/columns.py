"""Whole tables and queries of integers, as arrays."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from npudbg._core import tables
from npudbg.trace.format import PAGE_BYTES
from npudbg.trace.reader import Trace

Numbers = NDArray[np.int64]
NULL = -(1 << 62)
_FEWEST_WORTH_PAGES = 20_000


def table(trace: Trace, sql: str, columns: int) -> Numbers:
    """The result of a query, by column."""
    try:
        return np.fromiter(chain.from_iterable(trace.rows(sql)), np.int64).reshape(-1, columns).T
    except (TypeError, ValueError, OverflowError):
        raise trace.damaged("a time is not a whole number") from None


def from_pages(trace: Trace, name: str, columns: Sequence[str]) -> Numbers | None:
    """None while part of the trace is in its write-ahead log, or if the pages are not as they were written."""
    if trace.value("PRAGMA journal_mode") == "wal":
        return None
    names = [row[1] for row in trace.rows(f"PRAGMA table_info({name})")]
    page_bytes, pages = trace.value("PRAGMA page_size"), trace.value("PRAGMA page_count")
    root = trace.value("SELECT rootpage FROM sqlite_master WHERE type = 'table' AND name = ?", name)
    count = trace.value(f"SELECT coalesce(max(rowid), 0) FROM {name}")
    if page_bytes != PAGE_BYTES or not isinstance(root, int):
        return None
    if not (0 < count < pages * page_bytes // len(names) and set(columns) <= set(names)):
        return None
    found, numbers = np.empty((len(columns), count), np.int64), [names.index(column) for column in columns]
    try:
        with trace.path.open("rb") as file:
            read = tables.read(file.fileno(), page_bytes, pages, root, numbers, found, NULL)
    except OSError:
        return None
    return found if read == count else None


def whole(trace: Trace, name: str, columns: Sequence[str]) -> Numbers:
    """By column, in the order of ids, which count from 1. NULL comes as `NULL`."""
    is_large = (trace.value(f"SELECT max(rowid) FROM {name}") or 0) >= _FEWEST_WORTH_PAGES
    if is_large and (found := from_pages(trace, name, columns)) is not None:
        return found
    listed = ", ".join(f"coalesce({column}, {NULL})" for column in columns)
    return np.ascontiguousarray(table(trace, f"SELECT {listed} FROM {name} ORDER BY rowid", len(columns)))
