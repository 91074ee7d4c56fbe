"""The inside of a task: its instructions, where their cycles went, and its buffers after any one of them."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from npudbg.analysis import values
from npudbg.analysis.values import Values
from npudbg.analysis.work import work_of
from npudbg.errors import NpudbgError
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Spec
from npudbg.kernels.tile import builtin, faults, timing, wording
from npudbg.kernels.tile.interpreter import Run, TiledKernel
from npudbg.kernels.tile.models import Window, window_of
from npudbg.kernels.tile.models.given import Unmodelled
from npudbg.kernels.tile.program import (
    BUFFER,
    COUNT,
    CYCLES,
    FIRST,
    FREE,
    LOAD,
    MODE,
    OP,
    PARTNER,
    PIPE,
    PIPES,
    POP,
    PUSH,
    SITE,
    TAKE,
    WAIT_FLAG,
    WAITS,
    Instruction,
    Table,
    View,
    dense,
)
from npudbg.kernels.tile.timing import Timing
from npudbg.trace.queries import values as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame, Task
from npudbg.trace.run_options import options_of

_SMALL_ELEMENTS = 1 << 19
_MOST_WINDOWS = 16
_STATES = {TAKE: "filling", PUSH: "queued", POP: "in use", FREE: "free"}
_ASSIGNED = re.compile(r"(\w+)\s*=[^=]")


def _expanded(trace: Trace, task: Task, first_block: int) -> tuple[Window, Timing, int]:
    """Return blocks of the tiled form of a kernel that was simulated as a whole, and how long that form takes."""
    plan = trace.plan_of(task)
    chip = options_of(trace).chip
    recipe = work_of(trace, task.launch_id).recipe
    refusal = f"Task {task.id} ({plan.title}) has no instructions to step"
    if plan.kind != "kernel" or plan.op_type is None or plan.resource not in ("cube", "vector") or recipe.is_users:
        raise NpudbgError(f"{refusal}. `into` opens Ascend C and tile kernels, and heavy operators on the AI cores.")
    problem = recipe.problem
    is_small = sum(spec.elements for spec in (*problem.inputs[1:], *problem.outputs) if spec) <= _SMALL_ELEMENTS
    if is_small and (program := builtin.program_for(chip, plan.op_type, problem)):
        window = Window(program, 0, len(program.block_starts))
    else:
        call = recipe.foreign.call if recipe.foreign else None
        try:
            window = window_of(chip, plan.op_type, problem, call, queries.numbers_of(trace, task.id), first_block)
        except Unmodelled as error:
            raise NpudbgError(f"{refusal}: {error}. Try a product, a convolution, attention or a norm.") from None
    cost, times = timing.price(chip, plan.op_type, window.program, window.blocks)
    return window, times, cost.duration_ns


class OpenKernel:
    """A task that is opened for stepping through its instructions. A `number` is a place in their list.

    Of a large operator that is expanded on demand, only some blocks from `first_block` on are listed.
    """

    def __init__(self, trace: Trace, task: Task, first_block: int = 0) -> None:
        trace.require_recorded("Stepping inside a kernel")
        self.task = task
        self.title = trace.plan_of(task).title
        self.expanded_ns: int | None = None
        """How long the tiled form takes, if the task was simulated as a whole."""
        if kernel := work_of(trace, task.launch_id).recipe.tiled:
            window = Window(kernel.program, 0, len(kernel.program.block_starts))
        else:
            window, times, self.expanded_ns = _expanded(trace, task, first_block)
            kernel = TiledKernel(window.program, times)
        self.kernel = kernel
        self.program, self.first_block, self.blocks = window
        self.timing = kernel.timing
        files = {file for file, _, _ in self.program.sites} - set(self.program.sources)
        self.sources = {file: trace.source(file) or "" for file in files} | self.program.sources
        self._pipe_use: dict[int, dict[int, tuple[int, Counter[str]]]] = {}
        self._operands: tuple[list[Array | None], list[Array]] | str | None = None
        self.fault = self._fault(trace)
        """The number of the instruction that failed, if one did."""

    @property
    def listed_blocks(self) -> range:
        return range(self.first_block, self.first_block + len(self.program.block_starts))

    def _fault(self, trace: Trace) -> int | None:
        error = trace.error_of(self.task)
        details = trace.parse(error.details) if error else {}
        # A task that failed as a whole on a bad index names no instruction, so its tiled form is run to find one.
        if "valid" in details and self.expanded_ns and (run := self.new_run(trace)):
            try:
                run.finish()
            except KernelFault as fault:
                details = fault.details
        number = details.get("instruction")
        return number if type(number) is int and 0 <= number < len(self.program.code) else None

    def _load(self, trace: Trace) -> tuple[list[Array | None], list[Array]] | str:
        """Return the inputs and the outputs as they were before the task, or else why they are not known."""
        work = work_of(trace, self.task.launch_id)
        inputs: dict[int, Values] = {}
        for row in trace.launch(self.task.launch_id).operands:
            if not row.is_output:
                inputs[row.slot] = values.operand_values(trace, self.task, row)
        outputs = [values.read(trace, operand, self.task.moment_before) for operand in work.outputs]
        for given in inputs.values():
            if given.known is not None:
                return given.note or "not recorded"
        arrays = [inputs[slot].array if slot in inputs else None for slot in range(self.program.inputs)]
        return arrays, [output.array for output in outputs]

    def new_run(self, trace: Trace, outputs: list[Array] | None = None) -> Run | None:
        """Return a run on the task's operands, if those are known. `outputs` are what other blocks have left."""
        self._operands = self._operands or self._load(trace)
        if isinstance(self._operands, str):
            return None
        return Run(self.kernel, self._operands[0], outputs or self._operands[1])

    def run_to(self, trace: Trace, number: int, stops_before: bool = False, whole: bool = False) -> Run | str:
        """Run an instruction's block up to that instruction's end, or to a fault. Return a reason if it cannot run."""
        run = self.new_run(trace)
        if run is None:
            return str(self._operands)
        with suppress(KernelFault):
            run.run_through(number, self.program.is_built_in and not whole, stops_before)
        return run

    def windows(self, trace: Trace) -> Iterator["OpenKernel"]:
        """Yield this kernel, and then its other blocks if only some are listed."""
        yield self
        first = 0
        for _ in range(_MOST_WINDOWS):
            if first >= self.blocks or len(self.listed_blocks) == self.blocks:
                return
            window = OpenKernel(trace, self.task, first)
            window._operands = self._operands
            yield window
            first = window.listed_blocks.stop
        raise NpudbgError(f"It is not in the first {first:,} blocks of {self.blocks:,}. Go nearer to it with `block`.")

    @property
    def last(self) -> int:
        """The last instruction that steps reach."""
        return len(self.program.code) - 1 if self.fault is None or self.kernel.has_meetings else self.fault

    def frame(self, number: int) -> Frame:
        return Frame(*self.program.sites[self.program.code[number, SITE]])

    def code(self, number: int) -> str | None:
        """Return the source line of an instruction."""
        frame = self.frame(number)
        lines = self.sources.get(frame.file, "").split("\n")
        return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else None

    @cached_property
    def stalls(self) -> Table:
        """For each instruction, the cycles for which it holds its pipe while it waits."""
        is_wait = np.isin(self.program.code[:, OP], WAITS)
        return np.where(is_wait, np.maximum(self.timing.end - self.timing.start, 0), 0)

    @cached_property
    def line_cycles(self) -> dict[tuple[str, int], tuple[int, int]]:
        """Busy and stalled cycles by file and line, summed over the blocks."""
        program = self.program
        busy, stalled = (
            np.bincount(program.code[:, SITE], cycles, len(program.sites)).tolist()
            for cycles in (program.code[:, CYCLES], self.stalls)
        )
        found: dict[tuple[str, int], tuple[int, int]] = {}
        for site, (file, line, _) in enumerate(program.sites):
            before = found.get((file, line), (0, 0))
            found[file, line] = before[0] + int(busy[site]), before[1] + int(stalled[site])
        return found

    def awaited(self, number: int) -> str:
        """Return what a wait or a barrier waits for."""
        op, partner = self.program.code[number, [OP, PARTNER]].tolist()
        if op == WAIT_FLAG and partner >= 0:
            return PIPES[self.program.code[partner, PIPE]]
        return "other blocks" if self.program.instruction(number).op == "meet" else "a barrier"

    def pipe_use(self, block: int) -> dict[int, tuple[int, Counter[str]]]:
        """Return, for each pipe that a block uses, its busy cycles and its stalls by what it waited for."""
        if block not in self._pipe_use:
            numbers = self.program.block(block)
            code = self.program.code[numbers.start : numbers.stop]
            busy = np.bincount(code[:, PIPE], code[:, CYCLES])
            use = {pipe: (int(busy[pipe]), Counter[str]()) for pipe in np.unique(code[:, PIPE]).tolist()}
            for number in (np.flatnonzero(self.stalls[numbers.start : numbers.stop]) + numbers.start).tolist():
                use[self.program.code[number, PIPE]][1][self.awaited(number)] += int(self.stalls[number])
            self._pipe_use[block] = use
        return self._pipe_use[block]

    def block_title(self, block: int) -> str:
        return wording.block_title(self.program, block + self.first_block)

    def text(self, number: int) -> str:
        return wording.text(self.program, number)


