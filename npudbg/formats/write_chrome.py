"""Writes a trace as Chrome trace events, laid out as msprof does, so that both Perfetto and npudbg read it.

The format demands that the slices of one thread nest. A slice that would cross another goes into a further row, which
has a `tid` of its own and a name like "main (2)".
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

from npudbg.formats.descriptions import SIMULATED_PROCESS, about_launch
from npudbg.trace import progress
from npudbg.trace.queries import exports
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Span, Task

_PYTHON_PID = 1
_CANN_PID = 2
_SOURCE_PID = 3
_FIRST_DEVICE_PID = 10
_DEVICE_PROCESSES = ("Ascend Hardware", "Communication", "Counters")
_EVENTS_PER_REPORT = 10_000
_MOST_CACHED = 20_000
Event = str
"""An event as JSON. Times are written by hand, since a float would lose digits."""


def microseconds(time_ns: int) -> str:
    return f"{time_ns // 1000}.{time_ns % 1000:03d}"


def _pid(device: int | None, process: str) -> int:
    return _FIRST_DEVICE_PID + len(_DEVICE_PROCESSES) * (device or 0) + _DEVICE_PROCESSES.index(process)


def _members(values: dict[str, Any]) -> str:
    """Return the JSON that stands between an object's braces."""
    return json.dumps(values, separators=(",", ":"))[1:-1]


def _slice(pid: int, tid: int, start_ns: int, duration_ns: int, members: str) -> Event:
    times = f'"ts":{microseconds(start_ns)},"dur":{microseconds(duration_ns)}'
    return f'{{{times},"ph":"X","pid":{pid},"tid":{tid},{members}}}'


def _metadata(pid: int, tid: int, what: str, text: str) -> Event:
    key = "labels" if what == "process_labels" else "name"
    return json.dumps({"ph": "M", "pid": pid, "tid": tid, "name": what, "args": {key: text}}, separators=(",", ":"))


class _Rows:
    """Finds a row for each slice of one thread or stream. Slices must come by their start, the longer one first."""

    def __init__(self, allows_nesting: bool) -> None:
        self._allows_nesting = allows_nesting
        self._open_ends: list[list[int]] = []
        """For each row, the ends of the slices that are open in it, outermost first."""

    def place(self, start_ns: int, end_ns: int) -> int:
        """Return the number of the first row in which the slice fits."""
        for row, ends in enumerate(self._open_ends):
            while ends and ends[-1] <= start_ns:
                ends.pop()
            if not ends or (self._allows_nesting and end_ns <= ends[-1]):
                ends.append(end_ns)
                return row
        self._open_ends.append([end_ns])
        return len(self._open_ends) - 1


