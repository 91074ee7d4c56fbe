"""msprof_*.db and ascend_pytorch_profiler*.db. Tables exist only if they were collected."""

import shutil
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from npudbg._core.events import scaled
from npudbg._core.staged import Type, link
from npudbg.formats import descriptions, memory_totals
from npudbg.formats.builder import Builder
from npudbg.formats.collectives import Collectives
from npudbg.formats.files import Source, decoded
from npudbg.formats.memory_totals import TOTALS, Life
from npudbg.formats.runs import Run, small_number
from npudbg.formats.staging import Staging, Track
from npudbg.trace.format import uri

_RUNTIME, _FRAMEWORK = 0, 1
_DESCRIBED = {"OP Type": "opType", "Task Type": "taskType"}
_DESCRIBED |= {title: title[0].lower() + title[1:].replace(" ", "") for title in descriptions.TENSOR_COLUMNS}
_CATEGORIES = {"op": "cpu_op", "trace": "python_function"}


def _readable_copy(source: Source, folder: Path) -> Path:
    """SQLite would write beside a file that has a write-ahead log, and cannot read a packed one."""
    log, copy = source.path.with_name(source.path.name + "-wal"), folder / "input.db"
    with source.path.open("rb") as file:
        if file.read(6) == b"SQLite" and not (log.is_file() and log.stat().st_size):
            return source.path
    with copy.open("wb") as file:
        file.writelines(source.pieces())
    if log.is_file():
        shutil.copyfile(log, folder / "input.db-wal")
    return copy


def connect(source: Source, folder: Path) -> sqlite3.Connection:
    path = _readable_copy(source, folder)
    db = sqlite3.connect(uri(path, "ro&immutable=1" if path == source.path else "rw"), uri=True)
    db.text_factory = decoded
    db.execute("PRAGMA trusted_schema = OFF")
    return db


def _integer(value: object) -> int | None:
    """None for whatever stands for an absent number."""
    number = value if isinstance(value, int) else scaled(str(value), 0)
    return None if number is None or not 0 <= number < 1 << 62 or number == 0xFFFFFFFF else number


def is_profile(source: Source) -> bool:
    """Profilers keep other databases beside it. One that cannot be looked into is left for the reader to judge."""
    try:
        with closing(sqlite3.connect(uri(source.path, "ro&immutable=1"), uri=True)) as db:
            return db.execute("SELECT 1 FROM sqlite_master WHERE name = 'STRING_IDS'").fetchone() is not None
    except sqlite3.Error:
        return True


