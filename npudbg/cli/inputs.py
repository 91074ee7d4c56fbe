"""Opens the paths on a command line: a trace as it is, and anything else through an import."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from npudbg.cli.output import ProgressLine, note
from npudbg.errors import NpudbgError
from npudbg.formats.files import Progress, Source
from npudbg.formats.inputs import find_sources
from npudbg.loading.opening import prepared_trace, title_of
from npudbg.trace.reader import Trace

STDIN = Path("-")


def _save_standard_input(stack: ExitStack) -> Path:
    """Copy the standard input into a file that lasts as long as the stack."""
    try:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npudbg-")), "stdin")
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
    except OSError as error:
        raise NpudbgError(f"Cannot keep the standard input: {error.strerror}. Give the path of a file.") from None
    return path


@contextmanager
def importing(paths: Sequence[Path]) -> Iterator[tuple[list[Source], str, Progress]]:
    """Give the files behind the paths, a title for them, and a function that shows progress."""
    title = "stdin" if paths[0] == STDIN else title_of(paths[0])
    with ExitStack() as stack:
        names = {}
        if STDIN in paths:
            piped = _save_standard_input(stack)
            names[piped] = "The standard input"
            paths = [piped if path == STDIN else path for path in paths]
        line = stack.enter_context(ProgressLine())
        yield find_sources(paths, names), title, lambda text: line.show(f"reading {title}: {text}. Ctrl-C cancels.")


def trace_path(*paths: Path) -> Path:
    """Return the trace for these paths, and say what it lacks: what its import skipped, however long ago that was."""
    with importing(paths) as (sources, title, progress):
        path, notices = prepared_trace(sources, title, progress, may_stay=STDIN not in paths)
    for text in notices:
        note(text)
    return path


def open_trace(*paths: Path) -> Trace:
    return Trace(trace_path(*paths))
