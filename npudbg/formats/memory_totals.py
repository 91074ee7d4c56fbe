"""Reads operator_memory and memory_record, from tables or a database. They have sizes and totals, but no addresses."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from npudbg.formats.builder import Builder
from npudbg.formats.headers import folded
from npudbg.formats.runs import Run
from npudbg.formats.summaries import finish_table, is_rounded
from npudbg.formats.tables import Row, Table
from npudbg.trace.importing.records import Allocation, MemoryEvent
from npudbg.trace.rows import MemoryAction

TOTALS = ("allocated", "reserved", "active")
_COMPONENTS = {name.lower(): name for name in ("APP", "PTA", "GE", "PTA+GE", "WORKSPACE")}
Totals = list[int | None]
"""The bytes of a pool that are allocated, reserved and active."""


class Lifetime(NamedTuple):
    """One allocation. A time that lies outside the capture is None."""

    device: int | None
    name: str | None
    size_bytes: int
    alloc_ns: int | None
    free_ns: int | None
    totals_after_alloc: Totals
    totals_after_free: Totals


class _Change(NamedTuple):
    time_ns: int
    action: MemoryAction
    allocation_id: int
    allocation: Allocation
    totals: Totals


def add_totals(builder: Builder, device: int | None, component: str, time_ns: int, totals: Totals) -> None:
    for name, value in zip(TOTALS, totals, strict=True):
        if value is not None:
            builder.add_sample(builder.series(device, component, f"{name}_bytes"), time_ns, value)


def _add_allocations(builder: Builder, run: Run, lifetimes: list[Lifetime]) -> list[_Change]:
    """Add the allocations, and return their starts and ends. One that began before the capture begins with it."""
    times = (time for life in lifetimes for time in (life.alloc_ns, life.free_ns) if time is not None)
    capture_start_ns = min(times, default=0)
    changes = []
    for life in lifetimes:
        alloc_ns = capture_start_ns if life.alloc_ns is None else life.alloc_ns
        free_ns = None if life.free_ns is None else max(life.free_ns, alloc_ns)
        allocation = Allocation(
            device=builder.device(run, life.device),
            pool="GE" if (life.name or "").startswith("cann::") else "PTA",
            address=None,
            size_bytes=life.size_bytes,
            actual_bytes=life.size_bytes,
            alloc_ns=alloc_ns,
            name=life.name,
        )
        allocation_id = builder.add_allocation(allocation, free_ns)
        changes.append(_Change(alloc_ns, MemoryAction.ALLOC, allocation_id, allocation, life.totals_after_alloc))
        if free_ns is not None:
            changes.append(_Change(free_ns, MemoryAction.FREE, allocation_id, allocation, life.totals_after_free))
    return sorted(changes)


def add_lifetimes(builder: Builder, run: Run, lifetimes: list[Lifetime], with_totals: bool) -> None:
    """Add allocations with their memory events, and if asked also their totals as counters."""
    held_bytes: Counter[int | None] = Counter()
    for time_ns, action, allocation_id, allocation, totals in _add_allocations(builder, run, lifetimes):
        device = allocation.device
        held_bytes[device] += allocation.size_bytes if action == MemoryAction.ALLOC else -allocation.size_bytes
        stated_bytes = totals[TOTALS.index("allocated")]
        event = MemoryEvent(
            time_ns=time_ns,
            device=device,
            pool=allocation.pool,
            action=action,
            size_bytes=allocation.size_bytes,
            actual_bytes=allocation.size_bytes,
            allocated_bytes=min(held_bytes[device], 1 << 62) if stated_bytes is None else stated_bytes,
            allocation_id=allocation_id,
        )
        builder.add_memory_event(event)
        if with_totals:
            add_totals(builder, device, allocation.pool, time_ns, totals)


def _device(table: Table, row: Row) -> int | None:
    found = re.search(r":\s*(\d{1,6})$", table.text(row, "Device Type") or "")
    return int(found[1]) if found else table.identifier(row, "Device_id")


def _totals(table: Table, row: Row, prefix: str = "") -> Totals:
    return [table.size_bytes(row, f"{prefix} total {name}") for name in TOTALS]


def _device_rows(builder: Builder, table: Table, time_column: str) -> Iterator[Row]:
    """Yield the rows that are about a device's memory, and note if their times have lost digits."""
    if is_rounded(table, time_column):
        what = "its timestamps were rounded, as by a spreadsheet, so the order of events is inexact"
        builder.note(table.source, "warning", what)
    for row in table:
        if (table.text(row, "Device Type") or "").upper() == "CPU":
            builder.note(table.source, "left out", "rows about the host's memory", 1)
        else:
            yield row


def read_operator_memory(builder: Builder, run: Run, table: Table) -> None:
    lifetimes = []
    for row in _device_rows(builder, table, "Allocation Time"):
        alloc_ns = table.nanoseconds(row, "Allocation Time")
        free_ns = table.nanoseconds(row, "Release Time")
        size_bytes = table.size_bytes(row, "Size")
        if size_bytes is None or (alloc_ns is None and free_ns is None):
            table.skip(row)
            continue
        lifetime = Lifetime(
            device=_device(table, row),
            name=table.text(row, "Name"),
            size_bytes=abs(size_bytes),
            alloc_ns=alloc_ns,
            free_ns=free_ns,
            totals_after_alloc=_totals(table, row, "Allocation"),
            totals_after_free=_totals(table, row, "Release"),
        )
        lifetimes.append(lifetime)
    add_lifetimes(builder, run, lifetimes, with_totals=not run.of_kind("memory_record"))
    finish_table(builder, table, len(lifetimes))


def read_memory_record(builder: Builder, run: Run, table: Table) -> None:
    count = 0
    for row in _device_rows(builder, table, "Timestamp"):
        time_ns = table.nanoseconds(row, "Timestamp")
        component = table.text(row, "Component")
        totals = _totals(table, row)
        if time_ns is None or component is None or all(total is None for total in totals):
            table.skip(row)
            continue
        count += 1
        component = _COMPONENTS.get(folded(component).rstrip("."), component)
        add_totals(builder, builder.device(run, _device(table, row)), component, time_ns, totals)
    finish_table(builder, table, count)
