"""The inside of a task: its instructions, where their cycles went, and its buffers after any one of them."""

from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from npudbg.analysis import values
from npudbg.analysis.values import Values
from npudbg.analysis.work import work_of
from npudbg.errors import NpudbgError
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Spec, contiguous
from npudbg.kernels.tile import builtin, timing
from npudbg.kernels.tile.interpreter import Run, TiledKernel
from npudbg.kernels.tile.program import PIPES, Instruction, Register, Source, View
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame, Task
from npudbg.trace.run_options import options_of


def _expanded(trace: Trace, task: Task) -> tuple[TiledKernel, int]:
    """Return the tiled form of a built-in kernel that was simulated as a whole, and how long that form takes."""
    plan = trace.plan_of(task)
    chip = options_of(trace).chip
    name = builtin.tiled_name(plan.op_type or "") if plan.resource != "aicpu" else None
    if name is None or plan.op_type is None:
        raise NpudbgError(
            f"Task {task.id} ({plan.title}) has no instructions to step. `into` opens your own tile kernels, "
            f"and {', '.join(builtin.LIMITS)} on the AI cores."
        )
    program = builtin.program_for(chip, plan.op_type, work_of(trace, task.launch_id).recipe.problem)
    if program is None:
        raise NpudbgError(
            f"This {name} has no tiled form: {builtin.LIMITS[name]}, within a million instructions. Try another task."
        )
    return TiledKernel(program), timing.price(chip, plan.op_type, program).duration_ns


class OpenKernel:
    """A task that is opened for stepping through its instructions. A `number` is a place in their list."""

    def __init__(self, trace: Trace, task: Task) -> None:
        trace.require_recorded("Stepping inside a kernel")
        self.task = task
        self.title = trace.plan_of(task).title
        tiled = work_of(trace, task.launch_id).recipe.tiled
        self.expanded_ns: int | None
        """How long the tiled form takes, if the task was simulated as a whole."""
        self.kernel, self.expanded_ns = (tiled, None) if tiled else _expanded(trace, task)
        self.program = self.kernel.program
        self.timing = self.kernel.timing
        self._operands: tuple[list[Array | None], list[Array]] | str | None = None
        self.fault = self._fault(trace)
        """The number of the instruction that failed, if one did."""

    def _fault(self, trace: Trace) -> int | None:
        error = trace.error_of(self.task)
        details = trace.parse(error.details) if error else {}
        # A task that failed as a whole on a bad index names no instruction, so its tiled form is run to find one.
        if "valid" in details and self.expanded_ns and (run := self._new_run(trace)):
            try:
                run.finish()
            except KernelFault as fault:
                details = fault.details
        number = details.get("instruction")
        return number if type(number) is int and 0 <= number < len(self.program.instructions) else None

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

    def _new_run(self, trace: Trace) -> Run | None:
        self._operands = self._operands or self._load(trace)
        return None if isinstance(self._operands, str) else Run(self.kernel, *self._operands)

    def run_to(self, trace: Trace, number: int) -> Run | str:
        """Run an instruction's block up to that instruction's end, or to a fault. Return a reason if it cannot run."""
        run = self._new_run(trace)
        if run is None:
            return str(self._operands)
        with suppress(KernelFault):
            run.run_block(self.kernel.block_of(number), number)
        return run

    @property
    def last(self) -> int:
        """The last instruction that steps reach."""
        return len(self.program.instructions) - 1 if self.fault is None else self.fault

    def frame(self, number: int) -> Frame:
        return Frame(*self.program.sites[self.program.instructions[number].site])

    def stall(self, number: int) -> int:
        """Return the cycles for which a wait or a barrier holds its pipe."""
        is_wait = self.program.instructions[number].op in ("wait_flag", "barrier")
        return max(int(self.timing.end[number] - self.timing.start[number]), 0) if is_wait else 0

    @cached_property
    def line_cycles(self) -> dict[tuple[str, int], tuple[int, int]]:
        """Busy and stalled cycles by file and line, summed over the blocks."""
        busy = Counter[int]()
        stalled = Counter[int]()
        for number, instruction in enumerate(self.program.instructions):
            busy[instruction.site] += instruction.cycles
            stalled[instruction.site] += self.stall(number)
        return {(file, line): (busy[site], stalled[site]) for site, (file, line, _) in enumerate(self.program.sites)}

    def pipe_use(self, block: int) -> dict[int, tuple[int, Counter[str]]]:
        """Return, for each pipe that a block uses, its busy cycles and its stalls by what it waited for."""
        use: dict[int, tuple[int, Counter[str]]] = {}
        instructions = self.program.instructions
        for number in self.program.block(block):
            instruction = instructions[number]
            busy, stalls = use.get(instruction.pipe) or (0, Counter[str]())
            if cycles := self.stall(number):
                awaited = PIPES[instructions[instruction.partner].pipe] if instruction.partner >= 0 else "a barrier"
                stalls[awaited] += cycles
            use[instruction.pipe] = busy + instruction.cycles, stalls
        return dict(sorted(use.items()))

    def source_text(self, source: Source) -> str:
        """Return an instruction's operand as text, such as `r7`, `0.5` or `x+128[4,32]`."""
        if isinstance(source, Register):
            return f"r{source.instruction}"
        if not isinstance(source, View):
            return f"{source:g}"
        text = self.program.buffers[source.buffer].name
        if source.offset:
            text += f"+{source.offset}"
        if source.register is not None:
            text += f"+r{source.register}"
        return f"{text}{list(source.shape)}".replace(" ", "")

    def text(self, number: int) -> str:
        """Return an instruction as text, such as `add z[64] ← x[64], y[64]`."""
        instruction = self.program.instructions[number]
        words = [instruction.op]
        if instruction.target:
            words += [self.source_text(instruction.target), "←"]
        elif instruction.op == "get" or not instruction.op[:1].isalpha():  # Scalar instructions fill a register.
            words += [f"r{number}", "←"]
        if instruction.sources:
            words.append(", ".join(map(self.source_text, instruction.sources)))
        if instruction.note:
            words.append(f"({instruction.note})")
        return " ".join(words)


