"""What decides which lanes a timeline has, and the totals of a stretch of time."""

from typing import NamedTuple

from npudbg.trace.queries.task_conditions import Condition
from npudbg.trace.reader import Trace


def devices_with_whole_collectives(trace: Trace) -> list[int]:
    """Return the devices of an import whose tasks are only the pieces of its collectives."""
    sql = "SELECT DISTINCT device FROM _collective WHERE NOT EXISTS (SELECT 1 FROM _plan WHERE kind = 'collective')"
    return trace.all(int, sql)


def devices_with_pools(trace: Trace) -> list[int]:
    return trace.all(int, "SELECT DISTINCT device FROM _pool WHERE device NOT NULL")


def resources_in_use(trace: Trace) -> list[str]:
    return trace.all(str, "SELECT DISTINCT resource FROM _plan WHERE resource NOT NULL")


def rank_of_device(trace: Trace, device: int) -> int | None:
    """Return the rank that used a device. It is None outside a distributed job, and where ranks share the device."""
    sql = "SELECT DISTINCT p.rank FROM _stream s JOIN _process p ON p.id = s.process_id WHERE s.device = ?"
    ranks: list[int | None] = [rank for (rank,) in trace.rows(sql, (device,))]
    return ranks[0] if len(ranks) == 1 else None


class LaunchTime(NamedTuple):
    launch_id: int
    runs: int
    total_ns: int
    longest_ns: int
    task_id: int
    """The run that was longest."""


def launch_times(trace: Trace, stream_id: int, start_ns: int, end_ns: int, wanted: Condition) -> list[LaunchTime]:
    """Return each launch's time on a stream within a range. A task that reaches beyond it counts with its part."""
    last_end = """coalesce((SELECT min(end_ns) FROM _task INDEXED BY _task_by_stream
                            WHERE stream_id = ?1 AND end_ns >= ?3), ?3)"""
    sql = f"""SELECT launch_id, count(*), sum(inside_ns), max(inside_ns), id FROM (
                SELECT t.id, t.launch_id, min(t.end_ns, ?3) - max(t.start_ns, ?2) AS inside_ns
                FROM _task t INDEXED BY _task_by_stream
                WHERE t.stream_id = ?1 AND t.end_ns > ?2 AND t.end_ns <= {last_end} AND t.start_ns < ?3
                  AND t.status IN (0, 1) AND ({wanted.sql}))
              GROUP BY launch_id"""
    return trace.all(LaunchTime, sql, stream_id, start_ns, end_ns, *wanted.parameters)
