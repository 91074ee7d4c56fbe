"""The cost model's times beside those of a trace's kernels."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from statistics import median
from typing import Any, NamedTuple

from npudbg.chips.chip import Chip
from npudbg.chips.cost import duration_ns
from npudbg.chips.fit import Sample
from npudbg.chips.shapes import Work
from npudbg.chips.workload import describe
from npudbg.errors import NpudbgError
from npudbg.trace.queries import totals
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Launch, Operand

_MOST_ELEMENTS = 1 << 50


class Measured(NamedTuple):
    """The runs of one operator on the same shapes and dtypes."""

    launch: Launch
    work: Work
    runs: int
    median_ns: int


def work_in(launch: Launch) -> Work | None:
    """Return a launch in the cost model's terms, or None unless it is a kernel whose type and shapes are known."""
    operands = [operand for operand in launch.operands if operand.dtype != "undefined"]
    if launch.plan.kind != "kernel" or not launch.plan.op_type or not operands:
        return None
    if any(prod(abs(size) or 1 for size in operand.shape) > _MOST_ELEMENTS for operand in operands):
        return None
    inputs = [operand for operand in operands if not operand.is_output]
    outputs = [operand for operand in operands if operand.is_output]
    return describe(launch.plan.op_type, inputs, outputs, launch.plan.attrs)


def shapes_text(operands: Sequence[Operand], with_types: bool = True) -> str:
    """Return the inputs' shapes as text. Optional inputs that were not given are dropped from the end."""
    shown = [operand for operand in operands if not operand.is_output] or list(operands)
    while len(shown) > 2 and not shown[-1].shape:
        shown.pop()
    texts = [f"{operand.dtype if with_types else ''}{list(operand.shape)}" for operand in shown]
    return " ".join(text.replace(" ", "") for text in texts)


def measured_kernels(trace: Trace) -> tuple[list[Measured], int]:
    """Return the distinct kernels, and the number of runs of kernels that have no type or no shapes."""
    times_by_launch: dict[int, list[int]] = defaultdict(list)
    for launch_id, time_ns in totals.durations(trace):
        times_by_launch[launch_id].append(time_ns)
    groups: dict[object, tuple[Launch, Work, list[int]]] = {}
    unknown_runs = 0
    for launch_id, times in times_by_launch.items():
        launch = trace.launch(launch_id)
        if work := work_in(launch):
            signature = tuple((operand.is_output, operand.dtype, operand.shape) for operand in launch.operands)
            key = launch.plan.op_type, signature, work.operations  # Attention's lengths are no part of its shapes.
            _, _, group_times = groups.setdefault(key, (launch, work, []))
            group_times.extend(times)
        elif launch.plan.kind == "kernel":
            unknown_runs += len(times)
    if not groups:
        raise NpudbgError(
            f"{trace.name_shown} has no kernels with a type and shapes. Give a kernel_details or op_summary table, "
            "or its folder, profiled at level 1 or higher."
        )
    kernels = [Measured(launch, work, len(times), round(median(times))) for launch, work, times in groups.values()]
    return kernels, unknown_runs


def samples_of(kernels: Sequence[Measured], chip: Chip) -> list[Sample]:
    """Return the kernels as samples to fit the cost model to."""
    return [Sample(chip, kernel.work, kernel.median_ns) for kernel in kernels if kernel.work.least is None]


def _row(kernel: Measured, chip: Chip) -> dict[str, Any]:
    most_ns = duration_ns(chip, kernel.work)
    least = kernel.work.least
    inputs = [operand for operand in kernel.launch.operands if not operand.is_output]
    outputs = [operand for operand in kernel.launch.operands if operand.is_output]
    return {
        "op_type": kernel.launch.plan.op_type,
        "family": kernel.work.family,
        "input_shapes": [list(operand.shape) for operand in inputs],
        "input_dtypes": [operand.dtype for operand in inputs],
        "output_shapes": [list(operand.shape) for operand in outputs],
        "output_dtypes": [operand.dtype for operand in outputs],
        "shapes": shapes_text(kernel.launch.operands),
        "runs": kernel.runs,
        "measured_ns": kernel.median_ns,
        "predicted_ns": None if least else most_ns,
        "range_ns": sorted((duration_ns(chip, least), most_ns)) if least else None,
        "error": None if least else abs(most_ns / kernel.median_ns - 1),
    }


def _total_ns(rows: Sequence[dict[str, Any]], key: str) -> int:
    return sum(row["runs"] * row[key] for row in rows)


def compare(kernels: Sequence[Measured], chip: Chip) -> dict[str, Any]:
    """Return the model's error for each kernel, longest total time first, for each family and for all.

    A kernel whose shapes do not tell its work has a range in place of a time, and counts towards no error.
    """
    rows = sorted((_row(kernel, chip) for kernel in kernels), key=lambda row: -row["runs"] * row["measured_ns"])
    errors_by_family: dict[str, list[float]] = defaultdict(list)
    known = [row for row in rows if row["error"] is not None]
    for row in known:
        errors_by_family[row["family"]].append(row["error"])
    return {
        "chip": chip.name,
        "median_error": median(row["error"] for row in known) if known else None,
        "sum_error": _total_ns(known, "predicted_ns") / _total_ns(known, "measured_ns") - 1 if known else None,
        "families": [
            {"family": family, "kernels": len(errors), "median_error": median(errors)}
            for family, errors in errors_by_family.items()
        ],
        "kernels": rows,
    }
