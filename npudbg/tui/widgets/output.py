"""What a live program has printed."""

from __future__ import annotations

import codecs
import re
from collections import deque
from typing import TYPE_CHECKING

from npudbg.tui.widgets.lines import line
from npudbg.tui.widgets.pane import TextPane

if TYPE_CHECKING:
    from npudbg.runner.live import LiveRun

_MOST_LINES = 2000
_LONGEST_LINE = 2000
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")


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
        shown = [_COLOURS.sub("", text).rstrip("\r").rpartition("\r")[2].expandtabs() for text in self._printed]
        self.set_lines([line(text) for text in (shown if shown[-1] else shown[:-1])])
        self.set_titles("Output", f"{self._dropped:,} earlier lines dropped" if self._dropped else "")
        self.on_resize()

    def moved(self) -> None:
        self._follows = self.index >= self.count - 1

    def on_resize(self) -> None:
        super().on_resize()
        if self._follows:
            self.highlight(self.count - 1)
