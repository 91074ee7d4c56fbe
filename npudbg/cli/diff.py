from pathlib import Path
from typing import Any

import click

from npudbg.cli.inputs import open_trace
from npudbg.cli.output import PATH, Table, json_option, say, say_json
from npudbg.text import counted, duration, size


def _change(one: int, other: int) -> str:
    return "" if one == other else "new" if one == 0 else "gone" if other == 0 else f"{(other - one) / one:+.1%}"


def _print(result: dict[str, Any], a: Path, b: Path) -> None:
    say(f"A: {a} ({result['source'][0]})\nB: {b} ({result['source'][1]})\n")
    for word, key in (("Gone", "findings_gone"), ("New", "findings_new")):
        for finding in result[key]:
            site = f"{Path(finding['file'] or '?').name}:{finding['line']}"
            say(f"{word}: {finding['kind']} at {site}: {finding['message']}")
    first, skipped = result["first_difference"], result["outputs_not_compared"]
    say(
        f"First difference: {first['message']}"
        if first
        else "No kernel or copy differs in its shapes, outcome or values."
    )
    if skipped:
        say(f"The outputs of {counted(skipped, 'task')} were not compared, since one trace has no values for them.")
    rows = [
        [
            op["op_type"],
            *(f"{op[f'{s}_runs']:,} × {duration(op[f'{s}_ns'] / max(op[f'{s}_runs'], 1))}" for s in "ab"),
            _change(op["a_ns"], op["b_ns"]),
        ]
        for op in result["operators"]
    ]
    for name, key, unit in (("device span", "span_ns", duration), ("peak memory", "peak_memory_bytes", size)):
        rows.append([name, *map(unit, result[key].values()), _change(*result[key].values())])
    say("")
    Table(["", "A", "B", "change"], rows, [False, True, True, True])


@click.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=0,
    metavar="PERCENT",
    help="How far an operator's time or the peak memory may move without counting.",
)
@json_option
def command(a: Path, b: Path, tolerance: float, as_json: bool) -> int:
    """Compare two traces: findings, outputs, time and memory.

    The exit status is 1 if they differ.
    """
    from npudbg.analysis.compare import diff

    with open_trace(a) as one, open_trace(b) as other:
        result = diff(one, other, tolerance / 100)
    if as_json:
        say_json(result)
    else:
        _print(result, a, b)
    return 0 if result["identical"] else 1
