"""Reads the profiler's databases, msprof_*.db and ascend_pytorch_profiler*.db.

A table exists only if its data was collected, and columns change their names between releases. Texts are stored once,
in STRING_IDS.
"""

import json
import shutil
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlite_utils

from npudbg._core.events import scaled
from npudbg._core.staged import Type, link
from npudbg.formats import descriptions, memory_totals
from npudbg.formats.builder import Builder
from npudbg.formats.collectives import Collectives
from npudbg.formats.files import Source
from npudbg.formats.memory_totals import TOTALS, Lifetime
from npudbg.formats.peers import piece_of, read_groups
from npudbg.formats.runs import Run, small_number
from npudbg.formats.staging import NOT_GIVEN, Staging, Track
from npudbg.trace.format import uri

# One connection id links a task to the runtime's call and to the framework's operator. These keep the two links apart.
_RUNTIME_LINKS = 0
_FRAMEWORK_LINKS = 1
_ABSENT_ID = 0xFFFFFFFF
_COLUMNS_BY_SUMMARY_TITLE = {
    "OP Type": "opType",
    "Task Type": "taskType",
    **{title: title.replace(" ", "") for title in descriptions.TENSOR_COLUMNS},
}
_SUMMARY_COUNTER_NAMES = {"aic_total_time": "aicore_time", "aiv_total_time": "aiv_time"}
_KINETO_CATEGORIES = {"op": "cpu_op", "trace": "python_function"}


def connect(source: Source, folder: Path) -> sqlite3.Connection:
    """Open the database without changing anything beside it.

    SQLite cannot read a packed file, and would write beside one that has a write-ahead log. Those are copied first.
    """
    log = source.path.with_name(source.path.name + "-wal")
    has_log = log.is_file() and log.stat().st_size > 0
    if source.compression or has_log:
        copy = folder / "input.db"
        source.copy_to(copy)
        if has_log:
            shutil.copyfile(log, folder / "input.db-wal")
        db = sqlite3.connect(uri(copy, "rw"), uri=True)
    else:
        db = sqlite3.connect(uri(source.path, "ro&immutable=1"), uri=True)
    db.text_factory = lambda raw: raw.decode("utf-8", "replace")
    db.execute("PRAGMA trusted_schema = OFF")
    return db


def _integer(value: object) -> int | None:
    """Return a cell as a whole number, or None if it holds one of the values that stand for an absent number."""
    number = value if isinstance(value, int) else scaled(str(value), 0)
    return None if number is None or not 0 <= number < 1 << 62 or number == _ABSENT_ID else number


def _thread_of(global_thread_id: object) -> int:
    """Return the thread's id, which is the lower half. The upper half is the process's."""
    return (_integer(global_thread_id) or 0) & 0xFFFFFFFF


def _runtime_link(connection: int | None) -> int:
    return NOT_GIVEN if connection is None else link(_RUNTIME_LINKS, connection)


def _total_columns(prefix: str) -> str:
    return " ".join(f"{prefix}total{name}" for name in TOTALS)


def plain_tables(db: sqlite3.Connection) -> dict[str, sqlite_utils.db.Table]:
    """Return the tables by name. Virtual ones are left out, since reading one runs code that the file chooses."""
    tables = sqlite_utils.Database(db, execute_plugins=False, recursive_triggers=False).tables
    return {table.name: table for table in tables if not table.schema.upper().startswith("CREATE VIRTUAL")}


def is_profile(source: Source) -> bool:
    """Return False for the other databases that profilers keep. One that cannot be looked into counts as a profile."""
    try:
        with closing(sqlite3.connect(uri(source.path, "ro&immutable=1"), uri=True)) as db:
            return "STRING_IDS" in plain_tables(db)
    except sqlite3.Error:
        return True


