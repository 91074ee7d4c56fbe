"""A stream of messages between one thread of a client and one of the engine's process."""

import select
import socket
import struct

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError

_HEADER = struct.Struct("<4sQ")
_MAGIC = b"npu1"
_PIECE_BYTES = 1 << 16
_LARGE_PIECE_BYTES = 1 << 20


class Gone(NpuError):
    """The process at the other end has ended, or has sent something that is no message."""

    def __init__(self, complaint: str | None = None) -> None:
        super().__init__(Code.SUSPECT_REMOTE_ERROR, "the process that this needs has ended")
        self.complaint = complaint


class Channel:
    """The two ends take turns, so at most one message is under way. `is_waiting` is true while this end has none."""

    def __init__(self, descriptor: int, shows_waits: bool = False) -> None:
        self._socket = socket.SocketType(fileno=descriptor)  # The plain type, whose methods nothing replaces.
        self._socket.setblocking(True)
        self._shows_waits = shows_waits
        self._received = bytearray()
        self.is_waiting = False
        self.unanswered = 0
        """How many replies are still to come for requests whose sender was interrupted."""

    def send(self, message: bytes) -> None:
        try:
            self._socket.sendall(_HEADER.pack(_MAGIC, len(message)) + message, socket.MSG_NOSIGNAL)
        except OSError:
            raise Gone from None

    def _next_piece(self, most_bytes: int) -> bytes:
        try:
            if self._shows_waits:
                self.is_waiting = True
                self._socket.recv(1, socket.MSG_PEEK)  # The flag is down before the bytes go, so `is_idle` cannot err.
                self.is_waiting = False
            piece = self._socket.recv(most_bytes)
        except OSError:
            raise Gone from None
        if not piece:
            raise Gone
        return piece

    def receive(self) -> memoryview:
        received = self._received
        while len(received) < _HEADER.size:
            received += self._next_piece(_PIECE_BYTES)
        magic, size_bytes = _HEADER.unpack_from(received)
        if magic != _MAGIC:
            raise Gone("has sent something that is no message of npudbg")
        end = _HEADER.size + size_bytes
        while len(received) < end:
            received += self._next_piece(min(end - len(received), _LARGE_PIECE_BYTES))
        self._received = received[end:]
        return memoryview(received)[_HEADER.size : end]

    @property
    def is_idle(self) -> bool:
        """Whether this end waits for a message, and none is there. Another thread may ask."""
        poller = select.poll()
        try:
            poller.register(self._socket, select.POLLIN)
        except ValueError:  # It has been closed.
            return True
        return not poller.poll(0) and self.is_waiting

    def close(self) -> None:
        self._socket.close()
