"""Reads a set of files into one trace."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.formats import faults, memory_totals, profiler_db, snapshot, summaries, tensor_dump
from npudbg.formats.builder import Builder, Level
from npudbg.formats.chrome import ChromeReader
from npudbg.formats.collectives import Collectives, read_communication
from npudbg.formats.files import Progress, Refusal, Source
from npudbg.formats.inputs import OF_NO_KNOWN_KIND
from npudbg.formats.logs.flight_recorder import FlightRecorders
from npudbg.formats.logs.reader import LogReader
from npudbg.formats.memscope import read_memscope
from npudbg.formats.op_profiles import write_op_profiles
from npudbg.formats.peers import read_matrix
from npudbg.formats.run_info import read_info
from npudbg.formats.runs import Run, runs_of
from npudbg.formats.snapshot_history import DeviceHistory
from npudbg.formats.staging import Staging
from npudbg.formats.tables import Table
from npudbg.formats.timeline import Timeline

_KINDS_READ_FIRST = ("run_info", "database", "op_summary", "task_time", "chrome", "communication")
"""These name a run's rank and devices, which the other kinds then use."""
_LEVELS_BY_UNREAD_KIND: dict[str, Level] = {"unreadable": "skipped", "other": "left out", "repeated": "repeated"}
_TABLE_READERS = {
    "op_statistic": summaries.read_operator_statistics,
    "step_trace_time": summaries.read_step_times,
    "cluster_step_trace_time": summaries.read_step_times,
    "operator_memory": memory_totals.read_operator_memory,
    "memory_record": memory_totals.read_memory_record,
}


def _reading_order(source: Source) -> int:
    return _KINDS_READ_FIRST.index(source.kind) if source.kind in _KINDS_READ_FIRST else len(_KINDS_READ_FIRST)


def _set_foreign_databases_aside(sources: list[Source]) -> None:
    """Mark the databases that are no profiles as not to be read, provided that anything else is left to read."""
    read = [source for source in sources if source.is_read]
    foreign = [source for source in read if source.kind == "database" and not profiler_db.is_profile(source)]
    if len(foreign) < len(read):
        for source in foreign:
            source.kind = "other"
            source.reason = OF_NO_KNOWN_KIND


class Import:
    """One conversion. `read` goes through all files, and `write` then completes the trace in the working folder."""

    def __init__(self, sources: list[Source], runs: list[Run], folder: Path, progress: Progress) -> None:
        self.runs = runs
        self.reading: Run | None = None
        """The run whose files are being read."""
        self.path = folder / "trace.db"
        self.builder = Builder(self.path, sources, several_runs=len(self.runs) > 1)
        self._sources = sources
        self._folder = folder
        self._progress = progress
        self._staging = Staging(folder)
        self._collectives = Collectives()
        self._logs = LogReader(self.builder)
        self._recorders = FlightRecorders(self.builder)
        self._histories: list[DeviceHistory] = []
        self._dumps: list[tensor_dump.Dump] = []
        self._read_bytes = 0
        self._total_bytes = sum(source.path.stat().st_size for run in self.runs for source in run.sources)

    def _show(self, activity: str, done: int, total: int) -> None:
        self._progress(f"{activity}, {min(done / max(total, 1), 1):.0%}")

    def _on_read(self, count: int) -> None:
        self._read_bytes += count
        self._show("importing", self._read_bytes, self._total_bytes)

    def _read_file(self, run: Run, source: Source, chrome: ChromeReader) -> None:
        builder = self.builder
        match source.kind:
            case "run_info":
                builder.facts = read_info(run, source) | builder.facts
            case "database":
                profiler_db.read_database(builder, self._staging, self._collectives, run, source, self._folder)
            case "op_summary" | "task_time":
                summaries.read_tasks(builder, self._staging, self._collectives, run, Table(source))
            case "chrome":
                chrome.read(source)
            case "communication_matrix" | "cluster_communication_matrix":
                read_matrix(builder, run, source)
            case "memscope" | "memscope_table":
                read_memscope(builder, run, source, self._folder)
            case "op_basic_info" | "op_blocks":
                pass  # Their tasks have no times, and are written after all others.
            case "communication" | "cluster_communication":
                read_communication(builder, self._staging, self._collectives, run, source)
            case "snapshot":
                self._histories += snapshot.read_snapshot(builder, run, source)
            case "log":
                self._logs.read(source)
            case "flight_recorder":
                self._recorders.read(source)
            case "dump":
                self._dumps.append(tensor_dump.read_dump(builder, run, source))
            case _:
                _TABLE_READERS[source.kind](builder, run, Table(source))
        if source.is_cut:
            what = f"the {source.compression} stream is truncated; all that is whole before its end is kept"
            builder.note(source, "repaired", what)

    def read(self, runs: list[Run]) -> None:
        for run in runs:
            self.reading = run
            chrome = ChromeReader(self.builder, self._staging, run)
            for source in sorted(run.sources, key=_reading_order):
                source.on_read = self._on_read
                self._read_file(run, source, chrome)
        self.reading = None
        if self._histories:
            snapshot.write_histories(self.builder, self._histories)

    def _note_what_was_not_read(self) -> None:
        for source in self._sources:
            if not source.is_read:
                self.builder.note(source, _LEVELS_BY_UNREAD_KIND[source.kind], source.reason)

    def _note_renumbered_devices(self) -> None:
        for run in self.runs:
            for own, shown in run.devices.items():
                if shown not in (own, run.rank):
                    what = f"it belongs to a further profile, whose device {own} is shown as device {shown}"
                    self.builder.note(min(run.sources, key=lambda source: source.kind == "run_info"), "warning", what)

    def write(self, title: str) -> None:
        builder = self.builder
        builder.add_processes(self.runs)
        timeline = Timeline(builder, self._staging, self._collectives, self._folder)
        self._collectives.write(builder)
        starts = [dump.time_ns for dump in self._dumps]
        if timeline.earliest_ns is not None:
            starts.append(timeline.earliest_ns)
        origin_ns = builder.start_clock(min(starts, default=None))
        timeline.write(origin_ns, lambda done: self._show("writing", done, self._staging.count))
        for run in self.runs:
            summaries.write_steps(builder, run, origin_ns)
        faults_and_dumps = faults.join(self._logs.merged(self._recorders.fault()), self._dumps)
        tensor_dump.write_dumps(builder, self._dumps, origin_ns)
        faults.write_faults(builder, faults_and_dumps)
        for run in self.runs:
            write_op_profiles(builder, run)
        builder.add_ranks(self.runs)
        self._note_renumbered_devices()
        self._note_what_was_not_read()
        builder.facts |= {
            "title": title,
            "imported": " ".join(sorted({source.kind for run in self.runs for source in run.sources})),
            "chip": next((run.chip for run in self.runs if run.chip), self._logs.chip or "unknown"),
            "first_task_ns": timeline.first_task_ns or 0,
        }
        self._progress("indexing")
        builder.finish()