class DatabaseReader:
    def __init__(self, builder: Builder, staging: Staging, run: Run, source: Source, db: sqlite3.Connection) -> None:
        self.builder, self.staging, self.run, self.source, self.db = builder, staging, run, source, db
        sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE 'CREATE VIRTUAL%'"
        self._tables = {name for (name,) in db.execute(sql)}
        if "STRING_IDS" not in self._tables or self._tables.isdisjoint(("TASK", "CANN_API", "PYTORCH_API")):
            raise source.refuse(
                "is an SQLite database, but not an npudbg trace and no profiler's",
                "Give an msprof_*.db or an ascend_pytorch_profiler*.db",
            )
        self._strings = {key: descriptions.known(text) for key, text in self.rows("STRING_IDS", "id value")}
        self._tracks: dict[tuple[str, object], int] = {}

    def rows(self, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
        """A column that is missing reads as NULL. Bars separate the names that one goes by."""
        if table not in self._tables:
            return
        have = {row[1].lower().replace("_", ""): row[1] for row in self.db.execute(f"PRAGMA table_info({table})")}
        found = [next((have[n] for n in names.lower().split("|") if n in have), None) for names in columns.split()]
        count, listed = 0, ", ".join(f'"{name}"' if name else "NULL" for name in found)
        for count, row in enumerate(self.db.execute(f"SELECT {listed} FROM {table}"), 1):  # noqa: B007
            yield row
        self.builder.note(self.source, "read", f"rows of {table}", count)

    def text(self, value: object) -> str | None:
        return self._strings.get(value) if isinstance(value, int) else descriptions.known(value)

    def _track(self, role: str, thread: object) -> int:
        if (role, thread) not in self._tracks:
            self._tracks[role, thread] = self.staging.add_track(Track(self.run, self.source, role, str(thread), role))
        return self._tracks[role, thread]

    def _times(self, start: object, end: object) -> tuple[int, int] | None:
        start_ns, end_ns = _integer(start), _integer(end)
        if start_ns is None or end_ns is None or end_ns < start_ns:
            self.builder.note(self.source, "skipped", "rows with no usable time", 1)
            return None
        return start_ns, end_ns - start_ns

    def read_facts(self) -> None:
        self.run.chip = next((self.text(name) for (name,) in self.rows("NPU_INFO", "name")), None) or self.run.chip
        for rank, device in self.rows("RANK_DEVICE_MAP", "rankId deviceId"):
            self.run.rank = self.run.rank if small_number(rank) is None else rank
            self.run.own_device = small_number(device)
        if schema := dict(self.rows("META_DATA", "name value")).get("SCHEMA_VERSION"):
            self.builder.facts["profiler_schema"] = schema

    def _counters(self) -> dict[object, int]:
        """Under the names and in the units of op_summary's columns."""
        found: dict[object, dict[str, float]] = defaultdict(dict)
        for task, name, value in self.rows("TASK_PMU_INFO", "globalTaskId name value"):
            if (metric := self.text(name)) and isinstance(value, int | float):
                if metric.endswith("_time"):
                    metric = {"aic_total_time": "aicore_time", "aiv_total_time": "aiv_time"}.get(
                        metric, metric
                    ) + "(us)"
                    value /= 1000
                found[task][metric] = value
        names: dict[tuple[str, ...], tuple[str, ...]] = {}
        return {
            task: self.staging.add_counters((names.setdefault(tuple(own), tuple(own)), array("d", own.values())))
            for task, own in found.items()
        }

    def read_tasks(self) -> None:
        columns = f"globalTaskId name blockDim|blockNum mixBlockDim|mixBlockNum {' '.join(_DESCRIBED.values())}"
        kernels = {row[0]: row[1:] for row in self.rows("COMPUTE_TASK_INFO", columns)}
        counters = self._counters()
        for row in self.rows("TASK", "startNs endNs globalTaskId taskType deviceId streamId taskId connectionId"):
            times, (device, stream, hardware_id, connection) = self._times(*row[:2]), map(_integer, row[4:])
            name, about = self.text(row[3]), {"Task Type": self.text(row[3])}
            if row[2] in kernels:
                own, blocks, mix_blocks, *facts = kernels[row[2]]
                name, about["Block Num"], about["Mix Block Num"] = (
                    self.text(own),
                    str(blocks),
                    str(_integer(mix_blocks) or 0),
                )
                about |= {
                    title: text for title, fact in zip(_DESCRIBED, facts, strict=True) if (text := self.text(fact))
                }
            kind = descriptions.kind_of(name, about)
            about["Kind"] = "kernel" if row[2] in kernels else "control" if kind == "kernel" else kind
            if times:
                track = self._track("device", f"{device} {stream}")
                self.staging.add(
                    Type.TASK, track, *times, name, hardware_id=hardware_id, stream=stream, device=device,
                    key=-1 if connection is None else link(_RUNTIME, connection), about=about,
                    extra=counters.get(row[2], 0),
                )  # fmt: skip
                if connection is not None and "PYTORCH_API" in self._tables:
                    self.staging.add(Type.FLOW_END, track, times[0], key=link(_FRAMEWORK, connection))

    def read_host(self) -> None:
        for start, end, name, thread, connection in self.rows("CANN_API", "startNs endNs name globalTid connectionId"):
            if times := self._times(start, end):
                key, track = _integer(connection), self._track("runtime", (_integer(thread) or 0) & 0xFFFFFFFF)
                self.staging.add(
                    Type.CALL, track, *times, self.text(name), key=-1 if key is None else link(_RUNTIME, key)
                )
        types = dict(self.rows("ENUM_API_TYPE", "id name"))
        connections: dict[object, list[int | None]] = defaultdict(list)
        frames = defaultdict(list)
        for own, other in self.rows("CONNECTION_IDS", "id connectionId"):
            connections[own] += [_integer(other)] * (_integer(other) is not None)
        for chain, depth, frame in self.rows("PYTORCH_CALLCHAINS", "id stackDepth stack"):
            frames[chain].append((_integer(depth) or 0, self.text(frame) or ""))
        stacks = {
            chain: self.staging.intern(";".join(text for _, text in sorted(own))) for chain, own in frames.items()
        }
        for row in self.rows("PYTORCH_API", "startNs endNs name type globalTid connectionId callchainId"):
            if times := self._times(*row[:2]):
                category = _CATEGORIES.get(word := str(types.get(row[3], "op")), word)
                kind = Type.PYTHON if category == "python_function" else Type.OPERATOR
                track = self._track("framework", (_integer(row[4]) or 0) & 0xFFFFFFFF)
                self.staging.add(kind, track, *times, self.text(row[2]), category, extra=stacks.get(row[6], 0))
                for other in connections.get(row[5], ()) if category == "cpu_op" else ():
                    if "Backward" in (self.text(row[2]) or ""):  # It shares a number with its forward operator.
                        self.staging.add(Type.FLOW_END, track, times[0], key=link(_FRAMEWORK, other or 0))
                    self.staging.add(Type.FLOW_START, track, times[0], key=link(_FRAMEWORK, other or 0))

    def read_collectives(self, collectives: Collectives) -> None:
        for start, end, name, op_type, device in self.rows("COMMUNICATION_OP", "startNs endNs opName opType deviceId"):
            if times := self._times(start, end):
                collectives.add(self.run, _integer(device), self.text(name) or "unnamed", self.text(op_type), *times)

    def read_memory(self) -> None:
        def columns(prefix: str) -> str:
            return " ".join(f"{prefix}total{name}" for name in TOTALS)

        builder, count = self.builder, 0
        for component, time, device, *totals in self.rows(
            "MEMORY_RECORD", f"component timestamp deviceId {columns('')}"
        ):
            if (time_ns := _integer(time)) is not None:
                number, count = builder.device(self.run, _integer(device)), count + 1
                memory_totals.add_totals(
                    builder, number, self.text(component) or "", time_ns, list(map(_integer, totals))
                )
        lives = []
        listed = f"name deviceId size allocationTime releaseTime {columns('allocation')} {columns('release')}"
        for name, *numbers in () if self.run.of_kind("snapshot") else self.rows("OP_MEMORY", listed):
            device, size_bytes, born, died, *totals = map(_integer, numbers)
            if size_bytes is not None and (born, died) != (None, None):
                lives.append(Life(device, self.text(name), size_bytes, born, died, (totals[:3], totals[3:])))
        memory_totals.add_lives(builder, self.run, lives, with_totals=not count)


def read_database(
    builder: Builder, staging: Staging, collectives: Collectives, run: Run, source: Source, folder: Path
) -> None:
    try:
        db = connect(source, folder)
    except sqlite3.DatabaseError as error:
        raise source.refuse(f"is a damaged database ({error})") from None
    with closing(db):
        try:
            reader = DatabaseReader(builder, staging, run, source, db)
            reader.read_facts()
            reader.read_tasks()
            reader.read_host()
            reader.read_collectives(collectives)
            reader.read_memory()
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise
            raise source.refuse(f"is a damaged database ({error})") from None
        except UnicodeDecodeError:
            raise source.refuse("is a damaged database") from None
