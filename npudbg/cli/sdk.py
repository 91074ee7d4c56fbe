"""The `sdk` command, which names the stand-in toolkit for C and C++ programs."""

import click

from npudbg.cli.output import say


@click.command("sdk", short_help="Print the root of the toolkit for C, C++ and Ascend C.")
def command() -> None:
    """Print the root of the toolkit for C and C++ programs, and build it on first use.

    After `. "$(npudbg sdk)/set_env.sh"`, builds find it as they find the vendor's.
    """
    from npudbg.frontends.native import toolkit

    say(str(toolkit.root()))
