"""A comparison of values, in words and as JSON."""

from math import log10
from typing import Any

from npudbg.analysis.precision.cause import Cause, Verdict
from npudbg.analysis.precision.comparison import Row, ValueDiff
from npudbg.analysis.precision.distance import Distance
from npudbg.analysis.statistics import number
from npudbg.models.precision import mode_that_keeps
from npudbg.text import counted, listed

_NARROW_TYPES = ("float16", "bfloat16")
_SMALLEST_ERROR_SHOWN = 1e-5


def cosine_text(found: Distance | None) -> str:
    return "-" if found is None or found.cosine is None else f"{found.cosine:.6f}"


def error_text(found: Distance | None) -> str:
    return "-" if found is None else number(float(f"{found.max_abs_error:.3g}"))


def error_share(found: Distance | None) -> float:
    """Return the relative error on a logarithmic scale, from 0 for next to none to 1 for nothing in common."""
    if found is None or found.relative_error == 0:
        return 0
    return min(max(1 - log10(found.relative_error) / log10(_SMALLEST_ERROR_SHOWN), 0.01), 1)


def types_text(row: Row) -> str:
    return " / ".join(dict.fromkeys(node.outputs[row.output].dtype for node in (row.pair.a, row.pair.b)))


def remark(diff: ValueDiff, row: Row) -> str:
    found = row.distance
    if found is None:
        return "not compared"
    if found.loss:
        return f"{found.loss} in {found.lost_in}"
    return "diverges" if diff.diverges(row) else ""


def _symptom(diff: ValueDiff, row: Row, found: Distance) -> str:
    node = row.pair.a
    where = f"{row.name} ({node.op_type or row.pair.b.op_type}"
    where += f", run {row.pair.run}" if row.pair.run > 1 else ""
    where += f", rank {node.rank})" if node.rank else ")"
    if found.loss == "saturated":
        what = f"It overflows in {found.lost_in} only, where the chip saturates"
    elif found.loss:
        what = f"It is {found.loss} in {found.lost_in} only"
    else:
        what = f"Its cosine is {cosine_text(found)}, under {diff.lowest_cosine:g}"
    largest = "" if found.loss == "not finite" else f", and its largest error is {error_text(found)}"
    return f"First diverging: {where}. {what}{largest}."


def _narrow_type(diff: ValueDiff, cause: Cause, verdict: Verdict) -> str | None:
    """Return the type in which only the less precise side computed a node, if there is one."""
    in_a, in_b = diff.types[verdict.pair]
    dtype = in_a if cause.suspect == "A" else in_b
    return dtype if dtype in _NARROW_TYPES and in_a != in_b else None


def _why_made(diff: ValueDiff, cause: Cause, verdict: Verdict) -> str:
    if verdict.other_data:
        return f"{verdict.other_data}, a weight or an input of the model, differs by more than rounding"
    if dtype := _narrow_type(diff, cause, verdict):
        return f"{cause.suspect} computes it in {dtype}"
    if verdict.other_attribute:
        return verdict.other_attribute
    return "both compute it in the same type, so its kernel, its attributes or data that was not compared differ"


def _explanation(diff: ValueDiff, cause: Cause) -> str:
    first, last = cause.chain[0], cause.chain[-1]
    doubt = "" if first.is_tested else " probably"
    if first.kind == "made":
        return f"It{doubt} made the error: {_why_made(diff, cause, first)}."
    text = f"It{doubt} only magnified the error: its inputs already have a relative error of {first.input_error:.2g}."
    if last.kind != "made":
        return f"{text} That error grew over at least {counted(len(cause.chain), 'node')}, from {last.pair.a.name} on."
    doubt = "" if last.is_tested else " probably"
    return f"{text} That error{doubt} arose in {last.pair.a.name}: {_why_made(diff, cause, last)}."


def _to_keep(diff: ValueDiff) -> list[Verdict]:
    """Return the nodes that are to blame for their narrow type, in the order in which they run."""
    cause = diff.cause
    if cause is None or cause.chain[-1].other_data:
        return []
    if cause.chain[-1].kind == "made" and not _narrow_type(diff, cause, cause.chain[-1]):
        return []
    return [verdict for verdict in reversed(cause.chain) if _narrow_type(diff, cause, verdict)]


def _precision_mode(kept: list[Verdict]) -> str | None:
    if not kept or kept[0].pair.a.is_pytorchs:
        return None
    # A card's dump has other names for some types, so a recorded side is asked.
    return mode_that_keeps([(one.pair.b if one.pair.a.is_dumped else one.pair.a).op_type for one in kept])


def _advice(diff: ValueDiff) -> str | None:
    kept = _to_keep(diff)
    names = list(dict.fromkeys(verdict.pair.a.name for verdict in kept))
    if not names:
        return None
    start = f"To keep {listed(names)} in float32,"
    if mode := _precision_mode(kept):
        them = "them" if names[1:] else "it"
        return f"{start} compile with --precision_mode={mode}, or list {them} in the file of --keep_dtype."
    return f'{start} give the module float32 weights and inputs, and run it under torch.autocast("npu", enabled=False).'


def conclusions(diff: ValueDiff) -> list[str]:
    """Return what the comparison found, a sentence or two each."""
    compared = [(row.name, row.distance) for row in diff.rows if row.distance]
    if diff.first and diff.first.distance and diff.cause:
        lines = [_symptom(diff, diff.first, diff.first.distance), _explanation(diff, diff.cause)]
        lines += filter(None, [_advice(diff)])
    else:
        name, worst = max(compared, key=lambda one: one[1].badness)
        lowest = f"The lowest cosine is {cosine_text(worst)}, at {name}." if worst.max_abs_error else "All are equal."
        lines = [f"Of {counted(len(compared), 'node')}, none diverges. {lowest}"]
    if skipped := [row for row in diff.rows if row.distance is None]:
        lines.append(f"Not compared: {listed([row.name for row in skipped])}. For the first, {skipped[0].note}.")
    return lines + [
        f"Only in {side}: {listed(names)}." for side, names in zip("AB", diff.unpaired, strict=True) if names
    ]


def _row_json(diff: ValueDiff, row: Row) -> dict[str, Any]:
    found = row.distance
    nodes = row.pair.a, row.pair.b
    return {
        "name": row.name,
        "op_type": nodes[0].op_type or nodes[1].op_type or None,
        "cosine": found and found.cosine,
        "max_abs_error": found and found.max_abs_error,
        "relative_error": found and found.relative_error,
        "diverges": diff.diverges(row),
        "note": row.note or remark(diff, row) or None,
        "run": row.pair.run,
        "dtypes": [node.outputs[row.output].dtype for node in nodes],
        "task_ids": [node.last.id for node in nodes],
    }


def as_json(diff: ValueDiff) -> dict[str, Any]:
    cause = None
    if diff.cause:
        last = diff.cause.chain[-1]
        kept = _to_keep(diff)
        cause = {
            "kind": diff.cause.chain[0].kind,
            "is_tested": diff.cause.chain[0].is_tested,
            "made_by": last.pair.a.name if last.kind == "made" else None,
            "message": _explanation(diff, diff.cause),
            "keep_in_float32": list(dict.fromkeys(verdict.pair.a.name for verdict in kept)),
            "precision_mode": _precision_mode(kept),
            "advice": _advice(diff),
        }
    return {
        "nodes": [_row_json(diff, row) for row in diff.rows],
        "first_diverging": diff.first and diff.first.name,
        "cause": cause,
        "lowest_cosine": diff.lowest_cosine,
        "only_in_a": diff.unpaired[0],
        "only_in_b": diff.unpaired[1],
    }
