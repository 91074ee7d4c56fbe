"""The `debug` command, which runs a program live under the debugger."""

import sys
from pathlib import Path
from shlex import quote

import click

from npudbg.cli.output import note
from npudbg.cli.run_options import PROGRAM_SETTINGS, runs_a_program
from npudbg.cli.session import batch_options, check_mode, drive
from npudbg.runner.live import LiveRun
from npudbg.runner.programs import find_program
from npudbg.settings.options import Options
from npudbg.trace.reader import Trace


@click.command("debug", context_settings=PROGRAM_SETTINGS)
@batch_options
@runs_a_program
def command(
    program: str,
    arguments: tuple[str, ...],
    options: Options,
    output: Path | None,
    force: bool,
    batch: bool,
    lines: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run a program live in the interface, paused at the start.

    Quitting ends the program and keeps its trace. With --batch its output goes to stderr.
    """
    find_program(program, arguments)
    check_mode(batch, lines, as_json)
    from npudbg.debugger.language import Debugger

    program_output = sys.stderr.fileno() if batch else None
    live = LiveRun(program, arguments, options, output, force, program_output)
    drive(Debugger(Trace(live.path), live, interactive=not batch), batch, lines, as_json)
    note(f"The trace is kept. Next: npudbg open {quote(str(live.path))}")
