"""The life of a thread that takes part in virtual time: its start, its end, and waiting for it."""

import _thread
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import cast

from npudbg._core.calls import Gate, active_gate, active_link
from npudbg._core.host import Closed, State
from npudbg._core.locks import deadline
from npudbg.runtime.state.process import HostThread, Process
from npudbg.runtime.state.remote import in_engine, is_remote

plain_start = threading.Thread.start
plain_join = threading.Thread.join
plain_start_new_thread = _thread.start_new_thread
UNSEEN: set[int] = set()
"""The system's ids for npudbg's own threads in this process."""
_HAS_ENDED = "_npudbg_has_ended"
_HOST_THREAD = "_npudbg_thread"
"""The attribute of a Python thread that holds its host thread."""


def host_thread_of(thread: threading.Thread) -> HostThread | None:
    """Return the host thread of a Python thread that was started under the simulation."""
    return vars(thread).get(_HOST_THREAD)


def calling_thread() -> HostThread | None:
    """Return the caller's host thread, if it takes part and is running the program's own code."""
    if link := active_link():
        caller = link.caller()
        return caller.me if caller else None
    gate = active_gate()
    me = gate.current(False) if gate else None
    return me if me and not me.depth else None


def start_unseen(function: Callable[[], object]) -> None:
    """Start a thread of npudbg's own, which takes no part, and which `threading` does not list."""

    def run() -> None:
        UNSEEN.add(_thread.get_native_id())
        try:
            function()
        finally:
            UNSEEN.discard(_thread.get_native_id())

    plain_start_new_thread(run, ())


def uses_a_device(process: Process) -> bool:
    contexts = (context for device in process.cluster.devices for context in device.contexts.values())
    return any(context.share.process is process for context in contexts)


def may_have_woken_others(me: HostThread) -> None:
    """Note that the thread has sent something, for which a thread of another process may be waiting outside."""
    gate = me.cluster.gate
    if gate.is_shared and gate.has_away_thread():
        gate.is_unsettled = True


def learn_from_all(me: HostThread) -> None:
    """Order the thread after all that any other knows to be over, since npudbg cannot see whom it has heard from."""
    for process in me.cluster.processes:
        me.learn(process.seen_at_end)
    for other in me.cluster.threads:
        me.learn(other.seen)


@contextmanager
def inside(me: HostThread, cost_ns: int = 0) -> Iterator[None]:
    """Hold the turn, or wait for it, for the length of the block, as a runtime call does."""
    me.cluster.gate.enter(me, cost_ns)
    try:
        yield
    finally:
        me.cluster.gate.leave(me)


def take_turn(me: HostThread) -> None:
    """Wait for the thread's turn, and let the checks catch up with what it has done since its last call."""
    with suppress(Closed), inside(me):
        pass


@in_engine
def _give_way(me: HostThread) -> None:
    if len(me.cluster.threads) > 1:
        with suppress(Closed), inside(me):
            me.cluster.gate.give_way(me)


def give_way() -> None:
    """Let other threads run, because the program asked whether one has acted, and none has."""
    if me := calling_thread():
        _give_way(me)


def begin_as(me: HostThread) -> None:
    """Make a new thread of the operating system this host thread, and wait for its first turn."""
    if is_remote(me):
        active_link().attach(me)
        return
    me.os_ids = _thread.get_ident(), _thread.get_native_id()
    me.cluster.gate.bind(me)
    take_turn(me)


def take_out(thread: HostThread) -> None:
    """Take out a thread that has ended, or that will never run again."""
    process = thread.process
    thread.cluster.observer.thread_ended(thread)
    if thread.seen is not None:
        process.seen_at_end = thread.seen.joined(process.seen_at_end)
    for joiner in thread.joiners:
        joiner.wake_now()
    process.threads.pop(thread.id, None)
    thread.cluster.gate.finish(thread)


@in_engine
def _end(me: HostThread) -> None:
    if me.state == State.AWAY or me.cluster.gate.before_runtime:
        take_turn(me)
    if me.process.home is None:
        me.cluster.ended_threads.add(threading.current_thread())
    take_out(me)


def end_as(me: HostThread) -> None:
    """Take out the calling thread, which has run to its end."""
    if is_remote(me):
        vars(threading.current_thread())[_HAS_ENDED] = True
    _end(me)
    if is_remote(me):
        active_link().detach()


def has_ended(thread: threading.Thread) -> bool:
    """Return whether the part of a thread that was started under the simulation is over. It may live a moment more."""
    other = host_thread_of(thread)
    if other is None or is_remote(other):
        return _HAS_ENDED in vars(thread)
    return other.state == State.DONE


def _run_as(me: HostThread, body: Callable[[], object]) -> None:
    pid = os.getpid()
    try:
        begin_as(me)
        body()
    finally:
        if os.getpid() == pid:
            end_as(me)


def _holding_turn() -> AbstractContextManager[None]:
    link = active_link()
    return link.holding_turn() if link else inside(cast(Gate, active_gate()).current())


def start_as(child: HostThread, thread: threading.Thread) -> None:
    """Start a Python thread as this host thread. It runs when its turn comes, not before this call returns."""
    vars(thread).update({_HOST_THREAD: child, "run": partial(_run_as, child, thread.run)})
    with _holding_turn():
        try:
            plain_start(thread)
        except BaseException:
            child.cluster.gate.finish(child)
            raise
        child.os_ids = thread.ident, thread.native_id


@in_engine
def _new_child(me: HostThread, name: str) -> HostThread:
    with inside(me):
        child = me.process.new_thread(name, me.clock_ns + me.cluster.chip.costs.create_ns)
        child.seen = me.seen
    return child


def new_child(me: HostThread, name: str) -> HostThread:
    """Return a new host thread of the caller's process, which knows all that the caller knows to be over."""
    if is_remote(me):
        active_link().is_threaded = True
    return _new_child(me, name)


def start(me: HostThread, thread: threading.Thread) -> None:
    with _holding_turn():
        start_as(new_child(me, thread.name), thread)


@in_engine
def _learn_from(me: HostThread, other: HostThread) -> None:
    if other.state == State.DONE:
        if me.cluster.gate.before_runtime and not me.depth:
            take_turn(me)
        me.learn(other.seen)


def learn_from_ended(other: HostThread | None) -> None:
    """Order the caller after another thread, if that has ended."""
    gate = active_gate()
    if other and gate and (me := gate.current(False)) and is_remote(me) == is_remote(other):
        _learn_from(me, other)


@in_engine
def wait_for_end(me: HostThread, other: HostThread, timeout: float | None = None) -> None:
    with inside(me):
        deadline_ns = -1 if timeout is None else deadline(me, max(timeout, 0))
        other.joiners.append(me)
        try:
            while other.state != State.DONE and me.cluster.gate.wait(me, other, deadline_ns, paced=True):
                pass
        finally:
            other.joiners.remove(me)
    _learn_from(me, other)


def join(me: HostThread, thread: threading.Thread, timeout: float | None = None) -> None:
    wait_for_end(me, cast(HostThread, host_thread_of(thread)), timeout)
    if has_ended(thread):
        plain_join(thread)
