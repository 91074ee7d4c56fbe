"""Keeps converted and unpacked traces in the user's cache folder, so that each input is read once.

An import is kept as KEY.db. A trace that came packed is kept under its own name in the folder KEY.
"""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from npudbg import __version__
from npudbg.errors import Cancelled, NpudbgError
from npudbg.folders import cache_folder, scratch_folder
from npudbg.formats.files import PIECE_BYTES, Progress, Source
from npudbg.formats.inputs import ARCHIVE_KINDS, sources_in_folder
from npudbg.formats.workspace import workspace
from npudbg.spreading import Workers, in_batches
from npudbg.trace import definitions, opening
from npudbg.trace.format import FORMAT_VERSION
from npudbg.trace.migrated_copies import is_large_and_untouched
from npudbg.trace.reader import Trace

IMPORTER_VERSION = 6
"""Raise it whenever an import's result changes, so that cached ones are made anew."""
_LARGEST_CACHE_BYTES = 20 << 30


def _folder() -> Path:
    """Return where entries are kept. Without a cache that can be written, they last only for this command."""
    with suppress(NpudbgError):
        folder = cache_folder("imports")
        if os.access(folder, os.W_OK):
            return folder
    return scratch_folder()


def _hash_of(paths: Sequence[Path], progress: Progress = lambda _: None) -> bytes:
    hasher = xxhash.xxh3_128()
    for path in paths:
        for part in (path, Path(f"{path}-wal")):
            with suppress(OSError), part.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    hasher.update(piece)
                    progress("looking for an earlier import")
        hasher.update(b"\0")
    return hasher.digest()


def _key(sources: list[Source], title: str, progress: Progress, workers: Workers, all_tasks: bool) -> str:
    """Return a hash of all that decides the result. Names count too: they tell ranks apart, and a dump's task."""
    folders = {source.path.absolute().parent for source in sources}
    top = Path(os.path.commonpath(list(folders)))
    versions = __version__, IMPORTER_VERSION, FORMAT_VERSION, definitions.fingerprints_of(FORMAT_VERSION)
    # The trace of a job refers to its ranks' files, so it holds only for them where they are.
    places = [
        top if len(folders) > 2 else None,
        *(one.path.absolute() for one in sources if one.kind in ARCHIVE_KINDS and not all_tasks),
    ]
    hasher = xxhash.xxh3_128(os.fsencode(f"{versions} {title} {places} {all_tasks}"))
    for source in sources:
        path = source.path.absolute()
        # The two folders above a dump tell its device.
        name = Path(*path.parts[-3:]) if source.kind == "dump" else path.relative_to(top)
        hasher.update(os.fsencode(f"\0{name}\0{source.kind}\0{source.reason}\0"))
    batches = in_batches([source.path.absolute() for source in sources if source.is_read])
    if len(batches) == 1:
        hasher.update(_hash_of(batches[0], progress))
        return hasher.hexdigest()
    for digest in workers.map(_hash_of, batches, needs=[top]):
        hasher.update(digest)
        progress("looking for an earlier import")
    return hasher.hexdigest()


def _remove(entry: Path) -> None:
    with suppress(OSError):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _evict(folder: Path, kept: Path) -> None:
    """Remove the entries that were used longest ago, until the cache is within its limit."""
    with suppress(OSError):
        total_bytes = 0
        for entry in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
            total_bytes += sum(os.path.getsize(path) for path in (entry, *entry.rglob("*")))
            if total_bytes > _LARGEST_CACHE_BYTES and entry != kept:
                _remove(entry)


def _mark_as_used(entry: Path) -> None:
    """Stamp the entry with the present whole second. A later write would leave a fraction, and so be noticed."""
    now = int(time.time())
    with suppress(OSError):
        os.utime(entry, (now, now))


def _sound_trace_in(entry: Path) -> Path | None:
    """Return the trace that an entry holds. Return None if there is no entry, or a damaged one, which is removed."""
    if not entry.exists():
        return None
    try:
        path = sources_in_folder(entry, entry.name)[0].path if entry.is_dir() else entry
        opened = opening.open_as_stored(path)
        opened.db.close()
        # An import is sealed when it is made, so a void checksum means that something has changed it since.
        is_sound = entry.is_dir() or opened.has_checksum or is_large_and_untouched(path)
    except Cancelled:
        raise
    except NpudbgError:
        is_sound = False
    if not is_sound:
        _remove(entry)
        return None
    _mark_as_used(entry)
    return path


def _keep_trace(source: Source, staged: Path, entry: Path) -> Path:
    """Unpack a trace into the entry, with its write-ahead log and its workers' traces if those came with it."""
    staged.mkdir()
    path = staged / source.unpacked_name.lstrip(".")
    source.copy_to(path)
    if source.is_cut:
        raise source.refuse("is a compressed trace that is cut off", "Copy it again")
    log = source.path.with_name(f"{source.unpacked_name}-wal")
    if log.is_file():
        shutil.copyfile(log, f"{path}-wal")
    try:
        with Trace(path if source.compression else source.path) as trace:
            of_workers = trace.process_traces()
    except NpudbgError as error:
        raise NpudbgError(str(error).replace(str(path), source.name).replace(str(source.path), source.name)) from None
    for other in of_workers:
        Source(other, other.name).copy_to(staged / other.name)
    with suppress(OSError):  # Another process may have made the same entry in the meantime.
        staged.rename(entry)
    return entry / path.name


def cached_trace(
    sources: list[Source], title: str, progress: Progress, workers: Workers, all_tasks: bool = False
) -> Path:
    """Return the path of the trace for these sources, and make it first if the cache has no sound one."""
    folder = _folder()
    key = _key(sources, title, progress, workers, all_tasks)
    as_import = folder / f"{key}.db"
    as_unpacked = folder / key
    if path := _sound_trace_in(as_import) or _sound_trace_in(as_unpacked):
        return path
    from npudbg.formats.archives import unpacked

    with workspace(as_import) as work:
        sources = unpacked(sources, work, progress)
        if [source.kind for source in sources if source.is_read] == ["trace"]:
            trace = next(source for source in sources if source.is_read)
            path = _keep_trace(trace, work / "kept", as_unpacked)
            _evict(folder, as_unpacked)
            return path
        from npudbg.loading.importing import import_job

        import_job(sources, as_import, title, progress, workers, all_tasks)
    _mark_as_used(as_import)
    _evict(folder, as_import)
    return as_import
