"""The lines of a log that may tell of a failure, each with a look at those that follow it."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from npudbg._core.sieve import Sieve
from npudbg.formats.files import PIECE_BYTES, Source, tidied

MOST_COPIES = 200
MOST_OF_A_WORDING = 20_000
_LONGEST_LINE = 20_000
_LINES_AHEAD = 8
_ESCAPE = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|#033|␛|\ufffd)\[[0-9;?]{0,20}[A-Za-z]")
_QUOTED_BREAK = re.compile(r"(?:\\{1,2}r)?\\{1,2}n")


def _cleaned(raw: bytes) -> str:
    """Return a line as text, without the codes that colour it."""
    return _ESCAPE.sub("", tidied(raw.decode(errors="replace"))).rstrip()


class Line(NamedTuple):
    number: int
    text: str
    buffer: bytes
    stop: int

    def following(self) -> Iterator[str]:
        """Yield the next few lines, over which a message may go on."""
        start = self.stop + 1
        for _ in range(_LINES_AHEAD):
            if start >= len(self.buffer):
                return
            stop = self.buffer.find(b"\n", start)
            stop = len(self.buffer) if stop < 0 else stop
            yield _cleaned(self.buffer[start : min(stop, start + _LONGEST_LINE)])
            start = stop + 1


def new_sieve(marks: Iterable[str], quiet_marks: Iterable[str] = ()) -> Sieve:
    return Sieve(marks, quiet_marks, MOST_COPIES, MOST_OF_A_WORDING)


def _unquoted(line: Line) -> Iterator[Line]:
    """Yield the lines of a message that was printed as a quoted string, as JSON logs and `repr` do."""
    buffer = _QUOTED_BREAK.sub("\n", line.text).replace("\\t", " ").replace('\\"', '"').encode()
    stop = -1
    for part in buffer.split(b"\n"):
        stop += len(part) + 1
        yield Line(line.number, part[:_LONGEST_LINE].decode(errors="replace"), buffer, stop)


def _start_of_last_lines(buffer: bytes) -> int:
    """Return where the lines begin that must wait for the next piece, to see what follows them."""
    end = len(buffer)
    for _ in range(_LINES_AHEAD + 1):
        end = max(buffer.rfind(b"\n", 0, end), 0)
    if len(buffer) - end > PIECE_BYTES:  # Such long lines are no messages, and must not pile up.
        return len(buffer)
    return end + 1 if end else 0


def marked_lines(source: Source, sieve: Sieve) -> Iterator[Line]:
    """Yield the lines of a file that pass the sieve."""
    waiting = b""
    for piece in chain(source.text_pieces(newline=None), [None]):
        buffer = waiting + (piece or "").replace("\u00a0", " ").replace("\0", "").encode(errors="replace")
        end = len(buffer) if piece is None else _start_of_last_lines(buffer)
        for number, start, stop in sieve.sift(buffer, end):
            line = Line(number, _cleaned(buffer[start:stop]), buffer, stop)
            if "\\n" in line.text:
                yield from _unquoted(line)
            else:
                yield line._replace(text=line.text[:_LONGEST_LINE])
        waiting = buffer[end:]
