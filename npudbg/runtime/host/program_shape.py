"""What the program's own code tells about a lock that it takes, or a sleep that it makes."""

import ast
import dis
import linecache
import re
import sys
from functools import lru_cache
from types import CodeType, FrameType

from npudbg.trace.recording import is_own_frame, is_standard_library

_LOCK_WRAPPERS = re.compile(r"/(threading|queue|contextlib)\.py$")
_OUTPUT_LIBRARIES = re.compile(r"/(lib/python[\d.]+|[a-z]+-packages)/(logging|tqdm|loguru|rich|structlog|absl)/")
_OUTPUT_CALLS = re.compile(r"p?print|debug|info|warn(ing)?|error|exception|critical|log|write(lines)?|flush|echo")
_FORMATTING_CALLS = re.compile(r"str|repr|int|float|len|round|format|join|dumps|time|now|strftime|current_thread")


def _called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _only_formats(*nodes: ast.AST) -> bool:
    calls = (inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Call))
    return all(_FORMATTING_CALLS.fullmatch(_called_name(call)) for call in calls)


def _call_in(statement: ast.stmt) -> ast.Call | None:
    return statement.value if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) else None


def _only_writes_output(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return _only_formats(statement.test) and all(map(_only_writes_output, statement.body + statement.orelse))
    call = _call_in(statement)
    if call is None or not _OUTPUT_CALLS.fullmatch(_called_name(call)):
        return False
    return _only_formats(*call.args, *call.keywords)


def _calls_method(statement: ast.stmt, name: str) -> bool:
    call = _call_in(statement)
    return call is not None and _called_name(call) == name


def _releases_after_output(statements: list[ast.stmt]) -> bool:
    """Return whether these statements, which follow an `acquire()`, only write output before a `release()`."""
    for position, statement in enumerate(statements):
        if isinstance(statement, ast.Try):
            return _releases_after_output(statement.body + statement.finalbody)
        if not _only_writes_output(statement):
            return position > 0 and _calls_method(statement, "release")
    return False


@lru_cache(256)
def _lines_that_lock_for_output(file: str) -> frozenset[int]:
    """Return the lines of the file that take a lock only to print or to log."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.With) and all(map(_only_writes_output, node.body)):
            lines.update(range(node.lineno, max(node.body[0].lineno, node.lineno + 1)))
        for _, block in ast.iter_fields(node):
            if isinstance(block, list):
                for position, statement in enumerate(block):
                    if _calls_method(statement, "acquire") and _releases_after_output(block[position + 1 :]):
                        lines.add(statement.lineno)
    return frozenset(lines)


@lru_cache(1024)
def _passes_locks_on(file: str) -> bool:
    return is_own_frame(file) or (is_standard_library(file) and bool(_LOCK_WRAPPERS.search(file)))


@lru_cache(4096)
def _takes_lock_for_output(file: str, line: int) -> bool:
    if _OUTPUT_LIBRARIES.search(file):
        return True
    return not is_standard_library(file) and line in _lines_that_lock_for_output(file)


def lock_orders_threads() -> bool:
    """Return whether the lock that the caller has just taken may guard the program's data.

    A lock around logging or printing does not. If it counted, a race would come and go with the log level.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and _passes_locks_on(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is None or not _takes_lock_for_output(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(1024)
def _is_in_loop(code: CodeType, offset: int) -> bool:
    jumps = (one for one in dis.get_instructions(code) if "JUMP_BACKWARD" in one.opname)
    return any(jump.argval <= offset <= jump.offset for jump in jumps)


def is_in_a_loop() -> bool:
    """Return whether the program makes the current call from inside a loop, as a thread that polls would."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        is_programs = not (is_own_frame(file) or is_standard_library(file) or "-packages/" in file)
        if is_programs and _is_in_loop(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False
