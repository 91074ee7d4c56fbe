from pathlib import Path

import click

from npudbg.cli.inputs import open_trace
from npudbg.cli.session import batch_options, check_mode, drive
from npudbg.debugger.language import Debugger


@click.command("open")
@batch_options
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
def command(paths: tuple[Path, ...], batch: bool, lines: tuple[str, ...], as_json: bool) -> None:
    """Step through a trace, or files from a card, in the interface, or with commands."""
    trace = open_trace(*paths)
    check_mode(batch, lines, as_json)
    drive(Debugger(trace, interactive=not batch), batch, lines, as_json)
