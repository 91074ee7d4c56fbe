"""Joins the run, in a process that npudbg started or that descends from one, when it first needs a device."""

import os
import shlex
import socket
import sys
from _thread import RLock

import msgspec

from npudbg._core.calls import active_gate
from npudbg.errors import NpudbgError
from npudbg.runner.job import Descriptors, Job
from npudbg.runtime.host.clients import messages
from npudbg.runtime.host.run_folder import RUN_FOLDER, socket_address
from npudbg.text import storable

_LONGEST_COMMAND = 4096
_lock = RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _hello() -> messages.Hello:
    command = storable(shlex.join(getattr(sys, "argv", ())))[:_LONGEST_COMMAND]
    compute_threads = _number_in(messages.THREADS_VARIABLE)
    return messages.Hello(messages.VERSION, command, _number_in("RANK"), messages.this_thread(), compute_threads)


def _knock(connection: socket.socket) -> tuple[bytes, list[int]]:
    try:
        with socket_address(os.environ[RUN_FOLDER]) as address:
            connection.connect(address)
        messages.send(connection, _hello())
    except OSError:
        return b"", []
    return messages.receive(connection)


def _join() -> None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.setblocking(True)  # Whatever default timeout the program has set.
    packet, descriptors = _knock(connection)
    answer = msgspec.json.decode(packet, type=messages.Answer) if packet else None
    if isinstance(answer, messages.Welcome):
        from npudbg.runtime.host.clients.membership import Membership

        Membership(connection, descriptors)
        return
    connection.close()
    if isinstance(answer, messages.Refusal):
        raise NpudbgError(answer.why)
    if isinstance(answer, messages.BeHost):
        from npudbg.runner.child import Child

        Child(Job(msgspec.json.decode(answer.job, type=Job).options, Descriptors(*descriptors))).adopt()


def join_the_run() -> None:
    """Host the run's engine, or become its client. If the run is over, nothing happens."""
    with _lock:
        if active_gate() is None:
            _join()
