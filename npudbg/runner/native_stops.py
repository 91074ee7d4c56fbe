"""Breakpoints on lines of C and C++ that call the runtime but launch no task. The program stops after the call."""

from collections.abc import Callable

from npudbg._core import native
from npudbg.runner.orders import LinePause
from npudbg.trace.recording import FrameRow, is_own_frame
from npudbg.trace.rows import is_native_source


class NativeStops:
    def __init__(self, task_count: Callable[[], int], pause: Callable[[LinePause], object]) -> None:
        self._task_count = task_count
        self._pause = pause
        self._wanted: list[tuple[str, int]] = []
        self._tasks_before = 0
        self._frames_before: list[FrameRow] = []

    def watch(self, wanted: list[tuple[str, int]]) -> None:
        if not self._wanted:
            self._tasks_before = self._task_count()
        self._wanted = [(ending, line) for ending, line in wanted if is_native_source(ending)]
        native.watch_calls(self._after_call if self._wanted else None)

    def _after_call(self, frames: list[FrameRow]) -> None:
        frames = [frame for frame in frames if not is_own_frame(frame[0])]
        has_launched = self._task_count() != self._tasks_before
        earlier = self._frames_before
        self._tasks_before = self._task_count()
        self._frames_before = frames
        for depth, (file, line, _) in enumerate(frames):
            if any(line == number and f"/{file}".endswith(ending) for ending, number in self._wanted):
                # A line that calls a function of the program stops once, however many calls that function makes.
                is_same_visit = frames != earlier and earlier[depth - len(frames) :] == frames[depth:]
                if not (has_launched or (depth and is_same_visit)):
                    self._pause(LinePause(frames[depth:], [], True))
                return
