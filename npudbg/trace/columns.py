"""Tables and queries of integers, as one array for each column."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from npudbg._core import tables
from npudbg.trace.format import PAGE_BYTES
from npudbg.trace.reader import Trace

Numbers = NDArray[np.int64]
NULL = -(1 << 62)
"""Stands for SQL's NULL in the arrays of `columns_of`."""
_FEWEST_ROWS_READ_FROM_PAGES = 20_000


def table(trace: Trace, sql: str, columns: int) -> Numbers:
    """Return the result of a query that selects this many columns of integers."""
    try:
        return np.fromiter(chain.from_iterable(trace.rows(sql)), np.int64).reshape(-1, columns).T
    except (TypeError, ValueError, OverflowError):
        raise trace.damaged("a time is not a whole number") from None


def from_pages(trace: Trace, name: str, columns: Sequence[str], ids: range) -> Numbers | None:
    """Read columns of these rows straight from the file's pages, which is much faster than a cursor.

    Return None while part of the trace is in its write-ahead log, or if the pages are not as npudbg writes them.
    """
    if trace.value("PRAGMA journal_mode") == "wal" or trace.value("PRAGMA page_size") != PAGE_BYTES:
        return None
    stored_columns = [column for _, column, *_ in trace.rows(f"PRAGMA table_info({name})")]
    root_page = trace.value("SELECT rootpage FROM sqlite_master WHERE type = 'table' AND name = ?", name)
    if not isinstance(root_page, int) or not set(columns) <= set(stored_columns):
        return None
    page_count = trace.value("PRAGMA page_count")
    if not 0 < len(ids) < page_count * PAGE_BYTES // len(stored_columns):
        return None
    values = np.empty((len(columns), len(ids)), np.int64)
    numbers = [stored_columns.index(column) for column in columns]
    try:
        with trace.file.open("rb") as file:
            rows_read = tables.read(file.fileno(), PAGE_BYTES, page_count, root_page, numbers, values, NULL, ids.start)
    except OSError:
        return None
    return values if rows_read == len(ids) else None


def all_ids(trace: Trace, name: str) -> range:
    """Return the ids of a table whose ids count from 1."""
    return range(1, trace.value(f"SELECT coalesce(max(rowid), 0) FROM {name}") + 1)


def columns_of(trace: Trace, name: str, columns: Sequence[str], ids: range | None = None) -> Numbers:
    """Return columns of the rows with these ids, or of all rows, in the order of the ids."""
    ids = all_ids(trace, name) if ids is None else ids
    if len(ids) >= _FEWEST_ROWS_READ_FROM_PAGES and (values := from_pages(trace, name, columns, ids)) is not None:
        return values
    selected = ", ".join(f"coalesce({column}, {NULL})" for column in columns)
    sql = f"SELECT {selected} FROM {name} WHERE rowid BETWEEN {ids.start} AND {ids.stop - 1} ORDER BY rowid"
    return np.ascontiguousarray(table(trace, sql, len(columns)))


def in_blocks(trace: Trace, name: str, rows: int) -> Iterator[range]:
    """Divide the ids of a table into blocks of this many. Where ids are missing, no block is empty."""
    last_id = all_ids(trace, name).stop - 1
    stop = 1
    while stop <= last_id:
        start = trace.value(f"SELECT min(rowid) FROM {name} WHERE rowid >= ?", stop)
        stop = min(start + rows, last_id + 1)
        yield range(start, stop)
