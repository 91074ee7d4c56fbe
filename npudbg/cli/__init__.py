"""The command line. A command's module loads only when it is used, so that `query` starts at once."""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn

import click

from npudbg import __version__
from npudbg.cli.streams import ReaderLeft, guard_standard_streams
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import plain_lines

COMMANDS = (
    "demo",
    "run",
    "debug",
    "open",
    "query",
    "check",
    "dump",
    "logs",
    "replay",
    "memory",
    "report",
    "predict",
    "import",
    "export",
    "diff",
    "compile",
    "sdk",
    "chips",
    "completion",
)


class Commands(click.Group):
    """The group of all commands. Each lives in the module of its name, which is imported on demand."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = f"{cmd_name}_" if iskeyword(cmd_name) else cmd_name
        command: click.Command = import_module(f"npudbg.cli.{module}").command
        return command


@click.group(
    "npudbg",
    cls=Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
@click.pass_context
def root(context: click.Context) -> None:
    """Debug and profile Ascend NPU programs on a simulated runtime.

    With no command it opens the start screen: demos, and the traces in this folder.
    """
    if context.invoked_subcommand is None:
        from npudbg.cli.output import has_terminal

        if not has_terminal():
            click.echo(context.get_help())
            return
        from npudbg.tui.app import NpudbgApp

        NpudbgApp().run_to_end()


def _fail(message: str, status: int) -> NoReturn:
    with suppress(NpudbgError, ReaderLeft):
        sys.stdout.flush()
    click.echo(f"npudbg: {plain_lines(message)}", err=True)
    sys.exit(status)


def main() -> None:
    run_command(root)


def run_command(program: click.Command) -> None:
    """Run a command line, and turn every expected failure into one message and an exit status."""
    # With its default thresholds the collector walks every imported module again and again, also between frames.
    gc.set_threshold(50_000, 20, 100)
    # Without this setting NumPy's idle threads spin for a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    guard_standard_streams()
    try:
        status = program.main(prog_name=program.name, standalone_mode=False)
        sys.stdout.flush()
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else program.name
        problem = " ".join(error.format_message().split()).rstrip(".")
        ending = "" if problem.endswith(("?", "?)")) else "."
        _fail(f"{problem}{ending} See `{command} --help`.", 2)
    except (click.Abort, KeyboardInterrupt, Cancelled):
        _fail("Interrupted.", 128 + signal.SIGINT)
    except NpudbgError as error:
        _fail(str(error), 2)
    except MemoryError:
        _fail("There is not enough memory for this input. Free some, raise `ulimit -v`, or give a smaller input.", 2)
    except ReaderLeft:
        status = 128 + signal.SIGPIPE
    sys.exit(status or 0)
