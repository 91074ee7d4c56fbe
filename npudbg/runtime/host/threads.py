"""Makes Python's threads, locks, queues, sleeps and signal handlers take part in virtual time."""

import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, cast

from npudbg._core.calls import active_gate
from npudbg._core.host import Closed, State
from npudbg._core.locks import Lock, deadline
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import HostThread

_SHORTEST_SLEEP_S = 1e-6
_plain_start, _plain_join = threading.Thread.start, threading.Thread.join
_plain_is_alive, _plain_sleep, _plain_signal = threading.Thread.is_alive, time.sleep, signal.signal
_plain_getsignal, _plain_get = signal.getsignal, queue.Queue.get
_plain_is_set, _plain_empty = threading.Event.is_set, queue.Queue.empty
_plain_shutdown: Callable[[], None] = threading._shutdown  # type: ignore[attr-defined]


def _here() -> tuple[Machine, HostThread] | None:
    """The simulation and this thread in it, if the thread takes part and runs the program's own code."""
    gate = active_gate()
    me = gate and gate.current(False)
    return (gate.machine, cast(HostThread, me)) if gate and me and not me.depth else None


@contextmanager
def inside(machine: Machine, me: HostThread, cost_ns: int = 0) -> Iterator[None]:
    """A stretch in which the thread holds the turn, or waits for it, as in a runtime call."""
    machine.gate.enter(me, cost_ns)
    try:
        yield
    finally:
        machine.gate.leave(me)


def run_as(machine: Machine, me: HostThread, body: Callable[[], object]) -> None:
    """The whole life of a thread that takes part."""
    machine.gate.bind(me)
    try:
        with suppress(Closed), inside(machine, me):
            pass
        body()
    finally:
        if me.state == State.AWAY or machine.gate.before_runtime:
            with suppress(Closed), inside(machine, me):
                pass
        if machine.memory_checks:
            machine.memory_checks.thread_ended(me)
        for joiner in me.joiners:
            joiner.wake_now()
        machine.threads.pop(me.id, None)
        machine.ended_threads.add(threading.current_thread())
        machine.gate.finish(me)


def start_as(machine: Machine, child: HostThread, thread: threading.Thread) -> None:
    """Start a thread that takes part. It runs when its turn comes, not before this call returns."""
    vars(thread).update(_npudbg_thread=child, run=partial(run_as, machine, child, thread.run))
    with inside(machine, cast(HostThread, machine.gate.current())):
        try:
            _plain_start(thread)
        except BaseException:
            machine.gate.finish(child)
            raise
        child.os_ids = thread.ident, thread.native_id


def start(machine: Machine, me: HostThread, thread: threading.Thread) -> None:
    with inside(machine, me):
        child = machine.new_thread(thread.name, me.clock_ns + machine.chip.costs.create_ns)
        child.seen = me.seen
        start_as(machine, child, thread)


def _start(self: threading.Thread) -> None:
    here = _here()
    if here is None or self.ident is not None:
        _plain_start(self)
    else:
        start(*here, self)


def _joined(other: HostThread | None) -> None:
    """The caller has seen the other thread end."""
    gate = active_gate()
    if other and gate and other.state == State.DONE and (me := gate.current(False)):
        if gate.before_runtime and not me.depth:
            with suppress(Closed), inside(gate.machine, me):
                pass
        me.learn(other.seen)


def join(machine: Machine, me: HostThread, thread: threading.Thread, timeout: float | None = None) -> None:
    other: HostThread = vars(thread)["_npudbg_thread"]
    with inside(machine, me):
        limit = -1 if timeout is None else deadline(me, max(timeout, 0))
        other.joiners.append(me)
        try:
            while other.state != State.DONE and machine.gate.wait(me, other, limit, True):
                pass
        finally:
            other.joiners.remove(me)
    if other.state == State.DONE:
        _joined(other)
        _plain_join(thread)


def _join(self: threading.Thread, timeout: float | None = None) -> None:
    here, other = _here(), vars(self).get("_npudbg_thread")
    if here is None or other is None or other is here[1] or other.state == State.DONE:
        _joined(other)
        _plain_join(self, timeout)
    else:
        join(*here, self, timeout)


def _polled() -> None:
    """The program asked whether another thread has acted, and it has not."""
    here = _here()
    if here and len(here[0].gate.threads) > 1:
        with suppress(Closed), inside(*here):
            here[0].gate.give_way(here[1])


