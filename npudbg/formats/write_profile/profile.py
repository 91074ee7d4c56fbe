"""What the files of one profile are made from."""

import csv
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from npudbg.formats.descriptions import about_launch
from npudbg.formats.write_chrome import microseconds
from npudbg.formats.write_summary import cells_of
from npudbg.text import csv_cell
from npudbg.trace.queries import exports
from npudbg.trace.rows import Task
from npudbg.trace.windows import Window

STEP_PREFIX = "ProfilerStep#"


class Request(msgspec.Struct):
    """Which stretch of which trace was profiled, and with what settings."""

    trace: str
    thread_id: int
    start_ns: int
    end_ns: int
    rank: int | None = None
    level: int = 0
    has_host: bool = True
    has_device: bool = True
    has_counters: bool = True
    has_shapes: bool = False
    has_stacks: bool = False
    has_memory: bool = False
    as_text: bool = True


class Row(NamedTuple):
    """A task that ran, with its step and its cells of op_summary."""

    task: Task
    start_ns: int
    duration_ns: int
    step: str
    cells: dict[str, Any]

    @property
    def kind(self) -> str:
        return str(self.cells["Kind"])


class Profile:
    def __init__(self, trace: Window, request: Request) -> None:
        self.trace = trace
        self.request = request
        self.spans = list(exports.spans_by_start(trace))
        self.steps = [span for span in self.spans if span.name.startswith(STEP_PREFIX)]
        self._step_starts = [span.start_ns for span in self.steps]
        self.calls = list(exports.calls_by_start(trace))
        self.collectives = {
            (one.device, one.start_ns, one.duration_ns): one for one in exports.timed_collectives(trace)
        }
        self._about = cache(lambda launch_id: about_launch(trace.launch(launch_id)))
        self.rows = [self._row(task) for task in exports.tasks_by_start(trace)] if request.has_device else []

    def _row(self, task: Task) -> Row:
        cells = cells_of(self.trace, task, self._about(task.launch_id))
        return Row(task, task.start_ns or 0, task.duration_ns or 0, self.step_at(task.submit_ns or 0), cells)

    def step_at(self, time_ns: int) -> str:
        """Return the number of the step that the host was in, or nothing if the program counts none."""
        place = bisect_right(self._step_starts, time_ns)
        return self.steps[place - 1].name.removeprefix(STEP_PREFIX) if place else ""

    def collective_of(self, row: Row) -> exports.TimedCollective | None:
        key = row.cells["Device_id"], row.start_ns, row.duration_ns
        return self.collectives.get(key) if row.kind == "collective" else None


class _Timestamp(str):
    """A cell that ends in a tab, as in a card's files. That keeps spreadsheets from rounding it."""


def timestamp(time_ns: int) -> str:
    return _Timestamp(microseconds(time_ns) + "\t")


def _cell(value: object) -> str:
    if isinstance(value, _Timestamp):
        return value
    return "N/A" if value is None else csv_cell(str(value))


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        for row in rows:
            writer.writerow(map(_cell, row))
