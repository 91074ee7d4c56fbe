"""Lets long work on a trace say how it is getting on, to whichever command or screen is listening."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[str], object]] = []


def report(text: str) -> None:
    """Tell the listeners, on the thread that does the work. An empty text says that it is over."""
    for listener in _listeners:
        listener(text)


@contextmanager
def listening(listener: Callable[[str], object]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
