"""The application: it picks the first screen, and fills the command palette."""

import asyncio
import gc
import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import App, SystemCommand
from textual.drivers import linux_driver
from textual.markup import escape
from textual.screen import Screen
from textual.theme import Theme

from npudbg.debugger.language import Debugger
from npudbg.errors import NpudbgError
from npudbg.tui.keys import BurstParser, KeyQueue, key_names
from npudbg.tui.screens.trace import TraceScreen
from npudbg.tui.widgets.lines import INKS

DARK = Theme(
    "npudbg-dark",
    primary="#6aa7f0",
    secondary="#4fc1b0",
    accent="#f2b95c",
    warning="#d7a0e8",
    error="#f47a7a",
    success="#8fce7c",
    foreground="#d8dee9",
    background="#14171d",
    surface="#14171d",
    panel="#232936",
)
LIGHT = Theme(
    "npudbg-light",
    primary="#1f62b8",
    secondary="#0b7a6c",
    accent="#a85a00",
    warning="#8a3fa8",
    error="#c42b2b",
    success="#35751f",
    foreground="#20242c",
    background="#fbfaf7",
    surface="#fbfaf7",
    panel="#e6e4dd",
    dark=False,
)
_LOADED_AFTER_S = 1


def _keep_collections_short() -> None:
    """Keep the garbage collector off all that was loaded, so that it looks only at the objects that frames make."""
    gc.freeze()
    gc.set_threshold(4000, 10, 100)


class NpudbgApp(App[None]):
    TITLE = "npudbg"
    CSS_PATH = "npudbg.tcss"
    # The inks belong to the application, since Textual would match each pane's own again at every change of focus.
    COMPONENT_CLASSES: ClassVar[set[str]] = {f"ink--{name}" for name in INKS}

    def __init__(self, debugger: Debugger | None = None, first_lines: Sequence[str] = ()) -> None:
        super().__init__()
        self._debugger = debugger
        self._first_lines = first_lines
        self._failure: NpudbgError | None = None
        self._keys = KeyQueue(self, super().on_event, self._wait_for_work)
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        wanted = os.environ.get("TEXTUAL_THEME", "")
        self.theme = wanted if wanted in self.available_themes else DARK.name

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key) and not event.is_forwarded:
            self._keys.add(event)
        else:
            await super().on_event(event)

    async def _wait_for_work(self) -> bool:
        screen = self.screen_stack[-1] if self.screen_stack else None
        return isinstance(screen, TraceScreen) and await screen.session.wait_for_quick_jobs()

    def on_mount(self) -> None:
        if self._debugger:
            self.push_screen(TraceScreen(self._debugger, self._first_lines))
        else:
            from npudbg.tui.screens.start import StartScreen

            self.push_screen(StartScreen())
        if not self.is_headless:
            self.set_timer(_LOADED_AFTER_S, _keep_collections_short)
        for number in (signal.SIGTERM, signal.SIGHUP):
            with suppress(RuntimeError, ValueError):  # Not on the main thread.
                asyncio.get_running_loop().add_signal_handler(number, self.exit)

    def run_to_end(self) -> None:
        """Run, and raise what ended it if the trace turned out to be damaged."""
        vars(linux_driver)["XTermParser"] = BurstParser  # Textual has no setting for its parser.
        self.run()
        if self._failure:
            raise self._failure
        if self.return_code:
            raise SystemExit(self.return_code)

    def _handle_exception(self, error: Exception) -> None:
        cause = getattr(error, "error", error)  # A worker wraps what it raised.
        if self._debugger:
            cause = self._debugger.trace.blame(cause) or cause
        if isinstance(cause, NpudbgError):
            self._failure = cause
            self.exit()
        else:
            super()._handle_exception(error)

    def _toggle_theme(self) -> None:
        self.theme = LIGHT.name if self.current_theme.dark else DARK.name

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        seen = set()
        for node, binding, enabled, _ in screen.active_bindings.values():
            if enabled and binding.tooltip and node is not self and binding.tooltip not in seen:
                seen.add(binding.tooltip)
                run = partial(self.run_action, binding.action, node)
                yield SystemCommand(binding.tooltip, escape(f"Key: {key_names(binding)}"), run)
        if isinstance(screen, TraceScreen):
            from npudbg.debugger.commands import COMMANDS

            for name, command in COMMANDS.items():
                yield SystemCommand(f":{name}", command.meaning, partial(screen.action_ask, f"{name} "))
        yield SystemCommand("Switch between light and dark", "Or set TEXTUAL_THEME=npudbg-light", self._toggle_theme)
