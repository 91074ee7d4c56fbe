"""The cost model beside the kernels of a trace."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from statistics import median
from typing import Any, NamedTuple

from npudbg.chips.chip import Chip
from npudbg.chips.cost import duration_ns
from npudbg.chips.fit import Sample
from npudbg.chips.workload import Work, describe
from npudbg.errors import NpudbgError
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Launch, Operand

_MOST_ELEMENTS = 1 << 50


class Measured(NamedTuple):
    """One distinct operator, shapes and dtypes."""

    launch: Launch
    work: Work
    runs: int
    median_ns: int


def work_in(launch: Launch) -> Work | None:
    """None unless it is a kernel whose type and shapes are known."""
    operands = [operand for operand in launch.operands if operand.dtype != "undefined"]
    if launch.plan.kind != "kernel" or not launch.plan.op_type or not operands:
        return None
    if any(prod(abs(size) or 1 for size in operand.shape) > _MOST_ELEMENTS for operand in operands):
        return None
    return describe(launch.plan.op_type, [o for o in operands if not o.is_output], [o for o in operands if o.is_output])


def shapes_text(operands: Sequence[Operand], with_types: bool = True) -> str:
    """Of the inputs. Optional ones that are left out have no shape, and are dropped from the end."""
    shown = [operand for operand in operands if not operand.is_output] or list(operands)
    while len(shown) > 2 and not shown[-1].shape:
        shown.pop()
    return " ".join(f"{o.dtype * with_types}{list(o.shape)}".replace(" ", "") for o in shown)


def measured_kernels(trace: Trace) -> tuple[list[Measured], int]:
    """Also how many runs of kernels had no type or shapes."""
    by_launch: dict[int, list[int]] = defaultdict(list)
    for launch_id, ns in trace.rows(
        "SELECT launch_id, end_ns - start_ns FROM _task WHERE status = 0 AND end_ns > start_ns"
    ):
        by_launch[launch_id].append(ns)
    groups: dict[object, tuple[Launch, Work, list[int]]] = {}
    unknown = 0
    for launch_id, times in by_launch.items():
        launch = trace.launch(launch_id)
        if work := work_in(launch):
            key = launch.plan.op_type, tuple((o.is_output, o.dtype, o.shape) for o in launch.operands)
            groups.setdefault(key, (launch, work, []))[2].extend(times)
        elif launch.plan.kind == "kernel":
            unknown += len(times)
    if not groups:
        raise NpudbgError(
            f"{trace.name_shown} has no kernels with a type and shapes. Give a kernel_details or op_summary table, "
            "or its folder, profiled at level 1 or higher."
        )
    return [Measured(launch, work, len(ns), round(median(ns))) for launch, work, ns in groups.values()], unknown


def samples_of(kernels: Sequence[Measured], chip: Chip) -> list[Sample]:
    return [Sample(chip, kernel.work, kernel.median_ns) for kernel in kernels]


def _row(kernel: Measured, chip: Chip) -> dict[str, Any]:
    predicted, operands = duration_ns(chip, kernel.work), kernel.launch.operands
    row: dict[str, Any] = {"op_type": kernel.launch.plan.op_type, "family": kernel.work.family}
    for side, is_output in (("input", False), ("output", True)):
        row[f"{side}_shapes"] = [list(o.shape) for o in operands if o.is_output == is_output]
        row[f"{side}_dtypes"] = [o.dtype for o in operands if o.is_output == is_output]
    row |= {"shapes": shapes_text(operands), "runs": kernel.runs, "measured_ns": kernel.median_ns}
    return row | {"predicted_ns": predicted, "error": abs(predicted / kernel.median_ns - 1)}


def compare(kernels: Sequence[Measured], chip: Chip) -> dict[str, Any]:
    """The kernels come in the order of their total time."""
    rows = sorted((_row(kernel, chip) for kernel in kernels), key=lambda row: -row["runs"] * row["measured_ns"])
    errors: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        errors[row["family"]].append(row["error"])
    return {
        "chip": chip.name,
        "median_error": median(row["error"] for row in rows),
        "families": [
            {"family": name, "kernels": len(own), "median_error": median(own)} for name, own in errors.items()
        ],
        "kernels": rows,
    }
