"""Turns raw counts into msprof's metrics, by its formulas. The analytic model and tiled kernels supply the counts."""

import re
from collections import Counter as Tally
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from npudbg.chips.chip import Chip

CUBE_PIPES = ("mac", "scalar", "mte1", "mte2", "fixpipe")
VECTOR_PIPES = ("vec", "scalar", "mte2", "mte3")
PIPE_RATIO = re.compile(r"(?:ai[cv]_)?(mac|vec|scalar|mte[123]|fixpipe)(?:_exe)?_ratio")
_FLOPS = {"mac_fp16": 8192, "mac_int8": 16384, "vec_fp16": 128, "vec_fp32": 64, "vec_int32": 64, "vec_misc": 32}
_VECTOR_CLASSES = {"float16": "vec_fp16", "float32": "vec_fp32", "bfloat16": "vec_fp32", "int32": "vec_int32"}
_CACHE_LINE_BYTES = 512


class Counter(NamedTuple):
    """A metric of a kernel that runs alone on recently used data, and how it changes when the kernel is delayed."""

    value: float
    per_cold_ns: float = 0
    """The counter's growth for each nanosecond that is lost to inputs that are not in L2."""
    per_shared_ns: float = 0
    """The counter's growth for each nanosecond that is lost to sharing the bandwidth with other tasks."""
    over_ns: float = 0
    """For a rate or a ratio: the time that it is taken over, which grows by the delay."""


@dataclass
class Counts:
    """What a kernel did, summed over all its blocks."""

    on_cube: bool
    blocks: int
    cycles: float = 0
    busy: Tally[str] = field(default_factory=Tally)
    """Cycles by pipe."""
    executed: Tally[str] = field(default_factory=Tally)
    """Cube and vector steps by class, such as `mac_fp16`."""
    moved: Tally[tuple[str, str]] = field(default_factory=Tally)
    """Bytes by source and destination: gm, ub, l1, l0a, l0b, l0c, or the unit vector, cube or scalar."""


class Traffic(NamedTuple):
    """The bytes that miss L2 and reach device memory, and the further bytes and time if no input is in L2."""

    read_bytes: int = 0
    written_bytes: int = 0
    cold_bytes: int = 0
    cold_ns: int = 0


def step_class(dtype: str, on_cube: bool) -> str:
    """Return the class under which msprof counts a step on elements of this type."""
    if on_cube:
        return "mac_int8" if "int" in dtype else "mac_fp16"
    return _VECTOR_CLASSES.get(dtype, "vec_misc")


def _bandwidths(counts: Counts, split: bool) -> dict[str, float]:
    """Return the bytes behind each bandwidth metric."""

    def moved(source: str = "", target: str = "") -> float:
        return sum(n for (a, b), n in counts.moved.items() if source in ("", a) and target in ("", b))

    found = {"l2_read": moved("gm"), "l2_write": moved(target="gm")}
    places = ["l1", "l0a", "l0b", "l0c"] if counts.on_cube else []
    if not (counts.on_cube and split):
        places.append("ub")
    for place in places:
        found |= {f"{place}_read": moved(place), f"{place}_write": moved(target=place)}
    found = {f"{name}_bw": count for name, count in found.items()}
    if counts.on_cube:
        found |= {"l0c_read_bw_cube": moved("l0c", "cube"), "l0c_write_bw_cube": moved("cube", "l0c")}
    if "ub_read_bw" in found:
        for unit, other in (("mte", "gm"), ("vector", "vector"), ("scalar", "scalar")):
            found |= {f"ub_read_bw_{unit}": moved("ub", other), f"ub_write_bw_{unit}": moved(other, "ub")}
    return found


