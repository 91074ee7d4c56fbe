"""The analytic cost model, which times simulated runs and predicts measured ones. docs/chips.md has its formulas."""

from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from npudbg.chips.chip import Chip, Family
from npudbg.chips.counters import Counter, Counts, Traffic, metrics, step_class
from npudbg.chips.shapes import Product, Work, item_bytes, padded

VECTOR_BYTES_PER_CYCLE = 256
CUBE_MACS_PER_CYCLE = 4096
L0_BYTES_PER_CYCLE = {"l0a": 512, "l0b": 256}
_SCALAR_SHARE = 0.38  # The scalar pipe's share of the fixed time: its mean in kernels under 4 µs of a Qwen3 profile.
_L0_TILE = 128  # Each element brought to L0 serves this many multiply-adds.
_BYTES_PER_VECTOR_BLOCK = 4096
_MACS_PER_CUBE_BLOCK = 64 * 64 * 64
_AICPU_ELEMENTS_PER_NS = 0.5
_OVERLAP = 4  # The power of the norm that joins moving and computing: they overlap, but not fully.
_TILES = [(rows, columns) for rows in (16, 32, 64, 128) for columns in (32, 64, 128, 256)]
_TILES += [(256, columns) for columns in (32, 64, 128)]
_TILE_BYTES_PER_CYCLE = 156  # The rate at which a cube core brings in its tiles.
_DEPTH_STEP_BYTES = 512
_DEPTH_STEP_CYCLES = 170  # What a product loses at each step along its inner axis.
_WRITES_THAT_MISS = 0.42  # The share of a product's result that goes to memory while it runs.
_SETS_IN_L2 = {"matmul": 6, "attention": 1.6}  # These find their operands in L2 only if it could hold so many sets.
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
    feed_ns: float = 0
    """The part of `compute_ns` in which a product's cores bring in tiles."""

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


def family_of(chip: Chip, work: Work) -> Family:
    return chip.families.get(work.variant or "") or chip.families[work.family]


def l2_hit(chip: Chip, family: Family, footprint_bytes: float) -> float:
    """Return the share of a kernel's traffic that L2 serves."""
    return family.l2_hit * min(chip.memory.l2_bytes / max(footprint_bytes, 1), 1) ** 2


def ns_per_byte(chip: Chip, family: Family, cores: int, hit: float) -> float:
    """Return the time that all the cores together take for a byte, when L2 serves the share `hit`."""
    l2_gbps = cores * chip.cores.clock_mhz / 1000 * chip.memory.core_bytes_per_cycle
    return hit / l2_gbps + (1 - hit) / min(l2_gbps, chip.memory.bandwidth_gbps * family.memory_efficiency)


@lru_cache(1 << 14)
def _best_tiling(product: Product, dtype: str, cores: int) -> tuple[float, float, int]:
    """Return the cycles of a product with the tiles that suit it best, those of its loads, and the cores it takes."""
    item = item_bytes(dtype)
    depth_cycles = _DEPTH_STEP_CYCLES * ceil(product.depth * item / _DEPTH_STEP_BYTES)
    found = []
    for rows, columns in _TILES:
        tiles = product.matrices * ceil(product.rows / rows) * ceil(product.columns / columns)
        waves = ceil(tiles / cores)
        multiplying = rows * columns * padded(product.depth) / macs_per_cycle(dtype)
        loading = ((rows + columns) * product.depth * item + 2 * rows * columns) / _TILE_BYTES_PER_CYCLE
        cycles = waves * ((multiplying**3 + loading**3) ** (1 / 3) + depth_cycles)
        found.append((cycles, waves * loading, max(min(tiles, cores), 1)))
    return min(found)


def _of_product(chip: Chip, family: Family, work: Work, product: Product, hit: float) -> Estimate:
    cycles, loading, blocks = _best_tiling(product, work.dtype, chip.cores.cube)
    cycles_per_ns = chip.cores.clock_mhz / 1000
    pace = (1 - hit) / (chip.memory.bandwidth_gbps * family.memory_efficiency)
    return Estimate(
        blocks,
        family.fixed_ns + family.block_ns * (blocks - 1),
        cycles / (cycles_per_ns * family.compute_efficiency),
        work.read_bytes * pace,
        work.written_bytes * pace * _WRITES_THAT_MISS,
        hit,
        loading / cycles_per_ns,
    )


def estimate(chip: Chip, family: Family, work: Work, is_cold: bool = False) -> Estimate:
    """Return the parts of a kernel's time. If it `is_cold`, none of its inputs is in L2."""
    footprint_bytes = (work.read_bytes + work.written_bytes) * _SETS_IN_L2.get(work.family, 1)
    hit = l2_hit(chip, family, footprint_bytes)
    if work.product:
        times = _of_product(chip, family, work, work.product, hit)
        return times._replace(load_ns=_of_product(chip, family, work, work.product, 0).load_ns) if is_cold else times
    cube = work.core == "cube"
    cores = resource_for(chip, cube)[1]
    vector_bytes = work.elements * max(item_bytes(work.dtype), 2)
    wanted = work.operations / _MACS_PER_CUBE_BLOCK if cube else vector_bytes / _BYTES_PER_VECTOR_BLOCK
    blocks = max(1, min(cores, ceil(wanted)))
    fixed_ns = family.fixed_ns + family.block_ns * (blocks - 1)
    if work.family == "attention":  # Each of its pieces costs something, on whichever core does it.
        fixed_ns = family.fixed_ns + family.block_ns * work.pieces / cores
    elif work.pieces and work.pieces < blocks:
        blocks = work.pieces
        fixed_ns = family.fixed_ns + family.block_ns * (blocks - 1)
    compute_ns = peak_cycles(work) / (blocks * chip.cores.clock_mhz / 1000 * family.compute_efficiency)
    load_ns = work.read_bytes * ns_per_byte(chip, family, blocks, 0 if is_cold else hit)
    store_ns = work.written_bytes * ns_per_byte(chip, family, blocks, hit)
    return Estimate(blocks, fixed_ns, compute_ns, load_ns, store_ns, hit)


def duration_ns(chip: Chip, work: Work) -> int:
    if work.core == "aicpu":
        return chip.costs.aicpu_kernel_ns + ceil(work.operations / _AICPU_ELEMENTS_PER_NS)
    return ceil(estimate(chip, family_of(chip, work), work).total_ns)


def _counts(chip: Chip, work: Work, times: Estimate) -> Counts:
    """Derive from an estimate the raw counts that a profiler would show."""
    cube = work.core == "cube"
    cycles_per_ns = times.blocks * chip.cores.clock_mhz / 1000
    counts = Counts(cube, times.blocks, (times.total_ns - times.fixed_ns * DISPATCH_SHARE) * cycles_per_ns)
    steps = ceil(peak_cycles(work))
    busy = {"scalar": times.fixed_ns * (1 - DISPATCH_SHARE) * _SCALAR_SHARE, "mte2": max(times.load_ns, times.feed_ns)}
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
    family = family_of(chip, work)
    times = estimate(chip, family, work)
    cold = estimate(chip, family, work, is_cold=True)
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
