"""Keeps the program's signal handlers from running in the middle of a runtime call."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from npudbg._core.calls import active_gate, active_link
from npudbg.runtime.host.replacing import Replacement

_plain_signal = signal.signal
_plain_getsignal = signal.getsignal


class _Deferred:
    """A handler that runs at the end of the thread's call, or in its wait, if the signal comes during one."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if link := active_link():
            link.on_signal(partial(self.handler, number, frame))
            return
        gate = active_gate()
        me = gate.current(False) if gate else None
        if gate and number == signal.SIGINT and (recorder := gate.process.cluster.recording.recorder):
            recorder.count_interrupt()
        if me and me.depth:
            me.signals.append(partial(self.handler, number, frame))
            me.wake_now()
        else:
            self.handler(number, frame)


def _as_given(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Deferred) else handler


def _signal(signalnum: int, handler: Any) -> Any:
    is_function = callable(handler) and not isinstance(handler, signal.Handlers)
    return _as_given(_plain_signal(signalnum, _Deferred(handler) if is_function else handler))


def _getsignal(signalnum: int) -> Any:
    return _as_given(_plain_getsignal(signalnum))


REPLACEMENTS: list[Replacement] = [(signal, "signal", _signal), (signal, "getsignal", _getsignal)]


def defer_all() -> None:
    """Defer the handlers that the program has set so far, if this is the thread that may."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(handler := _getsignal(number)):
                _signal(number, handler)


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Defer the handler that Ctrl-C has already, for the length of the block."""
    handler = _plain_getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    _signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        _plain_signal(signal.SIGINT, _getsignal(signal.SIGINT))
