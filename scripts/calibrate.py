"""Fits the cost model to the corpus, writes npudbg/chips/fitted/, and prints its errors on runs left out of the fit.

Usage: python scripts/calibrate.py CORPUS

One fit serves the chips with separate vector cores, and one the first generation. The 910B4 is fitted again from the
first. Each error comes from a fit that has not seen the run at all, except where a family has only that one run.
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec import structs

from npudbg.analysis import predict
from npudbg.chips import fit
from npudbg.chips.catalog import load_chip, toml_lines
from npudbg.chips.chip import Family
from npudbg.chips.cost import duration_ns
from npudbg.chips.families import FAMILIES
from npudbg.cli.inputs import open_trace

FITTED = Path(__file__).parent.parent / "npudbg" / "chips" / "fitted"
GEN1_CHIP = "timings/gen1-chip.toml"
SHARED = {
    "qwen3-rank0": ("Ascend910B4", "kernel_details/qwen3-rank0"),
    "glm5-decode": ("Ascend910_9382", "timings/glm5-decode/*"),
    "cnn-level1": ("Ascend910B2", "kernel_details/cnn-level1"),
    "matmul-sweep": ("Ascend910B2", "timings/matmul-sweep/kernel_details.*"),
    "prefill-sweep": ("Ascend910B2", "timings/prefill-sweep/kernel_details.*"),
    "decode-sweep": ("Ascend910B2", "timings/decode-sweep/kernel_details.*"),
}
GEN1 = {f"gen1-{name}": (GEN1_CHIP, f"timings/gen1-{name}/*") for name in ("bert", "deepfm", "inceptionv3", "resnet50")}
NEVER_FITTED = {"eager-loops": ("Ascend910B4", "timings/eager-loops/kernel_details.*")}
"""One kernel in a loop finds every cache warm, which would drag the fixed costs of real models down."""
ONLY_RUN_OF_ITS_KIND = ("prefill-sweep", "decode-sweep")
"""These are judged by leaving out each number of heads in turn."""
ONE_PASS = ("elementwise", "cast", "copy", "fill", "slice")
KERNELS_THAT_COUNT_FULLY = 30
"""A run with more kernels of a family than this counts for no more."""
LARGE_PRODUCT_NS = 50_000

Families = dict[str, Family]


class Kernel(NamedTuple):
    sample: fit.Sample
    runs: int
    heads: int


def first_guess(family: str) -> Family:
    guesses = {"attention": (40_000, 6000, 0.5), "decode": (40_000, 1000, 0.5), "matmul": (5000, 50, 0.95)}
    usual = (4000, 100, 0.7) if family == "convolution" else (1600 if family in ONE_PASS else 3500, 100, 0.5)
    return Family(*guesses.get(family, usual), memory_efficiency=0.7, l2_hit=0.6)


START = {family: first_guess(family) for family in (*FAMILIES, "decode")}


def load(corpus: Path, chip_name: str, pattern: str) -> list[Kernel]:
    chip = load_chip(str(corpus / chip_name) if chip_name == GEN1_CHIP else chip_name)
    measured = []
    for path in sorted(corpus.glob(pattern)):
        with open_trace(path) as trace:
            measured += [one for one in predict.measured_kernels(trace)[0] if one.work.least is None]
    counts = Counter(one.work.variant or one.work.family for one in measured)
    kernels = []
    for launch, work, runs, median_ns in measured:
        weight = min(KERNELS_THAT_COUNT_FULLY / counts[work.variant or work.family], 1)
        heads = launch.operands[0].shape[1] if work.family == "attention" else 0
        kernels.append(Kernel(fit.Sample(chip, work, median_ns, weight), runs, heads))
    return kernels


def fitted(start: Families, *runs: list[Kernel]) -> Families:
    return fit.fit(start, [kernel.sample for run in runs for kernel in run])


def predictions(families: Families, kernels: list[Kernel]) -> list[tuple[Kernel, int]]:
    chip = structs.replace(kernels[0].sample.chip, families=families)
    return [(kernel, duration_ns(chip, kernel.sample.work)) for kernel in kernels]


def left_out(name: str, runs: dict[str, list[Kernel]]) -> list[tuple[Kernel, int]]:
    """Return a run's kernels with the times that a fit without them gives."""
    others = [run for other, run in runs.items() if other != name]
    if name not in ONLY_RUN_OF_ITS_KIND:
        return predictions(fitted(START, *others), runs[name])
    attention = [kernel for run in runs.values() for kernel in run if kernel.sample.work.family == "attention"]
    found = []
    for heads in sorted({kernel.heads for kernel in runs[name]}):
        seen = [kernel for kernel in attention if kernel.heads != heads]
        found += predictions(fitted(START, seen), [kernel for kernel in runs[name] if kernel.heads == heads])
    return found


def error_of(kernel: Kernel, predicted_ns: int) -> float:
    return abs(predicted_ns / kernel.sample.measured_ns - 1)


def print_row(name: str, found: list[tuple[Kernel, int]]) -> None:
    total_ns = sum(kernel.runs * kernel.sample.measured_ns for kernel, _ in found)
    off = sum(kernel.runs * predicted_ns for kernel, predicted_ns in found) / total_ns - 1
    large = [pair for pair in found if pair[0].sample.work.product and pair[0].sample.measured_ns > LARGE_PRODUCT_NS]
    of_large = f"{median(error_of(*pair) for pair in large):.0%}" if large else ""
    print(f"| {name} | {len(found):,} | {median(error_of(*pair) for pair in found):.0%} | {off:+.0%} | {of_large} |")


def errors_by_family(runs: dict[str, list[Kernel]]) -> dict[str, float]:
    """Print each run's row, and return each family's error: the mean over the runs of its median error there."""
    medians = defaultdict(list)
    for name in runs:
        found = left_out(name, runs)
        print_row(name, found)
        errors = defaultdict(list)
        for kernel, predicted_ns in found:
            errors[kernel.sample.work.family].append(error_of(kernel, predicted_ns))
        for family, own in errors.items():
            medians[family].append(median(own))
    return {family: round(sum(own) / len(own), 2) for family, own in sorted(medians.items())}


def write(name: str, families: Families, errors: dict[str, float]) -> None:
    lines = ["# Written by scripts/calibrate.py.", *toml_lines({"errors": errors, "families": families})]
    (FITTED / f"{name}.toml").write_text("\n".join(lines) + "\n")


def main(corpus: Path) -> None:
    shared_runs, gen1_runs, other_runs = (
        {name: load(corpus, *place) for name, place in runs.items()} for runs in (SHARED, GEN1, NEVER_FITTED)
    )
    print("| Left out | Kernels | Median error | Error of the sum | Products over 50 µs |")
    print("| --- | --- | --- | --- | --- |")
    shared = fitted(START, *shared_runs.values())
    errors = errors_by_family(shared_runs)
    write("shared", shared, errors)
    # That run's products are all bound by arithmetic, so they say nothing of how fast a product reads its weights.
    no_products = [kernel for kernel in shared_runs["qwen3-rank0"] if kernel.sample.work.family != "matmul"]
    write("Ascend910B4", fitted(shared, no_products), errors)
    for name, kernels in other_runs.items():
        print_row(name, predictions(shared, kernels))
    write("gen1", fitted(START, *gen1_runs.values()), errors_by_family(gen1_runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
