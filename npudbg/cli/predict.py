"""The `predict` command, which sets the cost model beside a measured profile."""

from pathlib import Path
from typing import Any

import click
from msgspec import structs

from npudbg.chips import fit
from npudbg.chips.catalog import as_toml, load_chip
from npudbg.cli.inputs import open_with_tasks, rank_option
from npudbg.cli.output import PATH, force_option, json_option, say, say_json, showing_progress, whole_file
from npudbg.cli.tables import print_table, shortened
from npudbg.errors import NpudbgError
from npudbg.text import counted, duration
from npudbg.trace.writer import check_output

_SHAPES_WIDTH = 48


def _print(result: dict[str, Any]) -> None:
    rows = [
        [
            row["op_type"],
            shortened(row["shapes"], _SHAPES_WIDTH),
            f"{row['runs']:,}",
            duration(row["measured_ns"]),
            " to ".join(map(duration, row["range_ns"] or [row["predicted_ns"]])),
            "" if row["range_ns"] else f"{row['predicted_ns'] / row['measured_ns'] - 1:+.0%}",
        ]
        for row in result["kernels"]
    ]
    print_table(["operator", "inputs", "runs", result["source"], "predicted", "error"], rows, [False] * 2 + [True] * 4)
    say("")
    families = [[row["family"], str(row["kernels"]), f"{row['median_error']:.0%}"] for row in result["families"]]
    print_table(["family", "kernels", "median error"], families, [False, True, True])
    ranges = sum(bool(row["range_ns"]) for row in result["kernels"])
    say("")
    if result["median_error"] is not None:
        kernels = counted(len(rows) - ranges, "distinct kernel")
        say(f"Median error on {result['chip']}: {result['median_error']:.1%}, over {kernels}.")
        say(f"Error of their total time: {result['sum_error']:+.1%}.")
    if ranges:
        say(
            f"Only a range for {counted(ranges, 'kernel')}: shapes cannot tell how much of a paged cache, or how many "
            "rows and experts of a grouped product, were in use."
        )
    if result["runs_without_shapes"]:
        say(f"Left out: {counted(result['runs_without_shapes'], 'run')} with no type or shapes.")
    if "held_out_error" in result:
        before = result["error_before_fit"]
        held_out = result["held_out_error"]
        say(f"That is after the fit. It was {before:.1%} before, and is {held_out:.1%} on shapes left out of the fit.")


@click.command("predict")
@click.argument("path", type=PATH)
@click.option("--chip", "chip_name", help="The chip that ran it: a name or a TOML file. By default, the trace's own.")
@click.option("--fit", "wants_fit", is_flag=True, help="First calibrate the chip to this profile.")
@click.option("-o", "--output", type=PATH, metavar="CHIP.toml", help="Where --fit writes the calibrated chip.")
@rank_option
@force_option
@json_option
def command(
    path: Path,
    chip_name: str | None,
    wants_fit: bool,
    output: Path | None,
    rank: int | None,
    force: bool,
    as_json: bool,
) -> None:
    """Set the cost model beside each distinct kernel of a profile."""
    from npudbg.analysis import predict
    from npudbg.analysis.summary import chip_of

    if output and not wants_fit:
        raise click.UsageError("-o writes a calibrated chip, so it needs --fit.")
    if output:
        check_output(output, force)
    chip = load_chip(chip_name) if chip_name else None
    with open_with_tasks(path, rank) as trace, showing_progress():
        kernels, unknown = predict.measured_kernels(trace)
        chip = chip or chip_of(trace)
        facts: dict[str, Any] = {"source": trace.meta.get("source"), "runs_without_shapes": unknown}
        if chip is None:
            raise NpudbgError(f"{trace.name_shown} does not name its chip. Pass --chip; `npudbg chips` lists them.")
    if wants_fit:
        samples = predict.samples_of(kernels, chip)
        if not samples:
            raise NpudbgError(f"The shapes in {path} tell the work of none of its kernels, so there is nothing to fit.")
        facts["error_before_fit"] = predict.compare(kernels, chip)["median_error"]
        facts["held_out_error"] = fit.held_out_error(chip.families, samples)
        errors = dict.fromkeys({sample.work.family for sample in samples}, round(facts["held_out_error"], 2))
        chip = structs.replace(chip, families=fit.fit(chip.families, samples), errors=chip.errors | errors)
    if output:
        with whole_file(output) as partial:
            partial.write_text(as_toml(chip), "utf-8")
    result = predict.compare(kernels, chip) | facts
    if as_json:
        say_json(result)
    else:
        _print(result)
