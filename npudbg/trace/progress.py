"""Lets long work on a trace say how it is getting on, to whichever command or screen is listening."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Listener = Callable[[str], object]
_listeners: list[Listener] = []
_heartbeats: list[Callable[[], object]] = []


def report(text: str) -> None:
    """Tell the listeners, on the thread that does the work. An empty text says that it is over."""
    for listener in _listeners:
        listener(text)


def beat() -> None:
    """Tell the listeners that a query is still running."""
    for heartbeat in _heartbeats:
        heartbeat()


@contextmanager
def listening(listener: Listener, heartbeat: Callable[[], object] = lambda: None) -> Iterator[None]:
    _listeners.append(listener)
    _heartbeats.append(heartbeat)
    try:
        yield
    finally:
        _listeners.remove(listener)
        _heartbeats.remove(heartbeat)
