"""Queries from which the values in device memory are rebuilt and traced back."""

from typing import NamedTuple

import msgspec

from npudbg.trace.queries.task_conditions import Condition
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment


class Checkpoint(NamedTuple):
    time_ns: int
    task_id: int
    number: int


class Page(NamedTuple):
    """Where a page of a checkpoint is: in a blob, or in the upload or memset that covered it, or else left out."""

    blob_id: int | None
    task_id: int | None


def checkpoint_by(trace: Trace, moment: Moment) -> Checkpoint | None:
    """Return the last checkpoint that is no later than the moment."""
    sql = "SELECT * FROM _checkpoint WHERE (time_ns, task_id) <= (?, ?) ORDER BY time_ns DESC, task_id DESC LIMIT 1"
    return trace.one(Checkpoint, sql, *moment)


def checkpoint_before(trace: Trace, checkpoint: Checkpoint) -> Checkpoint | None:
    return checkpoint_by(trace, Moment(checkpoint.time_ns, checkpoint.task_id - 1))


def page_at(trace: Trace, page: int, checkpoint: Checkpoint) -> Page | None:
    """Return a page as it stood at a checkpoint, or None if nothing had written it by then."""
    sql = "SELECT blob_id, task_id FROM _page WHERE page = ? AND checkpoint <= ? ORDER BY checkpoint DESC LIMIT 1"
    return trace.one(Page, sql, page, checkpoint.number)


def tiled_program(trace: Trace, plan_id: int) -> bytes | None:
    """Return the encoded instructions of a plan, or None if it is no tiled kernel."""
    blob_id = trace.value("SELECT blob_id FROM _program WHERE plan_id = ?", plan_id)
    return None if blob_id is None else trace.blob(blob_id)


def is_foreign(trace: Trace, plan_id: int) -> bool:
    """Return whether a plan's code is missing from the trace, so that its outputs were recorded as data."""
    return bool(trace.value("SELECT 1 FROM _foreign WHERE plan_id = ?", plan_id))


def call_of(trace: Trace, plan_id: int) -> str | None:
    """Return the JSON of the PyTorch operator that a plan runs, if the trace has it."""
    text = trace.value("SELECT call FROM _foreign WHERE plan_id = ?", plan_id)
    return None if text is None else str(text)


def numbers_of(trace: Trace, task_id: int) -> tuple[int | float, ...]:
    """Return the plain numbers that a PyTorch task was given."""
    packed = trace.value("SELECT numbers FROM _task_numbers WHERE task_id = ?", task_id)
    try:
        return () if packed is None else msgspec.msgpack.decode(packed, type=tuple[bool | int | float, ...])
    except (msgspec.DecodeError, TypeError):
        raise trace.damaged(f"the numbers of task {task_id} cannot be read") from None


def stored_output_count(trace: Trace, task_id: int) -> int:
    """Return how many of a task's outputs the trace holds as data."""
    return int(trace.value("SELECT count(*) FROM _task_data WHERE task_id = ? AND is_output AND piece = 0", task_id))


def writes_range(start: int, stop: int, space: str = "device") -> Condition:
    """Match the tasks that wrote into this range of addresses. The gaps between the rows of a 2-D copy do not count."""
    offset = f"max({start:d} - address, 0)"
    starts_in_a_row = f"{offset} % pitch < json_extract(shape, '$[1]')"
    reaches_next_row = f"({offset} / pitch + 1) * pitch < min({stop:d} - address, size_bytes)"
    sql = f"""t.status = 0 AND t.launch_id IN (
        SELECT launch_id FROM _operand WHERE is_output AND space = ? AND size_bytes > 0
        AND address < {stop:d} AND address + size_bytes > {start:d}
        AND (pitch IS NULL OR {starts_in_a_row} OR {reaches_next_row}))"""
    return Condition(sql, (space,))


def touches_range(start: int, stop: int) -> Condition:
    """Match the tasks with an operand that overlaps this range of addresses."""
    sql = "t.launch_id IN (SELECT launch_id FROM _operand WHERE address < ? AND address + size_bytes > ?)"
    return Condition(sql, (stop, start))
