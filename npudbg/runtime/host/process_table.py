"""The processes and threads of a run, as Linux shows them in /proc."""

import fcntl
import os
import posix
import resource
import struct
from contextlib import suppress
from typing import NamedTuple

from npudbg.runtime.host.run_folder import RUN_FOLDER

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_IS_EXITING = 0x4
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 0x8
_PIDFD_INFO = struct.Struct("Q52xi")


class Status(NamedTuple):
    """What the kernel says of a process or a thread."""

    state: str
    parent: int
    cpu_s: float
    start_ticks: int

    @property
    def has_ended(self) -> bool:
        return self.state in "ZX"

    @property
    def is_asleep(self) -> bool:
        """Whether it waits for something other than a processor or a disk. One that is stopped does not."""
        return self.state in "SIZX"


def _read(path: str, most_bytes: int = 1 << 12) -> bytes:
    """Return a file of /proc, or nothing if its process has gone. It reads past the replacements in `os`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return posix.read(descriptor, most_bytes)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _environment_of(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/environ", 1 << 20).split(b"\0")


def has_rank(pid: int) -> bool:
    """Return whether a launcher has started the process as a rank."""
    return any(entry.startswith(b"RANK=") for entry in _environment_of(pid))


def status_of(pid: int, thread: int | None = None) -> Status | None:
    fields = _read(f"/proc/{pid}/task/{thread or pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    cpu_s = (int(fields[11]) + int(fields[12])) / _TICKS_PER_S
    return Status(fields[0].decode(), int(fields[1]), cpu_s, int(fields[19]))


def threads_of(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def has_children(pid: int) -> bool:
    return any(_read(f"/proc/{pid}/task/{thread}/children") for thread in threads_of(pid))


def waits_for_a_lock(pid: int, thread: int) -> bool:
    return b"futex" in _read(f"/proc/{pid}/task/{thread}/wchan")


def naps_of(pid: int, thread: int) -> int | None:
    """Return how often a thread has ever blocked, if it is in a sleep that ends by itself. Otherwise return None."""
    if b"nanosleep" not in _read(f"/proc/{pid}/task/{thread}/wchan"):
        return None
    after = _read(f"/proc/{pid}/task/{thread}/status").partition(b"\nvoluntary_ctxt_switches:")[2].split()
    return int(after[0]) if after else None


def own_waits_and_writes() -> tuple[int, bytes]:
    """Return two counts for the calling thread: how often it has blocked, and how often it has called `write`."""
    writes = _read("/proc/thread-self/io").partition(b"syscw:")[2].partition(b"\n")[0]
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, writes


def wait_status_of(pid: int, pidfd: int | None) -> int | None:
    """Return how a process that is exiting ends, as `waitpid` tells its parent. None if Linux no longer knows."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) > 49 and int(fields[6]) & _IS_EXITING:
        return int(fields[49])
    if pidfd is not None:
        with suppress(OSError):  # Before 6.15, the kernel forgets the status once the parent has it.
            known, status = _PIDFD_INFO.unpack(
                fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            )
            if known & _PIDFD_INFO_EXIT:
                return int(status)
    return None


class ProcessTable:
    """Finds the processes of a run: those that have its folder in their environment, and their children."""

    def __init__(self, folder: str) -> None:
        self._mark = os.fsencode(f"{RUN_FOLDER}={folder}")
        self._parents: dict[int, int] = {}
        self._others: set[int] = set()

    def members(self) -> dict[int, int]:
        """Return the pid of each process of the run, with that of the parent which it had when it was first seen."""
        present = {int(name) for name in os.listdir("/proc") if name.isdecimal()}
        self._others &= present
        self._parents = {pid: parent for pid, parent in self._parents.items() if pid in present}
        for pid in sorted(present - self._others - self._parents.keys()):
            status = status_of(pid)
            if status and (status.parent in self._parents or self._mark in _environment_of(pid)):
                self._parents[pid] = status.parent
            else:
                self._others.add(pid)
        return dict(self._parents)
