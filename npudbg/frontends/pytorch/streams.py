"""`torch.npu`'s streams and events, and which stream is current."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from npudbg.frontends.pytorch import storage
from npudbg.frontends.pytorch.session import Session, current, entry, plain_entry
from npudbg.runtime.ops import devices, events, memory, streams
from npudbg.runtime.state import objects
from npudbg.runtime.state.process import HostThread

DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1.value)
_POOLED = 32
"""PyTorch hands out this many streams in turn, and then the first again. A negative priority has a second pool."""
_turns: defaultdict[tuple[int, bool], Iterator[int]] = defaultdict(lambda: itertools.cycle(range(1, _POOLED + 1)))
_autograd_node = torch._C._current_autograd_node


def _create_stream(session: Session, me: HostThread) -> int:
    handle = streams.create(me, 0, 0)  # Every stream has the same priority, whichever pool it is of.
    if session.stops_on_failure:
        streams.configure(me, handle, "stop_on_failure", 1)
    me.cluster.observer.taken_over(session.process.handles.get(handle, objects.Stream))
    return handle


def _create_event(session: Session, me: HostThread) -> int:
    while session.spent_events:
        events.destroy(me, session.spent_events.pop())
    handle = events.create(me, "ex", events.SYNC | events.TIME_LINE)
    me.cluster.observer.taken_over(session.process.handles.get(handle, objects.Event))
    return handle


_new_stream = entry("torch.npu.Stream", _create_stream, "local")
_new_event = entry("torch.npu.Event", _create_event, "local")
_record = plain_entry("torch.npu.Event.record", events.record, "launch")
_wait = plain_entry("torch.npu.Stream.wait_event", events.wait, "launch")
_is_complete = plain_entry("torch.npu.Event.query", events.is_complete)
_await_event = plain_entry("torch.npu.Event.synchronize", events.synchronize)
_elapsed = plain_entry("torch.npu.Event.elapsed_time", events.elapsed_ms)
_is_idle = plain_entry("torch.npu.Stream.query", streams.is_idle)
_await_stream = plain_entry("torch.npu.Stream.synchronize", streams.synchronize)
_await_device = plain_entry("torch.npu.synchronize", devices.synchronize)
_record_stream = plain_entry("torch.Tensor.record_stream", memory.record_stream, "local")


class Stream:
    device_type = DEVICE_TYPE

    def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **_: Any) -> None:
        session = current()
        self.device_index = session.index(device)
        self.device = storage.npu(self.device_index)
        if stream_id is None:
            first_of_pool = _POOLED if priority < 0 else 0
            stream_id = first_of_pool + next(_turns[self.device_index, priority < 0])
        self.stream_id = stream_id
        if stream_id:
            self.handle(session)

    def handle(self, session: Session) -> int:
        """Return the runtime's handle of the stream, and make its device's context the thread's current one."""
        session.use(self.device_index)
        key = self.device_index, self.stream_id
        if self.stream_id and key not in session.stream_handles:
            session.stream_handles[key] = _new_stream(session)
        return session.stream_handles.get(key, 0)

    @property
    def npu_stream(self) -> int:
        return self.handle(current())

    @property
    def priority(self) -> int:
        raise RuntimeError("The npu does not tell a stream's priority (ERR00007 PTA feature not supported)")

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        session = _followed_session()
        return bool(_is_idle(session, self.handle(session)))

    def synchronize(self) -> None:
        session = _followed_session()
        _await_stream(session, self.handle(session), -1)

    @cached_property
    def _scope(self) -> stream:
        return stream(self)

    def __enter__(self) -> Stream:
        self._scope.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._scope.__exit__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __hash__(self) -> int:
        return hash((self.device, self.stream_id))

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} stream_id={self.stream_id}>"


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self.enable_timing = enable_timing
        self.device: Any = None
        self._session: Session | None = None
        self._handle = 0

    def _is_recorded(self) -> bool:
        return self._session is _followed_session()

    def record(self, stream: Stream | None = None) -> None:
        session = _followed_session()
        stream = stream or current_stream()
        if self._session is session and stream.device != self.device:
            raise RuntimeError(
                f"The event was first recorded on {self.device}, so it cannot be recorded on a stream of "
                f"{stream.device}. Make one event for each device (ERR00001 PTA invalid parameter)"
            )
        handle = stream.handle(session)
        if self._session is not session:
            self._handle = _new_event(session)
            self._session = session
            self.device = stream.device
            weakref.finalize(self, session.spent_events.append, self._handle).atexit = False
        _record(session, self._handle, handle)

    def wait(self, stream: Stream | None = None) -> None:
        if self._is_recorded():
            _wait(self._session, (stream or current_stream()).handle(current()), self._handle)

    def query(self) -> bool:
        return not self._is_recorded() or bool(_is_complete(self._session, self._handle))

    def synchronize(self) -> None:
        if self._is_recorded():
            _await_event(self._session, self._handle, -1)

    def elapsed_time(self, end_event: Event) -> float:
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("Both events must be created with argument 'enable_timing=True'.")
        if not (self._is_recorded() and end_event._is_recorded()):
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        for event in (self, end_event):  # torch_npu waits here, where CUDA refuses.
            event.synchronize()
        return float(_elapsed(self._session, self._handle, end_event._handle))


