"""Users' files as bytes and as lines, whatever their compression and encoding."""

import codecs
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from npudbg.errors import NpudbgError

PIECE_BYTES = 1 << 20
HEAD_BYTES = 1 << 16
_LARGEST_UNPACKED, _FREE_UNPACKED, _HIGHEST_RATIO = 256 << 30, 256 << 20, 500
_LONGEST_LINE = 16 << 20


def decoded(raw: bytes) -> str:
    for encoding in ("utf-8", "gb18030"):
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    return raw.decode("cp1252", "replace")


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    sample = head[:256]
    for encoding, zeros, letters in (
        ("utf-16-le", sample[1::2], sample[::2]),
        ("utf-16-be", sample[::2], sample[1::2]),
    ):
        if len(sample) >= 8 and zeros.count(0) > 0.7 * len(zeros) and letters.count(0) == 0:
            return encoding
    return None


@dataclass(eq=False)
class Source:
    """One input file. `name` is what messages call it, and `kind` what it was found to be."""

    path: Path
    name: str
    kind: str = ""
    is_cut: bool = False
    """Whether it is a gzip file that ends too early."""
    on_read: Callable[[int], object] = field(default=int, repr=False)

    def refuse(self, problem: str, next_step: str = "Copy it again, or export it anew") -> NpudbgError:
        return NpudbgError(f"{self.name} {problem}. {next_step}.")

    def _stored(self, file: IO[bytes], size_bytes: int) -> Iterator[bytes]:
        while piece := file.read(size_bytes):
            self.on_read(len(piece))
            yield piece

    def _unpacked(self, file: IO[bytes], size_bytes: int) -> Iterator[bytes]:
        unpacker, total = zlib.decompressobj(31), 0
        for packed in self._stored(file, HEAD_BYTES):
            while packed.strip(b"\0") if unpacker.eof else packed:
                if unpacker.eof:
                    unpacker = zlib.decompressobj(31)
                try:
                    piece = unpacker.decompress(packed, size_bytes)
                except zlib.error as error:
                    raise self.refuse(f"is a damaged gzip file ({str(error).rpartition(': ')[2]})") from None
                total += len(piece)
                if total > min(max(_FREE_UNPACKED, _HIGHEST_RATIO * file.tell()), _LARGEST_UNPACKED):
                    limit = f"unpacks to more than {_HIGHEST_RATIO} times its size, or to more than 256 GiB"
                    raise self.refuse(limit, "If it is what it should be, unpack it first")
                yield piece
                packed = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
        yield unpacker.flush()
        self.is_cut = not unpacker.eof

    def pieces(self, size_bytes: int = PIECE_BYTES) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
                yield from filter(None, (self._unpacked if is_gzip else self._stored)(file, size_bytes))
        except OSError as error:
            raise self.refuse(f"cannot be read: {error.strerror}", "Check the path and its permissions") from None

    @property
    def unpacked_name(self) -> str:
        return self.path.name.removesuffix(".gz")

    def is_packed(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(2) == b"\x1f\x8b"

    def copy_to(self, target: Path) -> None:
        with target.open("wb") as file:
            file.writelines(self.pieces())

    def text(self) -> str:
        return decoded(b"".join(self.text_pieces()))

    def head(self) -> bytes:
        return next(self.pieces(HEAD_BYTES), b"")

    def whole(self) -> bytes:
        most_bytes = 4 << 30 if self.kind == "snapshot" else 8 << 30
        pieces, total = [], 0
        for piece in self.pieces():
            pieces.append(piece)
            if (total := total + len(piece)) > most_bytes:
                raise self.refuse(f"is larger than the {most_bytes >> 20:,} MiB that its kind may have", "Capture less")
        return b"".join(pieces)

    def text_pieces(self, size_bytes: int = PIECE_BYTES) -> Iterator[bytes]:
        """With no byte order mark, and in UTF-8 if it was in UTF-16."""
        decoder = None
        for number, piece in enumerate(self.pieces(size_bytes)):
            if number == 0 and (wide := _wide_encoding(piece)):
                decoder = codecs.getincrementaldecoder(wide)("replace")
            piece = decoder.decode(piece).encode() if decoder else piece
            yield piece.removeprefix(codecs.BOM_UTF8) if number == 0 else piece

    def lines(self) -> Iterator[str]:
        """With their ends. Each is decoded by itself, since logs mix encodings."""
        rest = b""
        for piece in self.text_pieces():
            *lines, rest = (rest + piece).replace(b"\0", b"").splitlines(keepends=True) or [b""]
            if len(rest) > _LONGEST_LINE:
                raise self.refuse("has a line of more than 16 MiB", "Check that it is the right file")
            yield from map(decoded, lines)
        yield decoded(rest)
