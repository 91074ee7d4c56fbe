"""Filters and breakpoints, as SQL conditions on a task called `t`."""

import re
from typing import NamedTuple

from npudbg.analysis.origin import writes_range
from npudbg.errors import NpudbgError
from npudbg.settings.fault_specs import operator_names
from npudbg.text import size
from npudbg.trace import query
from npudbg.trace.reader import Trace
from npudbg.trace.rows import FIRST_NONFINITE, Frame

BREAK_USAGE = "break op TYPE | stream N | FILE:LINE | error | nonfinite | oom [if SQL_EXPRESSION]"
_STATUSES = {"ok": "= 0", "failed": "= 1", "dropped": "= 2", "pending": "IS NULL"}
_KINDS = ("kernel", "copy", "memset", "record", "wait", "callback", "control", "collective")


class Condition(NamedTuple):
    sql: str
    parameters: tuple[object, ...] = ()


ALWAYS, NEVER = Condition("1"), Condition("0")
FIRST_FAULT = Condition("t.id = (SELECT task_id FROM _error WHERE task_id NOT NULL ORDER BY id LIMIT 1)")


def _joined(word: str, parts: list[Condition], empty: Condition) -> Condition:
    parts = [part for part in parts if part != empty]
    if not parts:
        return empty
    sql = f" {word} ".join(f"({part.sql})" for part in parts)
    return Condition(sql, tuple(value for part in parts for value in part.parameters))


def any_of(*parts: Condition) -> Condition:
    return _joined("OR", list(parts), NEVER)


def all_of(*parts: Condition) -> Condition:
    return _joined("AND", list(parts), ALWAYS)


def matching(trace: Trace, condition: Condition, task_ids: list[int]) -> set[int]:
    """Those of these tasks that meet the condition."""
    if condition in (ALWAYS, NEVER) or not task_ids:
        return set(task_ids) if condition == ALWAYS else set()
    sql = f"SELECT t.id FROM _task t WHERE t.id IN ({','.join(map(str, task_ids))}) AND ({condition.sql})"
    with query.explained():
        return {row[0] for row in trace.db.execute(sql, condition.parameters)}


def _plan(where: str, *parameters: object) -> Condition:
    # The `+` keeps SQLite from seeking by this term in place of walking tasks in order.
    plans = f"SELECT l.id FROM _launch l JOIN _plan p ON p.id = l.plan_id WHERE {where}"
    return Condition(f"+t.launch_id IN ({plans})", parameters)


def _stream(number: int) -> Condition:
    return Condition("+t.stream_id IN (SELECT id FROM _stream WHERE number = ?)", (number,))


def _line(file: str, line: int) -> Condition:
    """Any frame of the stack counts, because programs launch through helpers. So do a tiled kernel's lines."""
    frames = "SELECT stack_id FROM _frame WHERE line = ? AND substr('/' || file, -length(?)) = ?"
    kernels = "p.id IN (SELECT plan_id FROM _program_line WHERE line = ? AND substr('/' || file, -length(?)) = ?)"
    tail = _tail(file)
    return any_of(Condition(f"t.stack_id IN ({frames})", (line, tail, tail)), _plan(kernels, line, tail, tail))


def _tail(file: str) -> str:
    return "/" + file.removeprefix("./").lstrip("/")


def parse_filter(text: str) -> Condition:
    """Every word must fit: `stream N`, `FILE:LINE`, a kind, a status, or a part of the task's name."""
    parts = []
    for word in re.findall(r"stream[ :=]\d{1,9}\b|\S+", text, re.IGNORECASE):
        lower = word.lower()
        if re.fullmatch(r"stream[ :=]\d{1,9}", lower):
            parts.append(_stream(int(word[7:])))
        elif site := re.fullmatch(r"(.+):(\d{1,9})", word):
            parts.append(_line(site[1], int(site[2])))
        elif lower in _STATUSES:
            parts.append(Condition(f"t.status {_STATUSES[lower]}"))
        elif lower in _KINDS:
            parts.append(_plan("p.kind = ?", lower))
        else:
            parts.append(_plan("instr(lower(p.name), ?)", lower))
    return all_of(*parts)


