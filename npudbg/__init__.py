"""A time-travel debugger and profiler for Ascend NPU programs."""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

from npudbg.errors import NpudbgError

if TYPE_CHECKING:
    import sqlite_utils

__version__ = "0.1.0"
__all__ = ["NpudbgError", "__version__", "open_trace"]


def open_trace(path: str | PathLike[str]) -> "sqlite_utils.Database":
    """Return a read-only database with the public views of a trace, or of any file or folder that npudbg imports.

    Raises NpudbgError if the path is neither. Warns if the result may lack rows, as when an import skipped some.
    """
    # Every part of npudbg imports this module, so it imports the rest only when asked.
    database: sqlite_utils.Database = import_module("npudbg.loading.database").open_database(path)
    return database