class Inside(NamedTuple):
    """A place in a kernel: just after an instruction has ended."""

    opened: OpenKernel
    number: int

    @property
    def instruction(self) -> Instruction:
        return self.opened.program.instructions[self.number]

    @property
    def block(self) -> int:
        return self.opened.kernel.block_of(self.number)

    def _on_chip_views(self) -> dict[str, View]:
        """Return the whole of each tensor that the block allocates and that fits on the chip, by name."""
        program = self.opened.program
        views = {}
        for number in program.block(self.block):
            instruction = program.instructions[number]
            if instruction.op != "alloc":
                continue
            for view in instruction.views:
                buffer = program.buffers[view.buffer]
                if buffer.address + buffer.size_bytes <= program.capacities.get(buffer.space, 0):
                    views[buffer.name] = View(view.buffer, 0, buffer.shape, contiguous(buffer.shape))
        return views

    def views(self) -> dict[str, View]:
        """Return what `print` can name: the instruction's operands, then the block's on-chip tensors."""
        instruction = self.instruction
        views = {"dst": instruction.target} if instruction.target else {}
        sources = [source for source in instruction.sources if isinstance(source, View)]
        views |= {f"src{slot}": source for slot, source in enumerate(sources)}
        return views | self._on_chip_views()

    def spec(self, view: View) -> Spec:
        return Spec(self.opened.program.buffers[view.buffer].dtype, view.shape)

    def values(self, trace: Trace, view: View) -> Values:
        run = self.opened.run_to(trace, self.number)
        if isinstance(run, str):
            nothing = np.broadcast_to(np.zeros((), NUMPY_TYPES[self.spec(view).dtype]), view.shape)
            return Values(nothing, np.broadcast_to(False, view.shape), run)
        offset = run.offset_of(view)
        buffer = self.opened.program.buffers[view.buffer]
        fits_on_chip = buffer.space == "gm" or buffer.size_bytes <= self.opened.program.capacities[buffer.space]
        elements = buffer.size_bytes // buffer.item_bytes
        if offset is None or not fits_on_chip or not 0 <= offset <= elements - view.reach:
            raise NpudbgError(
                f"That operand reaches outside {buffer.name}, so it has no values. Print the buffer itself."
            )
        return Values(np.array(run.array(view, offset)))

    def describe(self) -> dict[str, Any]:
        opened = self.opened
        frame = opened.frame(self.number)
        source_lines = opened.program.sources.get(frame.file, "").split("\n")
        start_cycle = int(opened.timing.start[self.number])
        end_cycle = int(opened.timing.end[self.number])
        return {
            "instruction": self.number,
            "text": opened.text(self.number),
            "op": self.instruction.op,
            "pipe": PIPES[self.instruction.pipe],
            "block": self.block,
            "core": self.block % opened.program.cores,
            "start_cycle": None if start_cycle < 0 else start_cycle,
            "end_cycle": None if end_cycle < 0 else end_cycle,
            "cycles": self.instruction.cycles,
            "stall_cycles": opened.stall(self.number),
            **frame._asdict(),
            "code": source_lines[frame.line - 1].strip() if 0 < frame.line <= len(source_lines) else None,
        }

    def buffers(self) -> list[dict[str, Any]]:
        """Describe the block's on-chip tensors."""
        buffers = [self.opened.program.buffers[view.buffer] for view in self._on_chip_views().values()]
        return [
            {
                "name": buffer.name,
                "space": buffer.space,
                "dtype": buffer.dtype,
                "shape": list(buffer.shape),
                "address": buffer.address,
                "size_bytes": buffer.size_bytes,
            }
            for buffer in buffers
        ]
