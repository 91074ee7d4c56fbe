"""Reads operator_memory and memory_record, from tables or a database. They have sizes and totals, but no addresses."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from npudbg.formats.builder import Builder
from npudbg.formats.runs import Run
from npudbg.formats.summaries import finish_table
from npudbg.formats.tables import Table
from npudbg.trace.importing.records import Allocation, MemoryEvent
from npudbg.trace.rows import MemoryAction

TOTALS = ("allocated", "reserved", "active")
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


def add_totals(builder: Builder, device: int, component: str, time_ns: int, totals: Totals) -> None:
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
    held_bytes: Counter[int] = Counter()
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


def _device(table: Table, row: list[str]) -> int | None:
    found = re.search(r":(\d{1,6})$", table.text(row, "devicetype") or "")
    return int(found[1]) if found else table.identifier(row, "deviceid")


def _totals(table: Table, row: list[str], prefix: str) -> Totals:
    return [table.size_bytes(row, f"{prefix}total{name}") for name in TOTALS]


def _on_the_device(table: Table) -> Iterable[list[str]]:
    return (row for row in table if (table.text(row, "devicetype") or "").upper() != "CPU")


def read_operator_memory(builder: Builder, run: Run, table: Table) -> None:
    lives = []
    for row in _on_the_device(table):
        born, died = (table.scaled(row, name, table.digits_to_ns(name)) for name in ("allocationtime", "releasetime"))
        size_bytes = table.size_bytes(row, "size")
        if size_bytes is None or (born, died) == (None, None):
            table.unreadable += 1
        else:
            totals = _totals(table, row, "allocation"), _totals(table, row, "release")
            lives.append(Lifetime(_device(table, row), table.text(row, "name"), abs(size_bytes), born, died, *totals))
    add_lifetimes(builder, run, lives, with_totals=not run.of_kind("memory_record"))
    finish_table(builder, table, len(lives))


def read_memory_record(builder: Builder, run: Run, table: Table) -> None:
    count, digits = 0, table.digits_to_ns("timestamp")
    for row in _on_the_device(table):
        time_ns, component = table.scaled(row, "timestamp", digits), table.text(row, "component")
        if time_ns is None or component is None:
            table.unreadable += 1
        else:
            add_totals(builder, builder.device(run, _device(table, row)), component, time_ns, _totals(table, row, ""))
            count += 1
    finish_table(builder, table, count)
