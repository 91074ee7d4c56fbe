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
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Spec
from npudbg.kernels.tile import builtin, timing
from npudbg.kernels.tile.interpreter import Run, TiledKernel
from npudbg.kernels.tile.program import PIPES, Instruction, Register, Source, View
from npudbg.kernels.tile.tracer import contiguous
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame, Task
from npudbg.trace.run_options import options_of


def _expanded(trace: Trace, task: Task) -> tuple[TiledKernel, int]:
    """A built-in that ran fast, in its tiled form, and how long that would take."""
    plan, chip = trace.plan_of(task), options_of(trace).chip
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
    def __init__(self, trace: Trace, task: Task) -> None:
        trace.require_recorded("Stepping inside a kernel")
        self.task, self.title = task, trace.plan_of(task).title
        tiled = work_of(trace, task.launch_id).recipe.tiled
        self.expanded_ns: int | None
        """For a task that ran fast: how long its tiled form takes."""
        self.kernel, self.expanded_ns = (tiled, None) if tiled else _expanded(trace, task)
        self.program, self.timing = self.kernel.program, self.kernel.timing
        self._operands: tuple[list[Array | None], list[Array]] | str | None = None
        self.fault = self._fault(trace)

    def _fault(self, trace: Trace) -> int | None:
        error = trace.error_of(self.task)
        details = trace.parse(error.details) if error else {}
        if "valid" in details and self.expanded_ns and (run := self._new_run(trace)):
            try:
                run.finish()
            except KernelFault as fault:
                details = fault.details
        number = details.get("instruction")
        return number if type(number) is int and 0 <= number < len(self.program.instructions) else None

    def _load(self, trace: Trace) -> tuple[list[Array | None], list[Array]] | str:
        """The inputs and the outputs before the task, or why they are not known."""
        work, inputs = work_of(trace, self.task.launch_id), dict[int, Values]()
        for row in trace.launch(self.task.launch_id).operands:
            if not row.is_output:
                inputs[row.slot] = values.operand_values(trace, self.task, row)
        outputs = [values.read(trace, operand, self.task.moment_before) for operand in work.outputs]
        for one in inputs.values():
            if one.known is not None:
                return one.note or "not recorded"
        arrays = [inputs[slot].array if slot in inputs else None for slot in range(self.program.inputs)]
        return arrays, [output.array for output in outputs]

    def _new_run(self, trace: Trace) -> Run | None:
        self._operands = self._operands or self._load(trace)
        return None if isinstance(self._operands, str) else Run(self.kernel, *self._operands)

    def run_to(self, trace: Trace, number: int) -> Run | str:
        """Its block, up to the end of that instruction or to a fault. Or else why the values are not known."""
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
        """The cycles for which a wait or a barrier holds its pipe."""
        is_wait = self.program.instructions[number].op in ("wait_flag", "barrier")
        return max(int(self.timing.end[number] - self.timing.start[number]), 0) if is_wait else 0

    @cached_property
    def line_cycles(self) -> dict[tuple[str, int], tuple[int, int]]:
        """Busy and stalled cycles by file and line, summed over the blocks."""
        busy, stalled = Counter[int](), Counter[int]()
        for number, one in enumerate(self.program.instructions):
            busy[one.site] += one.cycles
            stalled[one.site] += self.stall(number)
        return {site[:2]: (busy[at], stalled[at]) for at, site in enumerate(self.program.sites)}

    def pipe_use(self, block: int) -> dict[int, tuple[int, Counter[str]]]:
        """For each pipe that the block uses: its busy cycles, and its stalls by the pipe that it waited for."""
        found: dict[int, tuple[int, Counter[str]]] = {}
        instructions = self.program.instructions
        for number in self.program.block(block):
            one = instructions[number]
            busy, stalls = found.get(one.pipe) or (0, Counter[str]())
            if cycles := self.stall(number):
                stalls[PIPES[instructions[one.partner].pipe] if one.partner >= 0 else "a barrier"] += cycles
            found[one.pipe] = busy + one.cycles, stalls
        return dict(sorted(found.items()))

    def source_text(self, source: Source) -> str:
        if not isinstance(source, View):
            return f"r{source.instruction}" if isinstance(source, Register) else f"{source:g}"
        buffer = self.program.buffers[source.buffer]
        moved = f"+{source.offset}" * bool(source.offset) + f"+r{source.register}" * (source.register is not None)
        return f"{buffer.name}{moved}{list(source.shape)}".replace(" ", "")

    def text(self, number: int) -> str:
        one = self.program.instructions[number]
        target = (
            self.source_text(one.target) if one.target else f"r{number}" * (one.op == "get" or not one.op[:1].isalpha())
        )
        sources = ", ".join(map(self.source_text, one.sources))
        return " ".join(filter(None, (one.op, target, "←" * bool(target), sources, one.note and f"({one.note})")))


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

    def views(self) -> dict[str, View]:
        """What `print` can name: the instruction's operands, then the block's on-chip tensors."""
        program, one = self.opened.program, self.instruction
        sources = [source for source in one.sources if isinstance(source, View)]
        found = ({"dst": one.target} if one.target else {}) | {f"src{n}": view for n, view in enumerate(sources)}
        for other in map(program.instructions.__getitem__, program.block(self.block)):
            for view in other.views if other.op == "alloc" else ():
                buffer = program.buffers[view.buffer]
                if buffer.address + buffer.size_bytes <= program.capacities.get(buffer.space, 0):
                    found[buffer.name] = View(view.buffer, 0, buffer.shape, contiguous(buffer.shape))
        return found

    def spec(self, view: View) -> Spec:
        return Spec(self.opened.program.buffers[view.buffer].dtype, view.shape)

    def values(self, trace: Trace, view: View) -> Values:
        run = self.opened.run_to(trace, self.number)
        if isinstance(run, str):
            nothing = np.broadcast_to(np.zeros((), NUMPY_TYPES[self.spec(view).dtype]), view.shape)
            return Values(nothing, np.broadcast_to(False, view.shape), run)
        offset, buffer = run.offset_of(view), self.opened.program.buffers[view.buffer]
        is_real = buffer.space == "gm" or buffer.size_bytes <= self.opened.program.capacities[buffer.space]
        if offset is None or offset < 0 or (offset + view.reach) * buffer.item_bytes > buffer.size_bytes or not is_real:
            raise NpudbgError(
                f"That operand reaches outside {buffer.name}, so it has no values. Print the buffer itself."
            )
        return Values(np.array(run.array(view, offset)))

    def describe(self) -> dict[str, Any]:
        opened, number, one = self.opened, self.number, self.instruction
        frame, (start, end) = opened.frame(number), (int(at[number]) for at in (opened.timing.start, opened.timing.end))
        lines = opened.program.sources.get(frame.file, "").split("\n")
        return {
            "instruction": number, "text": opened.text(number), "op": one.op, "pipe": PIPES[one.pipe],
            "block": self.block, "core": self.block % opened.program.cores,
            "start_cycle": None if start < 0 else start, "end_cycle": None if end < 0 else end, "cycles": one.cycles,
            "stall_cycles": opened.stall(number), **frame._asdict(),
            "code": lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else None,
        }  # fmt: skip

    def buffers(self) -> list[dict[str, Any]]:
        found = [
            self.opened.program.buffers[view.buffer] for name, view in self.views().items() if not _is_operand(name)
        ]
        return [
            {
                "name": b.name,
                "space": b.space,
                "dtype": b.dtype,
                "shape": list(b.shape),
                "address": b.address,
                "size_bytes": b.size_bytes,
            }
            for b in found
        ]


def _is_operand(name: str) -> bool:
    return name == "dst" or (name.startswith("src") and name[3:].isdecimal())
