"""The `memory` command, which prints memory pools and out-of-memory verdicts."""

from pathlib import Path
from typing import Any

import click

from npudbg.cli.inputs import open_trace, path_of_rank, rank_option
from npudbg.cli.output import PATH, json_option, note, say, say_json, showing_progress
from npudbg.cli.tables import print_table, shortened
from npudbg.errors import NpudbgError
from npudbg.text import counted, parse_size, size
from npudbg.trace.reader import Trace

_MOST_HOLDERS = 10
_NAME_WIDTH = 70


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


def _print_holders(title: str, holders: list[dict[str, Any]], most: int) -> None:
    whole_bytes = max(sum(holder["size_bytes"] for holder in holders), 1)
    rows = [
        [
            shortened(one["name"], _NAME_WIDTH),
            size(one["size_bytes"]),
            f"{one['size_bytes'] / whole_bytes:.0%}",
            f"{one['blocks']:,}" if one["blocks"] else "",
        ]
        for one in holders[:most]
    ]
    if rest := holders[most:]:
        rows.append([f"{len(rest):,} more", size(sum(holder["size_bytes"] for holder in rest)), "", ""])
    if rows:
        say("")
        print_table([title, "size", "share", "blocks"], rows, [False, True, True, True])


def _print(result: dict[str, Any]) -> None:
    from npudbg.analysis.memory import report

    _print_pools(result)
    _print_holders("held at the peak by", result["holders"], _MOST_HOLDERS)
    if result["holders_at_end"] != result["holders"]:
        _print_holders("still held at the end by", result["holders_at_end"], _MOST_HOLDERS // 2)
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


@click.command("memory", short_help="Show memory pools, their holders, and out-of-memory verdicts.")
@click.argument("path", type=PATH)
@click.option(
    "--what-if", "policy", metavar="POLICY[,option=value]", help="Replay the requests under this allocator, or `all`."
)
@click.option("--hbm", metavar="SIZE", help="Replay them on a device of this size.")
@click.option("--by", "grouping", type=click.Choice(["line", "module", "operator"]), help="How to group the holders.")
@rank_option
@json_option
def command(
    path: Path, policy: str | None, hbm: str | None, grouping: str | None, rank: int | None, as_json: bool
) -> None:
    """Show a trace's memory pools, what holds them at the peak, and out-of-memory verdicts."""
    from npudbg.analysis.memory.history import own_allocator
    from npudbg.analysis.memory.report import fullest_rank, report
    from npudbg.chips.chip import MAX_MEMORY_BYTES

    capacity = None if hbm is None else parse_size(hbm)
    if capacity is not None and not 0 < capacity <= MAX_MEMORY_BYTES:
        raise NpudbgError(f"A device cannot have {hbm} of memory. Choose up to {size(MAX_MEMORY_BYTES)}.")
    trace = open_trace(path, rank=rank)
    if trace.is_folded:
        with trace as job:
            rank = fullest_rank(job)
            note(f"This is rank {rank}, which had the most allocated.")
            trace = Trace(path_of_rank(job, rank))
    with trace, showing_progress():
        if hbm and not policy:
            policy = own_allocator(trace)
        result = report(trace, policy, capacity, grouping)
    if as_json:
        say_json(result)
    else:
        _print(result)
