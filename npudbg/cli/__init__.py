"""The command line. A command's module loads only when it is used, so that `query` starts at once."""

import gc
import os
import sys
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn

import click

from npudbg import __version__
from npudbg.errors import NpudbgError
from npudbg.text import plain_lines

COMMANDS = (
    "demo",
    "run",
    "debug",
    "open",
    "query",
    "check",
    "dump",
    "replay",
    "memory",
    "report",
    "predict",
    "import",
    "export",
    "diff",
    "compile",
    "chips",
    "completion",
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"npudbg.cli.{cmd_name}" + "_" * iskeyword(cmd_name)).command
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
    click.echo(f"npudbg: {plain_lines(message)}", err=True)
    sys.exit(status)


def main() -> None:
    gc.set_threshold(50_000, 20, 100)  # By default it walks every imported module again and again, also between frames.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")  # Else NumPy's idle threads spin for a tenth of a second.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = root.main(prog_name="npudbg", standalone_mode=False)
        sys.stdout.flush()
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "npudbg"
        _fail(f"{' '.join(error.format_message().split()).rstrip('.')}. See `{where} --help`.", 2)
    except NpudbgError as error:
        _fail(str(error), 2)
    except (click.Abort, KeyboardInterrupt):
        _fail("Interrupted.", 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status or 0)
