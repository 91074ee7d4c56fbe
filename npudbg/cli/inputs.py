"""Opens the paths on a command line: a trace as it is, and anything else through an import."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from npudbg.cli.output import ProgressLine, note
from npudbg.errors import NpudbgError
from npudbg.formats.files import Progress, Source
from npudbg.formats.inputs import find_sources
from npudbg.loading.opening import prepared_trace, title_of
from npudbg.spreading import Workers
from npudbg.trace.reader import Trace

STDIN = Path("-")
rank_option = click.option(
    "--rank", type=click.IntRange(0, 1 << 31), metavar="N", help="Open only this rank of an imported job."
)


def workers_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --cluster and --workers, which say where the work is done."""
    command = click.option(
        "--workers",
        "worker_count",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Use this many of this machine's cores, not all.",
    )(command)
    return click.option(
        "--cluster", metavar="ADDRESS", help="Spread the work over the workers of this Dask scheduler."
    )(command)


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
def importing(paths: Sequence[Path], workers: Workers | None = None) -> Iterator[tuple[list[Source], str, Progress]]:
    """Give the files behind the paths, a title for them, and a function that shows progress."""
    title = "stdin" if paths[0] == STDIN else title_of(paths[0])
    with ExitStack() as stack:
        names = {}
        if STDIN in paths:
            piped = _save_standard_input(stack)
            names[piped] = "The standard input"
            paths = [piped if path == STDIN else path for path in paths]
        line = stack.enter_context(ProgressLine())
        yield (
            find_sources(paths, names, workers),
            title,
            lambda text: line.show(f"reading {title}: {text}. Ctrl-C cancels."),
        )


def path_of_rank(job: Trace, rank: int) -> Path:
    from npudbg.loading.ranks import trace_of_rank

    with ProgressLine() as line:
        path, notices = trace_of_rank(
            job, rank, lambda text: line.show(f"reading rank {rank}: {text}. Ctrl-C cancels.")
        )
    for text in notices:
        note(text)
    return path


def trace_path(*paths: Path, rank: int | None = None, workers: Workers | None = None) -> Path:
    """Return the trace for these paths, and say what it lacks: what its import skipped, however long ago that was."""
    with importing(paths, workers) as (sources, title, progress):
        path, notices = prepared_trace(sources, title, progress, STDIN not in paths, workers)
        if rank is not None:
            with Trace(path) as job:
                return path_of_rank(job, rank)
    for text in notices:
        note(text)
    return path


def open_trace(*paths: Path, rank: int | None = None, workers: Workers | None = None) -> Trace:
    return Trace(trace_path(*paths, rank=rank, workers=workers))


def open_with_tasks(path: Path, rank: int | None) -> Trace:
    """Open a trace for a command that reads its tasks. A folded job has those only rank by rank."""
    trace = open_trace(path, rank=rank)
    if trace.is_folded:
        trace.close()
        raise NpudbgError(f"{trace.name_shown} has too many ranks to read all their tasks. Choose one with --rank N.")
    return trace
