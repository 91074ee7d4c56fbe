"""The `diff` command, which compares two traces."""

from pathlib import Path
from typing import Any

import click

from npudbg.cli.diff_profiles import print_profiles
from npudbg.cli.inputs import open_trace, rank_option
from npudbg.cli.output import PATH, json_option, say, say_json, showing_progress
from npudbg.cli.tables import print_table, shortened
from npudbg.text import counted, duration, size

_WIDEST_NAME = 100


def _change(before: int, after: int) -> str:
    if before == after:
        return ""
    if before == 0:
        return "new"
    if after == 0:
        return "gone"
    return f"{(after - before) / before:+.1%}"


def _runs_and_mean(runs: int, total_ns: int) -> str:
    return f"{runs:,} × {duration(total_ns / max(runs, 1))}"


def _print_figures(result: dict[str, Any]) -> None:
    rows = [
        [
            shortened(operator["op_type"], _WIDEST_NAME),
            _runs_and_mean(operator["a_runs"], operator["a_ns"]),
            _runs_and_mean(operator["b_runs"], operator["b_ns"]),
            _change(operator["a_ns"], operator["b_ns"]),
        ]
        for operator in result["operators"]
    ]
    for name, key, as_text in (("device span", "span_ns", duration), ("peak memory", "peak_memory_bytes", size)):
        before, after = result[key].values()
        rows.append([name, as_text(before), as_text(after), _change(before, after)])
    print_table(["", "A", "B", "change"], rows, [False, True, True, True])


def _print_unequal_runs(operators: list[dict[str, Any]]) -> None:
    """Say how many operators ran in one trace only, or more often in one than in the other."""
    unequal = [operator for operator in operators if operator["a_runs"] != operator["b_runs"]]
    only_in_a = len([operator for operator in unequal if not operator["b_runs"]])
    only_in_b = len([operator for operator in unequal if not operator["a_runs"]])
    if unequal:
        say(
            f"Of {counted(len(operators), 'operator')}, {only_in_a:,} ran only in A, {only_in_b:,} only in B, "
            f"and {len(unequal) - only_in_a - only_in_b:,} more often in one than in the other."
        )


def _print(result: dict[str, Any], a: Path, b: Path, has_import: bool, most: int) -> None:
    say(f"A: {a} ({result['source'][0]})\nB: {b} ({result['source'][1]})\n")
    for word, key in (("Gone", "findings_gone"), ("New", "findings_new")):
        for finding in result[key]:
            site = f"{Path(finding['file'] or '?').name}:{finding['line']}"
            if "process" in finding:
                site += f" in process {finding['process']}"
            say(f"{word}: {finding['kind']} at {site}: {finding['message']}")
    if "split" in result:
        print_profiles(result, most)
        return
    if first := result["first_difference"]:
        say(f"First difference: {first['message']}")
    elif not result["unread_traces"] and not has_import:
        compared = "shapes or outcome" if result["outputs_not_compared"] else "shapes, outcome or values"
        say(f"No kernel or copy differs in its {compared}.")
    if has_import:
        _print_unequal_runs(result["operators"])
        say("Not compared in full. An import has no values, and its tasks are paired only where it has their shapes.")
    for text in result["unread_traces"]:
        say(f"Not compared in full. {text}")
    if result["processes"]:
        differing = [pair for pair in result["processes"] if not pair["identical"]]
        others = counted(len(result["processes"]), "worker")
        say(f"Of {others}, {len(differing) or 'none'} differed. The figures below are the main process's.")
    if (skipped := result["outputs_not_compared"]) and not has_import:
        say(f"The outputs of {counted(skipped, 'task')} were not compared, since a trace has no values for them.")
    say("")
    _print_figures(result)


@click.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option(
    "--tolerance",
    "--threshold",
    "tolerance",
    type=click.FloatRange(0),
    metavar="PERCENT",
    help="How far an operator's time or the peak memory may move without counting. "
    "For two profiles it is a share of the step, and 5 by default; otherwise 0.",
)
@click.option(
    "--top", type=click.IntRange(1), default=12, show_default=True, help="How many operators of two profiles."
)
@click.option("--values", is_flag=True, help="Compare the results of models node by node, across types.")
@click.option(
    "--cosine",
    type=click.FloatRange(-1, 1),
    metavar="LOWEST",
    help="With --values: a node whose cosine is lower diverges. By default 0.99.",
)
@click.option("--open", "opens", is_flag=True, help="With --values: show the comparison in the interface.")
@rank_option
@json_option
def command(
    a: Path,
    b: Path,
    tolerance: float | None,
    top: int,
    values: bool,
    cosine: float | None,
    opens: bool,
    rank: int | None,
    as_json: bool,
) -> int:
    """Compare two traces: findings, outputs, time and memory.

    With --values either may also be a card's tensor dump. The exit status is 1 if they differ.
    """
    if values and rank is not None:
        raise click.UsageError("--rank does not go with --values. Give the path of that rank's dump")
    if values:
        from npudbg.cli.diff_values import diff_values

        return diff_values(a, b, cosine, opens, as_json)
    if opens or cosine is not None:
        raise click.UsageError("--cosine and --open go with --values")
    from npudbg.analysis.compare_jobs import diff_jobs
    from npudbg.analysis.compare_profiles import USUAL_NOISE, is_a_profile
    from npudbg.trace.queries.structure import has_nodes

    with open_trace(a, rank=rank) as one, open_trace(b, rank=rank) as other, showing_progress():
        usual = USUAL_NOISE if is_a_profile(one) and is_a_profile(other) else 0
        result = diff_jobs(one, other, usual if tolerance is None else tolerance / 100)
        has_import = one.is_imported or other.is_imported
        has_models = has_nodes(one) and has_nodes(other)
    if as_json:
        say_json(result)
    else:
        _print(result, a, b, has_import, top)
        if has_models and result["first_difference"]:
            say("\nWith --values, the results are compared node by node, across types.")
    return 0 if result["identical"] else 1
