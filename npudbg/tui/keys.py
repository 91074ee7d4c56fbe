"""Key bindings, from which the footer, the help, the palette and the docs are all made, and the order of keys."""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from textual._xterm_parser import XTermParser
from textual.app import App
from textual.binding import Binding
from textual.events import Key
from textual.message import Message

_SYMBOLS = {
    "question_mark": "?",
    "colon": ":",
    "slash": "/",
    "left_square_bracket": "[",
    "right_square_bracket": "]",
    "exclamation_mark": "!",
    "comma": ",",
    "full_stop": ".",
    "escape": "esc",
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "shift+left": "shift+←",
    "shift+right": "shift+→",
}
_LONGEST_WAIT_S = 1
_MOST_JOBS_IN_A_ROW = 4
_ESCAPE_BEFORE_A_KEY = re.compile(r"\x1b(?=[ -~\x1b])(?![\[O\\])")
_UNMISTAKABLE_ESCAPE = "\x1b[27u"


def key(keys: str, action: str, meaning: str, footer: str = "", shown_as: str | None = None) -> Binding:
    """Bind keys to an action. With `footer`, a short label, the footer offers them, under the name `shown_as`."""
    return Binding(keys, action, footer, show=bool(footer), key_display=shown_as, tooltip=meaning)


def key_names(binding: Binding) -> str:
    return " ".join(_SYMBOLS.get(name, name) for name in binding.key.split(","))


class BurstParser(XTermParser):
    """Reads Escape and a key that arrive together as two keys. Alt looks the same, but nothing here uses it."""

    def feed(self, data: str) -> Iterable[Message]:
        return super().feed(_ESCAPE_BEFORE_A_KEY.sub(_UNMISTAKABLE_ESCAPE, data))


class KeyQueue:
    """Hands keys to the application one at a time, each once the one before has had its effect.

    Textual sends a key to whichever widget has the focus when the key arrives. Over a slow link many arrive at once,
    so the letters after `:` would go to the timeline, before the prompt has opened.
    """

    def __init__(
        self, app: App[Any], deliver: Callable[[Key], Awaitable[None]], wait_for_work: Callable[[], Awaitable[bool]]
    ) -> None:
        """`wait_for_work` waits briefly for what a key has started on other threads, and says if there was any."""
        self._app = app
        self._deliver = deliver
        self._wait_for_work = wait_for_work
        self._keys: deque[Key] = deque()
        self._is_delivering = False

    def add(self, event: Key) -> None:
        self._keys.append(event)
        if not self._is_delivering:
            self._is_delivering = True
            self._app.run_worker(self._deliver_all(), group="keys")

    async def _deliver_all(self) -> None:
        try:
            while self._keys:
                await self._deliver(self._keys.popleft())
                await self._drain()  # The key goes up from the focused widget to the application, which acts on it.
                await self._drain()  # That action's messages go up in their turn.
                for _ in range(_MOST_JOBS_IN_A_ROW):  # A command's reply may open a tab, which then loads.
                    if not await self._wait_for_work():
                        break
                    await self._drain()
        finally:
            self._is_delivering = False

    async def _drain(self) -> None:
        """Wait until the focused widget, and then each widget around it, has handled the messages that it has now."""
        if not self._app.screen_stack:
            return
        for node in (self._app.focused or self._app.screen).ancestors_with_self:
            handled = asyncio.Event()
            if node.is_running and node.call_later(handled.set):
                with suppress(TimeoutError):  # The widget may be removed before it gets to this.
                    await asyncio.wait_for(handled.wait(), _LONGEST_WAIT_S)
