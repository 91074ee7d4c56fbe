"""Sparse checkpoints of device memory, so that a rebuild has only a few tasks to run again.

Each checkpoint has a row for every page that was written since the one before. The row holds the page's bytes, or
names the upload or memset that covered it, or is a hole, which sends a rebuild further back. Together the checkpoints
use at most half of the data budget. When they or the other data run out of room, every second one is dropped, and new
ones come half as often.
"""

from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from npudbg._core.engine import Task
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.work import work_of
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.trace import records
from npudbg.trace.format import CHECKPOINT_PAGE_BYTES as PAGE_BYTES

_FEWEST_TASKS = 256
_MOST_TASKS = 4096
_MOST_TASKS_IN_TRAINING = 12_288
# A checkpoint is cheap if it stores this much for each task since the last, or one byte of so many written.
_CHEAP_BYTES_PER_TASK = 2048
_REWRITES = 128


@dataclass
class _Blob:
    id: int
    size_bytes: int
    users: int = 0


class _Row(NamedTuple):
    number: int
    digest: bytes | None
    """The hash of the page's bytes, if the row has them."""


class _Checkpoint(NamedTuple):
    record: records.Checkpoint
    rows: dict[int, _Row]
    """By page: its own rows, and those of dropped checkpoints that still hold at its moment."""