def _is_alive(self: threading.Thread) -> bool:
    other = vars(self).get("_npudbg_thread")
    if other is not None and self is not threading.current_thread() and _here():
        if other.state != State.DONE:
            _polled()
        if other.state == State.DONE:
            _joined(other)
            _plain_join(self, 1)
    return _plain_is_alive(self)


def _empty(self: "queue.Queue[Any]") -> bool:
    empty = _plain_empty(self)
    if empty:
        _polled()
    return empty


def _observe(guarded: object) -> None:
    if isinstance(lock := vars(guarded)["_cond"]._lock, Lock):
        lock.observe()


def _is_set(self: threading.Event) -> bool:
    if not _plain_is_set(self):
        _polled()
        return False
    _observe(self)
    return True


class _SimpleQueue(vars(queue)["_PySimpleQueue"]):  # type: ignore[misc]
    """Python's own, whose waits take part. Seeing an item orders as taking it does."""

    def qsize(self) -> int:
        if count := len(self._queue):
            _observe(self._count)
        else:
            _polled()
        return count

    def empty(self) -> bool:
        return self.qsize() == 0


def _get(self: "queue.Queue[Any]", block: bool = True, timeout: float | None = None) -> Any:
    if not block:
        self.empty()
    return _plain_get(self, block, timeout)


def _sleep(seconds: float, /) -> None:
    here = _here()
    if here is None or not seconds >= 0:
        return _plain_sleep(seconds)
    machine, me = here
    with suppress(Closed), inside(machine, me):
        limit = deadline(me, max(seconds, _SHORTEST_SLEEP_S))
        while machine.gate.wait(me, "its sleep to end", limit, True):
            pass
    return None


def _monotonic() -> float:
    here = _here()
    return here[1].clock_ns / 1e9 if here else time.monotonic()


def _shutdown() -> None:
    """Python waits for the other threads on locks of its own, so wait for them in virtual time first."""
    hooks = threading._threading_atexits  # type: ignore[attr-defined]
    while hooks:
        hooks.pop()()
    main = threading.current_thread()
    while others := [
        t for t in threading.enumerate() if t is not main and not t.daemon and "_npudbg_thread" in vars(t)
    ]:
        others[0].join()
    _plain_shutdown()


class Shielded:
    """A signal handler that never runs in the middle of a runtime call, but at its end or in its wait."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        gate = active_gate()
        me = gate and gate.current(False)
        if gate and number == signal.SIGINT and gate.machine.recording.recorder:
            gate.machine.recording.recorder.count_interrupt()
        if me and me.depth:
            me.signals.append(partial(self.handler, number, frame))
            me.wake_now()
        else:
            self.handler(number, frame)


def _unshielded(handler: Any) -> Any:
    return handler.handler if isinstance(handler, Shielded) else handler


def _signal(signalnum: int, handler: Any) -> Any:
    is_function = callable(handler) and not isinstance(handler, signal.Handlers)
    return _unshielded(_plain_signal(signalnum, Shielded(handler) if is_function else handler))


@contextmanager
def in_virtual_time() -> Iterator[None]:
    replacements: list[tuple[Any, str, object]] = [
        (threading, "Lock", Lock),
        (threading, "_allocate_lock", Lock),
        (threading, "_CRLock", None),
        (threading, "_time", _monotonic),
        (threading, "_shutdown", _shutdown),
        (threading.Thread, "start", _start),
        (threading.Thread, "join", _join),
        (threading.Thread, "is_alive", _is_alive),
        (queue, "SimpleQueue", _SimpleQueue),
        (threading.Event, "is_set", _is_set),
        (queue.Queue, "empty", _empty),
        (queue.Queue, "get", _get),
        (queue, "time", _monotonic),
        (time, "sleep", _sleep),
        (signal, "signal", _signal),
        (signal, "getsignal", lambda signalnum: _unshielded(_plain_getsignal(signalnum))),
    ]
    with ExitStack() as undo:
        for owner, name, replacement in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        if threading.current_thread() is threading.main_thread() and callable(_plain_getsignal(signal.SIGINT)):
            undo.callback(lambda: _plain_signal(signal.SIGINT, _unshielded(_plain_getsignal(signal.SIGINT))))
            _signal(signal.SIGINT, _plain_getsignal(signal.SIGINT))
        yield
