"""The analytic cost model, which times simulated runs and predicts measured ones. docs/chips.md has its formulas."""

from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from npudbg.chips.chip import Chip, Family
from npudbg.chips.counters import Counter, Counts, Traffic, metrics, step_class
from npudbg.chips.workload import Work, item_bytes

VECTOR_BYTES_PER_CYCLE = 256
CUBE_MACS_PER_CYCLE = 4096
L0_BYTES_PER_CYCLE = {"l0a": 512, "l0b": 256}
_SCALAR_SHARE = 0.38  # The scalar pipe's share of the fixed time: its mean in kernels under 4 µs of a Qwen3 profile.
_L0_TILE = 128  # Each element brought to L0 serves this many multiply-adds.
_BYTES_PER_VECTOR_BLOCK = 4096
_MACS_PER_CUBE_BLOCK = 64 * 64 * 64
_AICPU_ELEMENTS_PER_NS = 0.5
_OVERLAP = 4  # The power of the norm that joins moving and computing: they overlap, but not fully.
DISPATCH_SHARE = 0.4  # The share of the fixed cost that is spent outside the core.


@dataclass(frozen=True)
class Cost:
    """What a task takes: how many units of which resource, and for how long."""

    resource: str | None
    units: int
    duration_ns: int
    counters: dict[str, Counter] = field(default_factory=dict)
    """The task's counters, by msprof's column names."""
    traffic: Traffic = field(default_factory=Traffic)


class Estimate(NamedTuple):
    """The parts of a kernel's time."""

    blocks: int
    fixed_ns: float
    compute_ns: float
    load_ns: float
    store_ns: float
    hit: float
    """The share of its traffic that L2 serves."""

    @property
    def total_ns(self) -> float:
        moving = self.load_ns + self.store_ns
        return self.fixed_ns + float((moving**_OVERLAP + self.compute_ns**_OVERLAP) ** (1 / _OVERLAP))


def resource_for(chip: Chip, on_cube: bool) -> tuple[str, int]:
    """The cores that run a kernel, and how many of them there are."""
    return ("cube", chip.cores.cube) if on_cube or not chip.split else ("vector", chip.cores.vector)


def macs_per_cycle(dtype: str, family: str = "matmul") -> float:
    """Return the multiply-adds that one cube core does in a cycle.

    float32 runs at a quarter of float16's rate, but convolutions round it to HF32, which runs at half.
    """
    size = item_bytes(dtype)
    return CUBE_MACS_PER_CYCLE * (2 / size if size <= 2 or family == "convolution" else 1 / 4)


def peak_cycles(work: Work) -> float:
    """Return the cycles on one core whose arithmetic never waits. Vector cores compute bfloat16 as float32."""
    if work.core == "cube":
        return work.operations / macs_per_cycle(work.dtype, work.family)
    lane_bytes = 4 if work.dtype == "bfloat16" else max(item_bytes(work.dtype), 2)
    return work.operations * lane_bytes / VECTOR_BYTES_PER_CYCLE


def l2_hit(chip: Chip, family: Family, footprint_bytes: int) -> float:
    """Return the share of a kernel's traffic that L2 serves."""
    return family.l2_hit * min(chip.memory.l2_bytes / max(footprint_bytes, 1), 1) ** 2


def ns_per_byte(chip: Chip, family: Family, cores: int, hit: float) -> float:
    """Return the time that all the cores together take for a byte, when L2 serves the share `hit`."""
    l2_gbps = cores * chip.cores.clock_mhz / 1000 * chip.memory.core_bytes_per_cycle
    return hit / l2_gbps + (1 - hit) / min(l2_gbps, chip.memory.bandwidth_gbps * family.memory_efficiency)


def estimate(chip: Chip, family: Family, work: Work) -> Estimate:
    cube = work.core == "cube"
    vector_bytes = work.elements * max(item_bytes(work.dtype), 2)
    wanted = work.operations / _MACS_PER_CUBE_BLOCK if cube else vector_bytes / _BYTES_PER_VECTOR_BLOCK
    blocks = max(1, min(resource_for(chip, cube)[1], ceil(wanted)))
    hit = l2_hit(chip, family, work.read_bytes + work.written_bytes)
    pace = ns_per_byte(chip, family, blocks, hit)
    compute_ns = peak_cycles(work) / (blocks * chip.cores.clock_mhz / 1000 * family.compute_efficiency)
    fixed_ns = family.fixed_ns + family.block_ns * (blocks - 1)
    return Estimate(blocks, fixed_ns, compute_ns, work.read_bytes * pace, work.written_bytes * pace, hit)


