"""The work behind `npudbg.open_trace`."""

import warnings
from os import PathLike
from pathlib import Path

import sqlite_utils

from npudbg.formats.inputs import find_sources
from npudbg.loading.opening import prepared_trace, title_of
from npudbg.trace import opening

_CALLER_OF_OPEN_TRACE = 3


def _no_progress(text: str) -> None:
    pass


def open_database(given: str | PathLike[str]) -> sqlite_utils.Database:
    path, doubts = prepared_trace(find_sources([Path(given)]), title_of(Path(given)), _no_progress)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=_CALLER_OF_OPEN_TRACE)
    return sqlite_utils.Database(opening.connect(path), recursive_triggers=False)
