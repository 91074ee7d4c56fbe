"""Whole tables and queries of integers, as one array for each column."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from npudbg._core import tables
from npudbg.trace.format import PAGE_BYTES
from npudbg.trace.reader import Trace

Numbers = NDArray[np.int64]
NULL = -(1 << 62)
"""Stands for SQL's NULL in the arrays of `whole`."""
_FEWEST_ROWS_READ_FROM_PAGES = 20_000


def table(trace: Trace, sql: str, columns: int) -> Numbers:
    """Return the result of a query that selects this many columns of integers."""
    try:
        return np.fromiter(chain.from_iterable(trace.rows(sql)), np.int64).reshape(-1, columns).T
    except (TypeError, ValueError, OverflowError):
        raise trace.damaged("a time is not a whole number") from None


def from_pages(trace: Trace, name: str, columns: Sequence[str]) -> Numbers | None:
    """Read columns of a table straight from the file's pages, which is much faster than a cursor.

    Return None while part of the trace is in its write-ahead log, or if the pages are not as npudbg writes them.
    """
    if trace.value("PRAGMA journal_mode") == "wal" or trace.value("PRAGMA page_size") != PAGE_BYTES:
        return None
    stored_columns = [column for _, column, *_ in trace.rows(f"PRAGMA table_info({name})")]
    root_page = trace.value("SELECT rootpage FROM sqlite_master WHERE type = 'table' AND name = ?", name)
    if not isinstance(root_page, int) or not set(columns) <= set(stored_columns):
        return None
    page_count = trace.value("PRAGMA page_count")
    row_count = trace.value(f"SELECT coalesce(max(rowid), 0) FROM {name}")
    if not 0 < row_count < page_count * PAGE_BYTES // len(stored_columns):
        return None
    values = np.empty((len(columns), row_count), np.int64)
    numbers = [stored_columns.index(column) for column in columns]
    try:
        with trace.file.open("rb") as file:
            rows_read = tables.read(file.fileno(), PAGE_BYTES, page_count, root_page, numbers, values, NULL)
    except OSError:
        return None
    return values if rows_read == row_count else None


def whole(trace: Trace, name: str, columns: Sequence[str]) -> Numbers:
    """Return columns of a whole table whose ids count from 1, in the order of the ids."""
    is_large = (trace.value(f"SELECT max(rowid) FROM {name}") or 0) >= _FEWEST_ROWS_READ_FROM_PAGES
    if is_large and (values := from_pages(trace, name, columns)) is not None:
        return values
    selected = ", ".join(f"coalesce({column}, {NULL})" for column in columns)
    return np.ascontiguousarray(table(trace, f"SELECT {selected} FROM {name} ORDER BY rowid", len(columns)))
