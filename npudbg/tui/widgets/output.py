"""What a live program has printed, and what one process of a job had printed by the cursor's time."""

from __future__ import annotations

import codecs
import re
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from npudbg.trace.queries.output import printed_until
from npudbg.trace.rows import LAST_ID
from npudbg.tui.session import Scene
from npudbg.tui.widgets.lines import Line, line
from npudbg.tui.widgets.pane import TextPane

if TYPE_CHECKING:
    from npudbg.runner.live import LiveRun

_MOST_LINES = 2000
_MOST_PIECES = 200
_LONGEST_LINE = 2000
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")


def _as_shown(printed: Iterable[str]) -> list[Line]:
    """Return lines as a terminal would leave them, without their colours."""
    shown = [_COLOURS.sub("", text).rstrip("\r").rpartition("\r")[2].expandtabs() for text in printed]
    return [line(text) for text in (shown if shown[-1] else shown[:-1])]


class ProcessOutput(TextPane):
    def __init__(self) -> None:
        super().__init__("Output")

    def show(self, scene: Scene, stream_id: int | None) -> None:
        """Show the process that the stream belongs to. After its last task, all of its output shows, and its end."""
        trace = scene.trace
        process = trace.process(trace.stream(stream_id).process_id if stream_id else max(trace.processes))
        own = [one.id for one in trace.streams.values() if one.process_id == process.id]
        is_past_last = not scene.state and not any(trace.first_from(scene.moment, True, stream_id=one) for one in own)
        pieces = printed_until(trace, process.id, LAST_ID if is_past_last else scene.moment.time_ns, _MOST_PIECES)
        printed = "".join(piece.text for piece in pieces).replace("\r\n", "\n").split("\n")[-_MOST_LINES:]
        lines = _as_shown(text[-_LONGEST_LINE:] for text in printed)
        if process.start_ns is None:
            lines = [line("What the first process prints goes straight to the terminal.", "muted")]
        if is_past_last and process.ending:
            lines.append(line(f"It {process.ending}.", "muted" if process.exit_code == 0 else "fail"))
        self.set_titles(f"Output of {process.title}")
        self.set_lines(lines or [line("It has printed nothing so far.", "muted")])
        self.highlight(self.count - 1)

    def on_resize(self) -> None:
        super().on_resize()
        self.highlight(self.count - 1)


class Output(TextPane):
    def __init__(self, live: LiveRun) -> None:
        super().__init__("Output")
        self._live = live
        self._offset = 0
        self._dropped = 0
        self._follows = True
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._printed: deque[str] = deque([""], _MOST_LINES)
        self.set_lines([line("The program has printed nothing yet.", "muted")])

    def catch_up(self) -> None:
        data = self._live.output_since(self._offset)
        if not data:
            return
        self._offset += len(data)
        new = (self._printed.pop() + self._decoder.decode(data)).replace("\r\n", "\n").split("\n")
        self._dropped += max(len(self._printed) + len(new) - _MOST_LINES, 0)
        self._printed.extend(text[-_LONGEST_LINE:] for text in new)
        self.set_lines(_as_shown(self._printed))
        self.set_titles("Output", f"{self._dropped:,} earlier lines dropped" if self._dropped else "")
        self.on_resize()

    def moved(self) -> None:
        self._follows = self.index >= self.count - 1

    def on_resize(self) -> None:
        super().on_resize()
        if self._follows:
            self.highlight(self.count - 1)
