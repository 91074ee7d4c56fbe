"""Makes Python's threads, locks, queues and sleeps take part in virtual time, by replacing them for a while."""

import _thread
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from npudbg._core.host import Closed
from npudbg._core.locks import Lock, deadline
from npudbg.runtime.host import handovers, process_table, signals, threads, virtual_clock
from npudbg.runtime.host.program_shape import is_in_a_loop
from npudbg.runtime.host.replacing import Replacement, replace, replace_once_imported
from npudbg.runtime.host.run_folder import VIRTUAL_CLOCK
from npudbg.runtime.host.threads import calling_thread, give_way, host_thread_of, inside
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import in_engine

_SHORTEST_SLEEP_S = 1e-6
_plain_is_alive = threading.Thread.is_alive
_plain_is_set = threading.Event.is_set
_plain_allocate_lock = _thread.allocate_lock
_plain_sleep = time.sleep
_plain_get = queue.Queue.get
_plain_empty = queue.Queue.empty
_plain_shutdown: Callable[[], None] = threading._shutdown  # type: ignore[attr-defined]


def _start(self: threading.Thread) -> None:
    me = calling_thread()
    if me is None or self.ident is not None:
        threads.plain_start(self)
    else:
        threads.start(me, self)


def _start_new_thread(function: Callable[..., object], args: tuple[object, ...], kwargs: Any = None, /) -> int:
    if calling_thread() is None or not (callable(function) and isinstance(args, tuple)):
        return threads.plain_start_new_thread(function, args, kwargs or {})
    thread = threading.Thread(target=function, args=args, kwargs=kwargs, daemon=True)
    thread.start()
    return thread.ident or 0


def _allocate_lock() -> object:
    is_for_an_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
    return _plain_allocate_lock() if is_for_an_import else Lock()  # That two threads import a module orders nothing.


def _join(self: threading.Thread, timeout: float | None = None) -> None:
    me = calling_thread()
    other = host_thread_of(self)
    if me is None or other is None or other is me or threads.has_ended(self):
        threads.learn_from_ended(other)
        threads.plain_join(self, timeout)
    else:
        threads.join(me, self, timeout)


def _is_alive(self: threading.Thread) -> bool:
    other = host_thread_of(self)
    if other is not None and self is not threading.current_thread() and calling_thread():
        if not threads.has_ended(self):
            give_way()
        if threads.has_ended(self):
            threads.learn_from_ended(other)
            threads.plain_join(self, 1)
    return _plain_is_alive(self)


def _empty(self: "queue.Queue[Any]") -> bool:
    is_empty = _plain_empty(self)
    if is_empty:
        give_way()
    return is_empty


def _observe(event_or_semaphore: object) -> None:
    """Learn what taking the object's lock would teach."""
    lock = vars(event_or_semaphore)["_cond"]._lock
    if isinstance(lock, Lock):
        lock.observe()


def _is_set(self: threading.Event) -> bool:
    if not _plain_is_set(self):
        give_way()
        return False
    _observe(self)
    return True


class _SimpleQueue(vars(queue)["_PySimpleQueue"]):  # type: ignore[misc]
    """Python's own SimpleQueue, whose waits take part. Seeing an item orders threads as taking it does."""

    def qsize(self) -> int:
        if count := len(self._queue):
            _observe(self._count)
        else:
            give_way()
        return count

    def empty(self) -> bool:
        return self.qsize() == 0


def _get(self: "queue.Queue[Any]", block: bool = True, timeout: float | None = None) -> Any:
    if not block:
        self.empty()  # It is a poll, so it gives way if there is nothing.
    return _plain_get(self, block, timeout)


@in_engine
def _is_idle_so_far(me: HostThread) -> bool:
    return not (me.task_count or me.context or threads.uses_a_device(me.process))


def _is_launcher(me: HostThread) -> bool:
    """Return whether the process only waits for others. How often it sleeps meanwhile must not move their clocks."""
    return _is_idle_so_far(me) and process_table.has_children(os.getpid())


def _sleep(seconds: float, /) -> None:
    me = calling_thread()
    if me is None or not seconds >= 0 or _is_launcher(me):
        _plain_sleep(seconds)
    else:
        sleep_as(me, seconds, is_in_a_loop)


@in_engine
def sleep_as(me: HostThread, seconds: float, is_polling: Callable[[], bool]) -> None:
    since_ns = me.clock_ns
    with suppress(Closed), inside(me):
        deadline_ns = deadline(me, max(seconds, _SHORTEST_SLEEP_S))
        while me.cluster.gate.wait(me, "its sleep to end", deadline_ns, paced=True):
            pass
    if len(me.cluster.threads) > 1 or me.cluster.ended_threads or me.process.home:
        me.cluster.observer.thread_slept(me, since_ns, me.process.at_home(is_polling))


@in_engine
def _clock_ns(me: HostThread) -> int:
    return me.clock_ns + me.skipped_ns


def _monotonic() -> float:
    me = calling_thread()
    return _clock_ns(me) / 1e9 if me else time.monotonic()


def _simulated_ns() -> int | None:
    me = calling_thread()
    return None if me is None or _is_launcher(me) else _clock_ns(me)


def _shutdown() -> None:
    """Wait for the other threads in virtual time, before Python waits for them on locks of its own."""
    hooks = threading._threading_atexits  # type: ignore[attr-defined]
    while hooks:
        hooks.pop()()
    main = threading.current_thread()
    while others := [
        one for one in threading.enumerate() if one is not main and not one.daemon and host_thread_of(one)
    ]:
        others[0].join()
    _plain_shutdown()


_REPLACEMENTS: list[Replacement] = [
    (_thread, "allocate_lock", _allocate_lock),
    (_thread, "start_new_thread", _start_new_thread),
    (threading, "Lock", Lock),
    (threading, "_allocate_lock", Lock),
    (threading, "_CRLock", None),
    (threading, "_time", _monotonic),
    (threading, "_shutdown", _shutdown),
    (threading.Thread, "start", _start),
    (threading.Thread, "join", _join),
    (threading.Thread, "is_alive", _is_alive),
    (threading.Event, "is_set", _is_set),
    (queue, "SimpleQueue", _SimpleQueue),
    (queue, "time", _monotonic),
    (queue.Queue, "empty", _empty),
    (queue.Queue, "get", _get),
    (time, "sleep", _sleep),
    *signals.REPLACEMENTS,
]


def is_in_virtual_time() -> bool:
    return time.sleep is not _plain_sleep


@contextmanager
def in_virtual_time() -> Iterator[None]:
    with ExitStack() as undo:
        replace(undo, _REPLACEMENTS)
        if VIRTUAL_CLOCK in os.environ:
            replace(undo, virtual_clock.replacements(_simulated_ns))
        replace_once_imported(undo, handovers.BY_MODULE)
        undo.enter_context(signals.interrupt_deferred())
        yield