class Inside(NamedTuple):
    """A place in a kernel: just after an instruction has ended."""

    opened: OpenKernel
    number: int

    @property
    def instruction(self) -> Instruction:
        return self.opened.program.instruction(self.number)

    @property
    def block(self) -> int:
        """The number of its block among those that are listed."""
        return self.opened.kernel.block_of(self.number)

    def _marks(self, stop: int) -> tuple[Table, Table]:
        """Return the block's instructions before `stop` that allocate a buffer or hand one over, and their buffers."""
        program = self.opened.program
        start = program.block(self.block).start
        code = program.code[start:stop]
        numbers = np.flatnonzero((code[:, OP] < LOAD) & (code[:, COUNT] > 0)) + start
        buffers = program.operands[program.code[numbers, FIRST], BUFFER]
        return numbers[buffers >= 0], buffers[buffers >= 0]

    def _latest_marks(self) -> dict[int, int]:
        """Return the latest such instruction for each buffer, up to the cursor."""
        numbers, buffers = self._marks(self.number + 1)
        return dict(zip(buffers.tolist(), numbers.tolist(), strict=True))

    def _whole(self, number: int) -> View:
        buffer = self.opened.program.buffers[number]
        return View(number, 0, dense(buffer.dtype, buffer.shape))

    def _on_chip_views(self) -> dict[str, View]:
        """Return the whole of each tensor that the block allocates and that fits on the chip, by name."""
        program = self.opened.program
        _, numbers = self._marks(program.block(self.block).stop)
        return {
            program.buffers[number].name: self._whole(number)
            for number in dict.fromkeys(numbers.tolist())
            if faults.reachable(program, number)[1] >= program.buffers[number].size_bytes
        }

    def variables(self) -> dict[str, View]:
        """Return the tensors that Ascend C's source has taken from its queues, and its global ones, by their names."""
        program = self.opened.program
        if not program.is_native:
            return {}
        found = {
            one.name: self._whole(at) for at, one in enumerate(program.buffers[: program.inputs + program.outputs])
        }
        numbers, buffers = self._marks(self.number + 1)
        takes = np.isin(program.code[numbers, MODE] & 15, (TAKE, POP))
        latest = dict(zip(program.code[numbers[takes], SITE].tolist(), np.flatnonzero(takes).tolist(), strict=True))
        for at in sorted(latest.values()):
            if assigned := _ASSIGNED.search(self.opened.code(numbers[at]) or ""):
                found[assigned[1]] = self._whole(int(buffers[at]))
        return found

    def views(self) -> dict[str, View]:
        """Return what `print` can name: the instruction's operands, then the block's on-chip tensors."""
        instruction = self.instruction
        views = {"dst": instruction.target} if instruction.target else {}
        sources = [source for source in instruction.sources if isinstance(source, View)]
        if self.opened.program.code[self.number, OP] < LOAD:
            sources = [self._whole(source.buffer) for source in sources]
        views |= {f"src{slot}": source for slot, source in enumerate(sources)}
        return views | self._on_chip_views()

    def spec(self, view: View) -> Spec:
        return Spec(view.layout.dtype, view.layout.shape)

    def values(self, trace: Trace, view: View, as_read: bool = False) -> Values:
        """Return a view's values once the instruction has ended, or with `as_read` as the instruction found them."""
        run = self.opened.run_to(trace, self.number, as_read)
        shape = view.layout.shape
        if isinstance(run, str):
            nothing = np.broadcast_to(np.zeros((), NUMPY_TYPES[view.layout.dtype]), shape)
            return Values(nothing, np.broadcast_to(False, shape), run)
        array = run.array(view, self.block)
        if array is None:
            name = self.opened.program.buffers[view.buffer].name
            raise NpudbgError(f"That operand reaches outside {name}, so it has no values. Print the buffer itself.")
        return Values(array)

    def describe(self) -> dict[str, Any]:
        opened = self.opened
        start_cycle = int(opened.timing.start[self.number])
        end_cycle = int(opened.timing.end[self.number])
        instruction = self.instruction
        block = self.block + opened.first_block
        return {
            "instruction": self.number,
            "text": opened.text(self.number),
            "op": instruction.op,
            "pipe": PIPES[instruction.pipe],
            "block": block,
            "core": block % opened.program.cores,
            "start_cycle": None if start_cycle < 0 else start_cycle,
            "end_cycle": None if end_cycle < 0 else end_cycle,
            "cycles": instruction.cycles,
            "stall_cycles": int(opened.stalls[self.number]),
            **opened.frame(self.number)._asdict(),
            "code": opened.code(self.number),
        }

    def buffers(self) -> list[dict[str, Any]]:
        """Describe the block's on-chip tensors. One of a queue has the state that the calls so far have left it in."""
        program = self.opened.program
        latest = self._latest_marks()
        described = []
        for view in self._on_chip_views().values():
            buffer = program.buffers[view.buffer]
            event = program.code[latest[view.buffer], MODE] & 15 if view.buffer in latest else FREE
            described.append(
                {
                    "name": buffer.name,
                    "space": buffer.space,
                    "dtype": buffer.dtype,
                    "shape": list(buffer.shape),
                    "address": buffer.address,
                    "size_bytes": buffer.size_bytes,
                    "queue": buffer.queue or None,
                    "state": _STATES.get(event, "free") if buffer.queue else None,
                }
            )
        return described
