"""What each instruction costs on a chip, when it runs, and the counters that follow from counting them."""

from functools import lru_cache
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npudbg._core import pipes
from npudbg.chips import cost
from npudbg.chips.chip import Chip
from npudbg.chips.cost import Cost
from npudbg.chips.counters import Counts, metrics, step_class
from npudbg.chips.families import kind_of
from npudbg.chips.shapes import CUBE_STEP
from npudbg.kernels.tensors import EVERY_TYPE
from npudbg.kernels.tile.program import (
    ALIGNMENT_BYTES,
    BLOCK,
    BUFFER,
    CACHED,
    COUNT,
    CUBE,
    CYCLES,
    FIRST,
    LATENCY,
    LAYOUT,
    LOAD,
    MEET,
    MODE,
    MTE2,
    MTE3,
    OP,
    OPS,
    PIPE,
    PIPES,
    SCALAR,
    SCALAR_CODE,
    SPACES,
    TARGETS,
    VECTOR,
    Layout,
    Program,
    Table,
)

_ISSUE_CYCLES = 2  # As in core/pipes.pyx.
_SETUP_CYCLES = 8
_RESULT_CYCLES = 20
_SCALAR_ACCESS_CYCLES = 10
_SLOW_STEPS = dict.fromkeys(("div", "exp", "log", "sqrt", "reduce_sum", "total", "reduce_max", "reduce_min"), 2)
_SLOW_STEPS |= dict.fromkeys(("find_max", "find_min", "log2", "log10"), 3) | {"sigmoid": 6, "power": 6, "gather": 8}
_SLOW_STEPS |= dict.fromkeys(("tanh", "sinh", "cosh", "sort", "merge"), 8)
_SLOW_STEPS |= dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "erf"), 16)
_STEPS_BY_OP = np.array([_SLOW_STEPS.get(op, 1) for op in OPS])
_ON_CHIP_BYTES_PER_CYCLE = cost.L0_BYTES_PER_CYCLE | {"l1": 128, "ub": 256}
_RATE_BY_SPACE = np.array([_ON_CHIP_BYTES_PER_CYCLE.get(space, 64) for space in SPACES])
_GM = SPACES.index("gm")
_LONGEST_CYCLES = (1 << 30) - 1
_COUNTER_NAMES = [{"cube": "mac", "vector": "vec"}.get(pipe, pipe) for pipe in PIPES]
"""What the profiler's counters call each pipe."""
_PLACES = (*SPACES, *PIPES)
"""Where bytes come from and go to: a memory, or the unit that computes on them."""
Reals = NDArray[np.float64]


class Timing(NamedTuple):
    """When each instruction is issued, starts and ends, in cycles from the start of its block. -1 is never."""

    issued: Table
    start: Table
    end: Table
    seen: NDArray[np.int32]
    """By instruction and pipe: the last instruction of that pipe that is bound to be over."""
    block_cycles: list[int]


def run_pipes(program: Program, code: Table | None = None) -> Timing:
    """Time a program, or other code for its blocks."""
    code = program.code if code is None else code
    times = np.empty((len(code), 3), np.int64)
    seen = np.full((len(code), len(PIPES)), -1, np.int32)
    pipes.run(code, program.block_starts, 1 << MTE2 | 1 << MTE3 if program.is_native else 0, times, seen)
    lengths = np.ones(len(program.block_starts), np.int64)
    np.maximum.at(lengths, code[:, BLOCK], np.maximum(np.maximum(times[:, 0], times[:, 1]), times[:, 2]))
    return Timing(times[:, 0], times[:, 1], times[:, 2], seen, lengths.tolist())


@lru_cache(4096)
def _measures(layout: Layout) -> tuple[float, ...]:
    """Return the columns of `_Views` that follow from a layout."""
    item_bytes = layout.item_bytes
    strides = (*layout.strides[:-1], item_bytes) if layout.picks else layout.strides
    moved = prod(size for size, stride in zip(layout.shape, strides, strict=True) if stride or not size) * item_bytes
    burst = item_bytes
    for stride, size in sorted(zip(strides, layout.shape, strict=True)):
        if stride == burst:
            burst *= max(size, 1)
    on_bus = moved // burst * ceil(burst / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
    half = len(layout.shape) // 2
    rows, columns = (ceil(prod(axes) / CUBE_STEP) * CUBE_STEP for axes in (layout.shape[:half], layout.shape[half:]))
    in_vectors = prod(layout.shape) * max(item_bytes, 2)
    cube_rate = cost.macs_per_cycle(layout.dtype)
    return moved, on_bus, in_vectors, rows * columns / cube_rate, columns, EVERY_TYPE.index(layout.dtype)


