"""operator_memory and memory_record, as tables or from a database. They have sizes and totals, but no addresses."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from npudbg.formats.builder import Builder
from npudbg.formats.runs import Run
from npudbg.formats.summaries import finish_table
from npudbg.formats.tables import Table
from npudbg.trace.rows import MemoryAction

TOTALS = ("allocated", "reserved", "active")
Totals = list[int | None]


class Life(NamedTuple):
    """Times outside the capture are None."""

    device: int | None
    name: str | None
    size_bytes: int
    alloc_ns: int | None
    free_ns: int | None
    totals: tuple[Totals, Totals]
    """Just after the allocation, and just after the free."""


def add_totals(builder: Builder, device: int, component: str, time_ns: int, totals: Totals) -> None:
    for name, value in zip(TOTALS, totals, strict=True):
        if value is not None:
            builder.row("_sample", builder.once("_series", device, component, f"{name}_bytes"), time_ns, value)


def add_lives(builder: Builder, run: Run, lives: list[Life], with_totals: bool) -> None:
    """One that began before the capture begins with it."""
    first = min((time for life in lives for time in (life.alloc_ns, life.free_ns) if time is not None), default=0)
    events = []
    for life in lives:
        device, born = builder.device(run, life.device), first if life.alloc_ns is None else life.alloc_ns
        pool = "GE" if (life.name or "").startswith("cann::") else "PTA"
        died = None if life.free_ns is None else max(life.free_ns, born)
        life_id = builder.add(
            "_allocation", device, pool, None, life.size_bytes, life.size_bytes, None, "buffer", born, None, died,
            None, None, None, None, life.name,
        )  # fmt: skip
        for action, time_ns, totals in zip(
            (MemoryAction.ALLOC, MemoryAction.FREE), (born, died), life.totals, strict=True
        ):
            if time_ns is not None:
                events.append((time_ns, action.value, life_id, device, pool, life.size_bytes, totals))
    held: dict[int, int] = {}
    for time_ns, number, life_id, device, pool, size_bytes, totals in sorted(events):
        held[device] = held.get(device, 0) + (-size_bytes if number else size_bytes)
        total = min(held[device], 1 << 62) if totals[0] is None else totals[0]
        pool_id = builder.once("_pool", device, pool)
        builder.add(
            "_memory_event", time_ns, device, pool_id, number, None, size_bytes, life_id, None, total, size_bytes, 0
        )
        if with_totals:
            add_totals(builder, device, pool, time_ns, totals)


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
            lives.append(Life(_device(table, row), table.text(row, "name"), abs(size_bytes), born, died, totals))
    add_lives(builder, run, lives, with_totals=not run.of_kind("memory_record"))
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
