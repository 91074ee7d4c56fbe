"""`torch.npu`'s events. The C++ side knows an event by a number, which it gets at its first record."""

from __future__ import annotations

import itertools
import threading
from typing import Any, NamedTuple

import torch

from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch.extension import extension
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.runtime.ops import events
from npudbg.runtime.services import loans
from npudbg.runtime.state import objects
from npudbg.runtime.state.process import HostThread

__all__ = ["Event", "ExternalEvent"]


class _Made(NamedTuple):
    session: Session
    device: int
    handle: int
    is_shared: bool = False
    """Whether another process may use it, so that it outlives this one's references."""


class _Numbering(threading.local):
    given = 0
    """The number that a new event is to take from a record which does nothing else."""


_HANDLE_BYTES = 64
_numbering = _Numbering()
_made: dict[int, _Made] = {}
_numbers = itertools.count(1)


def _create(me: HostThread, spent: list[int], flavour: str, flags: int) -> int:
    """Destroy the events that nothing refers to any more, and create one."""
    for handle in spent:
        events.destroy(me, handle)
    handle = events.create(me, flavour, flags)
    me.cluster.observer.taken_over(me.process.handles.get(handle, objects.Event))
    return handle


def _export(me: HostThread, handle: int) -> int:
    loans.begin_sharing(me)
    return me.process.handles.get(handle, objects.Event).id


def _import(me: HostThread, event_id: int) -> int:
    loans.begin_sharing(me)
    return events.open_shared(me, event_id)


_export_event = plain_entry("torch.npu.Event.ipc_handle", _export)
_import_event = plain_entry("torch.npu.Event.from_ipc_handle", _import)
_new_event = plain_entry("torch.npu.Event", _create, "local")
_record = plain_entry("torch.npu.Event.record", events.record, "launch")
_wait = plain_entry("torch.npu.Stream.wait_event", events.wait, "launch")
_reset = plain_entry("torch.npu.ExternalEvent.reset", events.reset, "launch")
_is_complete = plain_entry("torch.npu.Event.query", events.is_complete)
_await_event = plain_entry("torch.npu.Event.synchronize", events.synchronize)
_elapsed = plain_entry("torch.npu.Event.elapsed_time", events.elapsed_ms)
_timestamp = plain_entry("torch.npu.Event.recorded_time", events.timestamp_ns)


def _find(number: int) -> _Made | None:
    """Return an event, unless it has not been made, or was made in an earlier simulation."""
    made = _made.get(number)
    return made if made and made.session is current() else None


def _made_on(number: int, device: int, flavour: str, flags: int) -> _Made:
    session = current()
    made = _find(number)
    if made is None:
        spent = [] if session.capturing else [session.spent_events.pop() for _ in range(len(session.spent_events))]
        made = _made[number] = _Made(session, device, _new_event(session, spent, flavour, flags))
    if made.device != device:
        text = f"The event belongs to npu:{made.device}, so a stream of npu:{device} cannot record it."
        raise RuntimeError(with_trailer(f"{text} Make one event for each device.", "ERR00001"))
    return made


def record_event(number: int, device: int, stream_id: int) -> int:
    """Record an event, and return its number. One with the number 0 is new."""
    if _numbering.given:
        return _numbering.given
    number = number or next(_numbers)
    stream_handle = current().handle_of(device, stream_id)
    made = _made_on(number, device, "ex", events.SYNC | events.TIME_LINE)
    _record(made.session, made.handle, stream_handle)
    return number


def wait_event(number: int, device: int, stream_id: int) -> None:
    if made := _find(number):
        _wait(made.session, made.session.handle_of(device, stream_id), made.handle)


def is_event_complete(number: int) -> bool:
    made = _find(number)
    return made is None or bool(_is_complete(made.session, made.handle))


def wait_for_event(number: int) -> None:
    if made := _find(number):
        _await_event(made.session, made.handle, -1)


def elapsed_ms(start_number: int, end_number: int) -> float:
    start = _find(start_number)
    end = _find(end_number)
    if start is None or end is None:
        raise RuntimeError("Both events must be recorded before calculating elapsed time.")
    return float(_elapsed(start.session, start.handle, end.handle))


