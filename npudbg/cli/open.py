"""The `open` command, which shows a trace in the interface, or runs debugger commands on it."""

from contextlib import suppress
from pathlib import Path

import click

from npudbg.cli.inputs import open_trace, rank_option
from npudbg.cli.output import PATH
from npudbg.cli.session import batch_options, check_mode, drive
from npudbg.debugger.language import Debugger
from npudbg.trace.format import is_trace
from npudbg.trace.reader import Trace


def _is_trace(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # A pipe could be read only once.
            with path.open("rb") as file:
                return is_trace(file.read(100))
    return False


@click.command("open", short_help="Step through a trace, or a card's files, in the interface.")
@batch_options
@rank_option
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
def command(paths: tuple[Path, ...], batch: bool, lines: tuple[str, ...], as_json: bool, rank: int | None) -> None:
    """Step through a trace, or files from a card, in the interface, or with commands.

    Two traces open side by side.
    """
    if len(paths) == 2 and all(map(_is_trace, paths)):
        lines = (f"compare {paths[1]}", *lines)
        paths = paths[:1]
    trace = open_trace(*paths, rank=rank)
    check_mode(batch, lines, as_json)
    try:
        drive(Debugger(trace, interactive=not batch), batch, lines, as_json)
    except Exception as error:
        # A damaged trace can fail anywhere, so look for damage before taking this for a fault of npudbg's own.
        with Trace(trace.path) as again:
            raise again.blame(error) or error from None