def duration_ns(chip: Chip, work: Work) -> int:
    if work.core == "aicpu":
        return chip.costs.aicpu_kernel_ns + ceil(work.operations / _AICPU_ELEMENTS_PER_NS)
    return ceil(estimate(chip, chip.families[work.family], work).total_ns)


def _counts(chip: Chip, work: Work, times: Estimate) -> Counts:
    """Derive from an estimate the raw counts that a profiler would show."""
    cube = work.core == "cube"
    cycles_per_ns = times.blocks * chip.cores.clock_mhz / 1000
    counts = Counts(cube, times.blocks, (times.total_ns - times.fixed_ns * DISPATCH_SHARE) * cycles_per_ns)
    steps = ceil(peak_cycles(work))
    busy = {"scalar": times.fixed_ns * (1 - DISPATCH_SHARE) * _SCALAR_SHARE, "mte2": times.load_ns}
    if cube:
        busy["mac"] = steps / cycles_per_ns
    else:
        busy["vec"] = times.compute_ns
    busy["fixpipe" if cube and chip.features.fixpipe else "mte3"] = times.store_ns
    counts.busy.update({pipe: int(ns * cycles_per_ns) for pipe, ns in busy.items()})
    counts.executed[step_class(work.dtype, cube)] = steps
    counts.moved["gm", "l1" if cube else "ub"] = work.read_bytes
    counts.moved["l0c" if cube else "ub", "gm"] = work.written_bytes
    if not cube:
        counts.moved["ub", "vector"] = counts.moved["vector", "ub"] = steps * VECTOR_BYTES_PER_CYCLE
        return counts
    fed = int(max(work.read_bytes / 2, work.operations * item_bytes(work.dtype) / _L0_TILE))
    counts.busy["mte1"] = int(min(sum(fed / rate for rate in L0_BYTES_PER_CYCLE.values()), counts.cycles))
    for place in L0_BYTES_PER_CYCLE:
        counts.moved["l1", place] = counts.moved[place, "cube"] = fed
    counts.moved["cube", "l0c"] = counts.moved["l0c", "cube"] = work.operations * 4 // _L0_TILE
    return counts


def traffic_of(read_bytes: int, written_bytes: int, hit: float, cold_ns: float) -> Traffic:
    missed = int(read_bytes * (1 - hit))
    cold_bytes = read_bytes - missed if cold_ns >= 1 else 0
    return Traffic(missed, int(written_bytes * (1 - hit)), cold_bytes, int(cold_ns))


def kernel_cost(chip: Chip, work: Work) -> Cost:
    total_ns = duration_ns(chip, work)
    if work.core == "aicpu":
        return Cost("aicpu", 1, total_ns)
    family = chip.families[work.family]
    times = estimate(chip, family, work)
    cold = times._replace(load_ns=work.read_bytes * ns_per_byte(chip, family, times.blocks, 0))
    traffic = traffic_of(work.read_bytes, work.written_bytes, times.hit, cold.total_ns - times.total_ns)
    counters = metrics(chip, _counts(chip, work, times), traffic, total_ns)
    return Cost(resource_for(chip, work.core == "cube")[0], times.blocks, total_ns, counters, traffic)


def copy_cost(chip: Chip, direction: str, size_bytes: int, link_share: float = 1) -> Cost:
    """Return the cost of a copy to_device, to_host or on_device. Within a device each byte is read and written."""
    on_device = chip.memory.bandwidth_gbps * chip.costs.copy_efficiency / 2
    rate = on_device if direction == "on_device" else chip.copies.host_link_gbps * link_share
    read_bytes = 0 if direction == "to_device" else size_bytes
    written_bytes = 0 if direction == "to_host" else size_bytes
    traffic = Traffic(read_bytes, written_bytes)
    return Cost(direction, 1, chip.costs.copy_latency_ns + ceil(size_bytes / rate), {}, traffic)


def reduce_ns_per_byte(chip: Chip) -> float:
    """Return the time that a collective takes to reduce a byte, for which it reads two and writes one."""
    return 3 / (chip.memory.bandwidth_gbps * chip.costs.copy_efficiency)
