"""The `dump` command, which prints crash dumps."""

from pathlib import Path

import click

from npudbg.cli.inputs import open_trace
from npudbg.cli.output import PATH, json_option, note, say, say_json, showing_progress
from npudbg.text import counted


@click.command("dump", short_help="Print the crash dumps of a trace or of a card's logs.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@click.option(
    "--limit", type=click.IntRange(1, 1 << 31), default=20, show_default=True, help="The most faults to show."
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for an issue.")
@json_option
def command(paths: tuple[Path, ...], limit: int, markdown: bool, as_json: bool) -> None:
    """Print the crash dumps of a trace, or of a card's logs and dumps, first cause first. - is stdin."""
    from npudbg.analysis import dump_text, dumps, findings
    from npudbg.analysis.workers import workers_of

    with open_trace(*paths) as trace, workers_of(trace) as workers:
        with showing_progress():
            found = dumps.dumps(trace, limit)
        total = trace.error_count()
        for number, other in workers.opened:
            found += [dump | {"process": number} for dump in dumps.dumps(other, limit - len(found))]
            total += other.error_count()
        omitted = total - len(found)
        traces = (trace, *(worker.trace for worker in workers.opened))
        hangs = [findings.describe(one, hang) for one in traces if (hang := findings.hang(one))]
        if as_json:
            unread = list(workers.unread.values())
            say_json({"dumps": found, "omitted": omitted, "unread_traces": unread, "hangs": hangs})
        elif found:
            say("\n\n".join(dump_text.all_as_text(found, markdown)))
        else:
            for described in hangs:
                say(f"The run hung. {described['message']}\n")
            say(dump_text.no_fault(trace))
        if as_json or found:
            for text in workers.unread.values():
                note(text)
        if omitted:
            note(f"{counted(omitted, 'later fault')} not shown. --limit raises the number.")
