"""The options and the printing functions that commands share."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any, Self

import click
from rich.cells import set_cell_size

from npudbg.errors import NpudbgError
from npudbg.text import plain, plain_lines
from npudbg.trace import progress

_FIRST_PROGRESS_S = 0.4
_PROGRESS_EVERY_S = 0.1
_STRICT_JSON = "npudbg.strict_json"

# The terminal's control sequences.
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_SCROLL_ALL_ROWS = "\x1b[r"
_ERASE_ROW = "\x1b[2K"
_ROW_DOWN = "\x1bD"
_ROW_UP = "\x1b[1A"
_REVERSE_COLOURS = "\x1b[7m"
_NORMAL_COLOURS = "\x1b[0m"

PATH = click.Path(path_type=Path, readable=False)
"""The type of a path parameter. Commands check paths themselves; the type only lets shells complete them."""
output_option = click.option("-o", "--output", type=PATH, metavar="TRACE", help="The trace to write.")
force_option = click.option("--force", is_flag=True, help="Replace the output file if it exists.")


def json_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --json and --strict-json to a command, whose parameter `as_json` is then true for either."""

    def remember_strictness(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
        context.meta[_STRICT_JSON] = is_given

    def wants_json(context: click.Context, parameter: click.Parameter, is_given: bool) -> bool:
        return is_given or context.meta.get(_STRICT_JSON, False)

    command = click.option(
        "--strict-json",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=remember_strictness,
        help="Print JSON, with NaN and infinities as strings.",
    )(command)
    return click.option("--json", "as_json", is_flag=True, callback=wants_json, help="Print JSON.")(command)


def among(words: Callable[[], Iterable[str]]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Return a function that completes a parameter from these words."""
    return lambda context, parameter, start: [word for word in words() if word.startswith(start)]


def has_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))


def require_terminal(otherwise: str) -> None:
    if not has_terminal():
        raise NpudbgError(f"The interface needs a terminal. {otherwise}")


def say(text: str) -> None:
    """Print data on the standard output. Control characters, which may come from a trace, are escaped."""
    click.echo(plain_lines(text))


def note(text: str) -> None:
    """Print a diagnostic on the standard error."""
    click.echo(f"npudbg: {plain_lines(text)}", err=True)


def is_json_strict() -> bool:
    """Return whether --strict-json was given."""
    context = click.get_current_context(silent=True)
    return context is not None and context.meta.get(_STRICT_JSON, False)


def with_finite_numbers(value: object) -> object:
    """Return the value with each NaN and infinity in it replaced by "NaN", "Infinity" or "-Infinity"."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: with_finite_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_finite_numbers(item) for item in value]
    return value


def say_json(value: object) -> None:
    """Print a value as one line of JSON."""
    click.echo(json.dumps(with_finite_numbers(value) if is_json_strict() else value))


@contextmanager
def whole_file(output: Path) -> Iterator[Path]:
    """Give a temporary path to write to, which becomes `output` only if the writing ends well."""
    partial = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        yield partial
        partial.replace(output)
    except OSError as error:
        raise NpudbgError(f"Cannot write {output}: {error.strerror}. Choose another place with -o.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def showing_progress(hint: str = "Ctrl-C cancels.") -> Iterator[None]:
    """Show what long work on a trace says of its progress or, while it says nothing, for how long it has run."""
    began = monotonic()
    latest = ""

    def show(text: str | None = None) -> None:
        nonlocal latest
        latest = latest if text is None else text
        if text != "":
            line.show(f"{latest or f'reading the trace, for {monotonic() - began:.0f} s so far'}. {hint}")

    with ProgressLine() as line, progress.listening(show, show):
        yield


class ProgressLine:
    """Shows progress in the terminal's last row. That row is kept from scrolling, so other output stays whole."""

    def __init__(self) -> None:
        self._enabled = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._due = monotonic() + _FIRST_PROGRESS_S
        self._last_row = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._last_row:
            self._write(f"{_SAVE_CURSOR}{_SCROLL_ALL_ROWS}\x1b[{self._last_row};1H{_ERASE_ROW}{_RESTORE_CURSOR}")

    def _write(self, text: str) -> None:
        try:
            os.write(sys.stderr.fileno(), text.encode())
        except OSError:
            self._enabled = False

    def _reserve(self, last_row: int) -> None:
        """Make room for the row, and let only the rows above it scroll."""
        self._last_row = last_row
        self._write(f"{_ROW_DOWN}{_SAVE_CURSOR}\x1b[1;{last_row - 1}r{_RESTORE_CURSOR}{_ROW_UP}")

    def show(self, text: str) -> None:
        """Show the text, unless the work has only just begun or the last text is still fresh."""
        if not (text and self._enabled) or monotonic() < self._due:
            return
        self._due = monotonic() + _PROGRESS_EVERY_S
        try:
            screen = os.get_terminal_size(sys.stderr.fileno())
        except OSError:
            return
        last_row = screen.lines or 24
        if last_row != self._last_row:
            self._reserve(last_row)
        line = set_cell_size(f" npudbg: {plain(text)}", (screen.columns or 80) - 1)
        self._write(f"{_SAVE_CURSOR}\x1b[{last_row};1H{_REVERSE_COLOURS}{line}{_NORMAL_COLOURS}{_RESTORE_CURSOR}")
