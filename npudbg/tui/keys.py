"""Key bindings, from which the footer, the help, the palette and the docs are all made, and the order of keys."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from textual.app import App
from textual.binding import Binding
from textual.events import Key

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


def key(keys: str, action: str, meaning: str, footer: str = "", shown_as: str | None = None) -> Binding:
    """Bind keys to an action. With `footer`, a short label, the footer offers them, under the name `shown_as`."""
    return Binding(keys, action, footer, show=bool(footer), key_display=shown_as, tooltip=meaning)


def key_names(binding: Binding) -> str:
    return " ".join(_SYMBOLS.get(name, name) for name in binding.key.split(","))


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
        if event.key.startswith(
            "alt+"
        ):  # A terminal sends Escape and a key in one burst as it sends Alt with that key.
            name = event.key.removeprefix("alt+")
            name = name[-1].upper() if name[:-1] == "shift+" else name
            self._keys += [Key("escape", None), Key(name, event.character or (name if len(name) == 1 else None))]
        else:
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
                if await self._wait_for_work():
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
