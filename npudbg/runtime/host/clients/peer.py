"""Requests and replies between two processes of a run, and the objects that each holds for the other.

Either side may call the other. While it waits for the reply it serves the other's requests on the same channel, so
calls nest as they would in one process.
"""

import traceback
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from npudbg.errors import NpudbgError
from npudbg.runtime.host.clients.channel import Channel, Gone
from npudbg.runtime.host.clients.packing import Reduced, has_a_name, pack, unpack
from npudbg.runtime.state.remote import Remote, RemoteCallable, RemoteContainer, is_remote

Errand = tuple[Callable[..., object], tuple[Any, ...]]
"""A function that the other side runs before it looks at a message, and its arguments."""
T = TypeVar("T")
_REQUEST = b"?"
_RESULT = b"="
_FAILURE = b"!"
_PROXY_TYPES = (Remote, RemoteCallable, RemoteContainer)
_EXPECTED_FAILURES = (NpudbgError, TypeError, ValueError, OSError, StopIteration)


def _own(peer: "Peer", number: int) -> object:
    return peer.exported[number]


def _proxy(peer: "Peer", number: int, type_index: int, kind: type | None) -> Remote:
    proxy = peer.proxies.get(number)
    if proxy is None:
        proxy = peer.proxies[number] = _PROXY_TYPES[type_index](peer, number, kind)
    object.__setattr__(proxy, "_received", proxy._received + 1)
    return proxy


def taken_from(items: list[T]) -> list[T]:
    """Empty a list to which other threads may append meanwhile, and return what was in it."""
    taken = items[:]
    del items[: len(taken)]
    return taken


class Peer:
    """The other process, as this one sees it. A subclass says which channel a call takes."""

    def __init__(self) -> None:
        self.exported: dict[int, object] = {}
        """The objects of this process for which the other has a proxy."""
        self.proxies: WeakValueDictionary[int, Remote] = WeakValueDictionary()
        self.released: list[tuple[int, int]] = []
        self.errands: list[Errand] = []
        """They go with the next message, on whichever channel."""
        self._numbers: dict[int, int] = {}
        """The number of each exported object, by its `id`."""
        self._times_sent: dict[int, int] = {}
        self._next_number = count()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        raise NotImplementedError

    def reduce_special(self, value: object) -> Reduced | None:
        raise NotImplementedError

    def reduce_to_proxy(self, value: Any) -> Reduced:
        if is_remote(value) and value._home is self:
            return _own, (self, value._number)
        number = self._numbers.get(id(value))
        if number is None:
            number = self._numbers[id(value)] = next(self._next_number)
        self.exported[number] = value
        self._times_sent[number] = self._times_sent.get(number, 0) + 1
        kind = type(value)
        proxy_type = RemoteCallable if callable(value) else RemoteContainer if hasattr(kind, "__iter__") else Remote
        is_shown = kind.__module__.startswith("npudbg.") and not is_remote(value) and has_a_name(kind)
        return _proxy, (self, number, _PROXY_TYPES.index(proxy_type), kind if is_shown else None)

    def _forget(self, released: list[tuple[int, int]]) -> None:
        for number, times_received in released:
            self._times_sent[number] -= times_received
            if self._times_sent[number] <= 0:  # Otherwise it is on its way there again.
                del self._times_sent[number]
                del self._numbers[id(self.exported[number])]
                del self.exported[number]

    def _packed(self, kind: bytes, content: object) -> bytes:
        errands = taken_from(self.errands) if self.errands else None
        released = taken_from(self.released) if self.released else None
        try:
            return kind + pack((content, errands, released), self)
        except BaseException:
            self.errands[:0] = errands or ()
            self.released += released or ()
            raise

    def _unpacked(self, message: memoryview) -> Any:
        content, errands, released = unpack(message[1:], self)
        if errands:
            self.run_errands(errands)
        if released:
            self._forget(released)
        return content

    def run_errands(self, errands: list[Errand]) -> None:
        for function, arguments in errands:
            function(*arguments)

    def perform(self, function: Any, arguments: tuple[Any, ...]) -> object:
        """Carry out a request of the other side."""
        return function(*arguments)

    def answer(self, channel: Channel, request: memoryview, perform: Callable[..., object] | None = None) -> None:
        """Carry out a request and reply to it. Whatever goes wrong, with the request too, is the reply."""
        try:
            if request[:1] != _REQUEST:
                raise NpudbgError("npudbg was sent a reply to nothing that it had asked.")
            reply = self._packed(_RESULT, (perform or self.perform)(*self._unpacked(request)))
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, _EXPECTED_FAILURES):
                error.add_note(f"In another process of the run:\n{''.join(traceback.format_tb(error.__traceback__))}")
            reply = self._packed_failure(error)
        channel.send(reply)

    def _packed_failure(self, error: BaseException) -> bytes:
        try:
            return self._packed(_FAILURE, error)
        except Exception:
            return self._packed(_FAILURE, RuntimeError(repr(error)))

    def _reply_on(self, channel: Channel) -> memoryview:
        while (message := channel.receive())[:1] == _REQUEST:
            self.answer(channel, message)
        return message

    def request(self, channel: Channel, function: object, arguments: tuple[object, ...]) -> Any:
        while channel.unanswered:
            self._unpacked(self._reply_on(channel))
            channel.unanswered -= 1
        channel.send(self._packed(_REQUEST, (function, arguments)))
        try:
            reply = self._reply_on(channel)
        except Gone:
            raise
        except BaseException:  # A signal handler has raised it.
            channel.unanswered += 1
            raise
        if reply[:1] == _FAILURE:
            raise self._unpacked(reply)
        return self._unpacked(reply)