class _Views:
    """Columns with an item for each operand of a program. All are 0 for one that is no view, or is not accessed."""

    def __init__(self, program: Program) -> None:
        code = program.code
        self.owner = program.owners()
        self.is_view = (program.operands[:, BUFFER] >= 0) & (code[self.owner, OP] >= LOAD)
        table = np.array([*map(_measures, program.layouts), (0,) * 6], np.float64)
        columns = table.T[:, np.where(self.is_view, program.operands[:, LAYOUT], -1)]
        self.moved: Reals = columns[0]
        """Its bytes, where an element that is broadcast counts once."""
        self.on_bus: Reals = columns[1]
        """The bytes that cross the bus, where each burst of neighbouring elements takes whole 32-byte blocks."""
        self.in_vectors: Reals = columns[2]
        self.cube_cycles_per_column: Reals = columns[3]
        self.cube_columns: Reals = columns[4]
        self.dtype = columns[5].astype(np.int64)
        spaces = np.array([*(SPACES.index(buffer.space) for buffer in program.buffers), 0])
        self.space = spaces[np.where(self.is_view, program.operands[:, BUFFER], -1)]


def _add_up(keys: Table, amounts: Reals) -> dict[int, Any]:
    return {key: int(total) for key, total in enumerate(np.bincount(keys, amounts).tolist()) if total}


class _Work:
    """The instructions of a program that access something, by the kind of their pipe, and what each has to do."""

    def __init__(self, program: Program) -> None:
        code = program.code
        self.views = views = _Views(program)
        pipe = code[:, PIPE]
        accesses = np.zeros(len(code), bool)
        accesses[views.owner[views.is_view]] = True
        self.on_scalar, self.on_vector, self.on_cube = (
            np.flatnonzero(accesses & (pipe == unit)) for unit in (SCALAR, VECTOR, CUBE)
        )
        computes = (pipe == SCALAR) | (pipe == VECTOR) | (pipe == CUBE)
        self.copies = np.flatnonzero(accesses & ~computes)
        self.copy_target = code[self.copies, FIRST]
        # A copy that only fills has a number for its source, and then its target stands for both sides.
        source = self.copy_target + (code[self.copies, COUNT] > 1)
        self.copy_source = np.where(views.is_view[source], source, self.copy_target)
        self.computed = np.flatnonzero(views.is_view & computes[views.owner])
        """The operands of the scalar, vector and cube units."""

        widest = np.zeros(len(code))
        np.maximum.at(widest, views.owner, views.in_vectors)
        repeats = np.ceil(widest[self.on_vector] / cost.VECTOR_BYTES_PER_CYCLE)
        self.vector_steps = repeats * _STEPS_BY_OP[code[self.on_vector, OP]]
        self.left = np.minimum(code[self.on_cube, FIRST] + 1, len(views.owner) - 2)
        self.cube_steps = np.ceil(views.cube_cycles_per_column[self.left] * views.cube_columns[self.left + 1])


