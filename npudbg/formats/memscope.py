"""Reads what msmemscope (once msleaks) writes: each allocation and free with its stack, as a database or a table."""

import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from npudbg._core.events import scaled
from npudbg.formats import memory_totals, profiler_db
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.formats.lookup import frames_in
from npudbg.formats.runs import Run, small_number
from npudbg.formats.tables import Table
from npudbg.trace.importing.records import Allocation, MemoryEvent
from npudbg.trace.rows import MemoryAction

_COLUMNS = (
    "Timestamp(ns)",
    "Event",
    "Event Type",
    "Name",
    "Device Id",
    "Ptr",
    "Attr",
    "Call Stack(Python)",
    "Call Stack(C)",
)
_POOLS = {"HOST_PINNED": "pinned", "HOST": "host", "PTA_WORKSPACE": "WORKSPACE"}
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{1,16}|\d{1,19}")


def _attribute(name: str, attributes: str) -> int | None:
    """Return a number from the attributes, which are JSON in a database and bare pairs in a table."""
    found = re.search(rf'\b{name}"*\s*:\s*"*-?(\d{{1,18}})', attributes)
    return int(found[1]) if found else None


class _Reader:
    def __init__(self, builder: Builder, run: Run, source: Source) -> None:
        self._builder = builder
        self._run = run
        self._source = source
        self._live: dict[tuple[int | None, str, int], tuple[int, Allocation]] = {}
        self._held: Counter[tuple[int | None, str]] = Counter()
        self._stacks: dict[str, int | None] = {}

    def _stack(self, text: str) -> int | None:
        if text not in self._stacks:
            frames = frames_in(text.strip('"').splitlines())
            self._stacks[text] = self._builder.stack(frames) if frames else None
        return self._stacks[text]

    def read(self, rows: Iterable[Sequence[Any]]) -> None:
        for row in rows:
            time, event, *cells = ("" if cell is None else str(cell).strip() for cell in row)
            if event.upper() not in ("MALLOC", "FREE"):
                self._builder.note(self._source, "left out", "events that are no allocations or frees", 1)
            elif self._change(scaled(time, 0), event.upper() == "MALLOC", *cells):
                self._builder.note(self._source, "read", "allocations and frees", 1)
            else:
                what = (
                    "events with no usable time, size or address"
                    if event.upper() == "MALLOC"
                    else "frees of blocks from before the capture"
                )
                self._builder.note(self._source, "skipped", what, 1)

    def _change(self, time_ns: int | None, is_alloc: bool, *cells: str) -> bool:
        """Record an allocation or a free, and return whether the row was usable."""
        pool, name, own_device, pointer, attributes, python_stack, native_stack = cells
        if time_ns is None or time_ns < 0 or not _ADDRESS.fullmatch(pointer):
            return False
        pool = _POOLS.get(pool.upper(), pool.upper())
        number = small_number(own_device)
        device = None if number is None else self._builder.device(self._run, number)
        address = (int(pointer, 16) if pointer.startswith("0x") else int(pointer)) & (1 << 63) - 1
        stack_id = self._stack(python_stack) or self._stack(native_stack)
        size_bytes = _attribute("size", attributes)
        if is_alloc and size_bytes is not None:
            name_given = None if name.upper() in ("", "N/A") else name
            allocation = Allocation(device, pool, address, size_bytes, size_bytes, time_ns, stack_id, name_given)
            allocation_id = self._builder.add_allocation(allocation)
            self._live[device, pool, address] = allocation_id, allocation
        elif not is_alloc and (device, pool, address) in self._live:
            allocation_id, allocation = self._live.pop((device, pool, address))
            self._builder.end_allocation(allocation_id, allocation, time_ns, stack_id)
        else:
            return False
        size_bytes = allocation.size_bytes
        self._held[device, pool] += size_bytes if is_alloc else -size_bytes
        held_bytes = self._held[device, pool]
        action = MemoryAction.ALLOC if is_alloc else MemoryAction.FREE
        self._builder.add_memory_event(
            MemoryEvent(
                time_ns, device, pool, action, size_bytes, size_bytes, held_bytes, address, allocation_id, stack_id
            )
        )
        # The driver's pools hold just what was asked for. A framework's states what it has reserved.
        reserved_bytes = held_bytes if pool in ("HAL", "pinned", "host") else _attribute("total", attributes)
        memory_totals.add_totals(self._builder, device, pool, time_ns, [held_bytes, reserved_bytes, None])
        return True


def _database_rows(db: sqlite3.Connection) -> Iterator[Sequence[Any]]:
    for name, table in profiler_db.plain_tables(db).items():
        if name in ("memscope_dump", "leaks_dump"):
            selected = [f'"{column}"' if column in table.columns_dict else "NULL" for column in _COLUMNS]
            yield from db.execute(
                f"SELECT {', '.join(selected)} FROM {name} ORDER BY CAST({selected[0]} AS INTEGER), rowid"
            )


def read_memscope(builder: Builder, run: Run, source: Source, folder: Path) -> None:
    """Read the database or the table. `folder` has room for a copy of a database, if one is needed."""
    reader = _Reader(builder, run, source)
    if source.kind == "memscope_table":
        table = Table(source)
        reader.read(
            (table.nanoseconds(row, "Timestamp", "ns"), *(table.text(row, column) for column in _COLUMNS[1:]))
            for row in table
        )
        builder.note(
            source, "skipped", f"rows that are cut off, first at {table.skipped_rows.first}", table.skipped_rows.count
        )
        return
    with profiler_db.blaming(source), closing(profiler_db.connect(source, folder)) as db:
        reader.read(_database_rows(db))
