"""Unpacks zip and tar archives into a folder that is then read like any other.

Only the bytes of plain files are taken, under names that stay inside the folder. No link, device, owner or permission
of the archive reaches the disk.
"""

import errno
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from npudbg.formats.files import PIECE_BYTES, Progress, Source
from npudbg.formats.inputs import ARCHIVE_KINDS, MOST_FILES, is_passed_over, sources_in_folder
from npudbg.text import size

_DEEPEST_NESTING = 2
_DEEPEST_PATH = 64
_ENCRYPTED_FLAG = 1
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RecursionError)


class _Member(NamedTuple):
    """A file in an archive. `open` is None for a link or anything else that has no bytes of its own."""

    name: str
    size_bytes: int
    open: Callable[[], IO[bytes] | None] | None


class _Unpacker:
    """Unpacks one archive that the user gave, and those inside it. The limits hold for all of them together."""

    def __init__(self, given: Source, progress: Progress) -> None:
        self._given = given
        self._progress = progress
        self._packed_bytes = given.path.stat().st_size
        self._unpacked_bytes = 0
        self._entry_count = 0

    def _count_entries(self, count: int) -> None:
        self._entry_count += count
        if self._entry_count > MOST_FILES:
            raise self._given.refuse(f"holds more than {MOST_FILES:,} files", "Unpack the profile's own folder from it")

    def _zip_members(self, source: Source) -> Iterator[_Member]:
        with zipfile.ZipFile(source.path) as archive:
            entries = archive.infolist()
            # A zip file lists its members, so one that is past a limit is refused before anything is written.
            self._count_entries(len(entries))
            total_bytes = sum(entry.file_size for entry in entries)
            self._given.check_growth(self._packed_bytes, self._unpacked_bytes + total_bytes)
            if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
                raise source.refuse("is a workbook or another office document", "Save the sheet as CSV")
            for entry in entries:
                if entry.flag_bits & _ENCRYPTED_FLAG:
                    raise source.refuse("is protected by a password", "Unpack it first")
                name = entry.filename.replace("\\", "/")  # Some Windows tools write backslashes.
                if stat.S_ISLNK(entry.external_attr >> 16):
                    yield _Member(name, 0, None)
                elif not name.endswith("/"):
                    yield _Member(name, entry.file_size, partial(archive.open, entry))

    def _tar_members(self, source: Source) -> Iterator[_Member]:
        source.on_read = lambda _: self._progress(f"unpacking, {size(self._unpacked_bytes)}")
        with source.open() as file, tarfile.open(fileobj=file, mode="r|") as archive:
            for entry in archive:
                self._count_entries(1)
                if entry.isfile():
                    yield _Member(entry.name, entry.size, partial(archive.extractfile, entry))
                elif not entry.isdir():
                    yield _Member(entry.name, 0, None)
            # A plain file of this kind that is cut off between two members lacks only the zeros that mark its end.
            if not source.compression and source.path.stat().st_size < archive.offset + tarfile.BLOCKSIZE:
                source.is_cut = True
            while file.read(PIECE_BYTES):  # A compressed file's checksum is verified at its end.
                pass

    def _write(self, member: _Member, target: Path) -> None:
        assert member.open
        self._unpacked_bytes += member.size_bytes
        self._given.check_growth(self._packed_bytes, self._unpacked_bytes)
        target.parent.mkdir(parents=True, exist_ok=True)
        if member.size_bytes > shutil.disk_usage(target.parent).free:
            raise OSError(errno.ENOSPC, f"there is no room to unpack the {size(member.size_bytes)} of {target.name}")
        content = member.open()
        assert content
        with content, target.open("wb") as file:
            while piece := content.read(PIECE_BYTES):
                file.write(piece)
                self._progress(f"unpacking, {size(self._unpacked_bytes - member.size_bytes + file.tell())}")

    def _extract(self, source: Source, folder: Path, missing: list[Source]) -> None:
        """Write the archive's files into the folder, and add to `missing` what is not written."""
        for member in self._zip_members(source) if source.kind == "zip" else self._tar_members(source):
            parts = [part for part in member.name.split("/") if part not in ("", ".")]
            if ".." in parts or not 0 < len(parts) <= _DEEPEST_PATH:
                problem = "leads out of it" if ".." in parts else f"is empty or more than {_DEEPEST_PATH} folders deep"
                raise source.refuse(f"has a member whose path {problem}: {member.name[:200]}", "Pack the folder anew")
            if is_passed_over(parts):
                continue
            target = folder.joinpath(*parts)
            if member.open:
                self._write(member, target)
            else:
                name = "/".join([source.name, *parts])
                missing.append(Source(target, name, "unreadable", "a link or a device in an archive is not unpacked"))

    def unpack(self, source: Source, place: Path, depth: int = 1) -> list[Source]:
        """Unpack an archive below `place`, and return the sources in it."""
        if depth > _DEEPEST_NESTING:
            raise source.refuse("is an archive inside an archive inside an archive", "Unpack the outer ones first")
        # The folder bears the archive's name, since that may tell the rank or the profiler.
        folder = place / (re.sub(r"\.\w+$", "", source.unpacked_name).strip(".") or "archive")
        folder.mkdir(parents=True)
        missing: list[Source] = []
        try:
            self._extract(source, folder, missing)
        except _DAMAGE as error:
            if str(error) != "unexpected end of data" and not source.is_cut:
                raise source.refuse(f"is a damaged or incomplete {source.kind} archive ({error})") from None
            source.is_cut = True
        except NotImplementedError as error:
            raise source.refuse(f"is packed in a way that npudbg cannot unpack ({error})", "Unpack it first") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise source.refuse(f"cannot be unpacked ({error.strerror or error})", "Unpack it first") from None
        if source.is_cut:
            reason = "the archive is truncated, so its last file is cut off or later ones are missing"
            missing.insert(0, Source(source.path, source.name, "unreadable", reason))
        found = []
        for number, inner in enumerate(sources_in_folder(folder, source.name, missing)):
            if inner.kind in ARCHIVE_KINDS:
                found += self.unpack(inner, place / f".inner-{number}", depth + 1)
            else:
                found.append(inner)
        return found


def unpacked(sources: list[Source], folder: Path, progress: Progress) -> list[Source]:
    """Return the sources with each archive replaced by what it holds. The files are written below `folder`."""
    found = []
    for number, source in enumerate(sources):
        if source.kind in ARCHIVE_KINDS:
            for inner in _Unpacker(source, progress).unpack(source, folder / f"archive-{number}"):
                inner.archive = source
                found.append(inner)
        else:
            found.append(source)
    return found