def runs_to_read(sources: list[Source]) -> list[Run]:
    """Sort unpacked sources into runs, and refuse those that make no trace."""
    _set_foreign_databases_aside(sources)
    read = [source for source in sources if source.is_read]
    if trace := next((source for source in read if source.kind == "trace"), None):
        raise trace.refuse("is an npudbg trace already", "Open it as it is, by itself")
    if all(source.kind == "run_info" for source in read):
        raise read[0].refuse("only describes a profile", "Give the folder that it is in")
    return runs_of(read)


@contextmanager
def importing(sources: list[Source], runs: list[Run], folder: Path, progress: Progress) -> Iterator[Import]:
    job = Import(sources, runs, folder, progress)
    with closing(job.builder):
        try:
            yield job
        except OverflowError:
            raise (job.reading or runs[0]).sources[0].refuse("holds a number that does not fit into 64 bits") from None


def skipped_text(run: Run, refusal: Refusal) -> str:
    """Return the note on a rank that is skipped, since one of its files is damaged."""
    who = "one of the profiles" if run.rank is None else f"rank {run.rank}"
    return f"{who}, since its {Path(refusal.name).name} {refusal.problem}"


def convert_runs(sources: list[Source], runs: list[Run], folder: Path, title: str, progress: Progress) -> Path:
    """Import runs with all their tasks into the folder. Of several ranks, a damaged one is named and skipped."""
    skipped: list[tuple[Run, Refusal]] = []
    while True:
        (folder / "trace.db").unlink(missing_ok=True)
        fresh = [Run([source for source in run.sources if source.is_read], run.rank) for run in runs]
        try:
            with importing(sources, [run for run in fresh if run.sources], folder, progress) as job:
                job.read(job.runs)
                if not any(source.is_read for run in runs for source in run.sources):
                    first = runs[0].sources[0]
                    raise NpudbgError(f"{first.name} cannot be read: {first.reason}. Copy it again.")
                for run, refusal in skipped:
                    job.builder.note_on_folder(run, "skipped", skipped_text(run, refusal))
                job.write(title)
            return job.path
        except Refusal as refusal:
            damaged = job.reading
            if damaged is None or not damaged.has_times or sum(run.has_times for run in runs) < 2:
                raise
            skipped.append((damaged, refusal))
            del runs[fresh.index(damaged)]
