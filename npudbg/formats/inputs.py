"""Finds the files to import, and keeps converted traces in the user's cache folder."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from npudbg import __version__
from npudbg.errors import NpudbgError
from npudbg.folders import cache_folder
from npudbg.formats import detect
from npudbg.formats.files import PIECE_BYTES, Source
from npudbg.trace.format import FORMAT_VERSION

IMPORTER_VERSION = 1
"""Raise it whenever an import's result changes, so that cached ones are made anew."""
_MOST_FILES = 200_000
_CACHE_BYTES = 20 << 30
_RAW_FOLDERS = re.compile(r"data|sqlite|FRAMEWORK|logs?|mindstudio_profiler_log")
Progress = Callable[[str], object]


def _is_profile_folder(folder: Path) -> bool:
    return bool(re.fullmatch(r"PROF_.*|device_\d+|host|.*_ascend_(pt|ms)", folder.name))


def _walk(folder: Path) -> Iterator[Path]:
    """Past the raw data and the profiler's own logs."""
    for at, folders, files in os.walk(folder):
        is_raw = _is_profile_folder(Path(at).absolute())
        folders[:] = sorted(n for n in folders if not (n.startswith(".") or (is_raw and _RAW_FOLDERS.fullmatch(n))))
        yield from (path for name in sorted(files) if not name.startswith(".") and (path := Path(at, name)).is_file())


def _in_folder(folder: Path) -> list[Source]:
    found = []
    for number, path in enumerate(_walk(folder)):
        if number > _MOST_FILES:
            raise NpudbgError(f"{folder} holds more than {_MOST_FILES:,} files. Name the profile's own folder.")
        source = Source(path, str(path))
        try:
            source.kind = detect.kind_of(source, is_given=False) or ""
        except NpudbgError:
            source.kind = "unreadable"
        found += [source] * (source.kind not in ("", "trace"))
    if all(source.kind in ("run_info", "unreadable") for source in found):
        raise NpudbgError(
            f"{folder} holds no profile, snapshot, log or dump. If it has only a profiler's raw data, export that "
            "first with `msprof --export=on`."
        )
    return found


def find_sources(paths: Sequence[Path], names: dict[Path, str] | None = None) -> list[Source]:
    found: dict[Path, Source] = {}
    for path in paths:
        if not path.exists():
            raise NpudbgError(f"{path} does not exist. Check the path, or record it with `npudbg run -o`.")
        if path.is_dir():
            sources = _in_folder(path)
        elif path.is_file():
            source = Source(path, (names or {}).get(path, str(path)))
            source.kind, sources = detect.kind_of(source, is_given=True) or "", [source]
            if not source.kind:
                raise detect.unknown(source)
        else:
            raise NpudbgError(f"{path} is neither a file nor a folder. To read a pipe, give - as the path.")
        found |= {source.path.resolve(): source for source in sources}
    return list(found.values())


def _key(sources: list[Source]) -> str:
    """Names count too: they tell ranks apart, and a dump's task."""
    hasher = xxhash.xxh3_128(f"{__version__} {FORMAT_VERSION} {IMPORTER_VERSION}".encode())
    top = os.path.commonpath([source.path.absolute().parent for source in sources])
    for source in sources:
        hasher.update(os.fsencode(f"{source.path.absolute().relative_to(top)} {source.kind} "))
        with suppress(OSError), source.path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                hasher.update(piece)
    return hasher.hexdigest()


def _evict(folder: Path, kept: Path) -> None:
    """The least recently used go first."""
    with suppress(OSError):
        entries = sorted(((entry.stat(), entry) for entry in folder.iterdir()), key=lambda pair: -pair[0].st_mtime)
        total = 0
        for facts, entry in entries:
            total += facts.st_size
            if total > _CACHE_BYTES and entry != kept:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def cached_trace(sources: list[Source], title: str, progress: Progress) -> Path:
    folder = cache_folder("imports")
    path = folder / f"{_key(sources)}.db"
    if path.exists():
        with suppress(OSError):
            path.touch()
    else:
        from npudbg.formats.convert import convert

        convert(sources, path, title, progress)
        _evict(folder, path)
    return path
