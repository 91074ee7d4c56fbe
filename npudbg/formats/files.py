"""A user's file as bytes, as text and as lines, whether it is compressed or not."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from npudbg.errors import NpudbgError
from npudbg.text import encoding_of, size

PIECE_BYTES = 1 << 20
HEAD_BYTES = 1 << 16
LARGEST_BYTES_BY_KIND = {
    "snapshot": 4 << 30,
    "flight_recorder": 1 << 30,
    "dump": 8 << 30,
    "communication": 1 << 30,
    "cluster_communication": 1 << 30,
    "communication_matrix": 1 << 30,
    "cluster_communication_matrix": 1 << 30,
    "run_info": 64 << 20,
}
"""The limits of the kinds that are read into memory whole. All others are read piece by piece."""
_LONGEST_LINE = 16 << 20
_ALWAYS_UNPACKED_BYTES = 256 << 20
_MOST_UNPACKED_BYTES = 256 << 30
_HIGHEST_RATIO = 500
_COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9]1AY", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
}
_HIGH_BYTES = bytes(range(0x80, 0x100))
_INVISIBLE = str.maketrans({"\0": None, "\ufeff": None, "\u00a0": " "})
Progress = Callable[[str], object]
"""A function that is told now and then, in a few words, how far the work is."""


class Refusal(NpudbgError):
    """A file cannot be imported. `problem` says why, in words that follow the file's name."""

    def __init__(self, name: str, problem: str, next_step: str) -> None:
        super().__init__(f"{name} {problem}. {next_step}.")
        self.name = name
        self.problem = problem
        self._parts = name, problem, next_step

    def __reduce__(self) -> tuple[Any, ...]:
        return Refusal, self._parts


@dataclass(eq=False)
class Source:
    """One input file. `name` is what messages call it, and `kind` what it was found to be.

    Three kinds stand for files that are not read, and `reason` then says why: "unreadable" for a file that has a
    problem, "other" for one that is of no use to npudbg, and "repeated" for another form of what is read.
    """

    path: Path
    name: str
    kind: str = ""
    reason: str = ""
    is_cut: bool = False
    """Whether the file is compressed and ends too early. This is known once it has been read to its end."""
    archive: "Source | None" = None
    """The archive that the file was unpacked from, for as long as it is needed."""
    on_read: Callable[[int], object] | None = field(default=None, repr=False)
    """Called with the number of stored bytes that were read since the last call."""

    @property
    def is_read(self) -> bool:
        return self.kind not in ("unreadable", "other", "repeated")

    @property
    def unpacked_name(self) -> str:
        """The file's own name, without the suffix of a compression."""
        return re.sub(r"(?<=.)\.(gz|bz2|xz)$", "", self.path.name, flags=re.IGNORECASE)

    def reference(self) -> list[str]:
        """Return the file's kind, path and name, and after them its archive's. A trace keeps them to find it again."""
        return [self.kind, str(self.path.absolute()), self.name, *(self.archive.reference() if self.archive else ())]

    def refuse(self, problem: str, next_step: str = "Copy it again, or export it anew") -> Refusal:
        """Return the error that turns this file down."""
        return Refusal(self.name, problem, next_step)

    def unreadable(self, error: OSError) -> Refusal:
        return self.refuse(f"cannot be read: {error.strerror}", "Check the path and its permissions")

    def check_size(self, size_bytes: int) -> None:
        """Refuse the file if its kind has a limit and it has more bytes than that."""
        limit = LARGEST_BYTES_BY_KIND.get(self.kind)
        if limit is not None and size_bytes > limit:
            raise self.refuse(f"is larger than {size(limit)}, the limit for the kind {self.kind}", "Capture less")

    def check_growth(self, packed_bytes: int, unpacked_bytes: int) -> None:
        """Refuse the file if it unpacks to more than real data does, as a file that was made to fill a disk would."""
        if unpacked_bytes > _MOST_UNPACKED_BYTES:
            limit = size(_MOST_UNPACKED_BYTES)
        elif unpacked_bytes > max(_ALWAYS_UNPACKED_BYTES, _HIGHEST_RATIO * packed_bytes):
            limit = f"{_HIGHEST_RATIO} times its size"
        else:
            return
        raise self.refuse(f"unpacks to more than {limit}", "If it is what it should be, unpack it first")

    @cached_property
    def compression(self) -> str | None:
        """The name of the file's compression, or None."""
        try:
            with self.path.open("rb") as file:
                start = file.read(8)
        except OSError as error:
            raise self.unreadable(error) from None
        return next((name for name, (mark, _) in _COMPRESSIONS.items() if re.match(mark, start)), None)

    def open(self) -> io.BufferedReader:
        """Open the file's unpacked bytes. A read that fails raises a `Refusal`."""
        return io.BufferedReader(_Content(self), HEAD_BYTES)

    def head(self) -> bytes:
        with self.open() as file:
            return file.read(HEAD_BYTES)

    def whole(self) -> bytes:
        content = io.BytesIO()
        with self.open() as file:
            shutil.copyfileobj(file, content, PIECE_BYTES)
        return content.getvalue()

    def copy_to(self, target: Path) -> None:
        """Write the unpacked bytes into a file."""
        with self.open() as file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy, PIECE_BYTES)

    @cached_property
    def _encoding(self) -> str:
        whole_characters = self.head().rstrip(_HIGH_BYTES)
        return encoding_of(whole_characters)

    def _open_text(self, newline: str | None = "") -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open(), self._encoding, errors="replace", newline=newline)

    def text_pieces(self, length: int = PIECE_BYTES, *, newline: str | None = "") -> Iterator[str]:
        """Yield the text in pieces of any content, without a byte order mark. `newline` is as for `open`."""
        with self._open_text(newline) as file:
            yield file.read(length).removeprefix("\ufeff")
            while piece := file.read(length):
                yield piece

    def text(self) -> str:
        return "".join(self.text_pieces())

    def lines(self) -> Iterator[str]:
        """Yield the tidied lines, with their ends."""
        with self._open_text() as file:
            while line := file.readline(_LONGEST_LINE):
                line = tidied(line)
                if len(line) >= _LONGEST_LINE:
                    raise self.refuse("has a line of more than 16 MiB", "Check that it is the right file")
                if line:
                    yield line


def tidied(text: str) -> str:
    """Return the text without the invisible differences that copying and pasting brings, such as no-break spaces."""
    if text.isascii():
        return text.replace("\0", "")
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE))


class _Content(io.RawIOBase):
    """The unpacked bytes of a source, with its limits enforced. A compressed file that is cut off ends there."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._stored_bytes = 0
        self._unpacked_bytes = 0
        self._open_files = ExitStack()
        compression = source.compression
        self._stored = self._open_files.enter_context(source.path.open("rb"))
        self._unpacked = self._stored
        if compression:
            _, open_packed = _COMPRESSIONS[compression]
            self._unpacked = self._open_files.enter_context(open_packed(self._stored))

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._open_files.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        source = self._source
        try:
            count = self._unpacked.readinto1(buffer)
        except EOFError:
            source.is_cut = True
            return 0
        except (OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise source.unreadable(error) from None
            raise source.refuse(f"is a damaged {source.compression} file ({error})") from None
        position = self._stored.tell()
        if source.on_read:
            source.on_read(position - self._stored_bytes)
        self._stored_bytes = position
        self._unpacked_bytes += count
        source.check_size(self._unpacked_bytes)
        if source.compression:
            source.check_growth(position, self._unpacked_bytes)
        return count
