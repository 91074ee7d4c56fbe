"""Samples of memory and link bandwidth, at a fixed interval. A task's bytes are spread evenly over its time."""

from collections import defaultdict

from npudbg._core.engine import Task
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.work import work_of

_LINKS = {"to_device": "host to device", "to_host": "device to host"}
_MOST_PER_TASK = 100_000


class Sampler:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._interval_ns = machine, machine.options.sample_interval_ns
        self._series: dict[tuple[int, str], int] = {}
        self._open: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        """Bytes by series and interval."""
        for device in machine.devices:
            device.bus.on_start = self._started

    def _started(self, task: Task, end_ns: int, moved_bytes: int) -> None:
        work, step = work_of(task), self._interval_ns
        first, last = task.start_ns // step, min((end_ns - 1) // step, task.start_ns // step + _MOST_PER_TASK)
        self.write(before=first)
        for name in filter(None, (self._machine.chip.memory.kind, _LINKS.get(work.plan.cost.resource or ""))):
            key = work.device.number, name
            if key not in self._series:
                self._series[key] = self._machine.recording.add("_series", *key, "bandwidth(GB/s)")
            intervals = self._open[self._series[key]]
            for index in range(first, last + 1):
                overlap_ns = min(end_ns, (index + 1) * step) - max(task.start_ns, index * step)
                intervals[index] += moved_bytes * overlap_ns / (end_ns - task.start_ns)

    def write(self, before: int = 1 << 62) -> None:
        """A sample holds until the next, so a quiet stretch is one sample of zero."""
        step, row = self._interval_ns, self._machine.recording.row
        for series, intervals in self._open.items():
            while intervals and (index := next(iter(intervals))) < before:
                row("_sample", series, index * step, round(intervals.pop(index) / step, 3))
                if index + 1 not in intervals and index + 1 != before:
                    row("_sample", series, (index + 1) * step, 0.0)
                elif index + 1 == before and not intervals:
                    intervals[before] = 0.0
