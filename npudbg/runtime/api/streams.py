"""Streams, what orders them, and captured graphs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels import registry
from npudbg.kernels.operator import UnknownValue
from npudbg.kernels.tensors import NUMPY_TYPES, Spec
from npudbg.runtime.api.base import Closing, call, milliseconds
from npudbg.runtime.api.memory import Buffer, Tensor, copy
from npudbg.runtime.ops import copies, events, graphs, launches, streams
from npudbg.runtime.state.host_memory import NOWHERE

CaptureMode = Literal["global", "thread_local", "relaxed"]


class Event(Closing):
    """A point in a stream, with a timestamp. A wait binds to the latest record before it."""

    def __init__(self) -> None:
        self._handle: int = call("Event", "create", events.create, "ex", events.SYNC | events.TIME_LINE)

    def synchronize(self, timeout: float | None = None) -> None:
        call("Event.synchronize", "query", events.synchronize, self._handle, milliseconds(timeout))

    def is_complete(self) -> bool:
        return bool(call("Event.is_complete", "query", events.is_complete, self._handle))

    def elapsed_ms(self, end: Event) -> float:
        """Return the simulated milliseconds from this event to `end`."""
        return float(call("Event.elapsed_ms", "query", events.elapsed_ms, self._handle, end._handle))

    def _release(self) -> None:
        call("Event.close", "query", events.destroy, self._handle)


class Notify(Closing):
    """A signal of which one record releases one wait, which may be queued first."""

    def __init__(self) -> None:
        self._handle: int = call("Notify", "create", events.create_notify)

    def _release(self) -> None:
        call("Notify.close", "query", events.destroy_notify, self._handle)


def spec_of(operand: Tensor | Spec | ArrayLike | None) -> Spec | None:
    if operand is None or isinstance(operand, Spec):
        return operand
    if isinstance(operand, Tensor):
        return Spec(operand.dtype.name, operand.shape)
    array = np.asarray(operand)
    return Spec(array.dtype.name, array.shape, constant=array.tobytes())


def frozen(value: Any) -> Any:
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def request_for(
    op_type: str, inputs: Sequence[Any], outputs: Sequence[Spec], attrs: dict[str, Any]
) -> launches.Request:
    """Return the request for an operator. With no outputs given, it has the first that the operator makes."""
    specs = tuple(map(spec_of, inputs))
    attrs = {name: frozen(value) for name, value in attrs.items()}
    try:
        outputs = outputs or registry.infer(op_type, registry.problem_for(op_type, specs, attrs))[:1]
    except UnknownValue as name:
        raise NpuError(Code.OP_INPUT_NOT_MATCH, f"{op_type}: {name} decides the shape, so pass `out`") from None
    return launches.Request(op_type, specs, tuple(Spec(*spec[:2]) for spec in outputs), tuple(sorted(attrs.items())))


class Stream(Closing):
    """A queue of tasks in the current context. Closing it waits for them, and raises their fault."""

    def __init__(self, priority: int = 0, *, stop_on_failure: bool = False) -> None:
        self._handle: int = call("Stream", "create", streams.create, priority, 0)
        if stop_on_failure:
            call("Stream.configure", "query", streams.configure, self._handle, "stop_on_failure", 1)

    def launch(
        self,
        op_type: str,
        *inputs: Tensor | ArrayLike | None,
        out: Tensor | Sequence[Tensor] | None = None,
        **attrs: Any,
    ) -> Tensor:
        """Queue an operator, and return its first output, which is allocated if `out` is not given.

        An input that is no Tensor is a constant, such as the axes of a reduction.
        """
        outputs = [out] if isinstance(out, Tensor) else list(out or ())
        request = request_for(op_type, inputs, [Spec(t.dtype.name, t.shape) for t in outputs], attrs)
        outputs = outputs or [Tensor.empty(spec.shape, NUMPY_TYPES[spec.dtype]) for spec in request.outputs]
        places = [x.buffer._place if isinstance(x, Tensor) else NOWHERE for x in (*inputs, *outputs)]
        call("Stream.launch", "launch", launches.launch, self._handle, request, places)
        return outputs[0]

    def copy(self, dst: Buffer | Tensor, src: Buffer | Tensor) -> None:
        """Queue a copy of all of `src`."""
        to, source = (x.buffer if isinstance(x, Tensor) else x for x in (dst, src))
        copy("Stream.copy", to._place, source._place, to.size_bytes, source.size_bytes, self._handle)

    def memset(self, dst: Buffer | Tensor, value: int = 0) -> None:
        """Queue a task that sets every byte."""
        to = dst.buffer if isinstance(dst, Tensor) else dst
        call(
            "Stream.memset",
            "launch",
            copies.memset,
            to._place,
            to.size_bytes,
            value,
            to.size_bytes,
            self._handle,
        )

    def record(self, signal: Event | Notify) -> None:
        body = events.record if isinstance(signal, Event) else events.record_notify
        call("Stream.record", "launch", body, signal._handle, self._handle)

    def wait(self, signal: Event | Notify) -> None:
        """Hold this stream's later tasks, not the host, until the record has run."""
        if isinstance(signal, Event):
            call("Stream.wait", "launch", events.wait, self._handle, signal._handle)
        else:
            call("Stream.wait", "launch", events.wait_notify, signal._handle, self._handle, 0)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the tasks queued so far, for at most `timeout` seconds. Raises a fault among them."""
        call("Stream.synchronize", "query", streams.synchronize, self._handle, milliseconds(timeout))

    def is_idle(self) -> bool:
        return bool(call("Stream.is_idle", "query", streams.is_idle, self._handle))

    def _release(self) -> None:
        try:
            self.synchronize()
        finally:
            self._abandon()

    def _abandon(self) -> None:
        self._closed = True
        call("Stream.close", "create", streams.destroy, self._handle, True)

    def __exit__(self, *failure: object) -> None:
        if failure[0] is None:
            self.close()
        elif not self._closed:  # Its tasks may never end, and a second error would hide the first.
            self._abandon()


class Graph(Closing):
    """Tasks that are captured once, and then run again and again on the same addresses for one launch's cost."""

    _handle = 0

    @contextmanager
    def capture(self, stream: Stream, mode: CaptureMode = "global") -> Iterator[Self]:
        """Store what the block queues on the stream, and on those that join it through events."""
        if self._handle or mode not in get_args(CaptureMode):
            raise NpuError(Code.INVALID_PARAM, "a graph is captured once, in the mode global, thread_local or relaxed")
        call("Graph.capture", "query", graphs.begin, stream._handle, get_args(CaptureMode).index(mode))
        try:
            yield self
        except BaseException:
            with suppress(NpuError):
                call("Graph.close", "create", graphs.destroy, call("Graph.end", "create", graphs.end, stream._handle))
            raise
        self._handle = call("Graph.end", "create", graphs.end, stream._handle)

    def replay(self, stream: Stream) -> None:
        call("Graph.replay", "launch", graphs.execute, self._handle, stream._handle)

    def _release(self) -> None:
        if self._handle:
            call("Graph.close", "create", graphs.destroy, self._handle)