def _with_fault(view: str) -> str:
    """A condition on a task can also use the `code` and `message` of its fault."""
    faults = "(SELECT task_id, code, message FROM _error) fault ON fault.task_id = tasks.id"
    return f"tasks LEFT JOIN {faults}" if view == "tasks" else view


class Breakpoint(NamedTuple):
    number: int
    kind: str
    """op, stream, line, error, nonfinite, oom or watch."""
    text: str
    place: Condition
    """Apart from failures and NaNs, this depends only on a task's launch, stack and stream."""
    expression: str | None = None
    site: tuple[str, int] | None = None

    @property
    def if_condition(self) -> Condition:
        return ALWAYS if self.expression is None or self.kind == "oom" else Condition(self.test("tasks", "t"))

    @property
    def condition(self) -> Condition:
        return self.place if self.if_condition == ALWAYS else all_of(self.place, self.if_condition)

    def test(self, view: str, row: str) -> str:
        return f"EXISTS (SELECT 1 FROM {_with_fault(view)} WHERE {view}.id = {row}.id AND ({self.expression or 1}\n))"

    def is_at(self, frame: Frame) -> bool:
        return bool(self.site and self.site[1] == frame.line and ("/" + frame.file).endswith(_tail(self.site[0])))


def split_condition(text: str) -> tuple[str, str | None]:
    place, *rest = re.split(r"\s+if(?:\s+|$)", text.strip(), maxsplit=1)
    if rest and not rest[0]:
        raise NpudbgError("There is no condition after `if`. Write one like: if dur_ns > 5000")
    return place, rest[0] if rest else None


def checked(trace: Trace, breakpoint: Breakpoint) -> Breakpoint:
    if breakpoint.expression:
        view = "memory_events" if breakpoint.kind == "oom" else "tasks"
        with query.explained():
            trace.db.execute(f"SELECT 1 FROM {_with_fault(view)} WHERE 0 AND {breakpoint.expression}\n").fetchall()
            trace.db.execute(f"SELECT {breakpoint.test(view, 'row')} FROM (SELECT 1 AS id) row").fetchall()
    return breakpoint


def parse_breakpoint(number: int, text: str) -> Breakpoint:
    place, expression = split_condition(text)
    kind, _, rest = place.partition(" ")
    rest, site = rest.strip(), None
    if kind == "op" and rest:
        names = operator_names(rest)
        marks = ",".join("?" * len(names))
        by_node = "l.id IN (SELECT launch_id FROM _node WHERE lower(name) = ?)"
        where = _plan(f"lower(p.op_type) IN ({marks}) OR lower(p.name) = ? OR {by_node}", *names, *[rest.lower()] * 2)
    elif kind == "stream" and re.fullmatch(r"\d{1,9}", rest):
        where = _stream(int(rest))
    elif place in ("error", "nonfinite", "oom"):
        sql = {"error": "t.status = 1", "nonfinite": f"t.magnitude = {FIRST_NONFINITE}", "oom": "0"}[place]
        where = Condition(sql)
    elif found := re.fullmatch(r"(.+):(\d{1,9})", place):
        kind, site = "line", (found[1], int(found[2]))
        where = _line(*site)
    else:
        raise NpudbgError(f"Cannot break at {place!r}. Usage: {BREAK_USAGE}")
    return Breakpoint(number, kind, text.strip(), where, expression, site)


def watchpoint(number: int, address: int, size_bytes: int, space: str, expression: str | None) -> Breakpoint:
    text = f"writes to {size(size_bytes)} at {address:#x}" + (f" if {expression}" if expression else "")
    return Breakpoint(number, "watch", text, Condition(*writes_range(address, address + size_bytes, space)), expression)
