"""Queries on what streams, events and tasks are doing at a moment."""

from collections.abc import Iterator
from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment, Signal, Task


class Decision(NamedTuple):
    """A choice that affinity made."""

    id: int
    subject: str
    chosen: str
    reason: str


def stream_ids_at(trace: Trace, time_ns: int, device: int | None) -> list[int]:
    """Return the ids of the streams that had been created by then, on one device or on all."""
    sql = "SELECT id FROM _stream WHERE created_ns <= ? AND device = coalesce(?, device) ORDER BY device, id"
    return trace.all(int, sql, time_ns, device)


def first_submitted_after(trace: Trace, stream_id: int, moment: Moment) -> Task | None:
    """Return the first task of a stream that the host had not yet submitted at the moment."""
    ended = trace.first_from(moment, True, "t.submit_ns > ?", (moment.time_ns,), stream_id)
    sql = """SELECT * FROM _task INDEXED BY _task_by_stream
             WHERE stream_id = ? AND end_ns IS NULL AND submit_ns > ? ORDER BY id LIMIT 1"""
    return ended or trace.one(Task, sql, stream_id, moment.time_ns)


def pending_record(trace: Trace, signal_id: int) -> Task | None:
    """Return the latest record of an event or a notify that has not ended."""
    sql = """SELECT t.* FROM _task t INDEXED BY _task_by_end JOIN _launch l ON l.id = t.launch_id
             JOIN _plan p ON p.id = l.plan_id
             WHERE t.end_ns IS NULL AND l.signal_id = ? AND p.kind = 'record' ORDER BY t.id DESC LIMIT 1"""
    return trace.one(Task, sql, signal_id)


def live_signals(trace: Trace, time_ns: int, limit: int) -> list[Signal]:
    """Return the newest events and notifies that exist at that time, in the order of their creation."""
    sql = """SELECT * FROM _signal WHERE created_ns <= ?1 AND coalesce(destroyed_ns >= ?1, 1)
             ORDER BY id DESC LIMIT ?2"""
    return trace.all(Signal, sql, time_ns, limit)[::-1]


def signal_uses(trace: Trace, first_signal_id: int, time_ns: int) -> Iterator[tuple[int, Task]]:
    """Yield the signal's id and the task, for each task submitted by then on this signal or a newer one."""
    sql = """SELECT l.signal_id, t.* FROM _task t JOIN _launch l ON l.id = t.launch_id
             WHERE l.signal_id >= ? AND t.submit_ns <= ? ORDER BY t.id"""
    for signal_id, *columns in trace.rows(sql, (first_signal_id, time_ns)):
        yield signal_id, Task(*columns)


def decisions_about(trace: Trace, task: Task) -> list[Decision]:
    return trace.all(Decision, "SELECT id, subject, chosen, reason FROM _decision WHERE task_id = ?", task.id)


def candidates_of(trace: Trace, decision: Decision) -> list[tuple[str, dict[str, float]]]:
    """Return the name of each candidate, with the terms of its cost."""
    rows = trace.rows("SELECT name, costs FROM _candidate WHERE decision_id = ?", (decision.id,))
    return [(name, trace.parse(costs)) for name, costs in rows]
