"""Results that take long to work out, and that the finished trace of a long run keeps beside its tasks.

Each is a blob, whose id is in `meta`. A reader that does not find one works it out again.
"""

import sqlite3
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from npudbg.trace.format import uri
from npudbg.trace.reader import Trace
from npudbg.trace.writer import seal, set_meta

MOST_TASKS_OF_A_SHORT_RUN = 500_000


def is_long(trace: Trace) -> bool:
    return trace.extent[0] > MOST_TASKS_OF_A_SHORT_RUN


def store(path: Path, results: Mapping[str, bytes]) -> None:
    """Add results by name. If the file cannot take them now, it stays as it is."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri(path, "rw"), timeout=0.2, uri=True)) as db, db:
        for name, data in results.items():
            stored = min(data, zlib.compress(data, 1), key=len)
            blob_id = db.execute("INSERT INTO _blob VALUES (NULL, ?, ?)", (len(data), stored)).lastrowid
            set_meta(db, {name: blob_id})
    seal(path)


def load(trace: Trace, name: str) -> bytes | None:
    blob_id = trace.meta.get(name, "")
    return trace.blob(int(blob_id)) if blob_id.isdecimal() else None
