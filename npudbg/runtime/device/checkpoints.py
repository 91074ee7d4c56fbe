"""Sparse checkpoints of device memory, so that a rebuild has only a few tasks to run again."""

from npudbg._core.engine import Task
from npudbg._core.memory import SparseMemory
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.trace.format import CHECKPOINT_PAGE_BYTES
from npudbg.trace.recording import Recording

_FEWEST_TASKS, _MOST_TASKS = 256, 4096
_CHEAP_BYTES_PER_TASK = 2048
_REWRITES = 128


class Checkpoints:
    """Each stores the pages written since the last. They use at most half of the data budget."""

    def __init__(self, recording: Recording, memories: list[SparseMemory]) -> None:
        self._recording = recording
        self._memories = memories
        self._room = recording.data_left // 2
        self._dirty: dict[int, int | None] = {}
        """For each page, the upload or memset that covered it whole, if that was its last write."""
        self._tasks = self._written_bytes = self._pages_to_store = 0
        self.active = recording.recorder is not None

    def note_write(self, address: int, size_bytes: int, source_task_id: int | None) -> None:
        dirty, stop = self._dirty, address + size_bytes
        for page in range(
            address // CHECKPOINT_PAGE_BYTES, (stop + CHECKPOINT_PAGE_BYTES - 1) // CHECKPOINT_PAGE_BYTES
        ):
            whole = (
                source_task_id
                and address <= page * CHECKPOINT_PAGE_BYTES
                and (page + 1) * CHECKPOINT_PAGE_BYTES <= stop
            )
            self._pages_to_store += (not whole) - (dirty.get(page, 0) is None)
            dirty[page] = source_task_id if whole else None
        self._written_bytes += size_bytes

    def after(self, task: Task, now_ns: int) -> None:
        """Take one when it is small beside the work that it saves, or when it is long overdue."""
        self._tasks += 1
        if self._tasks >= _FEWEST_TASKS:
            cheap = max(self._written_bytes // _REWRITES, self._tasks * _CHEAP_BYTES_PER_TASK)
            if self._pages_to_store * CHECKPOINT_PAGE_BYTES <= cheap or self._tasks >= _MOST_TASKS:
                self._take(task, now_ns)

    def _take(self, task: Task, now_ns: int) -> None:
        recording, rows = self._recording, []
        for page, source in self._dirty.items():
            blob_id = None
            if source is None:
                number, offset = divmod(page * CHECKPOINT_PAGE_BYTES - DEVICE_BASE, DEVICE_WINDOW)
                before = recording.data_left
                if self._room >= CHECKPOINT_PAGE_BYTES:
                    blob_id = recording.blob(
                        memoryview(self._memories[number])[offset : offset + CHECKPOINT_PAGE_BYTES]
                    )
                self._room -= before - recording.data_left
                if blob_id is None:
                    self.active = False
                    return
            rows.append((page, blob_id, source))
        number = recording.new_id("_checkpoint")
        for page, blob_id, source in rows:
            recording.row("_page", page, number, blob_id, source)
        recording.row("_checkpoint", now_ns, task.id, number)
        self._dirty.clear()
        self._tasks = self._written_bytes = self._pages_to_store = 0
