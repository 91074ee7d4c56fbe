"""Paths on the command line: a trace as it is, and anything else through an import."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from npudbg.cli.output import ProgressLine, note
from npudbg.formats.files import Source
from npudbg.formats.inputs import Progress, cached_trace, find_sources
from npudbg.trace import opening
from npudbg.trace.reader import Trace

STDIN = Path("-")
_MOST_NOTES = 8


@contextmanager
def importing(paths: Sequence[Path]) -> Iterator[tuple[list[Source], str, Progress]]:
    """The files, a title for them, and where to show progress."""
    title = "stdin" if paths[0] == STDIN else paths[0].absolute().name
    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder, ProgressLine() as line:
        piped = Path(folder, "stdin")
        if STDIN in paths:
            with piped.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
        sources = find_sources([piped if path == STDIN else path for path in paths], {piped: "The standard input"})
        yield sources, title, lambda text: line.show(f"importing {title}: {text}. Ctrl-C cancels.")


def tell_notes(path: Path) -> None:
    with Trace(path) as trace:
        notes = trace.import_notes()
    for text in notes[:_MOST_NOTES]:
        note(text)
    if notes[_MOST_NOTES:]:
        note("The view import_notes has more such notes.")


def _prepare(path: Path) -> None:
    """Migrate or recover a trace if it needs that, and warn if it may lack rows."""
    with ProgressLine() as line:
        warnings = opening.prepare(path, lambda text: line.show(f"migrating {path.name}: {text}. Ctrl-C cancels."))
    for warning in warnings:
        note(warning)


def trace_path(*paths: Path) -> Path:
    with importing(paths) as (sources, title, progress):
        if len(sources) == 1 and sources[0].kind == "trace" and sources[0].path in paths:
            _prepare(sources[0].path)
            return sources[0].path
        path = cached_trace(sources, title, progress)
    tell_notes(path)
    return path


def open_trace(*paths: Path) -> Trace:
    return Trace(trace_path(*paths))
