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
from npudbg.chips.workload import CUBE_STEP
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

_KINDS = {"set_flag": 1, "wait_flag": 2, "barrier": 3}
_ISSUE_CYCLES = 2  # As in core/pipes.pyx.
_SETUP_CYCLES, _RESULT_CYCLES, _SCALAR_ACCESS_CYCLES = 8, 20, 10
_SLOW_STEPS = {"div": 2, "exp": 2, "log": 2, "sqrt": 2, "tanh": 8, "reduce_sum": 2, "reduce_max": 2}
_ON_CHIP_BYTES_PER_CYCLE = cost.L0_BYTES_PER_CYCLE | {"l1": 128, "ub": 256}
_LONGEST_CYCLES = (1 << 30) - 1


class Timing(NamedTuple):
    """Cycles count from the start of an instruction's block. -1 is never."""

    issued: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    seen: NDArray[np.int32]
    """By instruction and pipe: the last instruction of that pipe that is bound to be over."""
    block_cycles: list[int]


def run_pipes(program: Program) -> Timing:
    rows = [(one.pipe, _KINDS.get(one.op, 0), one.cycles, one.latency, one.partner) for one in program.instructions]
    code, blocks = np.array(rows, np.int64), list(map(program.block, range(len(program.block_starts))))
    times, seen = np.empty((len(rows), 3), np.int64), np.full((len(rows), len(PIPES)), -1, np.int32)
    for block in blocks:
        pipes.run(code, block.start, block.stop, times, seen)
    lengths = [int(times[block.start : block.stop].max(initial=1)) for block in blocks]
    return Timing(times[:, 0], times[:, 1], times[:, 2], seen, lengths)


def _moved_bytes(program: Program, view: View) -> int:
    """What is broadcast moves once."""
    sizes = [n for n, step in zip(view.shape, view.strides, strict=True) if step or not n]
    return prod(sizes) * program.buffers[view.buffer].item_bytes


def _burst_bytes(program: Program, view: View) -> int:
    """Each run of neighbouring elements takes whole blocks."""
    run = 1
    for step, n in sorted(zip(view.strides, view.shape, strict=True)):
        run *= max(n, 1) if step == run else 1
    run *= program.buffers[view.buffer].item_bytes
    return _moved_bytes(program, view) // run * ceil(run / ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def _steps(program: Program, one: Instruction) -> int:
    """Of the cube or the vector unit."""
    views = one.views
    if one.pipe == CUBE:
        sizes = (*views[1].shape, views[2].shape[1])
        padded = prod(ceil(n / CUBE_STEP) * CUBE_STEP for n in sizes)
        return ceil(padded / cost.macs_per_cycle(program.buffers[views[1].buffer].dtype))
    widest = max(prod(view.shape) * max(program.buffers[view.buffer].item_bytes, 2) for view in views)
    return ceil(widest / cost.VECTOR_BYTES_PER_CYCLE) * _SLOW_STEPS.get(one.op, 1)


def _count(program: Program) -> Counts:
    """All but the cycles."""
    counts, buffers = Counts(program.on_cube, len(program.block_starts)), program.buffers
    for one in program.instructions:
        if one.op == "alloc" or not (views := one.views):
            continue
        unit = {SCALAR: "scalar", CUBE: "cube", VECTOR: "vector"}.get(one.pipe)
        if unit is None:
            outside = views[buffers[views[1].buffer].space == "gm"]
            counts.moved[buffers[views[1].buffer].space, buffers[views[0].buffer].space] += _moved_bytes(
                program, outside
            )
            continue
        for view in views:
            space = buffers[view.buffer].space
            counts.moved[(unit, space) if view is one.target else (space, unit)] += _moved_bytes(program, view)
        if one.pipe != SCALAR:
            dtype = buffers[views[one.pipe == CUBE].buffer].dtype
            counts.executed[step_class(dtype, one.pipe == CUBE)] += _steps(program, one)
    return counts


def _price(chip: Chip, program: Program, cycles_per_byte: float) -> None:
    latency = chip.memory.latency_ns * chip.cores.clock_mhz // 1000
    for one in program.instructions:
        views = [] if one.op == "alloc" else one.views
        outside = next((view for view in views if program.buffers[view.buffer].space == "gm"), None)
        if one.pipe == SCALAR or not views:
            cycles, one.latency = (latency if outside else _SCALAR_ACCESS_CYCLES if views else 0), 0
        elif one.pipe in (CUBE, VECTOR):
            cycles, one.latency = _steps(program, one), _RESULT_CYCLES
        elif outside:
            cycles, one.latency = _SETUP_CYCLES + ceil(_burst_bytes(program, outside) * cycles_per_byte), latency
        else:
            rate = _ON_CHIP_BYTES_PER_CYCLE[program.buffers[views[0].buffer].space]
            cycles, one.latency = _SETUP_CYCLES + ceil(_moved_bytes(program, views[0]) / rate), _RESULT_CYCLES
        one.cycles, one.latency = min(cycles, _LONGEST_CYCLES), min(one.latency, _LONGEST_CYCLES)


def price(chip: Chip, op_type: str, program: Program) -> Cost:
    """Give each instruction its cycles on this chip, and cost the whole.

    The cores share the memory equally. L2 serves the first pass over the operands as it does for the
    operator's family, and later passes as far as the operands fit in it.
    """
    counts, family = _count(program), chip.families[kind_of(op_type).family]
    resource, cores = cost.resource_for(chip, program.on_cube)
    program.cores, per_ns = min(cores, counts.blocks), chip.cores.clock_mhz / 1000
    loaded, stored = (sum(n for path, n in counts.moved.items() if path[side] == "gm") for side in (0, 1))
    operands = sum(buffer.size_bytes for buffer in program.buffers[: program.inputs + program.outputs])
    moved = max(loaded + stored, 1)
    once = max(min(operands, moved), 1)
    first_hit = cost.l2_hit(chip, family, once)
    hit = (once * first_hit + (moved - once) * min(chip.memory.l2_bytes / once, 1)) / moved
    pace, cold_pace = (
        cost.ns_per_byte(chip, family, program.cores, share) for share in (hit, hit - once * first_hit / moved)
    )
    nearest = cost.ns_per_byte(chip, family, program.cores, 1)
    both_ways = moved / max(loaded, stored, 1)  # Loads and stores run on two pipes, but over one bus.
    _price(chip, program, (nearest + (pace - nearest) * both_ways) * program.cores * per_ns)
    lengths = run_pipes(program).block_cycles
    counts.cycles = sum(lengths)
    for one in program.instructions:
        counts.busy["scalar"] += _ISSUE_CYCLES
        counts.busy[{"cube": "mac", "vector": "vec"}.get(PIPES[one.pipe], PIPES[one.pipe])] += one.cycles
    longest = max(sum(lengths[core :: program.cores]) for core in range(program.cores))
    duration_ns = ceil(family.fixed_ns * cost.DISPATCH_SHARE + family.block_ns * (program.cores - 1) + longest / per_ns)
    traffic = cost.traffic_of(loaded, stored, hit, (cold_pace - pace) * loaded)
    traffic = traffic._replace(cold_bytes=min(traffic.cold_bytes, int(once * first_hit)))
    return Cost(resource, program.cores, duration_ns, metrics(chip, counts, traffic, duration_ns), traffic)
