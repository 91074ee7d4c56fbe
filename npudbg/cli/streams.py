"""Makes the standard streams safe to use when they are closed, full, or lead to a reader that has left."""

import io
import os
import sys
from typing import Any, TextIO

from npudbg.errors import NpudbgError


class ReaderLeft(BaseException):
    """Whatever read the standard output has stopped reading, as `head` does. The command should end quietly."""


class _Diagnostics(io.FileIO):
    """A standard stream that drops what it cannot write, since there is no other place to complain."""

    has_failed = False

    def write(self, data: Any) -> int:
        if not self.has_failed:
            try:
                return super().write(data)
            except OSError as error:
                self.has_failed = True
                self.complain(error)
        return len(data)

    def complain(self, error: OSError) -> None:
        """React to the first write that fails."""


class _Data(_Diagnostics):
    """A standard stream whose first failed write ends the command."""

    def complain(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            raise ReaderLeft from None
        raise NpudbgError(f"Cannot write to the standard output: {error.strerror}. Send it somewhere else.") from None


def _reopened(stream: TextIO, kind: type[_Diagnostics]) -> TextIO:
    raw = kind(stream.fileno(), "w", closefd=False)
    is_watched = kind is _Diagnostics or stream.isatty()
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=is_watched)


def _placeholder(mode: str) -> Any:
    """Return a stream that is empty when read and fails when written. It keeps other files off a closed descriptor."""
    return os.fdopen(os.open(os.devnull, os.O_RDONLY), mode, closefd=False)


def guard_standard_streams() -> None:
    """Replace the standard streams, so that no command needs to handle their failures."""
    sys.stdin = sys.stdin or _placeholder("r")
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout or _placeholder("w"), _Data)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr or _placeholder("w"), _Diagnostics)
