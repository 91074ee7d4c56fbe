"""The `open` command, which shows a trace in the interface, or runs debugger commands on it."""

from pathlib import Path

import click

from npudbg.cli.inputs import open_trace
from npudbg.cli.output import PATH
from npudbg.cli.session import batch_options, check_mode, drive
from npudbg.debugger.language import Debugger
from npudbg.trace.reader import Trace


@click.command("open")
@batch_options
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
def command(paths: tuple[Path, ...], batch: bool, lines: tuple[str, ...], as_json: bool) -> None:
    """Step through a trace, or files from a card, in the interface, or with commands."""
    trace = open_trace(*paths)
    check_mode(batch, lines, as_json)
    try:
        drive(Debugger(trace, interactive=not batch), batch, lines, as_json)
    except Exception as error:
        # A damaged trace can fail anywhere, so look for damage before taking this for a fault of npudbg's own.
        with Trace(trace.path) as again:
            raise again.blame(error) or error from None
