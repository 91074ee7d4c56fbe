"""Fits the cost model to the corpus, writes npudbg/chips/fitted/, and prints its errors on shapes left out of the fit.

Usage: python scripts/calibrate.py CORPUS

One fit over both profiles serves every chip that has no profile of its own. Each measured chip is then fitted
again from there.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from npudbg.analysis import predict
from npudbg.chips import fit
from npudbg.chips.catalog import load_chip, toml_lines
from npudbg.chips.chip import Family
from npudbg.chips.families import CUBE_FAMILIES, FAMILIES
from npudbg.cli.inputs import open_trace

FITTED = Path(__file__).parent.parent / "npudbg" / "chips" / "fitted"
PROFILES = {"Ascend910B4": "qwen3-rank0", "Ascend910B2": "cnn-level1"}
ONE_PASS = ("elementwise", "cast", "copy", "fill", "slice")


def first_guess(family: str) -> Family:
    if family in CUBE_FAMILIES:
        return Family(fixed_ns=4000, block_ns=100, compute_efficiency=0.7, memory_efficiency=0.7, l2_hit=0.6)
    fixed_ns = 1600 if family in ONE_PASS else 3500
    return Family(fixed_ns, block_ns=100, compute_efficiency=0.5, memory_efficiency=0.7, l2_hit=0.6)


START = {family: first_guess(family) for family in FAMILIES}


def load(corpus: Path, chip: str, profile: str) -> list[fit.Sample]:
    with open_trace(corpus / "kernel_details" / profile) as trace:
        return predict.samples_of(predict.measured_kernels(trace)[0], load_chip(chip))


def calibrate(samples: list[fit.Sample]) -> dict[str, dict[str, Family]]:
    shared = fit.fit(START, samples)
    return {"shared": shared} | {
        chip: fit.fit(shared, [sample for sample in samples if sample.chip.name == chip]) for chip in PROFILES
    }


def held_out(samples: list[fit.Sample]) -> dict[str, dict[str, list[float]]]:
    """Return the errors by chip and family. A held-out shape is left out of both stages."""
    placed = list(zip(fit.folds(samples), samples, strict=True))
    fits = [calibrate([sample for fold, sample in placed if fold != out]) for out in range(fit.FOLDS)]
    errors: dict[str, dict[str, list[float]]] = {chip: defaultdict(list) for chip in PROFILES}
    for fold, sample in placed:
        for group in (sample.work.family, "all"):
            errors[sample.chip.name][group].append(fit.error(fits[fold][sample.chip.name], sample))
    return errors


def main(corpus: Path) -> None:
    samples = [sample for chip, profile in PROFILES.items() for sample in load(corpus, chip, profile)]
    for name, families in calibrate(samples).items():
        lines = ["# Written by scripts/calibrate.py.", *toml_lines({"families": families})]
        (FITTED / f"{name}.toml").write_text("\n".join(lines) + "\n")
    errors = held_out(samples)
    print(
        "| Family | "
        + " | ".join(f"{profile} on {chip.removeprefix('Ascend')}" for chip, profile in PROFILES.items())
        + " |"
    )
    print("| --- | --- | --- |")
    for family in (*sorted(FAMILIES), "all"):
        cells = [f"{median(own):.0%} ({len(own)})" if (own := errors[chip][family]) else "" for chip in PROFILES]
        print(f"| {family} | {' | '.join(cells)} |")
    print()
    for chip, profile in PROFILES.items():
        others = fit.fit(START, [sample for sample in samples if sample.chip.name != chip])
        across = median(fit.error(others, sample) for sample in samples if sample.chip.name == chip)
        print(f"{profile}, from a fit on the other chip and model alone: {across:.0%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
