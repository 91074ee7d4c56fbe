"""A trace as Chrome trace events, laid out as msprof does, so that Perfetto and npudbg both read it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

from npudbg.formats.descriptions import about_launch
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Span, Task

_PYTHON, _CANN, _FIRST_DEVICE = 1, 2, 10
_PROCESSES = {"Ascend Hardware": 0, "Communication": 1, "Counters": 2}
Event = dict[str, Any]


def microseconds(time_ns: int) -> str:
    return f"{time_ns // 1000}.{time_ns % 1000:03d}"


def _pid(device: int | None, process: str) -> int:
    return _FIRST_DEVICE + len(_PROCESSES) * (device or 0) + _PROCESSES[process]


def _named(pid: int, tid: int, what: str, name: str) -> Event:
    return {"ph": "M", "pid": pid, "tid": tid, "name": what, "args": {"labels" if "labels" in what else "name": name}}


class Rows:
    """A viewer nests the slices of one row, so those that overlap go into further rows. They come by start."""

    def __init__(self) -> None:
        self._ends: dict[object, list[int]] = defaultdict(list)
        self._tids: dict[object, int] = {}

    def place(self, pid: int, name: str, start_ns: int, end_ns: int) -> tuple[int, list[Event]]:
        """The row's tid, and the event that names it if it is new."""
        ends = self._ends[pid, name]
        at = next((at for at, end in enumerate(ends) if end <= start_ns), len(ends))
        ends[at : at + 1], is_new = [end_ns], (pid, name, at) not in self._tids
        tid = self._tids.setdefault((pid, name, at), len(self._tids) + 1)
        return tid, [_named(pid, tid, "thread_name", name + f" ({at + 1})" * (at > 0))] * is_new


class ChromeWriter:
    def __init__(self, trace: Trace) -> None:
        self.trace, self._rows, self._flows = trace, Rows(), 0
        self._about = lru_cache(20_000)(lambda launch_id: about_launch(trace.launch(launch_id)))

    def _stack(self, stack_id: int | None) -> Event:
        frames = ";\r\n".join(f"{f.file}({f.line}): {f.function}" for f in self.trace.stack(stack_id))
        return {"Call stack": frames} if frames else {}

    def _flow(self, category: str, start: Event, end: Event) -> Iterator[Event]:
        self._flows += 1
        for phase, place in (("s", start), ("f", end)):
            yield {"ph": phase, "bp": "e", "cat": category, "name": category, "id": self._flows} | place

    def _host(self) -> Iterator[Event]:
        end_ns = self.trace.extent[1]
        for pid, name in ((_PYTHON, "Python"), (_CANN, "CANN")):
            yield _named(pid, 0, "process_name", name)
            yield from (_named(pid, t.id, "thread_name", t.name) for t in self.trace.threads.values())
        for span in map(Span._make, self.trace.rows("SELECT * FROM _span")):
            place = {"pid": _PYTHON, "tid": span.thread_id, "ts": span.start_ns, "cat": span.kind, "name": span.name}
            took = max((end_ns if span.end_ns is None else span.end_ns) - span.start_ns, 0)
            yield {"ph": "X", "dur": took, "args": self._stack(span.stack_id)} | place
        for call in map(Call._make, self.trace.rows("SELECT * FROM _call")):
            place = {"pid": _CANN, "tid": call.thread_id, "ts": call.start_ns, "name": self.trace.name(call.name_id)}
            took = max((end_ns if call.end_ns is None else call.end_ns) - call.start_ns, 0)
            yield {"ph": "X", "dur": took, "args": self._stack(call.stack_id) | {"result": call.result}} | place

    def _tasks(self) -> Iterator[Event]:
        trace = self.trace
        for task in map(Task._make, trace.rows("SELECT * FROM _task WHERE start_ns <= end_ns ORDER BY start_ns, id")):
            stream, plan, start_ns = trace.stream(task.stream_id), trace.plan_of(task), task.start_ns or 0
            pid = _pid(stream.device, "Ascend Hardware")
            tid, naming = self._rows.place(pid, trace.stream_name(stream.id), start_ns, task.moment.time_ns)
            ids = {"Task Id": trace.hardware_id(task), "Physic Stream Id": stream.number}
            args: Event = {key: "N/A" if value is None else value for key, value in ids.items()}
            args |= self._about(task.launch_id) | {"status": task.status}
            if counters := trace.task_counters(task):
                args["Counters"] = counters
            place = {"pid": pid, "tid": tid, "ts": start_ns}
            yield from (*naming, {"ph": "X", "name": plan.name, "dur": task.duration_ns, "args": args} | place)
            if call := trace.call(task.call_id):
                yield from self._flow("HostToDevice", {"pid": _CANN, "tid": call.thread_id, "ts": call.start_ns}, place)
            if span := trace.span(task.span_id):
                yield from self._flow("async_npu", {"pid": _PYTHON, "tid": span.thread_id, "ts": span.start_ns}, place)

    def _collectives(self) -> Iterator[Event]:
        sql = """SELECT device, name, op_type, start_ns, dur_ns FROM _collective
                 WHERE NOT EXISTS (SELECT 1 FROM _plan WHERE kind = 'collective') ORDER BY start_ns"""
        for device, name, op_type, start_ns, duration_ns in self.trace.rows(sql):
            pid = _pid(device, "Communication")
            tid, naming = self._rows.place(pid, "communication", start_ns, start_ns + duration_ns)
            place = {"pid": pid, "tid": tid, "ts": start_ns, "dur": duration_ns}
            yield from (*naming, {"ph": "X", "name": name, "args": {"OP Type": op_type}} | place)

    def _counters(self) -> Iterator[Event]:
        sql = """SELECT device, name, series, time_ns, value FROM _sample JOIN _series ON id = series_id
                 UNION ALL SELECT device, 'HBM', 'allocated', time_ns, allocated_bytes FROM _memory_event
                 WHERE device NOT NULL AND address NOT NULL"""
        for device, name, series, time_ns, value in self.trace.rows(sql):
            if value is not None and abs(value) < 1e300:
                yield {
                    "ph": "C",
                    "pid": _pid(device, "Counters"),
                    "tid": 0,
                    "ts": time_ns,
                    "name": name,
                    "args": {series: value},
                }

    def events(self) -> Iterator[Event]:
        sql = " UNION ".join(f"SELECT device FROM {table}" for table in ("_stream", "_series", "_pool", "_collective"))
        for device in (device for (device,) in self.trace.rows(sql) if device is not None):
            for process in _PROCESSES:
                yield _named(_pid(device, process), 0, "process_name", process)
                yield _named(_pid(device, process), 0, "process_labels", f"NPU {device}")
        for part in (self._host, self._tasks, self._collectives, self._counters):
            yield from part()


def write_chrome(trace: Trace, file: IO[str]) -> int:
    """Times count from the trace's start, so that a viewer's doubles hold every nanosecond."""
    facts = {key: trace.meta.get(key, "0") for key in ("source", "chip", "origin_ns")}
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(facts)}, "traceEvents": [\n')
    count = 0
    for count, event in enumerate(ChromeWriter(trace).events(), 1):
        times = "".join(f'"{key}":{microseconds(event.pop(key))},' for key in ("ts", "dur") if key in event)
        file.write(f"{',' * (count > 1)}{{{times}{json.dumps(event, separators=(',', ':'))[1:]}\n")
    file.write("]}\n")
    return count