class DatabaseReader:
    def __init__(self, builder: Builder, staging: Staging, run: Run, source: Source, db: sqlite3.Connection) -> None:
        self._builder = builder
        self._staging = staging
        self._run = run
        self._source = source
        self._db = db
        self._tables = plain_tables(db)
        if "STRING_IDS" not in self._tables or self._tables.keys().isdisjoint(("TASK", "CANN_API", "PYTORCH_API")):
            raise source.refuse(
                "is an SQLite database, but not an npudbg trace and no profiler's",
                "Give an msprof_*.db or an ascend_pytorch_profiler*.db",
            )
        self._strings = {key: descriptions.known(text) for key, text in self._rows("STRING_IDS", "id value")}
        self._track_ids: dict[tuple[str, object], int] = {}

    def _rows(self, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
        """Yield these columns of a table, which may be missing, as may any column.

        Spaces separate the columns, and bars the names that one column goes by. Case and underscores do not count.
        """
        if table not in self._tables:
            return
        names = [column.name for column in self._tables[table].columns]
        quoted = {name.lower().replace("_", ""): f'"{name}"' for name in names}
        selected = [
            next((quoted[alias] for alias in aliases.split("|") if alias in quoted), "NULL")
            for aliases in columns.lower().split()
        ]
        count = 0
        for row in self._db.execute(f"SELECT {', '.join(selected)} FROM {table}"):
            count += 1
            yield row
        self._builder.note(self._source, "read", f"rows of {table}", count)

    def _text(self, value: object) -> str | None:
        """Return a cell's text. A number stands for an entry of STRING_IDS."""
        return self._strings.get(value) if isinstance(value, int) else descriptions.known(value)

    def _track(self, role: str, thread: object) -> int:
        if (role, thread) not in self._track_ids:
            track = Track(self._run, self._source, process=role, thread=str(thread), role=role)
            self._track_ids[role, thread] = self._staging.add_track(track)
        return self._track_ids[role, thread]

    def _timed_rows(self, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
        """Yield the start, the duration and these further columns of each row that has usable times."""
        for start, end, *cells in self._rows(table, f"startNs endNs {columns}"):
            start_ns = _integer(start)
            end_ns = _integer(end)
            if start_ns is None or end_ns is None or end_ns < start_ns:
                self._builder.note(self._source, "skipped", "rows with no usable time", 1)
            else:
                yield start_ns, end_ns - start_ns, *cells

    def read_facts(self) -> None:
        run = self._run
        run.chip = next((self._text(name) for (name,) in self._rows("NPU_INFO", "name")), None) or run.chip
        for rank, device in self._rows("RANK_DEVICE_MAP", "rankId deviceId"):
            if small_number(rank) is not None:
                run.rank = small_number(rank)
            run.own_device = small_number(device)
        about = dict(self._rows("META_DATA", "name value"))
        with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            read_groups(run, {"parallel_group_info": json.loads(about["parallel_group_info"])})
        if about.get("SOURCE") == "simulated":
            self._builder.facts["source"] = "simulated"
        if schema := about.get("SCHEMA_VERSION"):
            self._builder.facts["profiler_schema"] = schema

    def _stage_counters(self) -> dict[object, int]:
        """Stage the counters under the names and in the units of op_summary. Return the `extra` of each task."""
        by_task: dict[object, dict[str, float]] = defaultdict(dict)
        for task, name, value in self._rows("TASK_PMU_INFO", "globalTaskId name value"):
            metric = self._text(name)
            if not metric or not isinstance(value, int | float):
                continue
            if metric.endswith("_time"):
                by_task[task][f"{_SUMMARY_COUNTER_NAMES.get(metric, metric)}(us)"] = value / 1000
            else:
                by_task[task][metric] = value
        shared_names: dict[tuple[str, ...], tuple[str, ...]] = {}
        extras = {}
        for task, counters in by_task.items():
            names = shared_names.setdefault(tuple(counters), tuple(counters))
            extras[task] = self._staging.add_counters((names, array("d", counters.values())))
        return extras

    def _describe(self, task_type: str | None, kernel: tuple[Any, ...] | None) -> tuple[str | None, dict[str, Any]]:
        """Return a task's name and description, given its row of COMPUTE_TASK_INFO if it has one."""
        about = {"Task Type": task_type}
        if kernel is None:
            kind = descriptions.kind_of(task_type, about)
            return task_type, about | {"Kind": "control" if kind == "kernel" else kind}
        name, blocks, mix_blocks, *cells = kernel
        about["Block Num"] = str(blocks)
        about["Mix Block Num"] = str(_integer(mix_blocks) or 0)
        for title, cell in zip(_COLUMNS_BY_SUMMARY_TITLE, cells, strict=True):
            if text := self._text(cell):
                about[title] = text
        return self._text(name), about | {"Kind": "kernel"}

    def read_tasks(self, collectives: Collectives) -> None:
        columns = "globalTaskId name blockDim|blockNum mixBlockDim|mixBlockNum "
        columns += " ".join(_COLUMNS_BY_SUMMARY_TITLE.values())
        kernels = {row[0]: row[1:] for row in self._rows("COMPUTE_TASK_INFO", columns)}
        counters = self._stage_counters()
        pieces = self._pieces_of_collectives()
        rows = self._timed_rows("TASK", "globalTaskId taskType deviceId streamId taskId connectionId")
        for start_ns, duration_ns, task, task_type, *ids in rows:
            device, stream, hardware_id, connection = map(_integer, ids)
            name, about = self._describe(self._text(task_type), kernels.get(task))
            if task in pieces:
                piece_name, facts, owner = pieces[task]
                collectives.add_piece(self._run, piece_of(piece_name, start_ns, duration_ns, facts, owner))
                if about["Kind"] == "copy":
                    about[descriptions.PIECE_OF] = "collective"
            track = self._track("device", f"{device} {stream}")
            self._staging.add(
                Type.TASK,
                track,
                start_ns,
                duration_ns,
                name,
                hardware_id=hardware_id,
                stream=stream,
                device=device,
                key=_runtime_link(connection),
                about=about,
                extra=counters.get(task, 0),
            )
            if connection is not None and "PYTORCH_API" in self._tables:
                self._staging.add(Type.FLOW_END, track, start_ns, key=link(_FRAMEWORK_LINKS, connection))

    def read_calls(self) -> None:
        rows = self._timed_rows("CANN_API", "name globalTid connectionId")
        for start_ns, duration_ns, name, thread, connection in rows:
            track = self._track("runtime", _thread_of(thread))
            key = _runtime_link(_integer(connection))
            self._staging.add(Type.CALL, track, start_ns, duration_ns, self._text(name), key=key)

    def _stage_stacks(self) -> dict[object, int]:
        """Return the id of the text of each call chain."""
        chains = defaultdict(list)
        for chain, depth, frame in self._rows("PYTORCH_CALLCHAINS", "id stackDepth stack"):
            chains[chain].append((_integer(depth) or 0, self._text(frame) or ""))
        texts = {chain: ";".join(text for _, text in sorted(frames)) for chain, frames in chains.items()}
        return {chain: self._staging.intern(text) for chain, text in texts.items()}

    def read_operators(self) -> None:
        type_names = dict(self._rows("ENUM_API_TYPE", "id name"))
        links: dict[object, list[int]] = defaultdict(list)
        for own_id, other_id in self._rows("CONNECTION_IDS", "id connectionId"):
            if (connection := _integer(other_id)) is not None:
                links[own_id].append(link(_FRAMEWORK_LINKS, connection))
        stacks = self._stage_stacks()
        rows = self._timed_rows("PYTORCH_API", "name type globalTid connectionId callchainId")
        for start_ns, duration_ns, name_id, type_id, thread, own_id, chain in rows:
            name = self._text(name_id)
            type_name = str(type_names.get(type_id, "op"))
            category = _KINETO_CATEGORIES.get(type_name, type_name)
            kind = Type.PYTHON if category == "python_function" else Type.OPERATOR
            track = self._track("framework", _thread_of(thread))
            self._staging.add(kind, track, start_ns, duration_ns, name, category, extra=stacks.get(chain, 0))
            if category != "cpu_op":
                continue
            for key in links.get(own_id, ()):
                if "Backward" in (name or ""):  # A backward operator shares a link with its forward operator.
                    self._staging.add(Type.FLOW_END, track, start_ns, key=key)
                self._staging.add(Type.FLOW_START, track, start_ns, key=key)

    def read_collectives(self, collectives: Collectives) -> None:
        rows = self._timed_rows("COMMUNICATION_OP", "opName opType deviceId opId")
        for start_ns, duration_ns, name_id, op_type, device, own_id in rows:
            name = self._text(name_id) or "unnamed"
            collectives.add(
                self._run, "database", _integer(device), name, self._text(op_type), start_ns, duration_ns
            ).owner = own_id

    def _pieces_of_collectives(self) -> dict[object, tuple[str, list[object], object]]:
        """Return the name, the facts and the collective of each task that is a piece of one."""
        links = dict(self._rows("ENUM_HCCL_LINK_TYPE", "id name"))
        rows = self._rows("COMMUNICATION_TASK_INFO", "globalTaskId taskType srcRank dstRank size linkType opId")
        return {
            task: (self._text(name) or "", [*facts, links.get(link)], owner) for task, name, *facts, link, owner in rows
        }

    def read_memory(self) -> None:
        has_totals = False
        rows = self._rows("MEMORY_RECORD", f"component timestamp deviceId {_total_columns('')}")
        for component, *cells in rows:
            time_ns, own_device, *totals = map(_integer, cells)
            if time_ns is not None:
                has_totals = True
                device = self._builder.device(self._run, own_device)
                memory_totals.add_totals(self._builder, device, self._text(component) or "", time_ns, totals)
        if not self._run.of_kind("snapshot"):  # A snapshot has the same allocations, with their addresses.
            memory_totals.add_lifetimes(self._builder, self._run, list(self._lifetimes()), with_totals=not has_totals)

    def _lifetimes(self) -> Iterator[Lifetime]:
        columns = "name deviceId size allocationTime releaseTime "
        columns += f"{_total_columns('allocation')} {_total_columns('release')}"
        for name, *cells in self._rows("OP_MEMORY", columns):
            device, size_bytes, alloc_ns, free_ns, *totals = map(_integer, cells)
            if size_bytes is not None and (alloc_ns is not None or free_ns is not None):
                yield Lifetime(device, self._text(name), size_bytes, alloc_ns, free_ns, totals[:3], totals[3:])


@contextmanager
def blaming(source: Source) -> Iterator[None]:
    """Turn SQLite's errors into a message that names the file."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_INTERRUPT):
            raise  # These come from the trace that is being written.
        raise source.refuse(f"is a damaged database ({error})") from None
    except UnicodeDecodeError:
        raise source.refuse("is a damaged database") from None


def read_database(
    builder: Builder, staging: Staging, collectives: Collectives, run: Run, source: Source, folder: Path
) -> None:
    """Read a profiler's database. `folder` has room for a copy, if one is needed."""
    with blaming(source), closing(connect(source, folder)) as db:
        reader = DatabaseReader(builder, staging, run, source, db)
        reader.read_facts()
        reader.read_tasks(collectives)
        reader.read_calls()
        reader.read_operators()
        reader.read_collectives(collectives)
        reader.read_memory()
