"""The tasks that ran, as arrays."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property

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
_ARRAYS = ("id", "stream", "launch", "stack", "submit", "start", "end", "cause", "status", "kind", "device")
_COLUMNS = ("id", "stream_id", "launch_id", "stack_id", "submit_ns", "start_ns", "end_ns", "cause_id", "status")


def _look_up(trace: Trace, keys: Numbers, ids: Numbers, values: Numbers) -> NDArray[np.int16]:
    """Return the value of each key. The ids are sorted and count from 1, and the values are small."""
    highest_id = 2 * len(ids) + 1000
    if len(keys) and not (len(ids) and min(keys.min(), ids[0]) >= 0 and keys.max() <= ids[-1] <= highest_id):
        raise trace.damaged("a task has no stream or no launch")
    by_id = np.zeros(highest_id + 1, np.int16)
    by_id[np.clip(ids, 0, highest_id)] = values
    return by_id[keys]


def _columns_of_tasks_that_ran(trace: Trace) -> dict[str, Numbers]:
    names = (*_COLUMNS, "call_id", "span_id") if trace.is_imported else _COLUMNS
    columns = dict(zip(names, queries.task_columns(trace, names), strict=True))
    if trace.is_imported:
        has_no_launch = (columns.pop("call_id") == NULL) & (columns.pop("span_id") == NULL)
        columns["submit_ns"][has_no_launch] = UNKNOWN
    ran = (columns["start_ns"] != NULL) & (columns["end_ns"] != NULL)
    return columns if ran.all() else {name: column[ran] for name, column in columns.items()}


class Schedule:
    """One array for each fact about the tasks that ran, in the order of their ids. An `index` is a place in them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        columns = _columns_of_tasks_that_ran(trace)
        self.id = columns["id"]
        self.stream = columns["stream_id"]
        self.launch = columns["launch_id"]
        self.stack = columns["stack_id"]
        self.submit = columns["submit_ns"]
        self.start = columns["start_ns"]
        self.end = columns["end_ns"]
        self.cause = columns["cause_id"]
        self.status = columns["status"]
        self.kind = _look_up(trace, self.launch, *queries.launch_kinds(trace, KINDS))
        stream_ids, stream_devices = queries.stream_devices(trace)
        self.device = _look_up(trace, self.stream, stream_ids, stream_devices)
        self.collectives = queries.collective_intervals(trace)
        """The devices, starts and ends of whole collectives. An import's tasks may hold only their pieces."""
        self.collective_range = 0, LAST_ID
        """The first and last time at which a collective of this schedule can start."""
        self.lasts_until: dict[int, int] = {}
        """For a step: the time at which the next one begins on each device."""
        self._find_devices(np.unique(stream_devices))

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

    @cached_property
    def launch_lag_ns(self) -> int:
        """How long a launch takes to reach an idle device."""
        known = (self.submit != UNKNOWN) & (self.kind == KERNEL)
        return int((self.start - self.submit).min(where=known, initial=-NULL)) if known.any() else 0

    def longest(self, mask: Mask) -> int:
        """Return the id of the longest of these tasks."""
        return int(self.id[mask][np.argmax(self.end[mask] - self.start[mask])])
