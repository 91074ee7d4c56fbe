"""Makes a relative path mean in the engine what it means in the client that gave it."""

import ctypes
import os
from contextlib import suppress

from npudbg.runtime.state.cluster import Cluster

_CLONE_FS = 0x200


class _Shared:
    """The working folder of the threads that have none of their own."""

    folder: str | None = None


class WorkingFolder:
    """The working folder of the calling thread, which stands for a client's.

    Containers often refuse a thread a folder of its own. The whole process then follows whichever client runs, unless
    it has a program of its own, whose folder must stay.
    """

    def __init__(self, cluster: Cluster) -> None:
        has_own = ctypes.CDLL(None).unshare(_CLONE_FS) == 0
        self._current = _Shared() if has_own else cluster.part(_Shared)
        self._may_change = has_own or cluster.gate.process is None

    def follow(self, folder: str | None) -> None:
        if folder and folder != self._current.folder and self._may_change:
            self._current.folder = folder
            with suppress(OSError):
                os.chdir(folder)
