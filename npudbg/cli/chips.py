"""The `chips` command, which lists the built-in chips."""

import click

from npudbg.chips.catalog import as_toml, chip_names, load_chip
from npudbg.cli.output import say
from npudbg.cli.tables import print_table
from npudbg.text import size


@click.command("chips", short_help="List the built-in chips, or print one as TOML.")
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the built-in chips, or print one as TOML to start your own from."""
    if name:
        say(as_toml(load_chip(name)).rstrip())
        return
    rows = [
        [
            chip.name,
            str(chip.cores.cube),
            str(chip.cores.vector or "inside"),
            str(chip.cores.clock_mhz),
            size(chip.memory.size_bytes),
            str(chip.limits.streams),
        ]
        for chip in map(load_chip, chip_names())
    ]
    print_table(["chip", "cube", "vector", "MHz", "memory", "streams"], rows, [False, True, True, True, True, True])
