"""The start screen: demos, and the traces in this folder."""

import asyncio
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Static

from npudbg.debugger.language import Debugger
from npudbg.demos import DEMOS
from npudbg.errors import NpudbgError
from npudbg.runner.demo import record_demo
from npudbg.text import counted, plain_lines, size
from npudbg.trace.reader import Trace, TraceOutline
from npudbg.tui.keys import key
from npudbg.tui.screens.dialogs import Dialog
from npudbg.tui.screens.help import help_lines
from npudbg.tui.screens.trace import TraceScreen
from npudbg.tui.widgets.bars import KeyBar
from npudbg.tui.widgets.lines import Line, dotted, line
from npudbg.tui.widgets.pane import TextPane

_MOST_FILES = 200
_INTRO = """[b $accent]npudbg[/]  Step through Ascend NPU programs, forwards and backwards.
[$text-muted]Record your own with[/] npudbg run PROG.py[$text-muted], or go live with[/] npudbg debug PROG.py"""


@dataclass
class Open(Message):
    path: Path | None = None
    demo: str | None = None


class Choices(TextPane):
    BINDINGS: ClassVar[list[BindingType]] = [key("enter", "follow", "Open it", "open")]
    follows_clicks = True


def _trace_line(path: Path, name_width: int) -> Line:
    with TraceOutline(path) as trace:
        faults = trace.error_count()
        facts = dotted(trace.meta.get("chip"), trace.meta.get("source"), counted(trace.extent[0], "task"))
    name = set_cell_size(path.name, max(name_width, cell_len(path.name)))
    spans = [(f"{name} ", "strong"), (facts, "muted")]
    if faults:
        spans.append((f" · {counted(faults, 'fault')}", "fail"))
    return Line(spans, [(f" {size(path.stat().st_size)}", "muted")], Open(path))


def _trace_lines(folder: Path) -> list[Line]:
    """Return a line for each trace in the folder, newest first."""
    files = [path for path in folder.glob("*") if path.suffix in (".db", ".sqlite", ".npudbg") and path.is_file()]
    name_width = min(max((cell_len(path.name) for path in files), default=0), 32)
    lines = []
    for path in sorted(files, key=lambda path: (-path.stat().st_mtime, path.name))[:_MOST_FILES]:
        with suppress(NpudbgError):
            lines.append(_trace_line(path, name_width))
    return lines


class StartScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("tab", "app.focus_next", "Switch between traces and demos", "traces, demos"),
        key("question_mark", "help", "Show the keys and commands", "help"),
        key("q", "app.quit", "Quit", "quit"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.traces = Choices("Traces in this folder", "traces")
        self.demos = Choices("Demos", "demos", wrap=False)
        self.note = Static(id="status")
        self._folder = tempfile.TemporaryDirectory(prefix="npudbg-", ignore_cleanup_errors=True)
        self._opening = False

    def compose(self) -> ComposeResult:
        yield Static(_INTRO, id="intro")
        yield self.traces
        yield self.demos
        yield self.note
        yield KeyBar()

    def on_mount(self) -> None:
        found = _trace_lines(Path())
        self.traces.set_lines(found or [line("None yet. Pick a demo below, or record a program.", "muted")])
        self.traces.styles.max_height = max(len(found), 1) + 2
        demos = [
            Line([(f"{demo.name:<24}", "strong"), (demo.summary, "muted")], target=Open(demo=demo.name))
            for demo in DEMOS.values()
        ]
        self.demos.set_lines(demos)
        (self.traces if found else self.demos).focus()

    def on_unmount(self) -> None:
        self._folder.cleanup()

    def on_open(self, message: Open) -> None:
        if not self._opening:
            self._opening = True
            self.run_worker(self._open(message))

    async def _open(self, message: Open) -> None:
        status = ""
        try:
            path = message.path
            if path is None:
                self.note.update(f"Recording {message.demo}…")
                path, _ = await asyncio.to_thread(record_demo, message.demo or "", Path(self._folder.name))
            self.app.push_screen(TraceScreen(Debugger(Trace(path), interactive=True), can_leave=True))
        except NpudbgError as error:
            status = str(error)
        self.note.update(Content(plain_lines(status)))
        self._opening = False

    def action_help(self) -> None:
        self.app.push_screen(Dialog("Help", help_lines(TraceScreen, "")))
