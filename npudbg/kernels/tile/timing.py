"""What each instruction costs on a chip, when it runs, and the counters that follow from counting them."""

from math import ceil, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npudbg._core import pipes
from npudbg.chips import cost
from npudbg.chips.chip import Chip
from npudbg.chips.cost import Cost
from npudbg.chips.counters import Counts, metrics, step_class
from npudbg.chips.families import kind_of
from npudbg.chips.shapes import CUBE_STEP
from npudbg.kernels.tile.program import (
    ALIGNMENT_BYTES,
    CUBE,
    PIPES,
    SCALAR,
    VECTOR,
    Instruction,
    Program,
    View,
)

_KINDS = {"set_flag": 1, "wait_flag": 2, "barrier": 3}  # As core/pipes.pyx numbers them. Any other is 0.
_ISSUE_CYCLES = 2  # As in core/pipes.pyx.
_SETUP_CYCLES = 8
_RESULT_CYCLES = 20
_SCALAR_ACCESS_CYCLES = 10
_SLOW_STEPS = {"div": 2, "exp": 2, "log": 2, "sqrt": 2, "tanh": 8, "reduce_sum": 2, "reduce_max": 2}
_ON_CHIP_BYTES_PER_CYCLE = cost.L0_BYTES_PER_CYCLE | {"l1": 128, "ub": 256}
_LONGEST_CYCLES = (1 << 30) - 1
_COUNTER_NAMES = [{"cube": "mac", "vector": "vec"}.get(pipe, pipe) for pipe in PIPES]
"""What the profiler's counters call each pipe."""


class Timing(NamedTuple):
    """When each instruction is issued, starts and ends, in cycles from the start of its block. -1 is never."""

    issued: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    seen: NDArray[np.int32]
    """By instruction and pipe: the last instruction of that pipe that is bound to be over."""
    block_cycles: list[int]


def run_pipes(program: Program) -> Timing:
    rows = [
        (instruction.pipe, _KINDS.get(instruction.op, 0), instruction.cycles, instruction.latency, instruction.partner)
        for instruction in program.instructions
    ]
    code = np.array(rows, np.int64)
    blocks = list(map(program.block, range(len(program.block_starts))))
    times = np.empty((len(rows), 3), np.int64)
    seen = np.full((len(rows), len(PIPES)), -1, np.int32)
    for block in blocks:
        pipes.run(code, block.start, block.stop, times, seen)
    lengths = [int(times[block.start : block.stop].max(initial=1)) for block in blocks]
    return Timing(times[:, 0], times[:, 1], times[:, 2], seen, lengths)


def _moved_bytes(program: Program, view: View) -> int:
    """Return the bytes of a view. An element that is broadcast counts once."""
    sizes = [size for size, stride in zip(view.shape, view.strides, strict=True) if stride or not size]
    return prod(sizes) * program.buffers[view.buffer].item_bytes


