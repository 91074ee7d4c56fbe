"""Finds the files behind the paths that a user gives, and the kind of each."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.formats import detect
from npudbg.formats.files import Refusal, Source
from npudbg.spreading import Workers, in_batches
from npudbg.text import listed
from npudbg.trace.reader import Trace

MOST_FILES = 200_000
ARCHIVE_KINDS = ("zip", "tar")
OF_NO_KNOWN_KIND = "of no kind that npudbg reads"
_PROFILER_FOLDER = re.compile(r"PROF_.*|device_\d+|host|.*_ascend_(pt|ms)")
_RAW_FOLDER = re.compile(r"data|sqlite|FRAMEWORK|logs?|mindstudio_profiler_log")
_ARCHIVE_NAME = re.compile(r"\.(zip|tar|tgz|tbz2|txz)$", re.IGNORECASE)
_DATA_NAME = re.compile(r"\.(csv|json|db|pkl|pickle|xlsx?|7z|rar|zst)$", re.IGNORECASE)


def is_passed_over(parts: Sequence[str]) -> bool:
    """Return whether the path with these parts is hidden, is macOS's litter, or lies in a profiler's raw data."""
    if any(part.startswith(".") or part == "__MACOSX" for part in parts):
        return True
    return any(_PROFILER_FOLDER.fullmatch(outer) and _RAW_FOLDER.fullmatch(inner) for outer, inner in pairwise(parts))


def _files_in(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, onerror=on_error):
        parent_name = os.path.basename(os.path.abspath(parent)).lstrip(".")
        folders[:] = sorted(name for name in folders if not is_passed_over([parent_name, name]))
        paths = (Path(parent, name) for name in sorted(files) if not is_passed_over([name]))
        yield from filter(os.path.isfile, paths)


def _identified(source: Source, is_given: bool) -> Source:
    """Set the source's kind, and refuse it from its size alone if that is past the kind's limit."""
    source.kind = detect.kind_of(source, is_given) or ""
    source.check_size(source.path.stat().st_size)
    return source


def _found_in_folder(path: Path, name: str) -> Source | None:
    """Return the source for a file in a folder, or None if nobody would expect it to be read."""
    source = Source(path, name)
    try:
        _identified(source, is_given=False)
    except Refusal as refusal:
        return Source(path, name, "unreadable", f"the file {refusal.problem}")
    # Checkpoints, workbooks and Python packages are zip files too, so in a folder an archive needs the name of one.
    is_zip_of_other_use = source.kind in ARCHIVE_KINDS and not _ARCHIVE_NAME.search(source.unpacked_name)
    if source.kind and not is_zip_of_other_use:
        return source
    if _DATA_NAME.search(source.unpacked_name):
        return Source(path, name, "other", OF_NO_KNOWN_KIND)
    return None


def _all_found(files: Sequence[tuple[Path, str]]) -> list[Source]:
    return [source for path, name in files if (source := _found_in_folder(path, name))]


def _main_trace(traces: list[Source], folder_name: str) -> Source:
    """Return the one trace that is not the trace of another one's worker process."""
    of_workers: set[str] = set()
    for source in traces:
        if len(traces) > 1 and not source.compression:
            with Trace(source.path) as trace:
                of_workers.update(path.name for path in trace.process_traces())
    main = [source for source in traces if source.path.name not in of_workers] or traces
    if len(main) > 1:
        names = listed([source.path.name for source in main])
        raise NpudbgError(f"{folder_name} holds several traces: {names}. Give one of them by itself.")
    return main[0]


def _chosen(found: list[Source], folder_name: str) -> list[Source]:
    """Decide what a folder stands for: the files that can be imported, or else its archives, or else its one trace."""
    archives = [source for source in found if source.kind in ARCHIVE_KINDS]
    traces = [source for source in found if source.kind == "trace"]
    has_data = any(source.is_read and source.kind not in (*ARCHIVE_KINDS, "trace", "run_info") for source in found)
    if has_data or archives:
        for source in traces:
            source.kind = "other"
            source.reason = "an npudbg trace, which must be given by itself"
        for source in archives if has_data else ():
            source.kind = "unreadable"
            source.reason = "an archive beside other files may hold the same, so it is unpacked only if you name it"
        return found
    if traces:
        return [_main_trace(traces, folder_name)]
    problem = f"{folder_name} holds no profile, snapshot, log or dump that can be read."
    if unreadable := next((source for source in found if source.kind == "unreadable"), None):
        raise NpudbgError(f"{problem} {unreadable.name}: {unreadable.reason}.")
    raise NpudbgError(f"{problem} If it has only a profiler's raw data, export that first with `msprof --export=on`.")


def sources_in_folder(
    folder: Path, folder_name: str, also: Sequence[Source] = (), workers: Workers | None = None
) -> list[Source]:
    """Return the sources in a folder and below it. `also` are files that belong there but could not be put there."""
    found = list(also)

    def name_of(path: Path) -> str:
        return str(Path(folder_name, path.relative_to(folder)))

    def note_unreadable_folder(error: OSError) -> None:
        path = Path(error.filename)
        found.append(Source(path, name_of(path), "unreadable", f"the folder cannot be read: {error.strerror}"))

    paths = list(islice(_files_in(folder, note_unreadable_folder), MOST_FILES + 1))
    if len(paths) > MOST_FILES:
        raise NpudbgError(f"{folder_name} holds more than {MOST_FILES:,} files. Name the profile's own folder.")
    files = [(path.absolute(), name_of(path)) for path in paths]
    for batch in (workers or Workers()).map(_all_found, in_batches(files), needs=[folder]):
        found += batch
    return _chosen(found, folder_name)


def _sources_at(path: Path, name: str, workers: Workers | None) -> list[Source]:
    source = Source(path, name)
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise source.refuse("does not exist", "Check the path, or record it with `npudbg run -o`") from None
    except OSError as error:
        raise source.unreadable(error) from None
    if stat.S_ISDIR(mode):
        return sources_in_folder(path, name, workers=workers)
    if not stat.S_ISREG(mode):
        raise source.refuse("is neither a file nor a folder", "To read a pipe, give - as the path")
    if not _identified(source, is_given=True).kind:
        raise detect.unknown(source)
    return [source]


def find_sources(
    paths: Sequence[Path], names: Mapping[Path, str] | None = None, workers: Workers | None = None
) -> list[Source]:
    """Return the sources behind these paths, each once. `names` tells what messages should call some of the paths."""
    found: dict[Path, Source] = {}
    for path in paths:
        for source in _sources_at(path, (names or {}).get(path, str(path)), workers):
            real_path = source.path.resolve()
            if source.is_read or real_path not in found:
                found[real_path] = source
    return list(found.values())
