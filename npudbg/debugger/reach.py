"""Whether a new breakpoint can ever be reached, and what to try where it cannot."""

import warnings
from pathlib import Path
from types import CodeType

from npudbg.analysis.structure import module_names
from npudbg.debugger.conditions import Breakpoint, SourceLine
from npudbg.debugger.language import Debugger
from npudbg.text import suggestion
from npudbg.trace.queries import names, stops, structure, task_conditions
from npudbg.trace.reader import Trace
from npudbg.trace.rows import START, Frame, is_native_source

_TASKS_READ_FROM_EACH_END = 50_000


def _lines_of(code: CodeType) -> set[int]:
    lines = {line for _, _, line in code.co_lines() if line}
    return lines.union(*(_lines_of(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _lines_with_code(source: str | bytes) -> set[int] | None:
    """Return the lines of a Python file on which something can run, or None if it does not compile. Nothing runs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _lines_of(compile(source, "<source>", "exec", dont_inherit=True))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _nearest(lines: set[int], line: int) -> int:
    """Of two lines that are equally near, the later is taken, since that is where the program goes next."""
    return min(lines, key=lambda other: (abs(other - line), -other))


def _native_line(trace: Trace, site: SourceLine) -> str | None:
    """A live C or C++ program can stop only on a line that calls the runtime, and any call may lead there."""
    copies = [trace.code(Frame(file, site.line, "")) or "" for file in names.source_files(trace) if site.is_in(file)]
    if copies and "(" not in copies[0]:
        return "In C and C++ it stops only on a line that calls the runtime, by itself or through other functions."
    return None


def _live_line(trace: Trace, site: SourceLine) -> str | None:
    """A live program can stop on any line that has code."""
    if is_native_source(site.file):
        return _native_line(trace, site)
    copies = [trace.source(file) for file in names.source_files(trace) if site.is_in(file)]
    beside_program = Path(trace.meta.get("program_file", "")).parent / site.file
    source = copies[0] if copies else beside_program.read_bytes() if beside_program.is_file() else None
    if source is None:
        return f"It stops only if the program loads a file called {site.file}, which it has not done so far."
    lines = _lines_with_code(source)
    if not lines or site.line in lines:
        return None
    return (
        f"It can never stop: that line has no code. The nearest that has is {site.file}:{_nearest(lines, site.line)}."
    )


def _recorded_line(trace: Trace, site: SourceLine) -> str | None:
    """A recording can stop only on a line that launched a task."""
    launching = names.launching_lines(trace, _TASKS_READ_FROM_EACH_END)
    own = {frame.line: frame for frame in launching if site.is_in(frame.file)}
    if site.line in own:
        return None
    has_unread_tasks = trace.extent[0] > 2 * _TASKS_READ_FROM_EACH_END
    if has_unread_tasks and task_conditions.can_be_met(trace, site.condition):
        return None  # The line has called the runtime, and may have launched one of those.
    if not own:
        files = {frame.file.rpartition("/")[2] for frame in launching}
        return f"It can never stop: no task was launched from {site.file}.{suggestion(site.file, files)}"
    nearest: Frame = own[_nearest(set(own), site.line)]
    code = trace.code(nearest)
    text = f"It can never stop: that line launched no task. The nearest that did is {site.file}:{nearest.line}"
    text += f", `{code}`." if code else "."
    return (
        text
        if trace.is_imported or is_native_source(site.file)
        else f"{text} Under `npudbg debug`, any line can stop the program."
    )


def _names_for(trace: Trace, kind: str) -> list[str]:
    if kind == "op":
        return [op_type.rpartition("::")[2] for op_type in names.operator_types(trace)]
    if kind == "node":
        return structure.node_names(trace)
    paths = module_names(trace)
    return [*paths, *(path.partition(".")[2] for path in paths)]


def _recorded(trace: Trace, point: Breakpoint) -> str | None:
    name = point.name
    if point.site:
        return _recorded_line(trace, point.site)
    if point.kind in ("op", "module", "node") and not task_conditions.can_be_met(trace, point.place):
        known = _names_for(trace, point.kind)
        if not known:
            return f"It can never stop: this trace names no {point.kind}."
        return f"It can never stop: no task belongs to the {point.kind} {name}.{suggestion(name, known)}"
    if point.kind == "stream":
        numbers = sorted({stream.number for stream in trace.streams.values() if stream.number is not None})
        if int(name) not in numbers:
            others = f" These have: {', '.join(map(str, numbers[:20]))}." if numbers else ""
            return f"It can never stop: stream {name} has no tasks.{others}"
    if point.kind == "error" and trace.first_fault() is None:
        return "It can never stop: no task failed."
    if point.kind == "oom" and stops.next_failed_allocation(trace, START, True) is None:
        return "It can never stop: no allocation failed."
    if point.kind in ("nonfinite", "watch") and trace.is_imported:
        return "It can never stop: a card's profile holds no values and no addresses."
    return None


def obstacle(debugger: Debugger, point: Breakpoint) -> str | None:
    """Return why the breakpoint will not stop the cursor, or None if it may."""
    if debugger.cursor.inside:  # A built-in kernel that was expanded on demand has lines that the trace lacks.
        return None
    if debugger.cursor.live is None:
        return _recorded(debugger.trace, point)
    return _live_line(debugger.trace, point.site) if point.site else None
