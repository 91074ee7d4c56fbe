"""`diff --values`, which compares two runs node by node."""

from pathlib import Path

import click

from npudbg.analysis.precision import report
from npudbg.analysis.precision.comparison import LOWEST_COSINE, ValueDiff, compare_values
from npudbg.cli.inputs import open_trace, trace_path
from npudbg.cli.output import require_terminal, say, say_json, showing_progress
from npudbg.cli.tables import print_table


def _print(diff: ValueDiff, a: Path, b: Path) -> None:
    say(f"A: {a}\nB: {b}\n")
    rows = [
        [
            row.name,
            report.types_text(row),
            report.cosine_text(row.distance),
            report.error_text(row.distance),
            report.remark(diff, row),
        ]
        for row in diff.rows
    ]
    print_table(["node", "types", "cosine", "largest error", ""], rows, [False, False, True, True, False])
    say("")
    for text in report.conclusions(diff):
        say(text)
    if diff.first:
        say("Add --open to see the error along the graph, and the tensors.")


def _open(a: Path, b: Path, lowest_cosine: float) -> None:
    from npudbg.cli.session import drive
    from npudbg.debugger.language import Debugger

    require_terminal("Without one, leave out --open.")
    line = f"diff {trace_path(b)} cosine {lowest_cosine!r}"
    drive(Debugger(open_trace(a), interactive=True), False, [line], False)


def diff_values(a: Path, b: Path, cosine: float | None, opens: bool, as_json: bool) -> int:
    lowest_cosine = LOWEST_COSINE if cosine is None else cosine
    if opens and as_json:
        raise click.UsageError("--open and --json exclude each other")
    if opens:
        _open(a, b, lowest_cosine)
        return 0
    with open_trace(a) as one, open_trace(b) as other, showing_progress():
        diff = compare_values(one, other, lowest_cosine)
    if as_json:
        say_json(report.as_json(diff))
    else:
        _print(diff, a, b)
    return 1 if diff.first else 0
