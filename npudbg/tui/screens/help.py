"""Every key and command, gathered from where each is defined."""

from textual.binding import Binding
from textual.dom import DOMNode

from npudbg.debugger.commands import COMMANDS
from npudbg.tui.keys import key_names
from npudbg.tui.views.crashes import CrashesView
from npudbg.tui.views.findings import FindingsView
from npudbg.tui.views.kernel import KernelView
from npudbg.tui.views.memory import MemoryView
from npudbg.tui.views.profile import ProfileView
from npudbg.tui.views.sql import Editor, Library, SqlView
from npudbg.tui.views.streams import StreamsView
from npudbg.tui.views.tensor import TensorView
from npudbg.tui.widgets.bars import Prompt
from npudbg.tui.widgets.memory_map import MemoryMap
from npudbg.tui.widgets.pane import STATE_MARKS, Line, ListPane, line
from npudbg.tui.widgets.results import Results
from npudbg.tui.widgets.source import Source
from npudbg.tui.widgets.tensor import TensorPane
from npudbg.tui.widgets.timeline import Timeline

_OWNERS: dict[str, list[type[DOMNode]]] = {
    "Streams": [StreamsView],
    "Timeline": [Timeline],
    "Source": [Source],
    "Memory": [MemoryView, MemoryMap],
    "Crashes": [CrashesView],
    "Findings": [FindingsView],
    "Profile": [ProfileView],
    "Kernel": [KernelView],
    "Tensor": [TensorView, TensorPane],
    "SQL": [SqlView, Editor, Library, Results],
    "Any list": [ListPane],
    "Prompt": [Prompt],
}
MOUSE = "Click a task or a row to go there. In the timeline the wheel zooms, and dragging or shift with the wheel pans."


def key_groups(screen: type[DOMNode]) -> dict[str, list[tuple[str, str]]]:
    groups = {}
    for title, owners in ({"Everywhere": [screen]} | _OWNERS).items():
        bindings = [b for owner in owners for b in vars(owner)["BINDINGS"] if isinstance(b, Binding)]
        groups[title] = [(key_names(binding), binding.tooltip) for binding in bindings]
    groups["Everywhere"] += [("tab", "Focus the next pane"), ("ctrl+p", "Open the command palette")]
    return groups


def help_lines(screen: type[DOMNode], first: str) -> list[Line]:
    """The keys of the tab called `first` lead."""
    lines = []
    for title, keys in sorted(
        key_groups(screen).items(), key=lambda group: group[0].lower() not in (first, "everywhere")
    ):
        lines += [
            line(title, "strong"),
            *(Line([(f"  {n:<10}", "accent"), (f" {m}", "")]) for n, m in keys),
            Line(),
        ]
    marks = [
        span
        for name in ("ok", "running", "blocked", "queued", "failed", "dropped", "idle")
        for span in (STATE_MARKS[name], (f" {name}  ", ""))
    ]
    hues = [span for name in ("cube", "vector", "aicpu", "copy") for span in ((f" {name} ", f"{name} bar"), (" ", ""))]
    lines += [line("Marks", "strong"), Line([("  ", ""), *marks]), Line([("  ", ""), *hues])]
    lines += [
        line("  ◆ record  ··· wait  ↓ the record that ends a wait  ● breakpoint  ! finding  ■ held  ░ host waits")
    ]
    lines += [
        Line(),
        line("Mouse", "strong"),
        line(f"  {MOUSE}"),
        Line(),
        line("Commands, after :", "strong"),
    ]
    for command in COMMANDS.values():
        lines += [line(f"  {command.usage}", "accent"), line(f"      {command.meaning}")]
    return lines
