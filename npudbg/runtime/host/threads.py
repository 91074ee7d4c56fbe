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


def _run_as(me: HostThread, body: Callable[[], object]) -> None:
    cluster = me.cluster
    cluster.gate.bind(me)
    try:
        take_turn(me)
        body()
    finally:
        if me.state == State.AWAY or cluster.gate.before_runtime:
            take_turn(me)
        cluster.observer.thread_ended(me)
        for joiner in me.joiners:
            joiner.wake_now()
        me.process.threads.pop(me.id, None)
        cluster.ended_threads.add(threading.current_thread())
        cluster.gate.finish(me)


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


def start(me: HostThread, thread: threading.Thread) -> None:
    """Start a thread of the caller's process, which knows all that the caller knows to be over."""
    with inside(me):
        child = me.process.new_thread(thread.name, me.clock_ns + me.cluster.chip.costs.create_ns)
        child.seen = me.seen
        start_as(child, thread)


def learn_from_ended(other: HostThread | None) -> None:
    """Order the caller after another thread, if that has ended."""
    gate = active_gate()
    if other and gate and other.state == State.DONE and (me := gate.current(False)):
        if gate.before_runtime and not me.depth:
            take_turn(me)
        me.learn(other.seen)


def join(me: HostThread, thread: threading.Thread, timeout: float | None = None) -> None:
    other = cast(HostThread, host_thread_of(thread))
    with inside(me):
        deadline_ns = -1 if timeout is None else deadline(me, max(timeout, 0))
        other.joiners.append(me)
        try:
            while other.state != State.DONE and me.cluster.gate.wait(me, other, deadline_ns, paced=True):
                pass
        finally:
            other.joiners.remove(me)
    if other.state == State.DONE:
        learn_from_ended(other)
        plain_join(thread)
