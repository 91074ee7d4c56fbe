"""Prints the difference of two measured profiles."""

from textwrap import fill
from typing import Any

from npudbg.cli.output import say
from npudbg.cli.tables import print_table, screen_width, shortened
from npudbg.text import counted, duration, listed, ranks_text, size

_NAME_WIDTH = 60
_PROSE_WIDTH = 100


def _say_wrapped(text: str) -> None:
    say(fill(text, min(_PROSE_WIDTH, screen_width())))


def _signed(change_ns: int) -> str:
    return f"{'+' if change_ns > 0 else '−'}{duration(abs(change_ns))}" if change_ns else ""


def _share(before: float, after: float) -> str:
    return f"{(after - before) / before:+.1%}".replace("-", "−") if before and after != before else ""


def _print_step(result: dict[str, Any]) -> None:
    split = result["split"]
    if not split:
        _say_wrapped("The step's time is not compared, since the files of one side do not tell it.")
        return
    before, after = result["step_ns"].values()
    largest = max(split, key=lambda row: row["change_ns"] if after >= before else -row["change_ns"])
    lead = f"A step takes {duration(before)} in both."
    if before != after:
        lead = f"A step takes {duration(before)} in A and {duration(after)} in B: {_signed(after - before)}"
        lead += f", or {_share(before, after)}." if before else "."
    if largest["change_ns"]:
        is_the_same_step = duration(before) == duration(after)
        opening = "Within it, the part that moved most is" if is_the_same_step else "The largest part of that is"
        lead += f" {opening} {largest['part']}, with {_signed(largest['change_ns'])}."
    _say_wrapped(lead)
    if {*result["steps"].values(), *result["ranks"].values()} != {1}:
        extents = [
            f"{counted(result['steps'][key], 'step')} of {counted(result['ranks'][key], 'rank')}" for key in "ab"
        ]
        _say_wrapped(f"Figures are for one step of one rank: the mean of {extents[0]} in A, and of {extents[1]} in B.")
    rows = [
        [
            row["part"],
            duration(row["a_ns"]),
            duration(row["b_ns"]),
            _signed(row["change_ns"]),
            _share(row["a_ns"], row["b_ns"]),
        ]
        for row in split
    ]
    say("")
    print_table(["time", "A", "B", "change", ""], rows, [False, True, True, True, True])


def _print_operators(title: str, rows: list[dict[str, Any]], result: dict[str, Any], most: int) -> None:
    if not rows:
        return
    shares = {key: result["steps"][key] * result["ranks"][key] for key in "ab"}

    def cell(row: dict[str, Any], key: str) -> str:
        runs = row[f"{key}_runs"] / shares[key]
        return (
            f"{duration(row[f'{key}_ns'] / shares[key])} in {runs:,.{0 if runs.is_integer() else 1}f}" if runs else "-"
        )

    table = [
        [shortened(row["op_type"], _NAME_WIDTH), cell(row, "a"), cell(row, "b"), _signed(row["change_ns"])]
        for row in rows[:most]
    ]
    if rest := rows[most:]:
        table.append([f"{len(rest):,} more", "", "", _signed(sum(row["change_ns"] for row in rest))])
    say("")
    print_table([title, "A, in runs", "B, in runs", "change"], table, [False, True, True, True])


def _verdicts(result: dict[str, Any]) -> list[str]:
    operators = result["operators"]
    unequal = [row for row in operators if row["runs_differ"]]
    only_in_a = sum(not row["b_runs"] for row in unequal)
    only_in_b = sum(not row["a_runs"] for row in unequal)
    texts = []
    if unequal:
        texts.append(
            f"Of {counted(len(operators), 'operator')}, {only_in_a:,} ran only in A, {only_in_b:,} only in B, "
            f"and {len(unequal) - only_in_a - only_in_b:,} more often in one than in the other."
        )
        texts.append(f"A has {counted(result['kernels']['a'], 'kernel')}, and B has {result['kernels']['b']:,}.")
    elif operators:
        texts.append("Both ran the same operators equally often.")
    if reshaped := [shortened(name, _NAME_WIDTH) for name in result["other_shapes"]]:
        texts.append(f"These ran on other shapes or types: {listed(reshaped)}.")
    texts += [f"Slow in {key.upper()}: {ranks_text(ranks)}." for key, ranks in result["slow_ranks"].items() if ranks]
    before, after = result["peak_memory_bytes"].values()
    if before and after:
        texts.append(f"The peak memory is {size(before)} in A and {size(after)} in B.")
    reach = "beyond" if result["time_differs"] else "within"
    texts.append(f"Times differ {reach} the tolerance of {result['tolerance']:.1%} of A's step.".replace(".0%", "%"))
    return [*texts, "Not compared in full. A profile has no values."]


def print_profiles(result: dict[str, Any], most: int) -> None:
    _print_step(result)
    operators = result["operators"]
    in_both = [row for row in operators if row["a_runs"] and row["b_runs"] and (row["change_ns"] or row["runs_differ"])]
    _print_operators("changed", in_both, result, most)
    _print_operators("only in A", [row for row in operators if not row["b_runs"]], result, most)
    _print_operators("only in B", [row for row in operators if not row["a_runs"]], result, most)
    say("")
    for text in _verdicts(result):
        _say_wrapped(text)
