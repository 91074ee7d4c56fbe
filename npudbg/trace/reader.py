"""The one way in to a trace for screens and commands. Every lookup here is an index seek."""

import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

from npudbg.chips.cost import Cost
from npudbg.chips.counters import Counter, Traffic
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import duration
from npudbg.trace import checksum, format
from npudbg.trace.query import forbid_changes
from npudbg.trace.rows import (
    LAST_ID,
    Allocation,
    Call,
    Error,
    Execution,
    Finding,
    Frame,
    Launch,
    Moment,
    Operand,
    Plan,
    Signal,
    Site,
    Span,
    Stream,
    Task,
    Thread,
    site_text,
    telling_depth,
)

R = TypeVar("R")
_LARGEST_BLOB = 1 << 30
_FROM_ODD_VALUES = TypeError, ValueError, LookupError, ArithmeticError, AttributeError, AssertionError, MemoryError
_CHANGING = ("meta", "streams", "threads", "extent", "devices")


class Trace:
    """One connection, for one thread at a time. Call `refresh` when a live trace has grown."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.db = format.connect(path)
        forbid_changes(self.db)
        self.launch = lru_cache(20_000)(self._launch)
        self.plan = lru_cache(20_000)(self._plan)
        self.stack = lru_cache(5_000)(self._stack)
        self.is_helper = lru_cache(5_000)(self._is_helper)
        self.name = lru_cache(5_000)(self._name)
        self.source = lru_cache(64)(self._source)
        self.blob = lru_cache(64)(self._blob)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        blamed = error and self.blame(error)
        self.close()
        if blamed:
            raise blamed from None

    def blame(self, error: BaseException) -> NpudbgError | None:
        """A file that no checksum vouches for may hold values of any kind, where the code expects its own."""
        with suppress(sqlite3.Error, OSError):
            if isinstance(error, _FROM_ODD_VALUES) and not checksum.holds(self.db, self.path):
                return self.damaged(f"it holds a value that cannot be used: {type(error).__name__}: {error}")
        return None

    def close(self) -> None:
        self.db.close()

    def refresh(self) -> None:
        for name in _CHANGING:
            vars(self).pop(name, None)
        self.is_helper.cache_clear()

    def damaged(self, cause: object) -> NpudbgError:
        return format.damaged(self.path, cause)

    def _failure(self, error: sqlite3.DatabaseError) -> NpudbgError:
        interrupted = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT
        return Cancelled() if interrupted else self.damaged(error)

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[Any]:
        try:
            yield from chain(self.db.execute(sql, parameters))  # Else a dropped reader would close a cursor late.
        except sqlite3.DatabaseError as error:
            raise self._failure(error) from None

    def one(self, kind: Callable[..., R], sql: str, *parameters: object) -> R | None:
        found = list(self.rows(sql, parameters))
        return kind(*found[0]) if found else None

    def all(self, kind: Callable[..., R], sql: str, *parameters: object) -> list[R]:
        return [kind(*row) for row in self.rows(sql, parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        return self.one(lambda first: first, sql, *parameters)

    def _required(self, kind: Callable[..., R], table: str, row_id: int) -> R:
        found = self.one(kind, f"SELECT * FROM {table} WHERE id = ?", row_id)
        if found is None:
            raise self.damaged(f"{table.lstrip('_')} {row_id} is missing")
        return found

    def parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError, RecursionError):
            raise self.damaged("a value is not valid JSON") from None

    @cached_property
    def meta(self) -> dict[str, str]:
        return {str(key): str(value) for key, value in self.rows("SELECT key, value FROM meta")}

    @property
    def is_imported(self) -> bool:
        return "imported" in self.meta

    @property
    def name_shown(self) -> str:
        """A cached import's own file has a hash for a name."""
        return self.meta["title"] if "title" in self.meta and len(self.path.stem) == 32 else self.path.name

    def _number(self, key: str) -> int:
        text = self.meta.get(key, "0")
        return int(text) if text.isdecimal() and len(text) < 20 else 0

    @property
    def origin_ns(self) -> int:
        """Where the trace's times count from, on the clock of the imported file."""
        return self._number("origin_ns")

    def when(self, time_ns: int) -> str:
        """A moment of the memory history, which in some snapshots has only an order."""
        return f"event {time_ns:,}" if "memory_clock" in self.meta else duration(time_ns)

    def require_recorded(self, what: str) -> None:
        if self.is_imported:
            raise NpudbgError(
                f"{what} needs a recorded run, and {self.name_shown} is an import. Record one with `npudbg run`."
            )

    def process_traces(self) -> list[Path]:
        """Those of the processes that the program started, as far as they still lie beside this one."""
        paths = [self.path.parent / Path(str(name)).name for name in self.parse(self.meta.get("process_traces", "[]"))]
        return [path for path in paths if path.is_file()]

    def import_notes(self) -> list[str]:
        """What was skipped, repaired or is in doubt."""
        sql = "SELECT file, level, text, count FROM _import_note WHERE level NOT IN ('read', 'left out')"
        return [
            f"{file}: {level}: {f'{count:,} ' if count else ''}{text}." for file, level, text, count in self.rows(sql)
        ]

    @cached_property
    def streams(self) -> dict[int, Stream]:
        """Those that have tasks: the program's by device and number, then those of synchronous calls."""
        sql = """SELECT * FROM _stream s WHERE EXISTS (SELECT 1 FROM _task WHERE stream_id = s.id)
                 ORDER BY device, number IS NULL, number, id"""
        return {stream.id: stream for stream in self.all(Stream, sql)}

    @cached_property
    def devices(self) -> list[int]:
        """Those that have tasks."""
        return sorted({stream.device for stream in self.streams.values()})

    @cached_property
    def threads(self) -> dict[int, Thread]:
        """Those that made calls or have spans."""
        sql = """SELECT * FROM _thread t WHERE EXISTS (SELECT 1 FROM _call WHERE thread_id = t.id)
                 OR EXISTS (SELECT 1 FROM _span WHERE thread_id = t.id AND depth >= 0)"""
        return {thread.id: thread for thread in self.all(Thread, sql)}

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The number of tasks, and the last time at which anything happened."""
        sql = """SELECT coalesce((SELECT max(id) FROM _task), 0), max(
                   coalesce((SELECT max(end_ns) FROM _task), 0),
                   coalesce((SELECT coalesce(end_ns, start_ns) FROM _call ORDER BY id DESC LIMIT 1), 0))"""
        count, end_ns = next(iter(list(self.rows(sql))))
        return count, max(end_ns, self._number("end_ns"))

    def stream(self, stream_id: int) -> Stream:
        return self.streams.get(stream_id) or self._required(Stream, "_stream", stream_id)

    def stream_name(self, stream_id: int) -> str:
        stream = self.stream(stream_id)
        several = stream.device != 0 or any(self.devices)
        prefix = f"d{stream.device} " if several else ""
        if stream.number is not None:
            return f"{prefix}stream {stream.number}"
        if self.is_imported:
            return prefix + ("communication" if stream.thread_id else "any stream")
        return f"{prefix}sync copies" + (f" {stream.thread_id}" if stream.thread_id else "")

    def task(self, task_id: int | None) -> Task | None:
        return self.one(Task, "SELECT * FROM _task WHERE id = ?", task_id) if abs(task_id or 0) <= LAST_ID else None

    def tasks_from(
        self, moment: Moment, forward: bool, where: str = "1", parameters: Sequence[object] = (),
        stream_id: int | None = None, limit: int = -1,
    ) -> Iterator[Task]:  # fmt: skip
        """Ended tasks after the moment, or else up to it and latest first. `where` calls the task `t`."""
        index, lane = ("end", "") if stream_id is None else ("stream", f"t.stream_id = {stream_id:d} AND")
        sign, exact, order = (">=", ">", "") if forward else ("<=", "<=", "DESC")
        sql = f"""SELECT t.* FROM _task t INDEXED BY _task_by_{index}
                  WHERE {lane} t.end_ns {sign} ? AND (t.end_ns != ? OR t.id {exact} ?) AND ({where})
                  ORDER BY t.end_ns {order}, t.id {order} LIMIT {limit:d}"""
        return map(Task._make, self.rows(sql, (moment.time_ns, *moment, *parameters)))

    def first_from(
        self, moment: Moment, forward: bool, where: str = "1", parameters: Sequence[object] = (),
        stream_id: int | None = None,
    ) -> Task | None:  # fmt: skip
        found = list(self.tasks_from(moment, forward, where, parameters, stream_id, 1))
        return found[0] if found else None

    def has_pending(self) -> bool:
        return bool(self.value("SELECT 1 FROM _task INDEXED BY _task_by_end WHERE end_ns IS NULL LIMIT 1"))

    def pending(self, stream_id: int, limit: int) -> list[Task]:
        sql = """SELECT * FROM _task INDEXED BY _task_by_stream
                 WHERE stream_id = ? AND end_ns IS NULL ORDER BY id LIMIT ?"""
        return self.all(Task, sql, stream_id, limit)

    def following(self, stream_id: int, moment: Moment, limit: int) -> list[Task]:
        """The stream's tasks that have not ended at the moment, in order, pending ones too."""
        found = list(self.tasks_from(moment, True, stream_id=stream_id, limit=limit))
        return found + self.pending(stream_id, limit - len(found))

    def preceding(self, task: Task, limit: int) -> list[Task]:
        """The tasks before this one in its stream, latest first."""
        sql = """SELECT * FROM _task INDEXED BY _task_by_stream
                 WHERE stream_id = ? AND end_ns IS NULL AND id < ? ORDER BY id DESC LIMIT ?"""
        found = self.all(Task, sql, task.stream_id, task.id, limit) if task.end_ns is None else []
        rest = self.tasks_from(task.moment_before, False, stream_id=task.stream_id, limit=limit - len(found))
        return found + list(rest)

    def from_position(self, stream_id: int, position: int, limit: int) -> list[Task]:
        """A stream's tasks from that place in it. Places rise with end times, so it bisects those."""
        low, high = 0, self.extent[1] + 1
        while low < high:
            middle = (low + high) // 2
            task = self.first_from(Moment(middle, 0), True, stream_id=stream_id)
            if task is None or task.position >= position:
                high = middle
            else:
                low = task.moment.time_ns + 1
        where = "t.position >= ?"
        found = list(self.tasks_from(Moment(low - 1, 0), True, where, (position,), stream_id, limit))
        sql = f"""SELECT * FROM _task t INDEXED BY _task_by_stream
                  WHERE stream_id = ? AND end_ns IS NULL AND {where} ORDER BY id LIMIT ?"""
        return found + self.all(Task, sql, stream_id, position, limit - len(found))

    def last_of(self, stream_id: int) -> Task | None:
        sql = """SELECT * FROM _task INDEXED BY _task_by_stream
                 WHERE stream_id = ? AND end_ns IS NULL ORDER BY id DESC LIMIT 1"""
        end = Moment(LAST_ID, LAST_ID)
        return self.one(Task, sql, stream_id) or self.first_from(end, False, stream_id=stream_id)

    def plan_of(self, task: Task) -> Plan:
        return self.launch(task.launch_id).plan

    def _plan(self, plan_id: int) -> Plan:
        plan = self._required(Plan, "_plan", plan_id)
        return plan._replace(attrs=self.parse(str(plan.attrs)))

    def _launch(self, launch_id: int) -> Launch:
        _, plan_id, signal_id = self._required(lambda *row: row, "_launch", launch_id)
        operands = self.all(
            lambda _, *row: Operand(*row),
            "SELECT * FROM _operand WHERE launch_id = ? ORDER BY 2, 3",
            launch_id,
        )
        shaped = tuple(
            one._replace(shape=self._sizes(one.shape), strides=one.strides and self._sizes(one.strides))
            for one in operands
        )
        node = self.one(lambda _, *row: row, "SELECT * FROM _node WHERE launch_id = ?", launch_id) or ()
        return Launch(launch_id, self.plan(plan_id), signal_id, shaped, *node)

    def _sizes(self, text: object) -> tuple[int, ...]:
        sizes = self.parse(str(text))
        if not isinstance(sizes, list) or not all(type(size) is int for size in sizes):
            raise self.damaged("a shape is not a list of whole numbers")
        return tuple(sizes)

    def execution(self, task: Task) -> Execution | None:
        return self.one(Execution, "SELECT * FROM _execution WHERE call_id = ?", task.call_id)

    def cost(self, plan: Plan) -> Cost:
        sql = "SELECT * FROM _plan_counter WHERE plan_id = ?"
        counters = {metric: Counter(*rest) for _, metric, *rest in self.rows(sql, (plan.id,))}
        traffic = self.one(lambda _, *row: Traffic(*row), "SELECT * FROM _plan_traffic WHERE plan_id = ?", plan.id)
        return Cost(plan.resource, plan.units, plan.base_ns, counters, traffic or Traffic())

    def delays(self, task: Task) -> tuple[int, int]:
        """What it took beyond its plan's time: for inputs that were not in L2, and for shared bandwidth."""
        return self.one(lambda *row: row, "SELECT cold_ns, shared_ns FROM _task_delay WHERE task_id = ?", task.id) or (
            0,
            0,
        )

    def task_counters(self, task: Task) -> dict[str, float]:
        return dict(self.rows("SELECT metric, value FROM pmc_samples WHERE task_id = ?", (task.id,)))

    def hardware_id(self, task: Task) -> int | None:
        return task.hardware_id if self.is_imported else task.position & 0xFFFF

    def span(self, span_id: int | None) -> Span | None:
        return self.one(Span, "SELECT * FROM _span WHERE id = ?", span_id)

    def signal(self, signal_id: int) -> Signal:
        return self._required(Signal, "_signal", signal_id)

    def call(self, call_id: int | None) -> Call | None:
        return self.one(Call, "SELECT * FROM _call WHERE id = ?", call_id)

    def _name(self, name_id: int) -> str:
        return str(self._required(lambda _, text, *__: text, "_name", name_id))

    def _stack(self, stack_id: int | None) -> tuple[Frame, ...]:
        sql = "SELECT file, line, function FROM _frame WHERE stack_id = ? ORDER BY depth"
        return tuple(self.all(Frame, sql, stack_id))

    def stack_json(self, stack_id: int | None) -> list[dict[str, Any]]:
        return [frame._asdict() for frame in self.stack(stack_id)]

    def stack_at(self, moment: Moment, task: Task | None) -> int | None:
        """The stack of an allocation that failed at the moment, or else the task's."""
        sql = "SELECT stack_id FROM _memory_event WHERE action = 4 AND time_ns = ?"
        found: int | None = self.value(sql, moment.time_ns) if moment.task_id == LAST_ID else None
        return found or (task.stack_id if task else None)

    def _is_helper(self, frame: Frame) -> bool:
        sql = """SELECT count(DISTINCT caller.line || caller.file) FROM _frame f INDEXED BY _frame_by_line
                 JOIN _frame caller ON caller.stack_id = f.stack_id AND caller.depth = f.depth + 1
                 WHERE f.line = ? AND f.file = ?"""
        return bool(self.value(sql, frame.line, frame.file) > 1)

    def telling_depth(self, stack_id: int | None) -> int:
        return telling_depth(self.stack(stack_id), self.is_helper)

    def site(self, stack_id: int | None) -> str:
        """`main.py:40`, or `main.py:40 via kit.py:12` when the call went through a helper."""
        frames, depth = self.stack(stack_id), self.telling_depth(stack_id)
        return site_text(frames, depth, with_caller=False) + (f" via {frames[0].site}" if depth else "")

    def _source(self, file: str) -> str | None:
        blob_id = self.value("SELECT blob_id FROM _source WHERE file = ?", file)
        return None if blob_id is None else self.blob(blob_id).decode("utf-8", "replace")

    def code(self, frame: Frame) -> str | None:
        """The text of a frame's line."""
        lines = (self.source(frame.file) or "").split("\n", frame.line)
        return lines[frame.line - 1].strip() or None if 0 < frame.line <= len(lines) else None

    def _blob(self, blob_id: int) -> bytes:
        _, size_bytes, data = self._required(lambda *row: row, "_blob", blob_id)
        try:
            if len(data) < size_bytes <= _LARGEST_BLOB:
                data = zlib.decompressobj().decompress(data, size_bytes)
            if isinstance(data, bytes) and len(data) == size_bytes:
                return data
        except (zlib.error, TypeError):
            pass
        raise self.damaged(f"blob {blob_id} cannot be unpacked")

    def data_pieces(self, task_id: int, is_output: bool, slot: int) -> list[int]:
        """The blobs that hold an operand's recorded bytes; none if it was not recorded."""
        sql = "SELECT blob_id FROM _task_data WHERE task_id = ? AND is_output = ? AND slot = ? ORDER BY piece"
        return self.all(int, sql, task_id, is_output, slot)

    def errors(self, limit: int = -1) -> list[Error]:
        return self.all(Error, "SELECT * FROM _error ORDER BY id LIMIT ?", limit)

    def first_fault(self) -> Error | None:
        return self.one(Error, "SELECT * FROM _error WHERE task_id NOT NULL ORDER BY id LIMIT 1")

    def has_requests(self) -> bool:
        """Whether a batching server ran."""
        return bool(self.value("SELECT 1 FROM _request"))

    def error_count(self) -> int:
        return int(self.value("SELECT coalesce(max(id), 0) FROM _error"))

    def error_of(self, task: Task) -> Error | None:
        return self.one(Error, "SELECT * FROM _error WHERE task_id = ?", task.id)

    def findings(self) -> list[Finding]:
        """Errors first."""
        return self.all(Finding, "SELECT * FROM _finding WHERE count > 0 ORDER BY severity != 'error', id")

    def sites(self, finding: Finding) -> list[Site]:
        sql = "SELECT * FROM _finding_site WHERE finding_id = ? ORDER BY position"
        return self.all(lambda _, __, *row: Site(*row), sql, finding.id)

    def allocation(self, allocation_id: int) -> Allocation:
        return self._required(Allocation, "_allocation", allocation_id)

    def allocation_at(self, address: int, time_ns: int) -> Allocation | None:
        """The allocation that holds the address at that time."""
        sql = """SELECT * FROM (SELECT * FROM _allocation INDEXED BY _allocation_by_address
                                WHERE address <= ?1 AND alloc_ns <= ?2 ORDER BY address DESC, alloc_ns DESC LIMIT 64)
                 WHERE ?1 < address + actual_bytes AND coalesce(free_ns >= ?2, 1) LIMIT 1"""
        return self.one(Allocation, sql, address, time_ns) if address <= LAST_ID else None

    def first_allocation_at(self, address: int) -> Allocation | None:
        """The earliest allocation that ever held the address."""
        sql = "SELECT * FROM _allocation WHERE address <= ?1 AND ?1 < address + actual_bytes ORDER BY id LIMIT 1"
        return self.one(Allocation, sql, address)
