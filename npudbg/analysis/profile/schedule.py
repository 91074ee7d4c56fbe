"""The tasks that ran, as arrays."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npudbg.analysis.profile.intervals import Intervals
from npudbg.trace.columns import NULL, Numbers
from npudbg.trace.queries import profile as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID

Mask = NDArray[np.bool_]
UNKNOWN = NULL
KINDS = ("kernel", "collective", "copy", "memset", "wait", "record", "callback", "control")
"""The kinds of tasks by their number. Those up to MEMSET are work, and the rest only order the work."""
KERNEL, COLLECTIVE, COPY, MEMSET, WAIT, RECORD = range(6)
_ARRAYS = ("id", "stream", "launch", "stack", "submit", "start", "end", "cause", "status", "launcher", "kind", "device")
_COLUMNS = ("id", "stream_id", "launch_id", "stack_id", "submit_ns", "start_ns", "end_ns", "cause_id", "status")
TASK_FACTS = len(_COLUMNS) + 1
"""How many rows `read_tasks` gives."""


class _ById:
    """A small value for each id of a table. The ids are sorted and count from 1."""

    def __init__(self, trace: Trace, ids: Numbers, values: Numbers) -> None:
        self._trace = trace
        highest_id = 2 * len(ids) + 1000
        self._last_id = int(ids[-1]) if len(ids) and ids[0] >= 0 and ids[-1] <= highest_id else -1
        self.values = np.zeros(highest_id + 1, np.int16)
        self.values[np.clip(ids, 0, highest_id)] = values

    def __getitem__(self, keys: Numbers) -> NDArray[np.int16]:
        if len(keys) and not 0 <= keys.min() <= keys.max() <= self._last_id:
            raise self._trace.damaged("a task has no stream or no launch")
        return self.values[keys]


def read_tasks(trace: Trace, ids: range | None = None) -> Numbers:
    """Return a row for each fact about the tasks with these ids that ran. The last is what launched them."""
    names = (*_COLUMNS, "span_id", "call_id") if trace.is_imported else (*_COLUMNS, "call_id")
    rows = queries.task_columns(trace, names, ids)
    columns = dict(zip(names, rows, strict=True))
    if trace.is_imported:
        columns["submit_ns"][(columns["call_id"] == NULL) & (columns["span_id"] == NULL)] = UNKNOWN
    ran = (columns["start_ns"] != NULL) & (columns["end_ns"] != NULL)
    return rows[:TASK_FACTS] if ran.all() else rows[:TASK_FACTS].compress(ran, axis=1)


class WaitingCalls(NamedTuple):
    """The calls that wait for the device, by their end. The first entry stands for no call at all."""

    end: Numbers
    id: Numbers
    synchronizes: Mask
    """Whether it is a synchronisation, and not a blocking copy."""


class Background:
    """What all schedules of one trace share."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.kinds = _ById(trace, *queries.launch_kinds(trace, KINDS))
        self.devices = _ById(trace, *queries.stream_devices(trace))
        self.collectives = queries.collective_intervals(trace)
        self.has_only_pieces = bool(self.collectives.size) and COLLECTIVE not in self.kinds.values
        """Whether the tasks hold only the pieces of collectives, as those of a real timeline do."""

    @cached_property
    def waiting_calls(self) -> WaitingCalls:
        syncs = queries.synchronizing_names(self.trace)
        names = syncs + queries.blocking_copy_names(self.trace)
        found = [np.full((3, 1), UNKNOWN)]
        for calls in queries.call_ends(self.trace):
            found.append(calls[:, np.isin(calls[1], names) & (calls[2] != UNKNOWN)])
        waiting = np.concatenate(found, axis=1)
        ids, name_ids, ends = waiting[:, np.argsort(waiting[2], kind="stable")]
        return WaitingCalls(ends, ids, np.isin(name_ids, syncs))


