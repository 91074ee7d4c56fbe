"""The lines at the top and the bottom of the screen."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.strip import Strip
from textual.suggester import Suggester
from textual.widgets import Input

from npudbg.text import plain
from npudbg.tui.history import History
from npudbg.tui.keys import key, key_names
from npudbg.tui.messages import Tell
from npudbg.tui.session import Scene
from npudbg.tui.widgets.lines import Line, Span, cut, width_of
from npudbg.tui.widgets.pane import Pane

TABS = {"streams": "1", "memory": "2", "crashes": "3", "findings": "4", "profile": "5", "sql": "6"}
TABS |= {"topology": "7", "compare": "8", "ranks": "9"}
"""Each numbered tab, with its key."""
_SHORT_NAMES = {"memory": "Mem", "crashes": "Crash", "findings": "Find", "profile": "Prof", "topology": "Topo"}
_SHORT_NAMES |= {"compare": "Cmp", "ranks": "Rank"}
_WIDTH_FOR_LONG_NAMES = 110
_LAST_LABELS = ("command", "back", "help", "quit")
_MOST_COMPLETIONS_SHOWN = 40


class Bar(Pane, can_focus=False):
    """One line with items that can be clicked."""

    def __init__(self) -> None:
        super().__init__()
        self._items: list[tuple[range, str]] = []

    def lay_out(self, items: dict[str, list[Span]], start: int) -> list[Span]:
        """Set named items side by side from a column on, and remember where each stands."""
        self._items = []
        for name, spans in items.items():
            self._items.append((range(start, start + width_of(spans)), name))
            start += width_of(spans)
        return [span for spans in items.values() for span in spans]

    def item_at(self, column: int) -> str | None:
        return next((name for columns, name in self._items if column in columns), None)


class Title(NamedTuple):
    file: str = ""
    chip: str = ""
    notes: tuple[Span, ...] = ()
    tabs: tuple[tuple[str, int], ...] = ()
    """Each tab's name, and the count on its badge."""
    current: str = ""


class TitleBar(Bar):
    @dataclass
    class Picked(Message):
        name: str

    def __init__(self) -> None:
        super().__init__()
        self._title = Title()

    def show(self, scene: Scene, current: str, has_comparison: bool, is_busy: bool) -> None:
        trace = scene.trace
        notes = [(f" · {trace.meta.get('source')}", "muted")]
        if "modelled" in trace.meta:
            notes.append((" · peers modelled", "muted"))
        if scene.state:
            notes.append((f" · {scene.state}", "ok strong" if scene.state == "running" else "warn"))
        elif trace.meta.get("status") != "complete":
            notes.append((" · interrupted", "warn"))
        if is_busy:
            notes.append((" · working, esc stops", "warn"))
        if scene.filter_text:
            notes.append((f" · /{scene.filter_text}", "accent"))
        has_ranks = len(trace.devices) > 1 or trace.is_folded or "cluster_" in trace.meta.get("imported", "")
        is_listed = {"topology": has_ranks, "compare": has_comparison, "ranks": has_ranks}
        names = [name for name in TABS if is_listed.get(name, True) or name == current]
        badges = {"crashes": trace.error_count(), "findings": len(scene.findings)}
        tabs = tuple((name, badges.get(name, 0)) for name in dict.fromkeys([*names, current]))
        title = Title(trace.name_shown, trace.meta.get("chip", "").replace("unknown", ""), tuple(notes), tabs, current)
        if title != self._title:
            self._title = title
            self.refresh()

    def on_click(self, event: events.Click) -> None:
        if name := self.item_at(event.x):
            self.post_message(self.Picked(name))

    def _tab(self, name: str, count: int) -> list[Span]:
        number = f" {TABS[name]} " if name in TABS else " "
        text = {"sql": "SQL", "blocks": "Kernel"}.get(name, name.title())
        badge = f"•{count}" if count else ""
        if name == self._title.current:
            return [(f"{number}{text}{badge} ", "accent bar strong")]
        if self.width < _WIDTH_FOR_LONG_NAMES:
            return [(number, "muted"), (_SHORT_NAMES.get(name, text), ""), (badge, "fail")]
        return [(number, "muted"), (text, ""), (f"{badge} ", "fail")]

    def render_line(self, y: int) -> Strip:
        title = self._title
        tabs = {name: self._tab(name, count) for name, count in title.tabs}
        room = self.width - sum(map(width_of, tabs.values()))
        free = room - width_of(title.notes) - 2
        left: list[Span] = [(" ", ""), (cut(plain(title.file), max(free, 8)), "strong")]
        spare = free - cell_len(plain(title.file + title.chip))
        if title.chip and spare >= 2:
            left.append((f"  {title.chip}", "muted"))
        if spare >= 10:
            left.insert(0, (" npudbg ", "accent strong"))
        return self.draw(Line([*left, *title.notes], self.lay_out(tabs, room)))


