"""Rebuilds the sample traces in traces/. Those named after a format are frozen, and stay as they are."""

import sqlite3
from contextlib import closing
from pathlib import Path

from npudbg.demos import DEMOS
from npudbg.runner.demo import record_demo
from npudbg.trace.writer import seal

FOLDER = Path(__file__).parent.parent / "traces"
SAMPLES = "bad-index", "race", "fragmentation"
_PATHS = {"_stack": "file", "_frame": "file", "_source": "file", "_meta": "value", "_process": "command"}


def record(name: str, path: Path) -> None:
    """Record a demo, and replace the paths of its source files by their names."""
    record_demo(name, FOLDER, path, replace=True)
    with closing(sqlite3.connect(path)) as db, db:
        for table, column in _PATHS.items():
            sql = f"UPDATE {table} SET {column} = replace({column}, ?, '')"
            db.execute(sql, (f"{DEMOS[name].path.parent}/",))
    seal(path, shrink=True)


if __name__ == "__main__":
    for sample in SAMPLES:
        record(sample, FOLDER / f"{sample}.db")