def drop_event(number: int, known: dict[int, _Made] = _made) -> None:
    """Note that an event has died. The default is there because at exit the module's names may be gone."""
    if (made := known.pop(number, None)) and not made.is_shared:
        made.session.spent_events.append(made.handle)


def _place_of(stream: Any) -> tuple[int, int]:
    """Return the device and the id of a stream, or of the current one."""
    if stream is not None:
        return stream.device_index, stream.stream_id
    device = current().thread.device
    return device, extension.current_stream(device)


class Event(torch.Event):  # type: ignore[misc]
    enable_timing: bool
    _is_interprocess: bool

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
        event = super().__new__(cls, "npu", enable_timing=bool(enable_timing))
        event.enable_timing = enable_timing
        event._is_interprocess = interprocess
        return event

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: bytes) -> Event:
        session = current()
        device = session.index(device)
        session.use(device)
        number = next(_numbers)
        event_id = int.from_bytes(handle[:8], "little")
        _made[number] = _Made(session, device, _import_event(session, event_id), is_shared=True)
        event: Event = cls(interprocess=True)
        event._take_number(number, device)
        return event

    def _take_number(self, number: int, device: int) -> None:
        _numbering.given = number
        try:
            super().record(torch.accelerator.current_stream(device))
        finally:
            _numbering.given = 0

    @property
    def device(self) -> Any:
        return super().device if self.event_id else None

    @property
    def npu_event(self) -> int:
        made = _find(self.event_id)
        return made.handle if made else 0

    def record(self, stream: Any = None) -> None:
        if _find(self.event_id):  # PyTorch's own check of the device would give another error.
            _made_on(self.event_id, _place_of(stream)[0], "ex", 0)
        super().record(stream)

    def wait(self, stream: Any = None) -> None:
        super().wait(stream)

    def elapsed_time(self, end_event: Any) -> float:
        if not (self.enable_timing and getattr(end_event, "enable_timing", True)):
            raise RuntimeError("Both events must be created with argument 'enable_timing=True'.")
        for event in (self, end_event):  # torch_npu waits here, where CUDA refuses.
            event.synchronize()
        return elapsed_ms(self.event_id, end_event.event_id)

    def recorded_time(self) -> int:
        """Return the time at which the record ran, in microseconds."""
        made = _find(self.event_id)
        if made is None:
            raise RuntimeError("The event must be recorded before its time is asked for.")
        self.synchronize()
        return int(_timestamp(made.session, made.handle)) // 1000

    def ipc_handle(self) -> bytes:
        if not self._is_interprocess:
            raise RuntimeError("Only an event that was created with 'interprocess=True' has an IPC handle.")
        session = current()
        if not self.event_id:
            self._take_number(next(_numbers), session.thread.device)
        device = self.device.index
        session.use(device)
        made = _made_on(self.event_id, device, "ex", events.SYNC | events.TIME_LINE)
        _made[self.event_id] = made._replace(is_shared=True)
        return int(_export_event(session, made.handle)).to_bytes(_HANDLE_BYTES, "little")

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {self.npu_event:#x}>" if self.event_id else "<torch_npu.npu.Event uninitialized>"


class ExternalEvent:
    """A flag that a graph can wait for, and that something outside the graph sets. Only `reset` clears it."""

    def __init__(self) -> None:
        self._number = next(_numbers)

    def __del__(self, drop: Any = drop_event) -> None:
        drop(self._number)

    def _handles(self, stream: Any) -> tuple[int, int]:
        """Return the handles of the event and of the stream."""
        device, stream_id = _place_of(stream)
        stream_handle = current().handle_of(device, stream_id)
        made = _made_on(self._number, device, "flagged", events.EXTERNAL)
        if graph := made.session.capturing:
            graph.keep(self)
        return made.handle, stream_handle

    def record(self, stream: Any = None) -> None:
        _record(current(), *self._handles(stream))

    def wait(self, stream: Any = None) -> None:
        handle, stream_handle = self._handles(stream)
        _wait(current(), stream_handle, handle)

    def reset(self, stream: Any = None) -> None:
        _reset(current(), *self._handles(stream))
