"""Filters and breakpoints: the words that people type, turned into conditions on tasks."""

import re
from typing import NamedTuple

from npudbg.analysis.structure import is_in_module, structure_of
from npudbg.errors import NpudbgError
from npudbg.settings.fault_specs import operator_names
from npudbg.text import size
from npudbg.trace.queries import task_conditions as tasks
from npudbg.trace.queries.structure import launching_spans
from npudbg.trace.queries.task_conditions import ALWAYS, NEVER, Condition, all_of
from npudbg.trace.queries.values import writes_range
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame

BREAK_USAGE = (
    "break op TYPE | stream N | module NAME | node NAME | FILE:LINE | error | nonfinite | oom [if SQL_EXPRESSION]"
)
_TASK_KINDS = ("kernel", "copy", "memset", "record", "wait", "callback", "control", "collective")
_SINGLE_WORDS = {"error": tasks.FAILED, "nonfinite": tasks.MAKES_NONFINITE, "oom": NEVER}
_FILE_AND_LINE = re.compile(r"(.+):(\d{1,9})")


class SourceLine(NamedTuple):
    """A line as a user names it. `file` may be any ending of the path that starts at a folder or at the name."""

    file: str
    line: int

    @property
    def path_ending(self) -> str:
        return "/" + self.file.removeprefix("./").lstrip("/")

    def is_in(self, path: str) -> bool:
        return f"/{path}".endswith(self.path_ending)

    @property
    def condition(self) -> Condition:
        return tasks.from_line(self.path_ending, self.line)


class Breakpoint(NamedTuple):
    number: int
    kind: str
    """op, stream, module, node, line, error, nonfinite, oom or watch."""
    text: str
    place: Condition
    """Where it stops. Apart from failures and NaNs, that depends only on a task's launch, stack and stream."""
    expression: str | None = None
    """The user's SQL after `if`."""
    site: SourceLine | None = None

    @property
    def if_condition(self) -> Condition:
        """The expression as a condition on tasks. That of `oom` is about memory events instead."""
        return ALWAYS if self.kind == "oom" else tasks.meets_expression(self.expression)

    @property
    def condition(self) -> Condition:
        return self.place if self.if_condition == ALWAYS else all_of(self.place, self.if_condition)

    @property
    def name(self) -> str:
        """The operator, stream, module or node that the user named."""
        return split_condition(self.text)[0].partition(" ")[2].strip()

    @property
    def title(self) -> str:
        return f"Breakpoint {self.number}: {self.text}."

    def is_at(self, frame: Frame) -> bool:
        return self.site is not None and self.site.line == frame.line and self.site.is_in(frame.file)


def _filter_words(text: str) -> list[str]:
    return re.findall(r"stream[ :=]\d{1,9}\b|\S+", text, re.IGNORECASE)


def _filter_word(word: str) -> Condition:
    lower = word.lower()
    if stream := re.fullmatch(r"stream[ :=](\d{1,9})", lower):
        return tasks.on_stream_number(int(stream[1]))
    if site := _FILE_AND_LINE.fullmatch(word):
        return SourceLine(site[1], int(site[2])).condition
    if lower in tasks.WITH_STATUS:
        return tasks.WITH_STATUS[lower]
    if lower in _TASK_KINDS:
        return tasks.of_kind(lower)
    return tasks.with_name_part(lower)


def parse_filter(text: str) -> Condition:
    """Return the condition that every word fits: `stream N`, `FILE:LINE`, a kind, a status, or a part of a name."""
    return all_of(*map(_filter_word, _filter_words(text)))


def has_unknown_name(trace: Trace, text: str) -> bool:
    """Say whether a filter has a part of a name that occurs nowhere. Unlike a search, this reads no task."""
    names = [word for word in _filter_words(text) if _filter_word(word) == tasks.with_name_part(word.lower())]
    return not all(tasks.can_be_met(trace, _filter_word(name)) for name in names)


def split_condition(text: str) -> tuple[str, str | None]:
    """Split `PLACE if EXPRESSION` into its two parts."""
    place, *rest = re.split(r"\s+if(?:\s+|$)", text.strip(), maxsplit=1)
    if not rest:
        return place, None
    if not rest[0]:
        raise NpudbgError("There is no condition after `if`. Write one like: if dur_ns > 5000")
    return place, rest[0]


def check_expression(trace: Trace, point: Breakpoint) -> None:
    if point.expression:
        tasks.check_expression(trace, point.expression, "memory_events" if point.kind == "oom" else "tasks")


def _in_module(trace: Trace, name: str) -> Condition:
    if not trace.is_imported:
        return tasks.in_module(name)
    structure = structure_of(trace)
    wanted = {scope for scope in structure.span_scopes if is_in_module(scope.path, name)}
    spans = launching_spans(trace) if wanted else []
    return tasks.launched_by_spans([span_id for span_id, *place in spans if structure.scope_at(*place) in wanted])


def parse_breakpoint(trace: Trace, number: int, text: str) -> Breakpoint:
    place, expression = split_condition(text)
    kind, _, name = place.partition(" ")
    name = name.strip()
    site = None
    if kind == "op" and name:
        where = tasks.of_operator(operator_names(name), name.lower())
    elif kind == "stream" and re.fullmatch(r"\d{1,9}", name):
        where = tasks.on_stream_number(int(name))
    elif kind == "module" and name:
        where = _in_module(trace, name)
    elif kind == "node" and name:
        where = tasks.of_node(name)
    elif place in _SINGLE_WORDS:
        where = _SINGLE_WORDS[place]
    elif found := _FILE_AND_LINE.fullmatch(place):
        kind = "line"
        site = SourceLine(found[1], int(found[2]))
        where = site.condition
    else:
        raise NpudbgError(f"Cannot break at {place!r}. Usage: {BREAK_USAGE}")
    return Breakpoint(number, kind, text.strip(), where, expression, site)


def watchpoint(number: int, address: int, size_bytes: int, space: str, expression: str | None) -> Breakpoint:
    text = f"writes to {size(size_bytes)} at {address:#x}"
    if expression:
        text += f" if {expression}"
    return Breakpoint(number, "watch", text, writes_range(address, address + size_bytes, space), expression)
