"""Stacks, and the source files that they pass through."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from npudbg.trace.reader.file import TraceFile
from npudbg.trace.rows import LAST_ID, Frame, Moment, Task, site_text, telling_depth


class StackLookups(TraceFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.stack = lru_cache(5_000)(self._stack)
        self.is_helper = lru_cache(5_000)(self._is_helper)
        self.source = lru_cache(64)(self._source)

    def _stack(self, stack_id: int | None) -> tuple[Frame, ...]:
        sql = "SELECT file, line, function FROM _frame WHERE stack_id = ? ORDER BY depth"
        return tuple(self.all(Frame, sql, stack_id))

    def stack_json(self, stack_id: int | None) -> list[dict[str, Any]]:
        return [frame.as_json() for frame in self.stack(stack_id)]

    def stack_at(self, moment: Moment, task: Task | None) -> int | None:
        """Return the id of the stack of an allocation that failed at the moment, or else of the task's stack."""
        if moment.task_id == LAST_ID:
            sql = "SELECT stack_id FROM _memory_event WHERE action = 4 AND time_ns = ?"
            if stack_id := self.value(sql, moment.time_ns):
                return int(stack_id)
        return task.stack_id if task else None

    def _is_helper(self, frame: Frame) -> bool:
        """Return whether several different lines call into this one."""
        sql = """SELECT count(DISTINCT caller.line || caller.file) FROM _frame f INDEXED BY _frame_by_line
                 JOIN _frame caller ON caller.stack_id = f.stack_id AND caller.depth = f.depth + 1
                 WHERE f.line = ? AND f.file = ?"""
        return bool(self.value(sql, frame.line, frame.file) > 1)

    def telling_depth(self, stack_id: int | None) -> int:
        """Return the depth of the frame that best tells the user where something happened."""
        return telling_depth(self.stack(stack_id), self.is_helper)

    def telling_frame(self, stack_id: int | None) -> Frame | None:
        """Return the frame at `telling_depth`, or None if the stack is empty."""
        frames = self.stack(stack_id)
        return frames[self.telling_depth(stack_id)] if frames else None

    def site(self, stack_id: int | None) -> str:
        """Return `main.py:40`, or `main.py:40 via kit.py:12` when the call went through a helper."""
        frames = self.stack(stack_id)
        depth = self.telling_depth(stack_id)
        return site_text(frames, depth, with_caller=False) + (f" via {frames[0].site}" if depth else "")

    def _source(self, file: str) -> str | None:
        blob_id = self.value("SELECT blob_id FROM _source WHERE file = ?", file)
        return None if blob_id is None else self.blob(blob_id).decode("utf-8", "replace")

    def code(self, frame: Frame) -> str | None:
        """Return the text of a frame's line, or None if it is blank or was not recorded."""
        lines = (self.source(frame.file) or "").split("\n", frame.line)
        if not 0 < frame.line <= len(lines):
            return None
        return lines[frame.line - 1].strip() or None
