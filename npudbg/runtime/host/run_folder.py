"""The folder through which the processes of a run find it. Only its owner may enter it, and it holds one socket."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

RUN_FOLDER = "NPUDBG_RUN"
"""The environment variable that names the folder."""
_CREDENTIALS = struct.Struct("iII")


@contextmanager
def socket_address(folder: str) -> Iterator[str]:
    """Give an address of the run's socket that is short enough for the system, however long the folder's path is."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def pid_behind(connection: socket.socket) -> int:
    """Return the process that made a connection."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[0])


MODELLED_RANKS = "NPUDBG_RANKS"
"""The environment variable that holds the size of the job under --ranks."""
TRACE = "NPUDBG_TRACE"
"""The environment variable that holds the path of the run's trace."""
VIRTUAL_CLOCK = "NPUDBG_VIRTUAL_CLOCK"
"""The environment variable that is set under --virtual-clock."""
