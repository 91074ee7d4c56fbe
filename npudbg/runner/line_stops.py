"""Breakpoints on lines of plain Python, in the child of a debugged run.

A breakpoint on a line that launches a task stops after that task, as it does in a recording. So a line counts as plain
only if it launches nothing. Where the names that it uses show that in advance, the program stops before the line.
Otherwise the line runs, and the program stops after it if no task has come of it.
"""

import builtins
import dis
import os
import sys
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from npudbg.runner.native_stops import NativeStops
from npudbg.runner.orders import LinePause
from npudbg.runner.variables import SCALARS, variables_of
from npudbg.trace.recording import is_own_frame
from npudbg.trace.rows import is_native_source

_PLAIN_MODULES = ("numpy", "math", "time", "json", "random", "os")
_BUILTINS_THAT_RUN_CODE = ("exec", "eval", "next", "__build_class__", "super", "globals", "locals", "vars")
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_OPCODES_THAT_RUN_CODE = ("MAKE_FUNCTION", "IMPORT_NAME", "LOAD_BUILD_CLASS", "FOR_ITER", "WITH_EXCEPT_START")
_PARTS_OF_A_LINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")
"""Frames that would stop on their statement's line once more, or once for every item."""
_MOST_ITEMS_CHECKED = 100
_TILE_FOLDER = os.path.join("npudbg", "kernels", "tile", "")


class LineFacts(NamedTuple):
    names: frozenset[str]
    """The variables that a line reads."""
    last_line: int
    """The line on which the calls that begin on it end."""
    runs_other_code: bool


@lru_cache(256)
def _facts_of(code: CodeType, line: int) -> LineFacts:
    instructions = [one for one in dis.get_instructions(code) if one.positions and one.positions.lineno == line]
    names: set[str] = set()
    last_line = line
    for one in instructions:
        if one.opname.startswith(_LOADS):
            names.update(one.argval if isinstance(one.argval, tuple) else [one.argval])
        if one.opname.startswith("CALL") and one.positions:
            last_line = max(last_line, one.positions.end_lineno or line)
    calls = any(one.opname.startswith("CALL") for one in instructions)
    # A call that reads no name on this line has its function from another line, or from a `with`.
    is_opaque = last_line > line or (calls and not names)
    return LineFacts(
        frozenset(names), last_line, is_opaque or any(one.opname in _OPCODES_THAT_RUN_CODE for one in instructions)
    )


def _is_plain(value: Any, depth: int = 3) -> bool:
    """Say whether nothing that can be done with a value reaches the device."""
    kind = type(value)
    if kind in SCALARS or kind is np.ndarray or issubclass(kind, np.generic):
        return True
    if kind is ModuleType:
        return bool(value.__name__ in _PLAIN_MODULES)
    if kind in (list, tuple, set, dict) and depth:
        items = islice(value.values() if kind is dict else value, _MOST_ITEMS_CHECKED)
        return all(_is_plain(item, depth - 1) for item in items)
    return False


def _cannot_launch(frame: FrameType, facts: LineFacts) -> bool:
    variables = frame.f_globals | dict(frame.f_locals)
    for name in facts.names:
        is_plain_builtin = hasattr(builtins, name) and name not in _BUILTINS_THAT_RUN_CODE
        if not (_is_plain(variables[name]) if name in variables else is_plain_builtin):
            return False
    return not facts.runs_other_code


def _frames_from(frame: FrameType | None) -> Iterable[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_traced_as_kernel(frame: FrameType) -> bool:
    """Say whether a frame is a tile kernel's. Its breakpoints stop at instructions, and not while Python lists them."""
    return any(_TILE_FOLDER in outer.f_code.co_filename for outer in _frames_from(frame))


def _pause_at(frame: FrameType, line: int, has_run: bool) -> LinePause:
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name)]
    for outer in _frames_from(frame.f_back):
        if not is_own_frame(outer.f_code.co_filename):
            frames.append((outer.f_code.co_filename, outer.f_lineno, outer.f_code.co_name))
    return LinePause(frames, variables_of(frame), has_run)


class Running(NamedTuple):
    """A line with a breakpoint that has begun to run."""

    lines: range
    tasks_before: int


class LineStops:
    """Traces the program's lines, but only while there are breakpoints, and only in the files that have them."""

    def __init__(self, task_count: Callable[[], int], pause: Callable[[LinePause], object]) -> None:
        self._task_count = task_count
        self._pause = pause
        self._wanted: list[tuple[str, int]] = []
        self._lines_by_file: dict[str, set[int]] = {}
        self._running: dict[FrameType, Running] = {}
        self._native = NativeStops(task_count, pause)

    def watch(self, wanted: list[tuple[str, int]]) -> None:
        self._native.watch(wanted)
        wanted = [(ending, line) for ending, line in wanted if not is_native_source(ending)]
        if wanted != self._wanted:
            self._wanted = wanted
            self._lines_by_file = {}
            self._running = {
                frame: one for frame, one in self._running.items() if one.lines[0] in self._lines_in(frame)
            }
            threading.settrace(self._on_call if wanted else None)
        self.follow_this_thread()

    def follow_this_thread(self) -> None:
        """Start or stop tracing the calling thread. Python 3.11 cannot do that for another."""
        if not self._wanted:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            return
        sys.settrace(self._on_call)
        for frame in _frames_from(sys._getframe()):
            if self._lines_in(frame):
                frame.f_trace = self._on_event

    def _lines_in(self, frame: FrameType) -> set[int]:
        file = frame.f_code.co_filename
        if file not in self._lines_by_file:
            self._lines_by_file[file] = {line for ending, line in self._wanted if f"/{file}".endswith(ending)}
        return self._lines_by_file[file]

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._lines_in(frame) or frame.f_code.co_name in _PARTS_OF_A_LINE or _is_traced_as_kernel(frame):
            return None
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        line = frame.f_lineno
        running = self._running.get(frame)
        if running and (event == "return" or (event == "line" and line not in running.lines)):
            del self._running[frame]
            if self._task_count() == running.tasks_before:
                self._pause(_pause_at(frame, running.lines[0], has_run=True))
        if event == "line" and frame not in self._running and line in self._lines_in(frame):
            facts = _facts_of(frame.f_code, line)
            if _cannot_launch(frame, facts):
                self._pause(_pause_at(frame, line, has_run=False))
            else:
                self._running[frame] = Running(range(line, facts.last_line + 1), self._task_count())
        return self._on_event
