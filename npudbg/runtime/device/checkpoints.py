"""Sparse checkpoints of device memory, so that a rebuild has only a few tasks to run again."""

from npudbg._core.engine import Task
from npudbg._core.memory import SparseMemory
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.trace import records
from npudbg.trace.format import CHECKPOINT_PAGE_BYTES as PAGE_BYTES
from npudbg.trace.recording import Recording

_FEWEST_TASKS = 256
_MOST_TASKS = 4096
# A checkpoint is cheap if it stores this much for each task since the last, or one byte of so many written.
_CHEAP_BYTES_PER_TASK = 2048
_REWRITES = 128


class Checkpoints:
    """Each checkpoint stores the pages written since the last. Together they use at most half of the data budget."""

    def __init__(self, recording: Recording, memories: list[SparseMemory]) -> None:
        self._recording = recording
        self._memories = memories
        self._room_bytes = recording.data_left // 2
        self._dirty: dict[int, int | None] = {}
        """For each written page, the upload or memset that covered it whole, or None if its bytes must be stored."""
        self._tasks = 0
        self._written_bytes = 0
        self._pages_to_store = 0
        self.active = recording.recorder is not None

    def note_write(self, address: int, size_bytes: int, source_task_id: int | None) -> None:
        """Note a write. A `source_task_id` says that the trace holds that task's bytes already."""
        dirty = self._dirty
        stop = address + size_bytes
        for page in range(address // PAGE_BYTES, (stop + PAGE_BYTES - 1) // PAGE_BYTES):
            was_to_store = dirty.get(page, 0) is None
            if source_task_id and address <= page * PAGE_BYTES and (page + 1) * PAGE_BYTES <= stop:
                dirty[page] = source_task_id
                if was_to_store:
                    self._pages_to_store -= 1
            elif not was_to_store:
                dirty[page] = None
                self._pages_to_store += 1
        self._written_bytes += size_bytes

    def after(self, task: Task, now_ns: int) -> None:
        """Take a checkpoint if it is small beside the work that it saves, or if one is long overdue."""
        self._tasks += 1
        if self._tasks >= _FEWEST_TASKS:
            cheap_bytes = max(self._written_bytes // _REWRITES, self._tasks * _CHEAP_BYTES_PER_TASK)
            if self._pages_to_store * PAGE_BYTES <= cheap_bytes or self._tasks >= _MOST_TASKS:
                self._take(task, now_ns)

    def _store(self, page: int) -> int | None:
        """Return the blob of the page's bytes, or None if the budget has no room for it."""
        if self._room_bytes < PAGE_BYTES:
            return None
        address = page * PAGE_BYTES
        memory = self._memories[(address - DEVICE_BASE) // DEVICE_WINDOW]
        left_before = self._recording.data_left
        blob_id = self._recording.blob(memory.view(address, PAGE_BYTES))
        self._room_bytes -= left_before - self._recording.data_left
        return blob_id

    def _take(self, task: Task, now_ns: int) -> None:
        pages = []
        for page, source_task_id in self._dirty.items():
            blob_id = self._store(page) if source_task_id is None else None
            if blob_id is None and source_task_id is None:
                self.active = False
                return
            pages.append((page, blob_id, source_task_id))
        number = self._recording.next_id(records.Checkpoint)
        for page, blob_id, source_task_id in pages:
            self._recording.write(records.CheckpointPage(page, number, blob_id, source_task_id))
        self._recording.write(records.Checkpoint(now_ns, task.id, number))
        self._dirty.clear()
        self._tasks = 0
        self._written_bytes = 0
        self._pages_to_store = 0
