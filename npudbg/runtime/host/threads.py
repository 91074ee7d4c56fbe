"""The life of a thread that takes part in virtual time: its start, its end, and waiting for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import cast

from npudbg._core.calls import active_gate
from npudbg._core.host import Closed, State
from npudbg._core.locks import deadline
from npudbg.runtime.state.process import HostThread

plain_start = threading.Thread.start
plain_join = threading.Thread.join
_HOST_THREAD = "_npudbg_thread"
"""The attribute of a Python thread that holds its host thread."""


def host_thread_of(thread: threading.Thread) -> HostThread | None:
    """Return the host thread of a Python thread that was started under the simulation."""
    return vars(thread).get(_HOST_THREAD)


def calling_thread() -> HostThread | None:
    """Return the caller's host thread, if it takes part and is running the program's own code."""
    gate = active_gate()
    me = gate.current(False) if gate else None
    return me if me and not me.depth else None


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


def begin_as(me: HostThread) -> None:
    """Make a new thread of the operating system this host thread, and wait for its first turn."""
    me.cluster.gate.bind(me)
    take_turn(me)


def end_as(me: HostThread) -> None:
    """Take out the calling thread, which has run to its end."""
    cluster = me.cluster
    if me.state == State.AWAY or cluster.gate.before_runtime:
        take_turn(me)
    cluster.observer.thread_ended(me)
    for joiner in me.joiners:
        joiner.wake_now()
    me.process.threads.pop(me.id, None)
    cluster.ended_threads.add(threading.current_thread())
    cluster.gate.finish(me)


def _run_as(me: HostThread, body: Callable[[], object]) -> None:
    try:
        begin_as(me)
        body()
    finally:
        end_as(me)


def start_as(child: HostThread, thread: threading.Thread) -> None:
    """Start a Python thread as this host thread. It runs when its turn comes, not before this call returns."""
    gate = child.cluster.gate
    vars(thread).update({_HOST_THREAD: child, "run": partial(_run_as, child, thread.run)})
    with inside(gate.current()):
        try:
            plain_start(thread)
        except BaseException:
            gate.finish(child)
            raise
        child.os_ids = thread.ident, thread.native_id


def new_child(me: HostThread, name: str) -> HostThread:
    """Return a new host thread of the caller's process, which knows all that the caller knows to be over."""
    with inside(me):
        child = me.process.new_thread(name, me.clock_ns + me.cluster.chip.costs.create_ns)
        child.seen = me.seen
    return child


def start(me: HostThread, thread: threading.Thread) -> None:
    with inside(me):
        start_as(new_child(me, thread.name), thread)


def learn_from_ended(other: HostThread | None) -> None:
    """Order the caller after another thread, if that has ended."""
    gate = active_gate()
    if other and gate and other.state == State.DONE and (me := gate.current(False)):
        if gate.before_runtime and not me.depth:
            take_turn(me)
        me.learn(other.seen)


def wait_for_end(me: HostThread, other: HostThread, timeout: float | None = None) -> None:
    with inside(me):
        deadline_ns = -1 if timeout is None else deadline(me, max(timeout, 0))
        other.joiners.append(me)
        try:
            while other.state != State.DONE and me.cluster.gate.wait(me, other, deadline_ns, paced=True):
                pass
        finally:
            other.joiners.remove(me)
    learn_from_ended(other)


def join(me: HostThread, thread: threading.Thread, timeout: float | None = None) -> None:
    other = cast(HostThread, host_thread_of(thread))
    wait_for_end(me, other, timeout)
    if other.state == State.DONE:
        plain_join(thread)