class Schedule:
    """One array for each fact about tasks that ran, in the order of their ids. An `index` is a place in them."""

    def __init__(self, background: Background, tasks: Numbers) -> None:
        self.background = background
        self.trace = background.trace
        self.id, self.stream, self.launch, self.stack, self.submit, self.start, self.end = tasks[:7]
        self.cause, self.status, self.launcher = tasks[7:]
        self.kind = background.kinds[self.launch]
        self.device = background.devices[self.stream]
        self.collectives = background.collectives
        """The devices, starts and ends of whole collectives. An import's tasks may hold only their pieces."""
        self.collective_range = 0, LAST_ID
        """The first and last time at which a collective of this schedule can start."""
        self.reach = -LAST_ID, LAST_ID
        """The time for which it speaks. Its tasks outside that time are only there as the neighbours of the others."""
        self.lasts_until: dict[int, int] = {}
        """For a step: the time at which the next one begins on each device."""
        self._find_devices(np.unique(background.devices.values))

    @classmethod
    def of(cls, trace: Trace) -> "Schedule":
        """Return the schedule of all tasks."""
        return cls(Background(trace), read_tasks(trace))

    def _find_devices(self, candidates: Iterable[int]) -> None:
        working = [device for device in candidates if (self.kind[self.device == device] <= MEMSET).any()]
        self.devices: list[int] = sorted({*map(int, working), *np.unique(self.collectives[0]).tolist()})
        self._of_kind: dict[tuple[int, tuple[int, ...]], Intervals] = {}

    def part(self, indices: Numbers, collective_range: tuple[int, int]) -> "Schedule":
        """Return a schedule of only these tasks, and of the collectives that start in this range."""
        part = copy(self)
        for name in _ARRAYS:
            setattr(part, name, getattr(self, name)[indices])
        vars(part).pop("previous", None)
        first_ns, last_ns = part.collective_range = collective_range
        part.collectives = self.collectives[:, (self.collectives[1] >= first_ns) & (self.collectives[1] <= last_ns)]
        part._find_devices(self.devices)
        return part

    def covered(self, mask: Mask) -> Intervals:
        """Return the time in which any of these tasks ran."""
        return Intervals.covering(self.start[mask], self.end[mask])

    def of_kind(self, device: int, *kinds: int) -> Intervals:
        """Return the time in which a device ran a task of any of these kinds."""
        if (device, kinds) not in self._of_kind:
            if len(kinds) > 1:
                busy = self.of_kind(device, *kinds[:-1]).union(self.of_kind(device, kinds[-1]))
            else:
                busy = self.covered((self.device == device) & (self.kind == kinds[0]))
            if kinds == (COLLECTIVE,):
                devices, starts, ends = self.collectives
                busy = busy.union(Intervals.covering(starts[devices == device], ends[devices == device]))
            self._of_kind[device, kinds] = busy
        return self._of_kind[device, kinds]

    @cached_property
    def previous(self) -> Numbers:
        """The index of the task before each in its stream, or -1. A stream's tasks end in the order of their ids."""
        streams = self.stream.astype(np.min_scalar_type(self.stream.max(initial=0)))  # Narrow integers sort faster.
        by_stream = np.argsort(streams, kind="stable")
        sorted_streams = streams[by_stream]
        previous = np.full(len(self.id), -1)
        previous[by_stream[1:]] = by_stream[:-1]
        is_first_of_stream = sorted_streams[1:] != sorted_streams[:-1]
        previous[by_stream[1:][is_first_of_stream]] = -1
        return previous

    @property
    def launched(self) -> Numbers:
        """When each task was launched or, if that is unknown, when it started."""
        return np.asarray(np.where(self.submit == UNKNOWN, self.start, self.submit))

    @cached_property
    def launch_lag_ns(self) -> int:
        """How long a launch takes to reach an idle device."""
        known = (self.submit != UNKNOWN) & (self.kind == KERNEL)
        return int((self.start - self.submit).min(where=known, initial=-NULL)) if known.any() else 0

    def longest(self, mask: Mask) -> int:
        """Return the id of the longest of these tasks."""
        return int(self.id[mask][np.argmax(self.end[mask] - self.start[mask])])
