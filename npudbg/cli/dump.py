from pathlib import Path

import click

from npudbg.cli.output import json_option, note, say, say_json
from npudbg.text import counted
from npudbg.trace.reader import Trace


@click.command("dump")
@click.argument("path", type=Path)
@click.option(
    "--limit", type=click.IntRange(1, 1 << 31), default=20, show_default=True, help="The most faults to show."
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for an issue.")
@json_option
def command(path: Path, limit: int, markdown: bool, as_json: bool) -> None:
    """Print a trace's crash dumps, first cause first."""
    from npudbg.analysis import dump_text, dumps, findings

    with Trace(path) as trace:
        found = dumps.dumps(trace, limit)
        omitted = trace.error_count() - len(found)
        if as_json:
            say_json({"dumps": found, "omitted": omitted})
        elif found:
            say("\n\n".join(map(dump_text.as_markdown if markdown else dump_text.as_text, found)))
        else:
            hang = findings.deadlock(trace)
            say("No device fault happened in this run." + (f"\n{findings.message(hang)}" if hang else ""))
        if omitted:
            note(f"{counted(omitted, 'later fault')} not shown. --limit raises the number.")
