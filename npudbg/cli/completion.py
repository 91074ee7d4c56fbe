"""The `completion` command, which prints a shell's completion script."""

import click
from click.shell_completion import get_completion_class

from npudbg.cli.output import say


@click.command("completion", short_help="Print a shell's script for completing commands.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and demos in a shell.

    For bash or zsh, add `eval "$(npudbg completion bash)"` to its start-up file. For fish, pipe it into `source`.
    """
    kind = get_completion_class(shell)
    assert kind
    say(kind(context.find_root().command, {}, "npudbg", "_NPUDBG_COMPLETE").source())
