"""From staged events to the rows of tasks, calls, spans and counters."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from npudbg._core.staged import Field, Type
from npudbg._core.weave import Weaver
from npudbg.formats import descriptions
from npudbg.formats.builder import Builder
from npudbg.formats.collectives import Collectives
from npudbg.formats.staging import Batches, Staging, parsed
from npudbg.kernels.tensors import Array
from npudbg.text import storable
from npudbg.trace.writer import insert_flat

TYPE, TRACK, TIME, DURATION, NAME, CATEGORY, HARDWARE_ID, STREAM, DEVICE, _, ABOUT, EXTRA, _ = map(int, Field)
_TASK = (
    "stream_id launch_id position start_ns end_ns busy_ns hardware_id? submit_ns call_id? span_id? stack_id? status=0"
)
_CALL = "thread_id name_id start_ns end_ns stack_id? repeats=1"
_SPAN = "kind name thread_id depth start_ns end_ns stack_id?"
_WORK = {"kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy", "gpu_memset": "memset", "memset": "memset"}
_TYPES_BY_ROLE = {"runtime": Type.CALL, "framework": Type.OPERATOR, "": Type.OPERATOR}
_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
_TWINS_APART_NS = (0, -1, 1, -2, 2)


def _least(known: int | None, new: int) -> int:
    return new if known is None else min(known, new)


def _type_by_category(category: str) -> int:
    if category in _WORK:
        return Type.TASK
    if category.endswith(("runtime", "_driver")):
        return Type.CALL
    if category in ("cuda_sync", "gpu_user_annotation", "trace", "overhead"):
        return Type.SKIPPED
    return Type.PYTHON if category == "python_function" else Type.SLICE


class Lookup:
    """What the weaver asks for."""

    def __init__(self, builder: Builder, staging: Staging) -> None:
        self.builder, self.staging = builder, staging
        self._threads: dict[object, tuple[int, list[Any], list[Any], list[Any]]] = {}

    def thread(self, track_id: int) -> tuple[Any, ...]:
        """The runtime's and the framework's tracks of one thread differ in their process."""
        track, builder = self.staging.tracks[track_id], self.builder
        key = track.run, track.thread
        if key not in self._threads:
            name = track.name or f"thread {track.thread}"
            name = f"d{builder.device(track.run)} {name}" if builder.several_runs else name
            self._threads[key] = builder.add("_thread", name, 0), [], [], []
        return *self._threads[key], track.role != "framework"

    def name(self, text_id: int) -> int:
        return self.builder.name(self.staging.text(text_id))

    def span(self, name_id: int, category_id: int) -> tuple[str, str]:
        return storable(self.staging.text(category_id).lower() or "range"), storable(self.staging.text(name_id))

    def stack(self, key: int | tuple[int, ...]) -> int:
        texts = re.split(r";\s*", self.staging.text(key)) if isinstance(key, int) else map(self.staging.text, key)
        frames = [(found[1], int(found[2]), found[3]) for text in texts if (found := _FRAME.fullmatch(text.strip()))]
        return self.builder.stack(frames) if frames else -1

    def launch(self, name_id: int, category_id: int, about_id: int) -> tuple[int, bool, bool]:
        about, category = self.staging.about(about_id), self.staging.text(category_id).lower()
        if category in _WORK:
            about.setdefault("Kind", _WORK[category])
        launch_id, kind = descriptions.add_launch(self.builder, descriptions.known(self.staging.text(name_id)), about)
        return launch_id, kind in ("kernel", "copy", "memset", "collective"), kind == "collective"

    def stream(self, track_id: int, device: int, number: int | None, is_collective: bool) -> int:
        """-1 leaves the number to the track, and -2 says that it is unknown."""
        track = self.staging.tracks[track_id]
        if number == -1:
            found = re.fullmatch(r"\D*([0-9]{1,18})", track.thread)
            number = int(found[1]) if found else None
        number = None if number == -2 else number
        device = self.builder.device(track.run, device if device >= 0 else track.device)
        lane = -1 if is_collective and number is None else None
        return self.builder.once("_stream", device, number, None, lane, False, 0, None, 0, None)


class Timeline:
    def __init__(self, builder: Builder, staging: Staging, collectives: Collectives, folder: Path) -> None:
        self.builder, self.staging, self.collectives = builder, staging, collectives
        self._batches = Batches(folder, staging.edges())
        self._roles = np.array([track.role for track in staging.tracks], str)
        self._by_category: dict[int, int] = {}
        self._with_tasks: set[object] = set()
        self._by_name: dict[tuple[object, str], deque[Array]] = defaultdict(deque)
        self._series: dict[tuple[int, ...], int] = {}
        self.earliest_ns: int | None = None
        self.first_task_ns: int | None = None
        for rows in staging.stored():
            self._classify(rows)
            self._sort_out(rows[rows[:, TYPE] != Type.SKIPPED])

    def _classify(self, rows: Array) -> None:
        slices = np.flatnonzero(rows[:, TYPE] == Type.SLICE)
        categories, which = np.unique(rows[slices, CATEGORY], return_inverse=True)
        for category in set(categories.tolist()) - set(self._by_category):
            self._by_category[category] = _type_by_category(self.staging.text(category).lower())
        types = np.array([self._by_category[category] for category in categories.tolist()], np.int64)[which]
        tracks = rows[slices, TRACK]
        by_role = np.array([_TYPES_BY_ROLE.get(role, Type.SKIPPED) for role in self._roles.tolist()])[tracks]
        types = np.where(types == Type.SLICE, by_role, types)
        types[np.isin(self._roles, ("device", ""))[tracks] & (rows[slices, HARDWARE_ID] != -1)] = Type.TASK
        rows[slices, TYPE] = types
        for row in rows[slices[(self._roles == "communication")[tracks]]].tolist():
            if (name := self.staging.text(row[NAME])).lower().startswith("hcom"):
                track = self.staging.tracks[row[TRACK]]
                op_type = self.staging.about(row[ABOUT]).get("OP Type")
                self.collectives.add(
                    track.run, track.device, name, descriptions.known(op_type), row[TIME], row[DURATION]
                )
        for track_id, count in Counter(tracks[types == Type.SKIPPED].tolist()).items():
            track = self.staging.tracks[track_id]
            self.builder.note(
                track.source, "left out", f"slices of {track.process} that are no work of their own", count
            )
        ends = rows[:, TYPE] == Type.FLOW_END
        rows[ends, EXTRA] = (self._roles == "framework")[rows[ends, TRACK]]

    def _sort_out(self, rows: Array) -> None:
        is_task, is_detail = rows[:, TYPE] == Type.TASK, rows[:, TYPE] == Type.DETAIL
        self._with_tasks |= {self.staging.tracks[track].run for track in np.unique(rows[is_task, TRACK]).tolist()}
        for row in rows[is_detail & (self._roles == "rounded")[rows[:, TRACK]]]:
            self._by_name[self.staging.tracks[row[TRACK]].run, self.staging.text(row[NAME])].append(row)
        if len(rows):
            self.earliest_ns = _least(self.earliest_ns, int(rows[:, TIME].min()))
            self._batches.add(rows, rows[:, TIME] + rows[:, DURATION] * (is_task | is_detail))

    def _join_details(self, rows: Array) -> None:
        """A summary's row describes the task that starts with it. Without one it is a task itself."""
        details, tracks = np.flatnonzero(rows[:, TYPE] == Type.DETAIL), self.staging.tracks
        if len(details) == 0:
            return
        tasks, starts = np.flatnonzero(rows[:, TYPE] == Type.TASK), defaultdict(list)
        for at in tasks[np.argsort(rows[tasks, TIME], kind="stable")].tolist():
            starts[tracks[rows[at, TRACK]].run, int(rows[at, TIME])].append(at)
        for at, row in zip(details.tolist(), rows[details].tolist(), strict=True):
            track = tracks[row[TRACK]]
            has_timeline = track.run in self._with_tasks
            is_collective = dict(self.staging.texts[row[ABOUT]]).get("Kind") == "collective"
            near = (twin for apart in _TWINS_APART_NS for twin in starts.get((track.run, row[TIME] + apart), ()))
            twin = next(
                (t for t in near if abs(rows[t, DURATION] - row[DURATION]) <= 2 and rows[t, TYPE] == Type.TASK), None
            )
            if has_timeline and (track.role == "rounded" or is_collective):
                rows[at, TYPE] = Type.SKIPPED
            elif twin is None:
                rows[at, TYPE] = Type.TASK
                self.builder.note(track.source, "repaired", "rows that the timeline lacks, added", int(has_timeline))
            else:
                starts[track.run, int(rows[twin, TIME])].remove(twin)
                rows[at, TYPE] = Type.SKIPPED
                self._describe(rows[twin], rows[at])

    def _describe(self, task: Array, detail: Array) -> None:
        own, more = self.staging.about(task[ABOUT]), self.staging.about(detail[ABOUT])
        task[ABOUT] = self.staging.intern(tuple({**{k: str(v) for k, v in own.items()}, **more}.items()))
        task[NAME], task[EXTRA] = detail[NAME] or task[NAME], detail[EXTRA]

    def _join_by_name(self, rows: Array, order: Array) -> None:
        """Where a spreadsheet rounded the times, the n-th row of a name is the n-th task of that name."""
        for at in order[rows[order, TYPE] == Type.TASK].tolist():
            run = self.staging.tracks[rows[at, TRACK]].run
            if run in self._with_tasks and (waiting := self._by_name.get((run, self.staging.text(rows[at, NAME])))):
                self._describe(rows[at], waiting.popleft())

    def _write_samples(self, rows: Array, origin: int) -> None:
        ids = []
        for key in map(tuple, rows[:, [TRACK, NAME, CATEGORY]].tolist()):
            if key not in self._series:
                track = self.staging.tracks[key[0]]
                names = map(self.staging.text, key[1:])
                self._series[key] = self.builder.once("_series", self.builder.device(track.run, track.device), *names)
            ids.append(self._series[key])
        values = np.ascontiguousarray(rows[:, DURATION]).view(np.float64).tolist()
        flat = [cell for row in zip(ids, (rows[:, TIME] - origin).tolist(), values, strict=True) for cell in row]
        insert_flat(self.builder.db, "_sample", ("series_id", "time_ns", "value"), flat)

    def _write_counters(self, counted: list[tuple[int, int]]) -> None:
        flat: list[object] = []
        for task_id, extra in counted:
            given = parsed(self.staging.texts[extra]) if extra > 0 else None
            names, values = (extra < 0 and self.staging.counters[-extra]) or ((), ())
            for name, value in given.items() if isinstance(given, dict) else zip(names, values, strict=True):
                if isinstance(value, float | int) and abs(value) < 1 << 62:
                    flat += (task_id, self.builder.name(name), int(value) if name.endswith("cycles") else value)
        insert_flat(self.builder.db, "_task_counter", ("task_id", "name_id", "value"), flat, "REPLACE")
        counted.clear()

    def write(self, origin: int, progress: Callable[[int], object]) -> Weaver:
        weaver, done, db = Weaver(Lookup(self.builder, self.staging), origin), 0, self.builder.db
        for rows in self._batches:
            self._join_details(rows)
            self._write_samples(rows[rows[:, TYPE] == Type.SAMPLE], origin)
            types, starts, durations = rows[:, TYPE], rows[:, TIME], rows[:, DURATION]
            is_task = types == Type.TASK
            phase = np.where(is_task, 2, (types == Type.FLOW_END) & (rows[:, EXTRA] == 0))
            is_flow = types >= Type.FLOW_START
            order = np.lexsort((-types, -durations, is_flow, starts + durations * is_task, phase))
            order = order[~np.isin(types[order], (Type.SAMPLE, Type.SKIPPED))]
            if is_task.any():
                self.first_task_ns = _least(self.first_task_ns, int(starts[is_task].min()) - origin)
            if self._by_name:
                self._join_by_name(rows, order)
            weaver.weave(rows, order)
            for table, columns, flat in (
                ("_task", _TASK, weaver.tasks),
                ("_call", _CALL, weaver.calls),
                ("_span", _SPAN, weaver.spans),
            ):
                insert_flat(db, table, tuple(columns.split()), flat)
                flat.clear()
            self._write_counters(weaver.counted)
            progress(done := done + len(rows))
        return weaver