def _count(program: Program, work: _Work) -> Counts:
    """Count the bytes that the program moves and the steps that it computes. The cycles are added later."""
    counts = Counts(program.on_cube, len(program.block_starts) // program.lanes)
    code = program.code
    views = work.views
    from_space = views.space[work.copy_source]
    sizes = views.moved[np.where(from_space == _GM, work.copy_source, work.copy_target)]
    copied = from_space * len(_PLACES) + views.space[work.copy_target]
    owner = views.owner[work.computed]
    unit = len(SPACES) + code[owner, PIPE]
    space = views.space[work.computed]
    is_target = work.computed - code[owner, FIRST] < code[owner, TARGETS]
    computed = np.where(is_target, unit * len(_PLACES) + space, space * len(_PLACES) + unit)
    for path, size in _add_up(np.append(copied, computed), np.append(sizes, views.moved[work.computed])).items():
        source, target = divmod(path, len(_PLACES))
        counts.moved[_PLACES[source], _PLACES[target]] += size
    for typed_by, steps, on_cube in (
        (code[work.on_vector, FIRST], work.vector_steps, False),
        (work.left, work.cube_steps, True),
    ):
        for dtype, total in _add_up(views.dtype[typed_by], steps).items():
            counts.executed[step_class(EVERY_TYPE[dtype], on_cube)] += total
    return counts


def _set_costs(chip: Chip, program: Program, work: _Work, cycles_per_byte: float) -> None:
    code = program.code
    views = work.views
    memory_latency = chip.memory.latency_ns * chip.cores.clock_mhz // 1000
    cycles = np.zeros(len(code))
    latency = np.where(code[:, OP] == MEET, max(memory_latency, 1), 0)

    goes_out = (views.space[code[work.on_scalar, FIRST]] == _GM) & (code[work.on_scalar, MODE] & CACHED == 0)
    cycles[work.on_scalar] = np.where(goes_out, memory_latency, _SCALAR_ACCESS_CYCLES)
    cycles[work.on_vector] = work.vector_steps
    cycles[work.on_cube] = work.cube_steps
    latency[work.on_vector] = latency[work.on_cube] = _RESULT_CYCLES

    target = work.copy_target
    outer = np.where(views.space[target] == _GM, target, work.copy_source)
    is_global = views.space[outer] == _GM
    on_chip = views.moved[target] / _RATE_BY_SPACE[views.space[target]]
    cycles[work.copies] = _SETUP_CYCLES + np.ceil(np.where(is_global, views.on_bus[outer] * cycles_per_byte, on_chip))
    latency[work.copies] = np.where(is_global, memory_latency, _RESULT_CYCLES)
    code[:, CYCLES] = np.where(code[:, OP] == SCALAR_CODE, code[:, CYCLES], np.minimum(cycles, _LONGEST_CYCLES))
    code[:, LATENCY] = np.minimum(latency, _LONGEST_CYCLES)


def price(chip: Chip, op_type: str, program: Program, whole_blocks: int = 0) -> tuple[Cost, Timing]:
    """Give each instruction its cycles on this chip, and return the cost and the timing of the whole.

    The cores share the memory equally. L2 serves the first pass over the operands as it does for the
    operator's family, and later passes as far as the operands fit in it. `whole_blocks` is the kernel's number of
    blocks, if the program has only some of them.
    """
    work = _Work(program)
    counts = _count(program, work)
    family = chip.families[kind_of(op_type).family]
    resource, cores = cost.resource_for(chip, program.on_cube)
    units = min(cores, whole_blocks or counts.blocks)
    program.cores = units * program.lanes
    cycles_per_ns = chip.cores.clock_mhz / 1000

    share = program.stretch if whole_blocks else 1
    loaded = int(share * sum(size for (source, _), size in counts.moved.items() if source == "gm"))
    stored = int(share * sum(size for (_, target), size in counts.moved.items() if target == "gm"))
    moved = max(loaded + stored, 1)
    operand_bytes = sum(buffer.size_bytes for buffer in program.buffers[: program.inputs + program.outputs])
    first_pass = max(min(operand_bytes, moved), 1)
    first_pass_hits = first_pass * cost.l2_hit(chip, family, first_pass)
    later_hits = (moved - first_pass) * min(chip.memory.l2_bytes / first_pass, 1)
    hit_rate = (first_pass_hits + later_hits) / moved

    # Nanoseconds a byte: as expected, if the first pass misses L2, and if everything hits.
    pace = cost.ns_per_byte(chip, family, units, hit_rate)
    cold_pace = cost.ns_per_byte(chip, family, units, hit_rate - first_pass_hits / moved)
    best_pace = cost.ns_per_byte(chip, family, units, 1)
    both_ways = moved / max(loaded, stored, 1)  # Loads and stores run on two pipes, but over one bus.
    _set_costs(chip, program, work, (best_pace + (pace - best_pace) * both_ways) * units * cycles_per_ns)

    counts.busy["scalar"] += _ISSUE_CYCLES * len(program.code)
    for pipe, busy in _add_up(program.code[:, PIPE], program.code[:, CYCLES]).items():
        counts.busy[_COUNTER_NAMES[pipe]] += busy
    timing = run_pipes(program)
    block_cycles = timing.block_cycles
    counts.cycles = sum(block_cycles)
    slowest_core = max(sum(block_cycles[core :: program.cores]) for core in range(program.cores))
    slowest_core = max(slowest_core, int(counts.cycles * program.stretch / program.cores))
    dispatch_ns = family.fixed_ns * cost.DISPATCH_SHARE + family.block_ns * (units - 1)
    duration_ns = ceil(dispatch_ns + slowest_core / cycles_per_ns)
    traffic = cost.traffic_of(loaded, stored, hit_rate, (cold_pace - pace) * loaded)
    traffic = traffic._replace(cold_bytes=min(traffic.cold_bytes, int(first_pass_hits)))
    # Counters would describe only the listed part of a kernel that was cut short.
    counters = metrics(chip, counts, traffic, duration_ns) if program.stretch == 1 else {}
    return Cost(resource, units, duration_ns, counters, traffic), timing
