from pathlib import Path

import click

from npudbg.cli.session import batch_options, check_mode, drive
from npudbg.trace.reader import Trace


@click.command("open")
@batch_options
@click.argument("path", type=Path)
def command(path: Path, batch: bool, lines: tuple[str, ...], as_json: bool) -> None:
    """Step through a trace in the interface, or with commands."""
    trace = Trace(path)
    check_mode(batch, lines, as_json)
    from npudbg.debugger.commands.base import Debugger

    drive(Debugger(trace, interactive=not batch), batch, lines, as_json)
