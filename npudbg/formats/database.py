"""The work behind `npudbg.open_trace`."""

import warnings
from os import PathLike
from pathlib import Path

import sqlite_utils

from npudbg.formats.inputs import cached_trace, find_sources
from npudbg.trace import opening
from npudbg.trace.reader import Trace

_CALLER_OF_OPEN_TRACE = 3


def _no_progress(text: str) -> None:
    pass


def open_database(given: str | PathLike[str]) -> sqlite_utils.Database:
    path = Path(given)
    sources = find_sources([path], {})
    if [(source.kind, source.path) for source in sources] == [("trace", path)]:
        doubts = opening.prepare(path, _no_progress)
    else:
        path = cached_trace(sources, path.absolute().name, _no_progress)
        with Trace(path) as trace:
            doubts = trace.import_notes()
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=_CALLER_OF_OPEN_TRACE)
    return sqlite_utils.Database(opening.connect(path), recursive_triggers=False)
