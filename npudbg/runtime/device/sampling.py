"""Samples of memory and link bandwidth, at a fixed interval. A task's bytes are spread evenly over its time."""

from collections import defaultdict

from npudbg._core.engine import Task
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.work import work_of
from npudbg.trace import records

_LINKS = {"to_device": "host to device", "to_host": "device to host"}
_MOST_PER_TASK = 100_000


class Sampler:
    def __init__(self, cluster: Cluster) -> None:
        self._recording = cluster.recording
        self._memory_kind = cluster.chip.memory.kind
        self._interval_ns = cluster.options.sample_interval_ns
        self._series_ids: dict[tuple[int, str], int] = {}
        self._open: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        """The bytes of the intervals that are not written yet, by series and by the interval's index."""
        for device in cluster.devices:
            device.bus.on_start = self._started

    def _series_id(self, device: int, name: str) -> int:
        if (device, name) not in self._series_ids:
            series_id = self._series_ids[device, name] = self._recording.next_id(records.Series)
            self._recording.write(records.Series(series_id, device, name, "bandwidth(GB/s)"))
        return self._series_ids[device, name]

    def _started(self, task: Task, end_ns: int, moved_bytes: int) -> None:
        work = work_of(task)
        step = self._interval_ns
        first = task.start_ns // step
        last = min((end_ns - 1) // step, first + _MOST_PER_TASK)
        self.write(before=first)
        for name in filter(None, (self._memory_kind, _LINKS.get(work.plan.cost.resource or ""))):
            intervals = self._open[self._series_id(work.device.number, name)]
            for index in range(first, last + 1):
                overlap_ns = min(end_ns, (index + 1) * step) - max(task.start_ns, index * step)
                intervals[index] += moved_bytes * overlap_ns / (end_ns - task.start_ns)

    def write(self, before: int = 1 << 62) -> None:
        """Write the intervals before this index. A sample holds until the next, so a quiet stretch is one zero."""
        step = self._interval_ns
        for series_id, intervals in self._open.items():
            while intervals and (index := next(iter(intervals))) < before:
                self._recording.write(records.Sample(series_id, index * step, round(intervals.pop(index) / step, 3)))
                if index + 1 not in intervals and index + 1 != before:
                    self._recording.write(records.Sample(series_id, (index + 1) * step, 0.0))
                elif index + 1 == before and not intervals:
                    intervals[before] = 0.0