def _burst_bytes(program: Program, view: View) -> int:
    """Return the bytes that cross the bus, where each burst of neighbouring elements takes whole 32-byte blocks."""
    burst_elements = 1
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if stride == burst_elements:
            burst_elements *= max(size, 1)
    burst_bytes = burst_elements * program.buffers[view.buffer].item_bytes
    bursts = _moved_bytes(program, view) // burst_bytes
    return bursts * ceil(burst_bytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def _steps(program: Program, instruction: Instruction) -> int:
    """Return the steps that an instruction takes on the cube or the vector unit."""
    views = instruction.views
    if instruction.pipe == CUBE:
        sizes = (*views[1].shape, views[2].shape[1])
        padded = prod(ceil(n / CUBE_STEP) * CUBE_STEP for n in sizes)
        return ceil(padded / cost.macs_per_cycle(program.buffers[views[1].buffer].dtype))
    widest = max(prod(view.shape) * max(program.buffers[view.buffer].item_bytes, 2) for view in views)
    return ceil(widest / cost.VECTOR_BYTES_PER_CYCLE) * _SLOW_STEPS.get(instruction.op, 1)


def _count(program: Program) -> Counts:
    """Count the bytes that the program moves and the steps that it computes. The cycles are added later."""
    counts = Counts(program.on_cube, len(program.block_starts))
    buffers = program.buffers
    for instruction in program.instructions:
        if instruction.op == "alloc" or not (views := instruction.views):
            continue
        unit = {SCALAR: "scalar", CUBE: "cube", VECTOR: "vector"}.get(instruction.pipe)
        if unit is None and len(views) == 1:  # A fill of on-chip memory, which moves nothing.
            continue
        if unit is None:  # A copy.
            target, source = views[:2]
            path = buffers[source.buffer].space, buffers[target.buffer].space
            counts.moved[path] += _moved_bytes(program, source if path[0] == "gm" else target)
            continue
        for view in views:
            space = buffers[view.buffer].space
            counts.moved[(unit, space) if view is instruction.target else (space, unit)] += _moved_bytes(program, view)
        if instruction.pipe != SCALAR:
            on_cube = instruction.pipe == CUBE
            typed_by = views[1] if on_cube else views[0]
            counts.executed[step_class(buffers[typed_by.buffer].dtype, on_cube)] += _steps(program, instruction)
    return counts


def _cycles_and_latency(
    chip: Chip, program: Program, instruction: Instruction, cycles_per_byte: float
) -> tuple[int, int]:
    if instruction.op == "alloc" or not (views := instruction.views):
        return 0, 0
    memory_latency = chip.memory.latency_ns * chip.cores.clock_mhz // 1000
    in_global_memory = next((view for view in views if program.buffers[view.buffer].space == "gm"), None)
    if instruction.pipe == SCALAR:
        return memory_latency if in_global_memory else _SCALAR_ACCESS_CYCLES, 0
    if instruction.pipe in (CUBE, VECTOR):
        return _steps(program, instruction), _RESULT_CYCLES
    if in_global_memory:
        return _SETUP_CYCLES + ceil(_burst_bytes(program, in_global_memory) * cycles_per_byte), memory_latency
    rate = _ON_CHIP_BYTES_PER_CYCLE[program.buffers[views[0].buffer].space]
    return _SETUP_CYCLES + ceil(_moved_bytes(program, views[0]) / rate), _RESULT_CYCLES


def price(chip: Chip, op_type: str, program: Program) -> Cost:
    """Give each instruction its cycles on this chip, and return the cost of the whole.

    The cores share the memory equally. L2 serves the first pass over the operands as it does for the
    operator's family, and later passes as far as the operands fit in it.
    """
    counts = _count(program)
    family = chip.families[kind_of(op_type).family]
    resource, cores = cost.resource_for(chip, program.on_cube)
    program.cores = min(cores, counts.blocks)
    cycles_per_ns = chip.cores.clock_mhz / 1000

    loaded = sum(size for (source, _), size in counts.moved.items() if source == "gm")
    stored = sum(size for (_, target), size in counts.moved.items() if target == "gm")
    moved = max(loaded + stored, 1)
    operand_bytes = sum(buffer.size_bytes for buffer in program.buffers[: program.inputs + program.outputs])
    first_pass = max(min(operand_bytes, moved), 1)
    first_pass_hits = first_pass * cost.l2_hit(chip, family, first_pass)
    later_hits = (moved - first_pass) * min(chip.memory.l2_bytes / first_pass, 1)
    hit_rate = (first_pass_hits + later_hits) / moved

    # Nanoseconds a byte: as expected, if the first pass misses L2, and if everything hits.
    pace = cost.ns_per_byte(chip, family, program.cores, hit_rate)
    cold_pace = cost.ns_per_byte(chip, family, program.cores, hit_rate - first_pass_hits / moved)
    best_pace = cost.ns_per_byte(chip, family, program.cores, 1)
    both_ways = moved / max(loaded, stored, 1)  # Loads and stores run on two pipes, but over one bus.
    cycles_per_byte = (best_pace + (pace - best_pace) * both_ways) * program.cores * cycles_per_ns

    for instruction in program.instructions:
        cycles, latency = _cycles_and_latency(chip, program, instruction, cycles_per_byte)
        instruction.cycles = min(cycles, _LONGEST_CYCLES)
        instruction.latency = min(latency, _LONGEST_CYCLES)
        counts.busy["scalar"] += _ISSUE_CYCLES
        counts.busy[_COUNTER_NAMES[instruction.pipe]] += instruction.cycles
    block_cycles = run_pipes(program).block_cycles
    counts.cycles = sum(block_cycles)
    slowest_core = max(sum(block_cycles[core :: program.cores]) for core in range(program.cores))
    dispatch_ns = family.fixed_ns * cost.DISPATCH_SHARE + family.block_ns * (program.cores - 1)
    duration_ns = ceil(dispatch_ns + slowest_core / cycles_per_ns)
    traffic = cost.traffic_of(loaded, stored, hit_rate, (cold_pace - pace) * loaded)
    traffic = traffic._replace(cold_bytes=min(traffic.cold_bytes, int(first_pass_hits)))
    return Cost(resource, program.cores, duration_ns, metrics(chip, counts, traffic, duration_ns), traffic)
