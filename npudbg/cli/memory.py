"""The `memory` command, which prints memory pools and out-of-memory verdicts."""

from pathlib import Path
from typing import Any

import click

from npudbg.cli.inputs import open_trace
from npudbg.cli.output import PATH, json_option, note, say, say_json
from npudbg.cli.tables import print_table
from npudbg.errors import NpudbgError
from npudbg.text import counted, parse_size, size


def _print_pools(result: dict[str, Any]) -> None:
    from npudbg.analysis.memory import report

    replayed = "" if result["what_if"] in (None, "all") else f", replayed under {result['what_if']}"
    heading = f"Pools at the end ({result['source']}{replayed})."
    if peak := result["peak_allocated_bytes"]:
        heading += f" The peak allocated was {size(peak)}."
    say(heading + "\n")
    rows = [
        [report.pool_name(pool), *(report.pool_cell(pool, key) for key in report.POOL_COLUMNS.values())]
        for pool in result["pools"]
    ]
    if rows:
        print_table(["pool", *report.POOL_COLUMNS], rows, [False] + [True] * len(report.POOL_COLUMNS))
    if result["note"]:
        say(f"\n{result['note']}" if rows else result["note"])


def _print(result: dict[str, Any]) -> None:
    from npudbg.analysis.memory import report

    _print_pools(result)
    for failure in result["ooms"]:
        heading, lines = report.blame(failure)
        say(f"\nOut of memory at {failure['site']}: {failure['cause'] or 'no verdict'}\n  {failure['arithmetic']}.")
        for text in lines:
            say(f"  {heading}: {text}.")
        say(f"  {failure['advice']}")
    if not result["ooms"]:
        say("\nNo failed allocation is on record.")
    if result["omitted_ooms"]:
        note(f"{counted(result['omitted_ooms'], 'later failure')} not shown.")
    if result["what_if"]:
        say("")
        header, *body = report.comparison_rows(result)
        print_table(header, body, [False, True, True, True])


@click.command("memory")
@click.argument("path", type=PATH)
@click.option(
    "--what-if", "policy", metavar="POLICY[,option=value]", help="Replay the requests under this allocator, or `all`."
)
@click.option("--hbm", metavar="SIZE", help="Replay them on a device of this size.")
@json_option
def command(path: Path, policy: str | None, hbm: str | None, as_json: bool) -> None:
    """Show a trace's memory pools, peaks and out-of-memory verdicts."""
    from npudbg.analysis.memory.history import own_allocator
    from npudbg.analysis.memory.report import report
    from npudbg.chips.chip import MAX_MEMORY_BYTES

    capacity = None if hbm is None else parse_size(hbm)
    if capacity is not None and not 0 < capacity <= MAX_MEMORY_BYTES:
        raise NpudbgError(f"A device cannot have {hbm} of memory. Choose up to {size(MAX_MEMORY_BYTES)}.")
    with open_trace(path) as trace:
        if hbm and not policy:
            policy = own_allocator(trace)
        result = report(trace, policy, capacity)
    if as_json:
        say_json(result)
    else:
        _print(result)
