"""The analytic cost model: a duration and per-pipe counters from the amount of work.

Each pipe's busy time is its work over its rate. Pipes overlap, so the slowest sets the core's time,
and a fixed cost per kernel comes on top. The model is not calibrated against real cards.
"""

from dataclasses import dataclass, field
from math import ceil
from typing import Literal

from npudbg.chips.chip import Chip

_CUBE_MACS_PER_CYCLE = {1: 8192, 2: 4096, 4: 1024}  # by the size of an input element
_VECTOR_BYTES_PER_CYCLE = 256
_L1_TO_L0_BYTES_PER_CYCLE = 384  # the mean of the A and B paths
_L0_TILE = 128  # each byte brought to L0 serves this many multiply-adds
_BYTES_PER_VECTOR_BLOCK = 4096
_MACS_PER_CUBE_BLOCK = 64 * 64 * 64
_AICPU_ELEMENTS_PER_NS = 0.5


@dataclass(frozen=True)
class Work:
    """What a kernel has to do, whatever the chip."""

    core: Literal["cube", "vector", "aicpu"]
    read_bytes: int
    written_bytes: int
    operations: int
    """Multiply-adds on a cube core, else steps on single elements."""
    item_bytes: int


@dataclass(frozen=True)
class Cost:
    resource: str | None
    units: int
    duration_ns: int
    counters: dict[str, float] = field(default_factory=dict)
    """By msprof's column names."""


def kernel_cost(chip: Chip, work: Work) -> Cost:
    if work.core == "aicpu":
        return Cost("aicpu", 1, chip.costs.aicpu_kernel_ns + ceil(work.operations / _AICPU_ELEMENTS_PER_NS))
    cube = work.core == "cube"
    resource = "cube" if cube or not chip.split else "vector"
    cores = chip.units()[resource]
    if cube:
        wanted = work.operations / _MACS_PER_CUBE_BLOCK
    else:
        wanted = max(work.read_bytes / 2, work.written_bytes) / _BYTES_PER_VECTOR_BLOCK
    blocks = max(1, min(cores, ceil(wanted)))
    pipes = _pipe_times(chip, work, blocks)
    fixed = chip.costs.cube_kernel_ns if cube else chip.costs.vector_kernel_ns
    # Half of the fixed cost is the scalar unit setting up, and half is dispatch, outside the core.
    traffic = sum(pipes.get(pipe, 0.0) for pipe in ("mte2", "mte3", "fixpipe"))
    core_ns = fixed / 2 + max(traffic, *pipes.values())
    pipes["scalar"] = fixed / 2
    duration = ceil(core_ns + fixed / 2)
    return Cost(resource, blocks, duration, _counters(chip, cube, blocks, core_ns, duration, pipes))


def copy_cost(chip: Chip, direction: str, size_bytes: int) -> Cost:
    """`direction` is to_device, to_host or on_device. Within a device each byte is read and written."""
    on_device = chip.memory.bandwidth_gbps * chip.costs.memory_efficiency / 2
    rate = on_device if direction == "on_device" else chip.copies.host_link_gbps
    return Cost(direction, 1, chip.costs.copy_latency_ns + ceil(size_bytes / rate))


def _pipe_times(chip: Chip, work: Work, blocks: int) -> dict[str, float]:
    cycles_per_ns = blocks * chip.cores.clock_mhz / 1000
    computing = cycles_per_ns * chip.costs.compute_efficiency
    bytes_per_ns = min(
        cycles_per_ns * chip.memory.core_bytes_per_cycle,
        chip.memory.bandwidth_gbps * chip.costs.memory_efficiency,
    )
    load, store = work.read_bytes / bytes_per_ns, work.written_bytes / bytes_per_ns
    if work.core == "vector":
        vector = work.operations * max(work.item_bytes, 2) / _VECTOR_BYTES_PER_CYCLE / computing
        return {"vec": vector, "mte2": load, "mte3": store}
    to_l0 = max(work.read_bytes, 2 * work.operations * work.item_bytes / _L0_TILE)
    return {
        "mac": work.operations / _CUBE_MACS_PER_CYCLE[work.item_bytes] / computing,
        "mte1": to_l0 / _L1_TO_L0_BYTES_PER_CYCLE / cycles_per_ns,
        "mte2": load,
        "fixpipe" if chip.features.fixpipe else "mte3": store,
    }


def _counters(
    chip: Chip, cube: bool, blocks: int, core_ns: float, duration_ns: int, pipes: dict[str, float]
) -> dict[str, float]:
    suffix = chip.features.counter_suffix
    prefix = "" if suffix or not chip.split else "aic_" if cube else "aiv_"
    counters = {
        "aiv_time(us)" if prefix == "aiv_" else "aicore_time(us)": round(core_ns / 1000, 3),
        f"{prefix}total_cycles": round(core_ns * chip.cores.clock_mhz / 1000 * blocks),
    }
    for pipe, busy_ns in pipes.items():
        counters[f"{prefix}{pipe}{suffix}_time(us)"] = round(busy_ns / 1000, 3)
        counters[f"{prefix}{pipe}{suffix}_ratio"] = round(busy_ns / core_ns, 3)
    if cube:
        counters["cube_utilization(%)"] = round(100 * core_ns * blocks / chip.cores.cube / duration_ns, 3)
    return counters
