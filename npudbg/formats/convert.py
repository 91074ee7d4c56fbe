"""Reads a set of files into one trace."""

import os
import signal
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.formats import faults, memory_totals, profiler_db, snapshot, summaries, tensor_dump
from npudbg.formats.builder import Builder
from npudbg.formats.chrome import ChromeReader
from npudbg.formats.collectives import Collectives, read_communication
from npudbg.formats.files import Source
from npudbg.formats.inputs import Progress
from npudbg.formats.logs import LogReader
from npudbg.formats.runs import Run, read_info, runs_of
from npudbg.formats.staging import Staging
from npudbg.formats.tables import Table
from npudbg.formats.timeline import Timeline

# Those that name a run's devices come first.
_ORDER = ("run_info", "database", "op_summary", "task_time", "chrome", "communication")


class Import:
    def __init__(self, sources: list[Source], folder: Path, progress: Progress) -> None:
        if len(sources) > 1:
            sources = [s for s in sources if s.kind != "database" or profiler_db.is_profile(s)] or sources
        self.runs, self.folder, self.progress = runs_of(sources), folder, progress
        self.builder = Builder(folder / "trace.db", len(self.runs) > 1)
        self.staging, self.collectives, self.logs = Staging(folder), Collectives(), LogReader()
        self.snapshots: list[snapshot.DeviceHistory] = []
        self.dumps: list[tensor_dump.Dump] = []
        self._read_bytes = 0
        self._total_bytes = sum(source.path.stat().st_size for run in self.runs for source in run.sources)

    def _on_read(self, count: int) -> None:
        self._read_bytes += count
        self.progress(f"reading, {min(self._read_bytes / max(self._total_bytes, 1), 1):.0%}")

    def _read(self, run: Run, source: Source, chrome: ChromeReader) -> None:
        builder, kind = self.builder, source.kind
        if kind == "run_info":
            builder.facts = read_info(run, source) | builder.facts
        elif kind == "database":
            profiler_db.read_database(builder, self.staging, self.collectives, run, source, self.folder)
        elif kind in ("op_summary", "task_time"):
            summaries.read_tasks(builder, self.staging, self.collectives, run, Table(source))
        elif kind == "chrome":
            chrome.read(source)
        elif kind == "communication":
            read_communication(builder, self.staging, self.collectives, run, source)
        elif kind in ("op_statistic", "step_trace_time"):
            summaries.read_totals(builder, run, Table(source))
        elif kind == "operator_memory":
            memory_totals.read_operator_memory(builder, run, Table(source))
        elif kind == "memory_record":
            memory_totals.read_memory_record(builder, run, Table(source))
        elif kind == "snapshot":
            self.snapshots += snapshot.read_snapshot(builder, run, source)
        elif kind == "log":
            builder.note(source, "read", "lines", self.logs.read(source))
        elif kind == "dump":
            self.dumps.append(tensor_dump.read_dump(builder, source))
        else:
            builder.note(source, "skipped", "the file cannot be read")
        if source.is_cut:
            builder.note(source, "repaired", "the gzip stream is truncated; all that is whole before its end is kept")

    def read(self) -> None:
        for run in self.runs:
            chrome = ChromeReader(self.builder, self.staging, run)
            for source in sorted(run.sources, key=lambda s: (*_ORDER, s.kind).index(s.kind)):
                source.on_read = self._on_read
                self._read(run, source, chrome)
            for source in run.left_out:
                self.builder.note(source, "left out", "another file of the same run says it already")
        if self.snapshots:
            snapshot.write_histories(self.builder, self.snapshots)

    def write(self, title: str) -> None:
        builder, count = self.builder, max(self.staging.count, 1)
        timeline = Timeline(builder, self.staging, self.collectives, self.folder)
        self.collectives.write(builder)
        starts = [
            start for start in (timeline.earliest_ns, *(dump.time_ns for dump in self.dumps)) if start is not None
        ]
        origin = builder.start_clock(min(starts, default=None))
        timeline.write(origin, lambda done: self.progress(f"writing, {min(done / count, 1):.0%}"))
        pairs = faults.join(self.logs.merged(), self.dumps)
        tensor_dump.write_dumps(builder, self.dumps, origin)
        faults.write_faults(builder, pairs)
        chips = [chip for chip in (*(run.chip for run in self.runs), self.logs.chip) if chip]
        kinds = sorted({source.kind for run in self.runs for source in run.sources})
        builder.facts |= {"title": title, "imported": " ".join(kinds), "chip": next(iter(chips), "unknown")}
        builder.facts["first_task_ns"] = timeline.first_task_ns or 0
        self.progress("indexing")
        builder.finish()


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    before = {}
    for number in (signal.SIGTERM, signal.SIGHUP):
        with suppress(ValueError):  # Not on the main thread.
            before[number] = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def convert(sources: list[Source], target: Path, title: str, progress: Progress) -> None:
    """The trace appears under its name only when it is whole."""
    if trace := next((source for source in sources if source.kind == "trace"), None):
        raise trace.refuse("is an npudbg trace already", "Open it as it is, unpacked and by itself")
    if all(source.kind == "run_info" for source in sources):
        raise sources[0].refuse("only describes a profile", "Give the folder that it is in")
    try:
        with _stopping_cleanly(), tempfile.TemporaryDirectory(prefix=".npudbg-", dir=target.parent) as folder:
            job = Import(sources, Path(folder), progress)
            try:
                job.read()
                job.write(title)
            finally:
                job.builder.close()
            os.replace(Path(folder, "trace.db"), target)
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", error)
        raise NpudbgError(f"Cannot write {target}: {cause}. Free some space, or choose another place.") from None
    except OverflowError:
        raise sources[0].refuse("holds a number that does not fit into 64 bits") from None
