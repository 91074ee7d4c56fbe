"""The `export` command, which writes a trace for other viewers."""

import sys
from pathlib import Path

import click

from npudbg.cli.inputs import open_with_tasks, rank_option
from npudbg.cli.output import PATH, force_option, note, showing_progress, whole_file
from npudbg.errors import NpudbgError
from npudbg.text import counted
from npudbg.trace.writer import check_output


@click.command("export")
@click.argument("path", type=PATH)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["chrome", "op-summary"]),
    required=True,
    help="For Perfetto, or as msprof's CSV.",
)
@click.option("-o", "--output", type=PATH, metavar="FILE", required=True, help="The file to write; - is stdout.")
@rank_option
@force_option
def command(path: Path, kind: str, output: Path, rank: int | None, force: bool) -> None:
    """Write a trace for other viewers."""
    from npudbg.formats.write_chrome import write_chrome
    from npudbg.formats.write_summary import write_summary

    write, noun = (write_chrome, "event") if kind == "chrome" else (write_summary, "row")
    with open_with_tasks(path, rank) as trace, showing_progress():
        if output == Path("-"):
            write(trace, sys.stdout)
            return
        if output.exists() and path.exists() and output.samefile(path):
            raise NpudbgError(f"{output} is the input. Choose another name with -o.")
        check_output(output, force)
        with whole_file(output) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            count = write(trace, file)
        note(f"Wrote {counted(count, noun)} to {output}. The figures are {trace.meta.get('source')}.")