def _pages(address: int, size_bytes: int) -> range:
    return range(address // PAGE_BYTES, (address + size_bytes + PAGE_BYTES - 1) // PAGE_BYTES)


class Checkpoints:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._recording = cluster.recording
        self.active = cluster.recording.keeps_data
        self.is_wanted = False
        """Set to have a checkpoint taken after the next task."""
        self._claimable_bytes = cluster.recording.data_left // 2
        self._claimed_bytes = 0
        self._spare_bytes = 0
        """The part of the budget that has been claimed for checkpoints and is not in use."""
        self._reserved_bytes = 0
        """The part of the budget that checkpoints keep even when other data needs room."""
        self._kept: list[_Checkpoint] = []
        self._blobs: dict[bytes, _Blob] = {}
        self._dirty: dict[int, int | None] = {}
        """For each written page, the upload or memset that covered it whole, or None if its bytes must be stored."""
        self._to_store: set[tuple[int, int]] = set()
        """Writes whose pages are all known to need storing, so that their repeats change nothing."""
        self._pages_to_store = 0
        self._tasks = 0
        self._written_bytes = 0
        self._most_tasks = _MOST_TASKS
        self._sparseness = 1
        self._is_training = False
        self._least_allocated_bytes: int | None = None

    def prepare_for_training(self, reserved_bytes: int) -> None:
        """Claim some of the budget now. From here on, freed blocks are left out: they are most of a training's."""
        self._is_training = True
        self._most_tasks = _MOST_TASKS_IN_TRAINING
        self._reserved_bytes = reserved_bytes
        self._claim(reserved_bytes)

    def give_room(self) -> bool:
        """Thin the checkpoints out and return what that frees to the budget. Return whether there was anything."""
        extra_bytes = self._claimed_bytes - self._reserved_bytes
        while extra_bytes > 0 and len(self._kept) > 2 and self._spare_bytes < PAGE_BYTES:
            self._thin_out()
        given_bytes = max(min(self._spare_bytes, extra_bytes), 0)
        self._claimed_bytes -= given_bytes
        self._spare_bytes -= given_bytes
        self._recording.data_left += given_bytes
        self._claimable_bytes = 0
        return given_bytes > 0

    def note_write(self, address: int, size_bytes: int, source_task_id: int | None) -> None:
        """Note a write. A `source_task_id` says that the trace holds that task's bytes already."""
        self._written_bytes += size_bytes
        if source_task_id:
            if size_bytes >= PAGE_BYTES:
                self._to_store.clear()
        elif (address, size_bytes) in self._to_store:
            return
        else:
            self._to_store.add((address, size_bytes))
        dirty = self._dirty
        stop = address + size_bytes
        for page in _pages(address, size_bytes):
            was_to_store = dirty.get(page, 0) is None
            if source_task_id and address <= page * PAGE_BYTES and (page + 1) * PAGE_BYTES <= stop:
                dirty[page] = source_task_id
                if was_to_store:
                    self._pages_to_store -= 1
            elif not was_to_store:
                dirty[page] = None
                self._pages_to_store += 1

    def after(self, task: Task) -> None:
        """Take a checkpoint if it is small beside the work that it saves, or if one is overdue."""
        self._tasks += 1
        tasks = self._tasks // self._sparseness
        cheap_bytes = max(self._written_bytes // (_REWRITES * self._sparseness), tasks * _CHEAP_BYTES_PER_TASK)
        is_cheap = tasks >= _FEWEST_TASKS and self._pages_to_store * PAGE_BYTES <= cheap_bytes
        if self.is_wanted or is_cheap or self._is_overdue(tasks):
            self._take(task)

    def _is_overdue(self, tasks: int) -> bool:
        """In a training, wait for the point of a step at which the least memory is allocated."""
        due = self._most_tasks
        if not self._is_training or tasks < due * 3 // 4:
            return tasks >= due
        allocated_bytes = sum(device.allocated_bytes for device in self._cluster.devices)
        least_bytes = self._least_allocated_bytes
        if tasks < due or least_bytes is None:
            self._least_allocated_bytes = allocated_bytes if least_bytes is None else min(least_bytes, allocated_bytes)
            return False
        return allocated_bytes <= least_bytes or tasks >= due * 5 // 4

    def _pages_in_use(self) -> set[int]:
        """Return the pages that are allocated, or that a queued task will read."""
        pages: set[int] = set()
        for device in self._cluster.devices:
            for allocation in device.allocations.values():
                pages.update(_pages(allocation.address, allocation.size_bytes))
        queued = {work_of(task) for stream in self._cluster.streams.values() for task in stream.unfinished()}
        for operand in {operand for work in queued for operand in work.inputs}:
            if operand and operand.space == "device" and operand.address:
                pages.update(_pages(operand.address, min(operand.size_bytes, DEVICE_WINDOW)))
        return pages

    def _claim(self, size_bytes: int) -> None:
        claimed_bytes = max(min(size_bytes, self._claimable_bytes, self._recording.data_left), 0)
        self._claimable_bytes -= claimed_bytes
        self._recording.data_left -= claimed_bytes
        self._claimed_bytes += claimed_bytes
        self._spare_bytes += claimed_bytes

    def _has_room_for_a_page(self) -> bool:
        self._claim(PAGE_BYTES - self._spare_bytes)
        while self._spare_bytes < PAGE_BYTES and len(self._kept) > 1:
            self._thin_out()
        return self._spare_bytes >= PAGE_BYTES

    def _thin_out(self) -> None:
        """Drop every second checkpoint before the newest. The one just before that goes only if it is alone."""
        if not self.is_wanted:
            self._sparseness *= 2
        for index in range(max(len(self._kept) - 3, 0), -1, -2):
            dropped = self._kept.pop(index)
            following = self._kept[index].rows
            self._recording.delete(records.Checkpoint, dropped.record[:2])
            for page, row in dropped.rows.items():
                if page in following:
                    self._drop_row(page, row)
                else:
                    following[page] = row

    def _drop_row(self, page: int, row: _Row) -> None:
        self._recording.delete(records.CheckpointPage, (page, row.number))
        if row.digest is None:
            return
        blob = self._blobs[row.digest]
        blob.users -= 1
        if not blob.users:
            del self._blobs[row.digest]
            self._recording.delete(records.Blob, (blob.id,))
            self._spare_bytes += blob.size_bytes

    def _store(self, page: int) -> bytes | None:
        """Store the page's bytes and return their hash, or None if the budget has no room for them."""
        address = page * PAGE_BYTES
        data = self._cluster.devices[(address - DEVICE_BASE) // DEVICE_WINDOW].memory.view(address, PAGE_BYTES)
        digest = xxhash.xxh3_128_digest(data)
        if digest not in self._blobs:
            if not self._has_room_for_a_page():
                return None
            blob = self._blobs[digest] = _Blob(*self._recording.own_blob(data))
            self._spare_bytes -= blob.size_bytes
        self._blobs[digest].users += 1
        return digest

    def _take(self, task: Task) -> None:
        number = self._recording.next_id(records.Checkpoint)
        record = records.Checkpoint(self._cluster.engine.now_ns, task.id, number)
        rows = dict.fromkeys(self._dirty, _Row(number, None))
        self._kept.append(_Checkpoint(record, rows))
        in_use = self._pages_in_use() if self._is_training else self._dirty.keys()
        left_out: dict[int, int | None] = {}
        for page, source_task_id in self._dirty.items():
            digest = None
            if source_task_id is None and page in in_use:
                digest = None if left_out else self._store(page)
                if digest is None:
                    left_out[page] = None
            rows[page] = _Row(number, digest)
            blob_id = self._blobs[digest].id if digest else None
            self._recording.write(records.CheckpointPage(page, number, blob_id, source_task_id))
        self._recording.write(record)
        if left_out:
            self._sparseness *= 2
        self._dirty = left_out
        self._to_store.clear()
        self._pages_to_store = len(left_out)
        self._tasks = 0
        self._written_bytes = 0
        self._least_allocated_bytes = None
        self.is_wanted = False
