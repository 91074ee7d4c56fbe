"""Keeps a copy of what a client prints, so that each rank's output can be read apart.

The client appends to a memory file, and the engine reads that at the client's next request. So the last words of a
process that is killed are not lost.
"""

import os
import posix
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby

from npudbg.runtime.state.process import Process
from npudbg.trace import records

_MOST_BYTES = 16 << 20
_CUT = "\n[npudbg keeps only the first 16 MiB of a process's output.]\n"
_STREAMS = {b"1": "stdout", b"2": "stderr"}
_PIECE_END = b"\xff"
"""No text in UTF-8 has this byte."""


class Tee:
    """The client's side. `has_news` is set by each write."""

    def __init__(self, file: int) -> None:
        self.has_news = False
        self._file = file
        self._pid = os.getpid()
        self._bytes_left = _MOST_BYTES
        for mark, name in _STREAMS.items():
            with suppress(AttributeError):  # The program may have put anything there.
                stream = getattr(sys, name)
                stream.write = self._copying(stream.write, mark)

    def _copying(self, plain: Callable[[str], int], mark: bytes) -> Callable[[str], int]:
        def write(text: str, /) -> int:
            count = plain(text)
            if text and self._bytes_left > 0 and os.getpid() == self._pid:
                data = text.encode(errors="backslashreplace")[: self._bytes_left]
                self._bytes_left -= len(data)
                with suppress(OSError):
                    posix.write(self._file, mark + data + (b"" if self._bytes_left else _CUT.encode()) + _PIECE_END)
                self.has_news = True
            return count

        return write


class Printed:
    """The engine's side."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self.file = os.memfd_create("npudbg output")
        self._offset = 0

    def record(self) -> None:
        """Give what is new its rows."""
        cluster = self._process.cluster
        data = os.pread(self.file, min(os.fstat(self.file).st_size - self._offset, 2 * _MOST_BYTES), self._offset)
        *pieces, unfinished = data.split(_PIECE_END)
        self._offset += len(data) - len(unfinished)
        for mark, alike in groupby(pieces, lambda piece: piece[:1]):
            text = b"".join(piece[1:] for piece in alike).decode(errors="replace")
            row_id = cluster.recording.next_id(records.Output)
            stream = _STREAMS.get(mark, "stdout")
            cluster.recording.write(records.Output(row_id, self._process.id, cluster.engine.now_ns, stream, text))