class ChromeWriter:
    """With `as_a_card`, kernels have the names that a card's profiler gives them."""

    def __init__(self, trace: Trace, as_a_card: bool = False) -> None:
        self._as_a_card = as_a_card
        self._trace = trace
        self._about_launch = lru_cache(_MOST_CACHED)(self._describe_launch)
        self._about_call = lru_cache(_MOST_CACHED)(self._describe_call)
        self._lane = lru_cache(_MOST_CACHED)(self._describe_stream)
        self._usual_counters: dict[tuple[int, int | None], str] = {}
        self._flow_count = 0
        self._host_rows: dict[tuple[int, int], _Rows] = defaultdict(lambda: _Rows(allows_nesting=True))
        self._device_rows: dict[tuple[int, str], _Rows] = defaultdict(lambda: _Rows(allows_nesting=False))
        self._last_tid = max(trace.threads, default=0)
        self._further_tids: dict[tuple[int, object, int], int] = {}
        self._names_of_further_rows: list[Event] = []
        self._moved: dict[tuple[int, int], int] = {}
        """The tid of each span and call that is not in its thread's own row, by its pid and its id."""

    def _further_tid(self, pid: int, owner: object, name: str, row: int) -> int:
        """Return the tid of a row that is not a host thread's own. `owner` is the thread or stream that it is for."""
        if (pid, owner, row) not in self._further_tids:
            self._last_tid += 1
            self._further_tids[pid, owner, row] = self._last_tid
            shown = f"{name} ({row + 1})" if row else name
            self._names_of_further_rows.append(_metadata(pid, self._last_tid, "thread_name", shown))
        return self._further_tids[pid, owner, row]

    def _host_slice(self, pid: int, event: Span | Call, members: str) -> Event:
        """Return the slice of a span or a call. One that never ended lasts to the end of the trace."""
        end_ns = max(self._trace.extent[1] if event.end_ns is None else event.end_ns, event.start_ns)
        tid = event.thread_id
        if row := self._host_rows[pid, tid].place(event.start_ns, end_ns):
            thread = self._trace.threads.get(tid)
            tid = self._further_tid(pid, tid, thread.name if thread else f"thread {tid}", row)
            self._moved[pid, event.id] = tid
        return _slice(pid, tid, event.start_ns, end_ns - event.start_ns, members)

    def _device_tid(self, pid: int, lane: str, start_ns: int, duration_ns: int) -> int:
        row = self._device_rows[pid, lane].place(start_ns, start_ns + duration_ns)
        return self._further_tid(pid, lane, lane, row)

    def _flow(self, category: str, pid: int, cause: tuple[int, int, int], place: str) -> tuple[Event, Event]:
        """Return the two ends of the arrow from a span or a call, given by its id, thread and start, to a task."""
        cause_id, thread_id, start_ns = cause
        self._flow_count += 1
        shared = f'"bp":"e","cat":"{category}","name":"{category}","id":{self._flow_count}'
        tid = self._moved.get((pid, cause_id), thread_id)
        start = f'{{"ts":{microseconds(start_ns)},"ph":"s","pid":{pid},"tid":{tid},{shared}}}'
        return start, f'{{{place},"ph":"f",{shared}}}'

    def _names(self) -> Iterator[Event]:
        for device in exports.devices(self._trace):
            for process in _DEVICE_PROCESSES:
                yield _metadata(_pid(device, process), 0, "process_name", process)
                yield _metadata(_pid(device, process), 0, "process_labels", f"NPU {device}")
        for pid, process in ((_PYTHON_PID, "Python"), (_CANN_PID, "CANN")):
            yield _metadata(pid, 0, "process_name", process)
            for thread in self._trace.threads.values():
                yield _metadata(pid, thread.id, "thread_name", thread.name)

    def _stack_args(self, stack_id: int | None) -> dict[str, Any]:
        frames = [f"{frame.file}({frame.line}): {frame.function}" for frame in self._trace.stack(stack_id)]
        return {"Call stack": ";\r\n".join(frames)} if frames else {}

    def _describe_call(self, name_id: int, stack_id: int | None, result: int | None) -> str:
        name = self._trace.name(name_id)
        category = {"cat": "cpu_op"} if self._as_a_card and "::" in name else {}
        return _members({"name": name, "args": self._stack_args(stack_id) | {"result": result}} | category)

    def _host(self) -> Iterator[Event]:
        for span in exports.spans_by_start(self._trace):
            members = _members({"name": span.name, "args": self._stack_args(span.stack_id), "cat": span.kind})
            yield self._host_slice(_PYTHON_PID, span, members)
        for call in exports.calls_by_start(self._trace):
            yield self._host_slice(_CANN_PID, call, self._about_call(call.name_id, call.stack_id, call.result))

    def _describe_stream(self, stream_id: int) -> tuple[int, str, str]:
        """Return the pid and the name of a stream's lane, and what its tasks say of it."""
        stream = self._trace.stream(stream_id)
        about = _members({"Physic Stream Id": "N/A" if stream.number is None else stream.number})
        return _pid(stream.device, "Ascend Hardware"), self._trace.stream_name(stream_id), about

    def _describe_launch(self, launch_id: int) -> tuple[str, str]:
        """Return the name of a launch's tasks, and their arguments."""
        launch = self._trace.launch(launch_id)
        card = self._trace.card_kernel(launch.plan.id) if self._as_a_card else None
        args = about_launch(launch) | ({"OP Type": card.op_type} if card else {})
        return _members({"name": card.name if card else launch.plan.name}), _members(args)

    def _outcome(self, task: Task, has_own_counters: bool) -> str:
        """Return a task's status and counters. Most tasks have the same as the others of their launch."""
        key = task.launch_id, task.status_number
        if not has_own_counters and key in self._usual_counters:
            return self._usual_counters[key]
        counters = self._trace.task_counters(task)
        outcome = _members({"status": task.status} | ({"Counters": counters} if counters else {}))
        if not has_own_counters:
            if len(self._usual_counters) >= _MOST_CACHED:
                self._usual_counters.clear()
            self._usual_counters[key] = outcome
        return outcome

    def _tasks(self) -> Iterator[Event]:
        trace = self._trace
        for task, thread_id, call_start_ns, has_own_counters in exports.tasks_with_calls(trace):
            pid, lane, about_stream = self._lane(task.stream_id)
            start_ns, duration_ns = task.start_ns or 0, task.duration_ns or 0
            tid = self._device_tid(pid, lane, start_ns, duration_ns)
            name, about = self._about_launch(task.launch_id)
            number = trace.hardware_id(task)
            task_id = '"Task Id":"N/A"' if number is None else f'"Task Id":{number:d}'
            args = ",".join(filter(None, (task_id, about_stream, about, self._outcome(task, has_own_counters))))
            yield _slice(pid, tid, start_ns, duration_ns, f'{name},"args":{{{args}}}')
            place = f'"ts":{microseconds(start_ns)},"pid":{pid},"tid":{tid}'
            if task.call_id is not None and thread_id is not None:
                yield from self._flow("HostToDevice", _CANN_PID, (task.call_id, thread_id, call_start_ns), place)
            if task.span_id is not None and (span := trace.span(task.span_id)):
                yield from self._flow("async_npu", _PYTHON_PID, (span.id, span.thread_id, span.start_ns), place)

    def _collectives(self) -> Iterator[Event]:
        for device, name, op_type, start_ns, duration_ns in exports.collectives_without_tasks(self._trace):
            pid = _pid(device, "Communication")
            tid = self._device_tid(pid, "communication", start_ns, duration_ns)
            yield _slice(pid, tid, start_ns, duration_ns, _members({"name": name, "args": {"OP Type": op_type}}))

    def _counters(self) -> Iterator[Event]:
        for device, name, series, time_ns, value in exports.samples(self._trace):
            if value is not None and abs(value) < 1e300:
                members = {"ph": "C", "pid": _pid(device, "Counters"), "tid": 0, "name": name, "args": {series: value}}
                yield f'{{"ts":{microseconds(time_ns)},{_members(members)}}}'

    def events(self) -> Iterator[Event]:
        yield from self._names()
        yield from self._host()
        yield from self._tasks()
        yield from self._collectives()
        yield from self._counters()
        yield from self._names_of_further_rows


def write_chrome(trace: Trace, file: IO[str]) -> int:
    """Write all events, and return their number. Times count from zero, so that a viewer's doubles hold them."""
    facts = {key: trace.meta.get(key, "0") for key in ("source", "chip", "origin_ns")}
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(facts)}, "traceEvents": [\n')
    count = 0
    for event in ChromeWriter(trace).events():
        separator = "," if count else ""
        file.write(f"{separator}{event}\n")
        count += 1
        if count % _EVENTS_PER_REPORT == 0:
            progress.report(f"writing event {count:,}")
    file.write("]}\n")
    return count


def write_trace_view(trace: Trace, file: IO[str]) -> None:
    """Write a simulated trace as torch_npu's bare array of events. The name of a process says that it is simulated."""
    file.write("[" + _metadata(_SOURCE_PID, 0, "process_name", SIMULATED_PROCESS))
    for event in ChromeWriter(trace, as_a_card=True).events():
        file.write(f",\n{event}")
    file.write("]\n")
