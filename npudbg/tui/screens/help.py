"""Every key and command, gathered from where each is defined."""

from textual.binding import Binding
from textual.dom import DOMNode

from npudbg.debugger.commands import COMMANDS
from npudbg.tui.keys import key_names
from npudbg.tui.views.blocks import BlocksView
from npudbg.tui.views.compare import CompareView
from npudbg.tui.views.crashes import CrashesView
from npudbg.tui.views.findings import FindingsView
from npudbg.tui.views.kernel import KernelView
from npudbg.tui.views.memory import MemoryView
from npudbg.tui.views.profile import ProfileView
from npudbg.tui.views.sql import SqlView
from npudbg.tui.views.streams import StreamsView
from npudbg.tui.views.tensor import TensorView
from npudbg.tui.views.values import ValuesView
from npudbg.tui.widgets.bars import Prompt
from npudbg.tui.widgets.flame import Flame
from npudbg.tui.widgets.heat_map import HeatMap
from npudbg.tui.widgets.lines import STATE_MARKS, Line, line
from npudbg.tui.widgets.memory_map import MemoryMap
from npudbg.tui.widgets.pane import ListPane
from npudbg.tui.widgets.result_chart import ResultChart
from npudbg.tui.widgets.results import Results
from npudbg.tui.widgets.source import Source
from npudbg.tui.widgets.sql_panes import Editor, Library
from npudbg.tui.widgets.tensor import TensorPane
from npudbg.tui.widgets.timeline import Timeline

_OWNERS: dict[str, list[type[DOMNode]]] = {
    "Streams": [StreamsView],
    "Ranks": [HeatMap],
    "Blocks": [BlocksView],
    "Timeline": [Timeline],
    "Source": [Source],
    "Memory": [MemoryView, MemoryMap],
    "Crashes": [CrashesView],
    "Findings": [FindingsView],
    "Profile": [ProfileView, Flame],
    "Compare": [CompareView],
    "Values": [ValuesView],
    "Kernel": [KernelView],
    "Tensor": [TensorView, TensorPane],
    "SQL": [SqlView, Editor, Library, Results, ResultChart],
    "Any list": [ListPane],
    "Prompt": [Prompt],
}
MOUSE = (
    "Click a task or a row to go there. In the timeline the wheel zooms, dragging pans, dragging along the ruler "
    "selects a range, and a click on ▸ or ▾ unfolds or folds a group."
)
_OTHER_MARKS = "◆ record  ··· wait  ↓ the record that ends a wait  ● breakpoint  ! finding  ■ held  ░ host waits"


def key_groups(screen: type[DOMNode]) -> dict[str, list[tuple[str, str]]]:
    """Return the keys and what they do, by the place in which they work."""
    groups = {}
    for title, owners in ({"Everywhere": [screen]} | _OWNERS).items():
        bindings = [binding for owner in owners for binding in vars(owner)["BINDINGS"] if isinstance(binding, Binding)]
        groups[title] = [(key_names(binding), binding.tooltip) for binding in bindings]
    groups["Everywhere"] += [("tab", "Focus the next pane"), ("ctrl+p", "Open the command palette")]
    return groups


def _legend() -> list[Line]:
    marks = [("  ", "")]
    for name in ("ok", "running", "blocked", "queued", "failed", "dropped", "idle"):
        marks += [STATE_MARKS[name], (f" {name}  ", "")]
    hues = [("  ", "")]
    for name in ("cube", "vector", "aicpu", "copy"):
        hues += [(f" {name} ", f"{name} bar"), (" ", "")]
    return [line("Marks", "strong"), Line(marks), Line(hues), line(f"  {_OTHER_MARKS}")]


def help_lines(screen: type[DOMNode], tab: str) -> list[Line]:
    """Return the help, starting with the keys that work everywhere and those of this tab."""
    groups = key_groups(screen)
    lines = []
    for title in sorted(groups, key=lambda title: title.lower() not in (tab, "everywhere")):
        lines.append(line(title, "strong"))
        lines += [Line([(f"  {keys:<10}", "accent"), (f" {meaning}", "")]) for keys, meaning in groups[title]]
        lines.append(Line())
    lines += [*_legend(), Line(), line("Mouse", "strong"), line(f"  {MOUSE}"), Line()]
    lines.append(line("Commands, after :", "strong"))
    for command in COMMANDS.values():
        lines += [line(f"  {command.usage}", "accent"), line(f"      {command.meaning}")]
    return lines
