"""`torch.npu`'s streams. The C++ side knows which one is current, and each by its device and an id."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Self

import torch

from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch.events import Event
from npudbg.frontends.pytorch.extension import extension
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.frontends.pytorch.sync_debugging import note_sync
from npudbg.runtime.ops import devices, graphs, streams

__all__ = [
    "ExternalStream",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
    "synchronize",
]

_POOLED = 32
"""PyTorch hands out this many streams in turn, and then the first again. A negative priority has a second pool."""
_FIRST_EXTERNAL_ID = 1000
_DEVICE_TYPE = 20
"""PyTorch's number for the device that it leaves to others."""
_turns: defaultdict[tuple[int, bool], Iterator[int]] = defaultdict(lambda: itertools.cycle(range(1, _POOLED + 1)))

_is_idle = plain_entry("torch.npu.Stream.query", streams.is_idle)
_await_stream = plain_entry("torch.npu.Stream.synchronize", streams.synchronize)
_await_device = plain_entry("torch.npu.synchronize", devices.synchronize)
_capture_status = plain_entry("torch.npu.is_current_stream_capturing", graphs.status, "local")


def next_stream(device: int, priority: int) -> int:
    stream_id = (_POOLED if priority < 0 else 0) + next(_turns[device, priority < 0])
    stream_handle(current().index(device), stream_id)
    return stream_id


def stream_handle(device: int, stream_id: int) -> int:
    return current().handle_of(device, stream_id)


def is_stream_idle(device: int, stream_id: int) -> bool:
    return bool(_is_idle(current(), stream_handle(device, stream_id)))


def is_stream_captured(device: int, stream_id: int) -> bool:
    status, _ = _capture_status(current(), stream_handle(device, stream_id))
    return bool(status != graphs.NONE)


def wait_for_stream(device: int, stream_id: int) -> None:
    note_sync()
    _await_stream(current(), stream_handle(device, stream_id), -1)


def wait_for_device(device: int) -> None:
    session = current()
    session.use(session.index(device))
    _await_device(session, -1)


class Stream(torch.Stream):  # type: ignore[misc]
    def __new__(cls, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **known: Any) -> Self:
        number = current().index(known.get("device_index", device))
        if stream_id is None:
            stream_id = next_stream(number, priority)
        made: Self = super().__new__(cls, stream_id, number, _DEVICE_TYPE)
        return made

    def handle(self, session: Session) -> int:
        return session.handle_of(self.device_index, self.stream_id)

    @property
    def npu_stream(self) -> int:
        return self.handle(current())

    @property
    def priority(self) -> int:
        raise RuntimeError(with_trailer("The npu does not tell a stream's priority", "ERR00007"))

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return int(super().__hash__())

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} stream_id={self.stream_id}>"


class ExternalStream(Stream):
    """A stream that the program has made through AscendCL, by its handle."""

    def __new__(cls, stream_ptr: int, device: Any = None, **_: Any) -> Self:
        session = current()
        number = session.index(device)
        known = {handle: key[1] for key, handle in session.stream_handles.items() if key[0] == number}
        stream_id = known.get(stream_ptr, _FIRST_EXTERNAL_ID + len(known)) if stream_ptr else 0
        if stream_id:
            session.stream_handles[number, stream_id] = stream_ptr
        return super().__new__(cls, number, stream_id=stream_id)


def is_external(stream: Any) -> bool:
    return bool(stream.stream_id >= _FIRST_EXTERNAL_ID)


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    number = current().index(device)
    return Stream(number, stream_id=extension.current_stream(number))


def set_stream(stream: Any) -> None:
    if stream is not None:
        number = current().index(stream.device)
        extension.set_stream(number, stream.stream_id)
        extension.set_device(number)


class StreamContext:
    """A scope in which a stream is current. It can be entered again."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._before: list[tuple[int, Stream | None]] = []

    def __enter__(self) -> None:
        replaced = None if self.stream is None else current_stream(self.stream.device)
        self._before.append((extension.current_device(), replaced))
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        device, replaced = self._before.pop()
        if replaced is not None:
            set_stream(replaced)
            extension.set_device(device)


stream = StreamContext


def synchronize(device: Any = None) -> None:
    wait_for_device(current().index(device))
