"""The lines at the top and the bottom of the screen."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from rich.cells import cell_len
from textual import events
from textual.binding import BindingType
from textual.message import Message
from textual.strip import Strip
from textual.suggester import Suggester
from textual.widgets import Input

from npudbg.text import plain
from npudbg.tui.history import History
from npudbg.tui.keys import key, key_names
from npudbg.tui.messages import Tell
from npudbg.tui.widgets.pane import Line, Pane, Span, cut

_ROOMY = 110
_SHORT_NAMES = {"Memory": "Mem", "Crashes": "Crash", "Findings": "Find", "Profile": "Prof", "Topology": "Topo"}


class Bar(Pane, can_focus=False):
    """One line, whose right part can be clicked."""

    _actions: list[tuple[int, int, str]]

    def __init__(self) -> None:
        super().__init__()
        self._actions = []

    def lay_out(self, items: list[tuple[list[Span], str]], start: int) -> list[Span]:
        self._actions, spans = [], []
        for parts, action in items:
            width = sum(cell_len(text) for text, _ in parts)
            self._actions.append((start, start + width, action))
            spans += parts
            start += width
        return spans

    def on_click(self, event: events.Click) -> None:
        for start, stop, pressed in self._actions:
            if start <= event.x < stop:
                self.app.simulate_key(pressed)


class TitleBar(Bar):
    @dataclass
    class Picked(Message):
        name: str

    def __init__(self) -> None:
        super().__init__()
        self._facts: tuple[str, str, list[Span], list[tuple[str, str, str, bool]]] = "", "", [], []

    def show(self, file: str, chip: str, notes: list[Span], tabs: list[tuple[str, str, str, bool]]) -> None:
        """A tab is its key, its name, a badge, and whether it is the current one."""
        if self._facts != (file, chip, notes, tabs):
            self._facts = file, chip, notes, tabs
            self.refresh()

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()
        for start, stop, name in self._actions:
            if start <= event.x < stop:
                self.post_message(self.Picked(name))

    def render_line(self, y: int) -> Strip:
        file, chip, notes, tabs = self._facts
        items: list[tuple[list[Span], str]] = []
        for number, name, badge, current in tabs:
            ink = "accent bar strong" if current else ""
            name_shown = name if current or self.width >= _ROOMY else _SHORT_NAMES.get(name, name)
            parts = [
                (f" {number} " if number else " ", ink or "muted"),
                (name_shown, ink),
                (badge, ink or "fail"),
                (" " * (current or self.width >= _ROOMY), ink),
            ]
            items.append((parts, name.lower()))
        room = self.width - sum(cell_len(text) for parts, _ in items for text, _ in parts)
        free = room - sum(cell_len(text) for text, _ in notes) - 2
        left: list[Span] = [(" ", ""), (cut(plain(file), max(free, 8)), "strong")]
        if chip and cell_len(plain(file + chip)) + 2 <= free:
            left.append((f"  {chip}", "muted"))
        if cell_len(plain(file + chip)) + 10 <= free:
            left.insert(0, (" npudbg ", "accent strong"))
        return self.draw(Line([*left, *notes], self.lay_out(items, room)))


class KeyBar(Bar):
    """The keys that work now. When they do not all fit, those in the middle go first."""

    leading: tuple[str, ...] = ()

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def render_line(self, y: int) -> Strip:
        shown = {}
        for _, binding, enabled, _ in self.screen.active_bindings.values():
            if binding.show and enabled and binding.description not in shown:
                shown[binding.description] = binding
        last = [label for label in ("command", "back", "help", "quit") if label in shown]
        first = [label for label in dict.fromkeys([*self.leading, *shown]) if label in shown and label not in last]
        items = {
            label: ([(f" {b.key_display or key_names(b)}", "accent strong"), (f" {label} ", "")], b.key)
            for label, b in shown.items()
        }
        while first and sum(cell_len(t) for label in first + last for t, _ in items[label][0]) > self.width:
            first.pop()
        return self.draw(Line(self.lay_out([items[label] for label in first + last], 0)))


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

    def __init__(self, complete: Callable[[str], list[str]]) -> None:
        super().__init__(suggester=_FirstCompletion(complete), select_on_focus=False, compact=True)
        self._complete, self._recalled = complete, -1
        self.history = History("command")

    def open(self, text: str) -> None:
        self._recalled = -1
        self._set(text)

    def _set(self, text: str) -> None:
        self.value = text
        self.cursor_position = len(text)

    def action_complete(self) -> None:
        options = self._complete(self.value)
        shared = os.path.commonprefix(options)  # noqa: RUF071 - these are no paths
        if len(shared) > len(self.value):
            self._set(shared)
        if len(options) > 1:
            self.post_message(Tell("   ".join(option.split(" ", 1)[-1] for option in options[:40])))

    def action_recall(self, back: int) -> None:
        self._recalled = min(max(self._recalled + back, -1), len(self.history.entries) - 1)
        self._set(self.history.entries[self._recalled] if self._recalled >= 0 else "")

    def action_close(self) -> None:
        self.post_message(self.Closed())


class _FirstCompletion(Suggester):
    def __init__(self, complete: Callable[[str], list[str]]) -> None:
        super().__init__(use_cache=False, case_sensitive=True)
        self._complete = complete

    async def get_suggestion(self, value: str) -> str | None:
        return next((plain(option) for option in self._complete(value) if option.startswith(value)), None)
