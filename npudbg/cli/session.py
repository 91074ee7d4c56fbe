"""What `open` and `debug` share: the interface, or commands without it."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from npudbg.cli.output import json_option, require_terminal, say, say_json, showing_progress

if TYPE_CHECKING:
    from npudbg.debugger.language import Debugger


def batch_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that run debugger commands: --batch, -ex and --json."""
    command = json_option(command)
    command = click.option(
        "-ex",
        "--ex",
        "lines",
        metavar="CMD",
        multiple=True,
        help="A debugger command to run first. May be repeated.",
    )(command)
    return click.option("--batch", is_flag=True, help="Run the -ex commands without the interface.")(command)


def check_mode(batch: bool, lines: Sequence[str], as_json: bool) -> None:
    """Refuse options that do not go together, and the interface where there is no terminal."""
    if batch and not lines:
        raise click.UsageError("--batch needs at least one -ex command.")
    if as_json and not batch:
        raise click.UsageError("--json goes with --batch.")
    if not batch:
        require_terminal("Without one, use --batch -ex CMD, or `npudbg query`.")


def drive(debugger: "Debugger", batch: bool, lines: Sequence[str], as_json: bool) -> None:
    """Run the interface, or in batch mode only the given command lines. Close the debugger afterwards."""
    with closing(debugger):
        if not batch:
            from npudbg.tui.app import NpudbgApp

            NpudbgApp(debugger, lines).run_to_end()
            return
        from npudbg.debugger.commands import execute

        for line in lines:
            with showing_progress():
                reply = execute(debugger, line)
            if as_json:
                say_json({"command": line} | reply.data)
            else:
                say(reply.text)
