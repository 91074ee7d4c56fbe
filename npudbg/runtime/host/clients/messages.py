"""What a client and the engine tell each other on the run's socket, each as one packet of JSON.

Calls do not go this way. Each thread has a channel of its own for those, which it hands over with `NewThread`.
"""

import socket
import sys
import threading
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from npudbg import __version__

VERSION = f"npudbg {__version__} on Python {sys.version_info.major}.{sys.version_info.minor}"
THREADS_VARIABLE = "OMP_NUM_THREADS"
LONGEST_PACKET = 1 << 17
MOST_DESCRIPTORS = 250


class Hello(Struct, tag=True):
    version: str
    command: str
    rank: int | None
    thread: "NewThread"
    """The thread that first needs a device."""
    compute_threads: int | None = None


class NewThread(Struct, tag=True):
    name: str
    ident: int
    native_id: int
    proxy: int | None = None
    """The number of the client's proxy for the host thread, if that has been made in advance."""


class Interrupt(Struct, tag=True):
    """A signal has come for a thread that is in a call."""

    native_id: int


class Rouse(Struct, tag=True):
    """A thread that takes no part has released a lock for which this thread waits."""

    native_id: int


class Waits(Struct, tag=True):
    """A thread begins or ends a wait that only another process can end."""

    native_id: int
    begins: bool


class Exits(Struct, tag=True):
    status: int


class Terminated(Struct, tag=True):
    """The process has got SIGTERM. It dies of that once it is sent any packet."""


class Welcome(Struct, tag=True):
    """It carries two channels, and the files of the output, of pinned memory and of each device's memory."""

    process_id: int


class BeHost(Struct, tag=True):
    """The run has no engine yet, and this process is to host it. The descriptors are those of the job."""

    job: msgspec.Raw


class Refusal(Struct, tag=True):
    why: str


Notice = Hello | NewThread | Interrupt | Rouse | Waits | Exits | Terminated
Answer = Welcome | BeHost | Refusal


def this_thread(proxy: int | None = None) -> NewThread:
    known = next((thread for thread in threading.enumerate() if thread.ident == threading.get_ident()), None)
    return NewThread(known.name if known else "thread", threading.get_ident(), threading.get_native_id(), proxy)


def send(connection: socket.socket, message: Notice | Answer, descriptors: Sequence[int] = ()) -> None:
    """Send one packet. It goes past the replacements of handovers.py, since it is none of the program's."""
    rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []
    socket.SocketType.sendmsg(connection, [msgspec.json.encode(message)], attached, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    """Return one packet with its descriptors. The packet is empty if the other end has closed."""
    room = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
    try:
        packet, attached, _, _ = socket.SocketType.recvmsg(connection, LONGEST_PACKET, room, socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        return b"", []
    return packet, [descriptor for _, _, rights in attached for descriptor in memoryview(rights).cast("i")]