def _memory(chip: Chip, counts: Counts, traffic: Traffic, core_ns: float) -> dict[str, Counter]:
    """Return the metrics of the groups Memory, MemoryL0, MemoryUB and MemoryAccess, and the write half of L2Cache."""
    per_byte = chip.cores.clock_mhz * 1e6 / counts.cycles / 2**30
    cold = traffic.cold_bytes / max(traffic.cold_ns, 1)
    found = {
        f"{name}(GB/s)": Counter(n * per_byte, 0, 0, core_ns) for name, n in _bandwidths(counts, chip.split).items()
    }
    found["main_mem_read_bw(GB/s)"] = Counter(traffic.read_bytes * per_byte, cold * per_byte, 0, core_ns)
    found["main_mem_write_bw(GB/s)"] = Counter(traffic.written_bytes * per_byte, 0, 0, core_ns)
    found["read_main_memory_datas(KB)"] = Counter(traffic.read_bytes / 1024, cold / 1024)
    found["write_main_memory_datas(KB)"] = Counter(traffic.written_bytes / 1024)
    paths = [("gm", "l1"), ("l0c", "l1"), ("l0c", "gm")] if counts.on_cube else [("gm", "ub"), ("ub", "gm")]
    found |= {f"{a}_to_{b}_datas(KB)": Counter(counts.moved[a, b] / 1024) for a, b in paths}
    stored = sum(n for (_, target), n in counts.moved.items() if target == "gm")
    found["write_cache_hit"] = Counter(max(stored - traffic.written_bytes, 0) // _CACHE_LINE_BYTES)
    found["write_cache_miss_allocate"] = Counter(traffic.written_bytes // _CACHE_LINE_BYTES)
    return found


def _own_metrics(chip: Chip, counts: Counts, traffic: Traffic, core_ns: float) -> dict[str, Counter]:
    """Return the metrics that npudbg adds to msprof's."""
    moved = counts.moved
    found = {}
    if loaded := sum(n for (source, _), n in moved.items() if source == "gm"):
        cold = traffic.cold_bytes / max(traffic.cold_ns, 1)
        found["l2_miss_rate"] = Counter(min(traffic.read_bytes / loaded, 1), cold / loaded)
        latency = chip.memory.latency_ns
        found["hbm_latency(ns)"] = Counter(latency, 0, latency / core_ns)
    if counts.on_cube:
        steps = counts.executed["mac_fp16"] + counts.executed["mac_int8"]
        found["cube_issue_rate"] = Counter(steps / counts.cycles, 0, 0, core_ns)
        if fed := moved["l1", "l0a"] + moved["l1", "l0b"]:
            found["l1_miss_rate"] = Counter(min(moved["gm", "l1"] / fed, 1))
    return found


def _pipe_metrics(chip: Chip, counts: Counts, core_ns: float) -> dict[str, Counter]:
    """Return each pipe's busy time and ratio."""
    pipes: tuple[str, ...] = (*CUBE_PIPES, "vec", "mte3")
    if chip.split:
        pipes = CUBE_PIPES if counts.on_cube else VECTOR_PIPES
    suffix = chip.features.counter_suffix
    found = {}
    for pipe in pipes:
        if pipe != "fixpipe" or chip.features.fixpipe:
            ratio = counts.busy[pipe] / counts.cycles
            delay_share = 1.0 if pipe == "mte2" else 0.0  # A delay is spent on loading.
            found[f"{pipe}{suffix}_time(us)"] = Counter(ratio * core_ns / 1000, delay_share / 1000, delay_share / 1000)
            found[f"{pipe}{suffix}_ratio"] = Counter(ratio, delay_share / core_ns, delay_share / core_ns, core_ns)
    return found


def metrics(chip: Chip, counts: Counts, traffic: Traffic, duration_ns: int) -> dict[str, Counter]:
    """Return a kernel's counters under msprof's column names."""
    cube = counts.on_cube
    cycles = counts.cycles
    prefix = ""
    if chip.split and not chip.features.counter_suffix:
        prefix = "aic_" if cube else "aiv_"
    cores = chip.cores.cube if cube or not chip.split else chip.cores.vector
    per_ns = chip.cores.clock_mhz / 1000
    waves = ceil(counts.blocks / cores)
    core_ns = cycles / per_ns / counts.blocks * waves
    growth = per_ns * counts.blocks / waves  # The cycles that a nanosecond of delay adds.
    found = {"total_cycles": Counter(round(cycles), growth, growth)} | _pipe_metrics(chip, counts, core_ns)
    classes = [name for name in _FLOPS if name.startswith("mac") == cube]
    found |= {f"{name}_ratio": Counter(counts.executed[name] / cycles, 0, 0, core_ns) for name in classes}
    flops = sum(_FLOPS[name] * counts.executed[name] for name in classes)
    found["cube_fops" if cube else "vector_fops"] = Counter(round(flops))
    found = {prefix + name: counter for name, counter in (found | _memory(chip, counts, traffic, core_ns)).items()}
    found["aiv_time(us)" if prefix == "aiv_" else "aicore_time(us)"] = Counter(core_ns / 1000, 0.001, 0.001)
    if cube:
        share = 100 / (per_ns * chip.cores.cube * duration_ns)
        found["cube_utilization(%)"] = Counter(cycles * share, growth * share, growth * share, duration_ns)
    found |= _own_metrics(chip, counts, traffic, core_ns)
    return {name: counter._replace(value=round(counter.value, 3)) for name, counter in found.items()}
