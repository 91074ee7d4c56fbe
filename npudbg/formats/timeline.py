"""Turns staged events into the trace's tasks, calls, spans and counters.

The first pass decides what each event is, and sorts the events into batches of rising time. The second pass joins the
rows of summary tables to the tasks that they describe, and hands each batch to the weaver in core/weave.pyx.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from npudbg._core.staged import Field, Type
from npudbg._core.weave import Weaver
from npudbg.formats import descriptions
from npudbg.formats.builder import Builder
from npudbg.formats.collectives import Collectives
from npudbg.formats.lookup import KINDS_BY_CATEGORY, Lookup
from npudbg.formats.peers import PIECE_KEYS, piece_of
from npudbg.formats.runs import Run
from npudbg.formats.staging import NOT_GIVEN, Batches, Staging
from npudbg.kernels.tensors import Array

# Plain integers index an array faster than the members of an enumeration.
TYPE = int(Field.TYPE)
TRACK = int(Field.TRACK)
TIME = int(Field.TIME)
DURATION = int(Field.DURATION)
NAME = int(Field.NAME)
CATEGORY = int(Field.CATEGORY)
HARDWARE_ID = int(Field.HARDWARE_ID)
ABOUT = int(Field.ABOUT)
EXTRA = int(Field.EXTRA)

_TYPES_BY_ROLE = {"runtime": Type.CALL, "framework": Type.OPERATOR, "": Type.OPERATOR}
_COLLECTIVE = re.compile(r"^hcom|-op\d+(_\d+)*$", re.IGNORECASE)
_ITERATION = re.compile(r"Iteration (\d{1,18})")
_TOLERANCE_NS = 2
"""A table and a timeline round differently, so their times for one task differ by up to this much."""
_OFFSETS_NEAREST_FIRST_NS = sorted(range(-_TOLERANCE_NS, _TOLERANCE_NS + 1), key=abs)


def _keys_by_time(rows: Array) -> Array:
    """Return a number for each row that is equal for rows with the same start and duration."""
    return np.asarray(rows[:, TIME] ^ (rows[:, DURATION] << 32))


def _least(known: int | None, new: int) -> int:
    return new if known is None else min(known, new)


def _type_by_category(category: str) -> int:
    """Return the type of a slice as its Kineto category tells it, or SLICE if the category does not tell."""
    if category in KINDS_BY_CATEGORY:
        return Type.TASK
    if category.endswith(("runtime", "_driver")):
        return Type.CALL
    if category in ("cuda_sync", "gpu_user_annotation", "trace", "overhead"):
        return Type.SKIPPED
    return Type.PYTHON if category == "python_function" else Type.SLICE


def _weaving_order(rows: Array) -> Array:
    """Return the indices of the rows that the weaver takes, in the order that it needs."""
    types = rows[:, TYPE]
    durations = rows[:, DURATION]
    is_task = types == Type.TASK
    is_flow = types >= Type.FLOW_START
    is_flow_end_on_device = (types == Type.FLOW_END) & (rows[:, EXTRA] == 0)
    phase = np.select([is_task, is_flow_end_on_device], [2, 1], 0)
    times = np.where(is_task, rows[:, TIME] + durations, rows[:, TIME])
    order = np.lexsort((-types, -durations, is_flow, times, phase))  # The last key counts most.
    return order[~np.isin(types[order], (Type.SAMPLE, Type.SKIPPED))]


class Timeline:
    """All staged events. Creating it makes the first pass, and `write` makes the second."""

    def __init__(self, builder: Builder, staging: Staging, collectives: Collectives, folder: Path) -> None:
        self.earliest_ns: int | None = None
        """The first time of any event, on the files' clock."""
        self.first_task_ns: int | None = None
        """The first start of a task, counted from the origin. It is known after `write`."""
        self._builder = builder
        self._staging = staging
        self._collectives = collectives
        self._batches = Batches(folder, staging.edges())
        self._roles = np.array([track.role for track in staging.tracks], str)
        self._types_by_category: dict[int, int] = {}
        self._runs_with_timeline: set[Run] = set()
        self._rounded_details: dict[tuple[Run, str], deque[Array]] = defaultdict(deque)
        self._series: dict[tuple[int, ...], int] = {}
        self._owners: dict[int, object] = {}
        self._pieces = [np.zeros(0, np.int64)]
        self._runs_with_framework = {track.run for track in staging.tracks if track.role == "framework"}
        for rows in staging.stored():
            self._classify(rows)
            self._sort_into_batches(rows[rows[:, TYPE] != Type.SKIPPED])
        # A rounded time can be hours off, so it counts only where its row becomes a task.
        for (run, _), details in self._rounded_details.items():
            if run not in self._runs_with_timeline:
                self.earliest_ns = _least(self.earliest_ns, min(int(row[TIME]) for row in details))

    def _classify(self, rows: Array) -> None:
        """Give each slice its type: by its hardware id if it has one, else by its category, else by its track."""
        slices = np.flatnonzero(rows[:, TYPE] == Type.SLICE)
        tracks = rows[slices, TRACK]
        categories, category_of_slice = np.unique(rows[slices, CATEGORY], return_inverse=True)
        for category in set(categories.tolist()) - set(self._types_by_category):
            self._types_by_category[category] = _type_by_category(self._staging.text(category).lower())
        by_category = np.array([self._types_by_category[category] for category in categories.tolist()], np.int64)
        by_role = np.array([_TYPES_BY_ROLE.get(role, Type.SKIPPED) for role in self._roles.tolist()])
        types = by_category[category_of_slice]
        types = np.where(types == Type.SLICE, by_role[tracks], types)
        may_be_on_device = np.isin(self._roles, ("device", ""))[tracks]
        types[may_be_on_device & (rows[slices, HARDWARE_ID] != NOT_GIVEN)] = Type.TASK
        rows[slices, TYPE] = types
        self._collect_collectives(rows[slices[(self._roles == "communication")[tracks]]])
        is_unused = types == Type.SKIPPED
        markers = np.flatnonzero(is_unused & (self._roles == "device")[tracks])
        is_unused[markers[self._collect_iterations(rows[slices[markers]])]] = False
        for track_id, count in Counter(tracks[is_unused].tolist()).items():
            track = self._staging.tracks[track_id]
            what = f"slices of {track.process} that are no work of their own"
            is_repeated = track.role in ("restated", "communication")
            self._builder.note(track.source, "repeated" if is_repeated else "left out", what, count)
        # The EXTRA of a flow's end tells the weaver whether the flow ends on the host.
        ends = rows[:, TYPE] == Type.FLOW_END
        rows[ends, EXTRA] = (self._roles == "framework")[rows[ends, TRACK]]

    def _owner_of(self, track_id: int) -> object:
        """Return the row of a group's collectives, which stands just above the planes that hold their pieces."""
        track = self._staging.tracks[track_id]
        if track_id not in self._owners:
            above = [
                (len(other.thread), other.thread)
                for other in self._staging.tracks
                if other.run is track.run and other.role == track.role and (other.name or "").startswith("Group")
            ]
            self._owners[track_id] = max(
                (row for row in above if row <= (len(track.thread), track.thread)), default=None
            )
        return self._owners[track_id]

    def _collect_collectives(self, rows: Array) -> None:
        self._pieces.append(_keys_by_time(rows))
        about_of = cache(self._staging.about)
        for row in rows.tolist():
            name = self._staging.text(row[NAME])
            about = about_of(row[ABOUT])
            track = self._staging.tracks[row[TRACK]]
            owner = self._owner_of(row[TRACK])
            if _COLLECTIVE.search(name):
                op_type = descriptions.known(about.get("OP Type"))
                self._collectives.add(
                    track.run, "chrome", track.device, name, op_type, row[TIME], row[DURATION]
                ).owner = owner
            else:
                facts = [about.get(key) for key in PIECE_KEYS]
                self._collectives.add_piece(track.run, piece_of(name, row[TIME], row[DURATION], facts, owner))

    def _collect_iterations(self, rows: Array) -> Array:
        """Take MindSpore's iterations for steps, and return which of the slices those are."""
        is_step = np.zeros(len(rows), bool)
        for index, row in enumerate(rows.tolist()):
            run = self._staging.tracks[row[TRACK]].run
            found = _ITERATION.fullmatch(self._staging.text(row[NAME]))
            if found and run not in self._runs_with_framework:
                run.add_to_step(found[1], row[TIME], row[TIME] + row[DURATION])
                is_step[index] = True
        return is_step

    def _mark_pieces(self, rows: Array, pieces: Array) -> None:
        """Mark the copies that HCCL's rows repeat. Older releases give them the names of plain copies."""
        tasks = np.flatnonzero(rows[:, TYPE] == Type.TASK)
        tasks = tasks[np.isin(_keys_by_time(rows[tasks]), pieces)]
        for name_id, about_id in np.unique(rows[tasks][:, [NAME, ABOUT]], axis=0).tolist():
            about = {key: str(value) for key, value in self._staging.about(about_id).items()}
            if descriptions.kind_of(self._staging.text(name_id), about) == "copy":
                alike = tasks[(rows[tasks, NAME] == name_id) & (rows[tasks, ABOUT] == about_id)]
                rows[alike, ABOUT] = self._staging.intern((*about.items(), (descriptions.PIECE_OF, "collective")))

    def _run_and_name(self, row: Array) -> tuple[Run, str]:
        return self._staging.tracks[row[TRACK]].run, self._staging.text(row[NAME])

    def _sort_into_batches(self, rows: Array) -> None:
        """Tasks go into batches by their end, and all other events by their start."""
        if len(rows) == 0:
            return
        is_task = rows[:, TYPE] == Type.TASK
        is_detail = rows[:, TYPE] == Type.DETAIL
        for track_id in np.unique(rows[is_task, TRACK]).tolist():
            self._runs_with_timeline.add(self._staging.tracks[track_id].run)
        is_rounded = is_detail & (self._roles == "rounded")[rows[:, TRACK]]
        for row in rows[is_rounded]:
            self._rounded_details[self._run_and_name(row)].append(row)
        starts = rows[:, TIME]
        if not is_rounded.all():
            self.earliest_ns = _least(self.earliest_ns, int(starts[~is_rounded].min()))
        self._batches.add(rows, np.where(is_task | is_detail, starts + rows[:, DURATION], starts))

    def _join_details(self, rows: Array) -> None:
        """Let each row of a summary describe the task with the same times. A row with no such task becomes one."""
        details = np.flatnonzero(rows[:, TYPE] == Type.DETAIL)
        if len(details) == 0:
            return
        tracks = self._staging.tracks
        undescribed: dict[tuple[Run, int], list[int]] = defaultdict(list)
        for task in np.flatnonzero(rows[:, TYPE] == Type.TASK).tolist():
            undescribed[tracks[rows[task, TRACK]].run, int(rows[task, TIME])].append(task)

        def take_task(run: Run, start_ns: int, duration_ns: int) -> int | None:
            for offset_ns in _OFFSETS_NEAREST_FIRST_NS:
                candidates = undescribed.get((run, start_ns + offset_ns), [])
                for task in candidates:
                    if abs(rows[task, DURATION] - duration_ns) <= _TOLERANCE_NS:
                        candidates.remove(task)
                        return task
            return None

        for detail, row in zip(details.tolist(), rows[details].tolist(), strict=True):
            track = tracks[row[TRACK]]
            if track.run not in self._runs_with_timeline:
                rows[detail, TYPE] = Type.TASK
            elif track.role == "rounded" or self._staging.about(row[ABOUT]).get("Kind") == "collective":
                # Rounded rows are joined by name, and the timeline has a collective as the tasks that make it up.
                rows[detail, TYPE] = Type.SKIPPED
            elif (described := take_task(track.run, row[TIME], row[DURATION])) is not None:
                rows[detail, TYPE] = Type.SKIPPED
                self._describe(rows[described], rows[detail])
            else:
                rows[detail, TYPE] = Type.TASK
                self._builder.note(track.source, "repaired", "rows that the timeline lacks, added", 1)

    def _describe(self, task: Array, detail: Array) -> None:
        """Give a task the name, the description and the counters of a summary's row."""
        about = {key: str(value) for key, value in self._staging.about(task[ABOUT]).items()}
        about |= self._staging.about(detail[ABOUT])
        task[ABOUT] = self._staging.intern(tuple(about.items()))
        task[NAME] = detail[NAME] or task[NAME]
        task[EXTRA] = detail[EXTRA]

    def _join_rounded_details(self, rows: Array, order: Array) -> None:
        """Where a spreadsheet rounded the times, let the n-th row of a name describe the n-th task of that name."""
        for task in order[rows[order, TYPE] == Type.TASK].tolist():
            run, name = self._run_and_name(rows[task])
            if run in self._runs_with_timeline and (waiting := self._rounded_details.get((run, name))):
                self._describe(rows[task], waiting.popleft())

    def _series_id(self, key: tuple[int, ...]) -> int:
        if key not in self._series:
            track_id, name_id, series_id = key
            track = self._staging.tracks[track_id]
            device = self._builder.device(track.run, track.device)
            self._series[key] = self._builder.series(device, self._staging.text(name_id), self._staging.text(series_id))
        return self._series[key]

    def _write_samples(self, rows: Array, origin_ns: int) -> None:
        series_ids = map(self._series_id, map(tuple, rows[:, [TRACK, NAME, CATEGORY]].tolist()))
        times = (rows[:, TIME] - origin_ns).tolist()
        values = np.ascontiguousarray(rows[:, DURATION]).view(np.float64).tolist()
        self._builder.write_samples([cell for row in zip(series_ids, times, values, strict=True) for cell in row])

    def _write_counters(self, counted_tasks: list[tuple[int, int]]) -> None:
        flat: list[object] = []
        for task_id, extra in counted_tasks:
            for name, value in self._staging.counters(extra):
                if isinstance(value, float | int) and abs(value) < 1 << 62:
                    flat += (task_id, self._builder.name(name), int(value) if name.endswith("cycles") else value)
        self._builder.write_task_counters(flat)

    def write(self, origin_ns: int, progress: Callable[[int], object]) -> None:
        """Write all events, and call `progress` now and then with the number that are done."""
        weaver = Weaver(Lookup(self._builder, self._staging), origin_ns)
        done = 0
        pieces = np.concatenate(self._pieces)
        for rows in self._batches:
            self._join_details(rows)
            if len(pieces):
                self._mark_pieces(rows, pieces)
            self._write_samples(rows[rows[:, TYPE] == Type.SAMPLE], origin_ns)
            task_starts = rows[rows[:, TYPE] == Type.TASK, TIME]
            if len(task_starts):
                self.first_task_ns = _least(self.first_task_ns, int(task_starts.min()) - origin_ns)
            order = _weaving_order(rows)
            if self._rounded_details:
                self._join_rounded_details(rows, order)
            weaver.weave(rows, order)
            self._builder.write_tasks(weaver.tasks)
            self._builder.write_calls(weaver.calls)
            self._builder.write_spans(weaver.spans)
            self._write_counters(weaver.counted)
            for written in (weaver.tasks, weaver.calls, weaver.spans, weaver.counted):
                written.clear()
            done += len(rows)
            progress(done)
