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
from npudbg.trace.queries import exports
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Span, Task

_PYTHON_PID = 1
_CANN_PID = 2
_SOURCE_PID = 3
_FIRST_DEVICE_PID = 10
_DEVICE_PROCESSES = ("Ascend Hardware", "Communication", "Counters")
Event = dict[str, Any]
"""An event whose `ts` and `dur` are still in nanoseconds."""


def microseconds(time_ns: int) -> str:
    return f"{time_ns // 1000}.{time_ns % 1000:03d}"


def _pid(device: int | None, process: str) -> int:
    return _FIRST_DEVICE_PID + len(_DEVICE_PROCESSES) * (device or 0) + _DEVICE_PROCESSES.index(process)


def _metadata(pid: int, tid: int, what: str, text: str) -> Event:
    key = "labels" if what == "process_labels" else "name"
    return {"ph": "M", "pid": pid, "tid": tid, "name": what, "args": {key: text}}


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
        self._about = lru_cache(20_000)(lambda launch_id: about_launch(trace.launch(launch_id)))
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

    def _host_slice(self, pid: int, event: Span | Call, name: str) -> Event:
        """Return the slice of a span or a call. One that never ended lasts to the end of the trace."""
        end_ns = max(self._trace.extent[1] if event.end_ns is None else event.end_ns, event.start_ns)
        tid = event.thread_id
        if row := self._host_rows[pid, tid].place(event.start_ns, end_ns):
            thread = self._trace.threads.get(tid)
            tid = self._further_tid(pid, tid, thread.name if thread else f"thread {tid}", row)
            self._moved[pid, event.id] = tid
        frames = [f"{frame.file}({frame.line}): {frame.function}" for frame in self._trace.stack(event.stack_id)]
        args = {"Call stack": ";\r\n".join(frames)} if frames else {}
        times = {"ts": event.start_ns, "dur": end_ns - event.start_ns}
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, "args": args} | times

    def _device_slice(self, pid: int, lane: str, name: str, start_ns: int, duration_ns: int, args: Event) -> Event:
        row = self._device_rows[pid, lane].place(start_ns, start_ns + duration_ns)
        tid = self._further_tid(pid, lane, lane, row)
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start_ns, "dur": duration_ns, "args": args}

    def _flow(self, category: str, pid: int, cause: Span | Call, task_slice: Event) -> Iterator[Event]:
        """Yield the two ends of the arrow from a span or a call to the task that it launched."""
        self._flow_count += 1
        shared = {"bp": "e", "cat": category, "name": category, "id": self._flow_count}
        tid = self._moved.get((pid, cause.id), cause.thread_id)
        yield {"ph": "s", "pid": pid, "tid": tid, "ts": cause.start_ns} | shared
        yield {"ph": "f", "pid": task_slice["pid"], "tid": task_slice["tid"], "ts": task_slice["ts"]} | shared

    def _names(self) -> Iterator[Event]:
        for device in exports.devices(self._trace):
            for process in _DEVICE_PROCESSES:
                yield _metadata(_pid(device, process), 0, "process_name", process)
                yield _metadata(_pid(device, process), 0, "process_labels", f"NPU {device}")
        for pid, process in ((_PYTHON_PID, "Python"), (_CANN_PID, "CANN")):
            yield _metadata(pid, 0, "process_name", process)
            for thread in self._trace.threads.values():
                yield _metadata(pid, thread.id, "thread_name", thread.name)

    def _host(self) -> Iterator[Event]:
        for span in exports.spans_by_start(self._trace):
            yield self._host_slice(_PYTHON_PID, span, span.name) | {"cat": span.kind}
        for call in exports.calls_by_start(self._trace):
            event = self._host_slice(_CANN_PID, call, self._trace.name(call.name_id))
            event["args"]["result"] = call.result
            if self._as_a_card and "::" in event["name"]:
                event["cat"] = "cpu_op"
            yield event

    def _task_args(self, task: Task) -> Event:
        ids = {"Task Id": self._trace.hardware_id(task), "Physic Stream Id": self._trace.stream(task.stream_id).number}
        args: Event = {key: "N/A" if value is None else value for key, value in ids.items()}
        args |= self._about(task.launch_id)
        args["status"] = task.status
        if counters := self._trace.task_counters(task):
            args["Counters"] = counters
        return args

    def _tasks(self) -> Iterator[Event]:
        trace = self._trace
        for task in exports.tasks_by_start(trace):
            plan = trace.plan_of(task)
            card = trace.card_kernel(plan.id) if self._as_a_card else None
            event = self._device_slice(
                pid=_pid(trace.stream(task.stream_id).device, "Ascend Hardware"),
                lane=trace.stream_name(task.stream_id),
                name=card.name if card else plan.name,
                start_ns=task.start_ns or 0,
                duration_ns=task.duration_ns or 0,
                args=self._task_args(task),
            )
            if card:
                event["args"]["OP Type"] = card.op_type
            yield event
            if call := trace.call(task.call_id):
                yield from self._flow("HostToDevice", _CANN_PID, call, event)
            if span := trace.span(task.span_id):
                yield from self._flow("async_npu", _PYTHON_PID, span, event)

    def _collectives(self) -> Iterator[Event]:
        for device, name, op_type, start_ns, duration_ns in exports.collectives_without_tasks(self._trace):
            pid = _pid(device, "Communication")
            yield self._device_slice(pid, "communication", name, start_ns, duration_ns, {"OP Type": op_type})

    def _counters(self) -> Iterator[Event]:
        for device, name, series, time_ns, value in exports.samples(self._trace):
            if value is not None and abs(value) < 1e300:
                pid = _pid(device, "Counters")
                yield {"ph": "C", "pid": pid, "tid": 0, "ts": time_ns, "name": name, "args": {series: value}}

    def events(self) -> Iterator[Event]:
        yield from self._names()
        yield from self._host()
        yield from self._tasks()
        yield from self._collectives()
        yield from self._counters()
        yield from self._names_of_further_rows


def _as_json(event: Event) -> str:
    """Return the event with its times in microseconds. They are written by hand, since a float would lose digits."""
    rest = dict(event)
    times = "".join(f'"{key}":{microseconds(rest.pop(key))},' for key in ("ts", "dur") if key in rest)
    return "{" + times + json.dumps(rest, separators=(",", ":")).removeprefix("{")


def write_chrome(trace: Trace, file: IO[str]) -> int:
    """Write all events, and return their number. Times count from zero, so that a viewer's doubles hold them."""
    facts = {key: trace.meta.get(key, "0") for key in ("source", "chip", "origin_ns")}
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(facts)}, "traceEvents": [\n')
    count = 0
    for event in ChromeWriter(trace).events():
        separator = "," if count else ""
        file.write(f"{separator}{_as_json(event)}\n")
        count += 1
    file.write("]}\n")
    return count


def write_trace_view(trace: Trace, file: IO[str]) -> None:
    """Write a simulated trace as torch_npu's bare array of events. The name of a process says that it is simulated."""
    file.write("[" + _as_json(_metadata(_SOURCE_PID, 0, "process_name", SIMULATED_PROCESS)))
    for event in ChromeWriter(trace, as_a_card=True).events():
        file.write(f",\n{_as_json(event)}")
    file.write("]\n")