class KeyBar(Bar):
    """The keys that work now. When they do not all fit, those in the middle go first."""

    _leading: tuple[str, ...] = ()
    _hidden: tuple[str, ...] = ()

    def show(self, leading: tuple[str, ...], hidden: tuple[str, ...]) -> None:
        """Choose by their labels the keys that come first, and those of the screen that are no use on this tab."""
        self._leading = leading
        self._hidden = hidden
        self.refresh()

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def on_click(self, event: events.Click) -> None:
        if pressed := self.item_at(event.x):
            self.app.simulate_key(pressed)

    def render_line(self, y: int) -> Strip:
        bindings: dict[str, Binding] = {}
        for node, binding, enabled, _ in self.screen.active_bindings.values():
            is_hidden = node is self.screen and binding.description in self._hidden
            if binding.show and enabled and not is_hidden:
                bindings.setdefault(binding.description, binding)

        def item(label: str) -> list[Span]:
            binding = bindings[label]
            return [(f" {binding.key_display or key_names(binding)}", "accent strong"), (f" {label} ", "")]

        last = [label for label in _LAST_LABELS if label in bindings]
        first = [label for label in dict.fromkeys([*self._leading, *bindings]) if label in bindings.keys() - last]
        while first and sum(width_of(item(label)) for label in first + last) > self.width:
            first.pop()
        return self.draw(Line(self.lay_out({bindings[label].key: item(label) for label in first + last}, 0)))


class Prompt(Input):
    """The `:` line, with completion and history."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("tab", "complete", "Complete the command", "complete"),
        key("up", "recall(1)", "Recall an earlier command", "history", "↑↓"),
        key("down", "recall(-1)", "Recall a later command"),
        key("escape", "close", "Close the prompt", "back"),
    ]

    class Closed(Message):
        pass

    def __init__(self) -> None:
        super().__init__(suggester=_FirstCompletion(self), select_on_focus=False, compact=True)
        self.complete: Callable[[str], list[str]] = lambda _: []
        self.history = History("command")
        self._recalled = -1

    def open(self, text: str, complete: Callable[[str], list[str]]) -> None:
        self.complete = complete
        self._recalled = -1
        self._set(text)

    def _set(self, text: str) -> None:
        self.value = text
        self.cursor_position = len(text)

    def action_complete(self) -> None:
        options = self.complete(self.value)
        shared = os.path.commonprefix(options)  # noqa: RUF071 - these are no paths
        if len(shared) > len(self.value):
            self._set(shared)
        if len(options) > 1:
            self.post_message(
                Tell("   ".join(option.split(" ", 1)[-1] for option in options[:_MOST_COMPLETIONS_SHOWN]))
            )

    def action_recall(self, back: int) -> None:
        self._recalled = min(max(self._recalled + back, -1), len(self.history.entries) - 1)
        self._set(self.history.entries[self._recalled] if self._recalled >= 0 else "")

    def action_close(self) -> None:
        self.post_message(self.Closed())


class _FirstCompletion(Suggester):
    def __init__(self, prompt: Prompt) -> None:
        super().__init__(use_cache=False, case_sensitive=True)
        self._prompt = prompt

    async def get_suggestion(self, value: str) -> str | None:
        return next((plain(option) for option in self._prompt.complete(value) if option.startswith(value)), None)
