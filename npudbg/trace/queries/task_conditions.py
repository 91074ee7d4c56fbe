"""SQL conditions on a task, from which filters and breakpoints are built. Each calls the task's row `t`."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from npudbg.trace import query
from npudbg.trace.reader import Trace
from npudbg.trace.rows import FIRST_NONFINITE


class Condition(NamedTuple):
    sql: str
    parameters: tuple[object, ...] = ()


ALWAYS = Condition("1")
NEVER = Condition("0")
FAILED = Condition("t.status = 1")
NOT_DROPPED = Condition("t.status != 2")
MAKES_NONFINITE = Condition(f"t.magnitude = {FIRST_NONFINITE}")
FIRST_FAULT = Condition("t.id = (SELECT task_id FROM _error WHERE task_id NOT NULL ORDER BY id LIMIT 1)")
IN_ANY_NODE = Condition("EXISTS (SELECT 1 FROM _node WHERE launch_id = t.launch_id AND name NOT NULL)")
_OWN_PLAN = "FROM _launch l JOIN _plan p ON p.id = l.plan_id WHERE l.id = t.launch_id"
IS_WORK = Condition(f"(SELECT p.kind {_OWN_PLAN}) IN ('kernel', 'copy', 'memset', 'collective')")
NOT_A_DOWNLOAD = Condition(f"(SELECT p.resource {_OWN_PLAN}) IS NOT 'to_host'")
WITH_STATUS = {
    "ok": Condition("t.status = 0"),
    "failed": FAILED,
    "dropped": Condition("t.status = 2"),
    "pending": Condition("t.status IS NULL"),
}
_AT_LINE = "line = ? AND substr('/' || file, -length(?)) = ?"


def _joined(word: str, parts: Sequence[Condition], neutral: Condition) -> Condition:
    parts = [part for part in parts if part != neutral]
    if not parts:
        return neutral
    sql = f" {word} ".join(f"({part.sql})" for part in parts)
    return Condition(sql, tuple(value for part in parts for value in part.parameters))


def any_of(*parts: Condition) -> Condition:
    return _joined("OR", parts, NEVER)


def all_of(*parts: Condition) -> Condition:
    return _joined("AND", parts, ALWAYS)


def matching(trace: Trace, condition: Condition, task_ids: list[int]) -> set[int]:
    """Return those of the tasks that meet the condition."""
    if condition == ALWAYS:
        return set(task_ids)
    if condition == NEVER or not task_ids:
        return set()
    sql = f"SELECT t.id FROM _task t WHERE t.id IN ({','.join(map(str, task_ids))}) AND ({condition.sql})"
    with query.explained():
        return {row[0] for row in trace.db.execute(sql, condition.parameters)}


def can_be_met(trace: Trace, condition: Condition) -> bool:
    """Say whether any launch, stack or span fits a condition that asks about nothing else. No task is read."""
    candidates = """SELECT id AS launch_id, NULL AS stack_id, NULL AS span_id FROM _launch
                    UNION ALL SELECT NULL, id, NULL FROM _stack UNION ALL SELECT NULL, NULL, id FROM _span"""
    return bool(trace.value(f"SELECT 1 FROM ({candidates}) t WHERE {condition.sql} LIMIT 1", *condition.parameters))


def _of_plan(where: str, *parameters: object) -> Condition:
    # The `+` keeps SQLite from seeking by this term in place of walking tasks in order.
    launches = f"SELECT l.id FROM _launch l JOIN _plan p ON p.id = l.plan_id WHERE {where}"
    return Condition(f"+t.launch_id IN ({launches})", parameters)


def with_id(task_id: int) -> Condition:
    return Condition(f"t.id = {task_id:d}")


def of_kind(kind: str) -> Condition:
    return _of_plan("p.kind = ?", kind)


def with_name_part(part: str) -> Condition:
    """Match the tasks with the lower-case text in their name, their operator, or the name of their node or module."""
    in_node = "l.id IN (SELECT launch_id FROM _node WHERE instr(lower(name), ?))"
    return _of_plan(f"instr(lower(p.name), ?) OR instr(lower(p.op_type), ?) OR {in_node}", part, part, part)


def of_node(name: str) -> Condition:
    """Match the tasks of the node with this name. ONNX exporters put a slash before names, which may be left out."""
    launches = "SELECT launch_id FROM _node WHERE lower(ltrim(name, '/')) = lower(ltrim(?, '/'))"
    return Condition(f"+t.launch_id IN ({launches})", (name,))


def in_module(name: str) -> Condition:
    """Match the recorded tasks whose module's path has the name as a run of whole parts."""
    dotted = "'.' || trim(lower(replace({}, '/', '.')), '.') || '.'"
    launches = f"SELECT launch_id FROM _node WHERE instr({dotted.format('name')}, {dotted.format('?')})"
    return Condition(f"+t.launch_id IN ({launches})", (name,))


def launched_by_spans(span_ids: list[int]) -> Condition:
    return Condition("+t.span_id IN (SELECT value FROM json_each(?))", (json.dumps(span_ids),))


def of_operator(op_types: Sequence[str], name: str) -> Condition:
    """Match the tasks of these operators, and the tasks and nodes of this name. All are given in lower case."""
    marks = ",".join("?" for _ in op_types)
    by_node = "l.id IN (SELECT launch_id FROM _node WHERE lower(name) = ?)"
    return _of_plan(f"lower(p.op_type) IN ({marks}) OR lower(p.name) = ? OR {by_node}", *op_types, name, name)


def on_stream_number(number: int) -> Condition:
    return Condition("+t.stream_id IN (SELECT id FROM _stream WHERE number = ?)", (number,))


def on_stream(stream_id: int) -> Condition:
    return Condition(f"t.stream_id = {stream_id:d}")


def submitted_between(first_ns: int, last_ns: int) -> Condition:
    return Condition(f"t.submit_ns BETWEEN {first_ns:d} AND {last_ns:d}")


def from_line(path_ending: str, line: int) -> Condition:
    """Match the tasks with this line in any frame of their stack, or among the lines of their tiled kernel."""
    place = (line, path_ending, path_ending)
    on_stack = Condition(f"t.stack_id IN (SELECT stack_id FROM _frame WHERE {_AT_LINE})", place)
    in_kernel = _of_plan(f"p.id IN (SELECT plan_id FROM _program_line WHERE {_AT_LINE})", *place)
    return any_of(on_stack, in_kernel)


def _columns_for_users(view: str) -> str:
    """Return the FROM clause for a user's expression. One about a task can also use its fault's code and message."""
    if view != "tasks":
        return view
    return "tasks LEFT JOIN (SELECT task_id, code, message FROM _error) fault ON fault.task_id = tasks.id"


def meets_expression(expression: str | None, view: str = "tasks", row: str = "t") -> Condition:
    """Match the rows for which a user's SQL expression over the columns of a public view is true."""
    if expression is None:
        return ALWAYS
    # The line break ends a comment in the expression.
    where = f"{view}.id = {row}.id AND ({expression}\n)"
    return Condition(f"EXISTS (SELECT 1 FROM {_columns_for_users(view)} WHERE {where})")


def check_expression(trace: Trace, expression: str, view: str) -> None:
    """Raise an error that explains what is wrong with a user's expression, if anything is."""
    test = meets_expression(expression, view, "row")
    with query.explained():
        trace.db.execute(f"SELECT 1 FROM {_columns_for_users(view)} WHERE 0 AND {expression}\n").fetchall()
        trace.db.execute(f"SELECT {test.sql} FROM (SELECT 1 AS id) row").fetchall()
