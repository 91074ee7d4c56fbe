"""A trace as far as it concerns one stretch of one process, such as the steps that a profiler was told to record."""

from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.trace import opening
from npudbg.trace.reader import Trace

_THREADS = "thread_id IN (SELECT id FROM main._thread WHERE process_id = {process})"
_DEVICES = "device IN (SELECT device FROM _stream)"
_CONDITIONS = {
    "_thread": "process_id = {process}",
    "_stream": "process_id = {process}",
    "_task": "end_ns >= {start} AND submit_ns BETWEEN {start} AND {end} AND stream_id IN (SELECT id FROM _stream)",
    "_call": f"{_THREADS} AND start_ns >= {{start}} AND end_ns <= {{end}}",
    "_span": f"{_THREADS} AND start_ns >= {{start}} AND end_ns <= {{end}}",
    "_memory_event": f"{_DEVICES} AND time_ns BETWEEN {{start}} AND {{end}}",
    "_collective": f"{_DEVICES} AND start_ns BETWEEN {{start}} AND {{end}}",
    "_sample": "time_ns BETWEEN {start} AND {end}",
}


class Window(Trace):
    """What the process of a host thread did between two times. Views of the same names hide the rest of each table."""

    def __init__(self, path: Path, thread_id: int, start_ns: int, end_ns: int) -> None:
        self._thread_id = int(thread_id)
        self.start_ns = int(start_ns)
        self.end_ns = int(end_ns)
        super().__init__(path)

    def _open(self, path: Path) -> opening.Opened:
        opened = super()._open(path)
        found = opened.db.execute("SELECT process_id FROM _thread WHERE id = ?", (self._thread_id,)).fetchone()
        if found is None:
            opened.db.close()
            raise NpudbgError(f"{path} is not the trace of the profiled run.")
        opened.db.execute("PRAGMA query_only = OFF")  # The file itself is opened for reading only.
        for table, condition in _CONDITIONS.items():
            where = condition.format(process=int(found[0]), start=self.start_ns, end=self.end_ns)
            opened.db.execute(f"CREATE TEMP VIEW {table} AS SELECT * FROM main.{table} WHERE {where}")
        opened.db.execute("PRAGMA query_only = ON")
        return opened