def _switch(session: Session, wanted: dict[int, Stream]) -> None:
    """Make these streams current, each after all that the one before it has queued."""
    thread = session.thread
    before = thread.streams
    thread.streams = wanted
    for number in before.keys() | wanted.keys():
        old = before.get(number) or default_stream(number)
        new = wanted.get(number) or default_stream(number)
        if old != new:
            handle = old.handle(session)
            event = _new_event(session)
            _record(session, event, handle)
            _wait(session, new.handle(session), event)
            session.spent_events.append(event)


def follow_backward(session: Session) -> None:
    """Run a backward operator on the stream of its forward one. Afterwards the caller's stream waits for them all."""
    thread = session.thread
    node = _autograd_node()
    if node is None:
        if (wanted := thread.streams_before_backward) is not None:
            thread.streams_before_backward = None
            thread.last_followed_node = -1
            _switch(session, wanted)
    elif (sequence := node._sequence_nr()) != thread.last_followed_node and sequence in thread.forwards:
        thread.last_followed_node = sequence
        wanted = thread.forwards[sequence].streams
        if wanted != thread.streams:
            if thread.streams_before_backward is None:
                thread.streams_before_backward = thread.streams
            _switch(session, wanted)


def _followed_session() -> Session:
    """Return the session, with the current streams brought up to date for a backward pass."""
    session = current()
    follow_backward(session)
    return session


def current_handle(session: Session, number: int) -> int:
    """Return the handle of the device's current stream, and make the device's context the thread's current one."""
    if session.stream_handles:
        follow_backward(session)
    if chosen := session.thread.streams.get(number):
        return int(chosen.handle(session))
    session.use(number)
    return 0


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    session = _followed_session()
    return session.thread.streams.get(session.index(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        thread = _followed_session().thread
        others = {number: one for number, one in thread.streams.items() if number != stream.device_index}
        if stream.stream_id:
            others[stream.device_index] = stream
        thread.streams = others  # A new dict, since autograd nodes remember the old one.
        thread.device = stream.device_index


class stream:
    """A scope in which a stream is current. It can be entered again."""

    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream
        self._before: list[tuple[int, Stream | None]] = []

    def __enter__(self) -> None:
        self._before.append((current().thread.device, self._stream and current_stream(self._stream.device)))
        set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        device, before = self._before.pop()
        set_stream(before)
        current().thread.device = device


def synchronize(device: Any = None) -> None:
    session = _followed_session()
    session.use(session.index(device))
    _await_device(session, -1)


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    if tensor.device.type != "npu":
        raise NotImplementedError(f"record_stream needs a tensor on the npu, but this one is on {tensor.device}")
    session = current()
    if place := storage.adopt(session, tensor.untyped_storage()).place:
        _record_stream(session, place, stream.handle(session))
