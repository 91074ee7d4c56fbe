"""Commands that enter a kernel, move among its instructions and leave it."""

from collections.abc import Callable

from npudbg.analysis.kernel import Inside, OpenKernel
from npudbg.debugger import expressions
from npudbg.debugger.conditions import Breakpoint
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.kernels.tile.program import PIPES
from npudbg.text import counted, duration, size
from npudbg.trace.queries import names
from npudbg.trace.queries.task_conditions import matching
from npudbg.trace.rows import Frame


def require(debugger: Debugger) -> Inside:
    if debugger.cursor.inside is None:
        raise NpudbgError("The cursor is not inside a kernel. Enter one with `into`.")
    return debugger.cursor.inside


def _move_to(
    debugger: Debugger, inside: Inside, why: str = "", reason: str = "step", point: Breakpoint | None = None
) -> Reply:
    debugger.cursor.inside = inside
    opened = inside.opened
    facts = inside.describe()
    if inside.number == opened.fault and (error := debugger.trace.error_of(opened.task)):
        why = f"{error.code}: {error.message}."
        reason = "fault"
    data = {"task_id": opened.task.id, "reason": reason, "breakpoint": point.number if point else None, **facts}
    if debugger.interactive:
        return Reply(data, why)
    when = "never ends" if facts["end_cycle"] is None else f"cycles {facts['start_cycle']:,} to {facts['end_cycle']:,}"
    place = f"Instruction {inside.number}, block {inside.block}, {facts['pipe']} pipe, {when}: {facts['text']}"
    return Reply(data, f"{why}\n{place}\n{opened.frame(inside.number).site}  {facts['code'] or ''}".strip())


def _into(debugger: Debugger, rest: str) -> Reply:
    task = debugger.task()
    if task.status not in ("ok", "failed"):
        raise NpudbgError(f"Task {task.id} is {task.status}, so it has not run. Step to one that has.")
    why = ""
    if debugger.cursor.inside:
        opened, number = debugger.cursor.inside
    else:
        opened = OpenKernel(debugger.trace, task)
        number = opened.fault or 0
        if opened.expanded_ns:
            why = (
                f"Expanded on demand: in tiles it takes {duration(opened.expanded_ns)}, "
                f"where the run's fast model gave {duration(task.duration_ns or 0)}."
            )
    if rest:
        number = expressions.integer(rest, "instruction")
    if number > opened.last:
        raise NpudbgError(f"There is no instruction {number}. Those that ran go from 0 to {opened.last:,}.")
    return _move_to(debugger, Inside(opened, number), why)


def _finish(debugger: Debugger, _: str) -> Reply:
    task = require(debugger).opened.task
    debugger.cursor.inside = None
    text = "" if debugger.interactive else f"After task {task.id}."
    return Reply({"task_id": task.id, "reason": "finish", "breakpoint": None}, text)


def _block(debugger: Debugger, rest: str) -> Reply:
    opened = require(debugger).opened
    if not rest:
        raise Usage
    number = expressions.integer(rest, "block")
    last = opened.kernel.block_of(opened.last)
    if number > last or not opened.program.block(number):
        raise NpudbgError(f"Block {number} ran no instruction. Blocks go from 0 to {last}.")
    return _move_to(debugger, Inside(opened, opened.program.block(number).start))


def _search(opened: OpenKernel, after: int, forward: bool, fits: Callable[[int], bool]) -> int | None:
    numbers = range(after + 1, opened.last + 1) if forward else range(after - 1, -1, -1)
    return next(filter(fits, numbers), None)


def step(debugger: Debugger, forward: bool, same_pipe: bool, count: int) -> Reply:
    """Move by instructions, in the order of the source, block after block."""
    inside = require(debugger)
    opened, number = inside

    def fits(candidate: int) -> bool:
        return not same_pipe or opened.program.instructions[candidate].pipe == inside.instruction.pipe

    for _ in range(count):
        found = _search(opened, number, forward, fits)
        if found is None:
            why = f"No {'later' if forward else 'earlier'} instruction. `finish` leaves the kernel."
            return _move_to(debugger, Inside(opened, number), why, "end" if forward else "start")
        number = found
    return _move_to(debugger, Inside(opened, number))


def run_to_breakpoint(debugger: Debugger, forward: bool) -> Reply | None:
    """Move to the next line breakpoint within the kernel of the task at the cursor. Return None if there is none."""
    trace = debugger.trace
    task = debugger.task()
    points = [one for one in debugger.cursor.breakpoints if one.site and matching(trace, one.if_condition, [task.id])]

    def breakpoint_at(frame: Frame) -> Breakpoint | None:
        return next((point for point in points if point.is_at(frame)), None)

    if debugger.cursor.inside:
        opened, start = debugger.cursor.inside
    elif any(map(breakpoint_at, names.kernel_lines(trace, trace.plan_of(task).id))):
        opened = OpenKernel(trace, task)
        start = -1 if forward else opened.last + 1
    else:
        return None
    by_site = [breakpoint_at(Frame(*site)) for site in opened.program.sites]
    instructions = opened.program.instructions

    def stops(number: int) -> bool:
        site = instructions[number].site  # A line with several instructions in a row stops at the first.
        is_first = number in opened.program.block_starts or instructions[number - 1].site != site
        return (by_site[site] is not None and is_first) or number == opened.fault

    found = _search(opened, start, forward, stops)
    if found is None:
        return None
    point = by_site[instructions[found].site]
    return _move_to(debugger, Inside(opened, found), point.title if point else "", "breakpoint", point)


def _buffers(inside: Inside) -> Reply:
    buffers = inside.buffers()
    lines = []
    for buffer in buffers:
        place = f"{size(buffer['size_bytes'])} at {buffer['address']:#x} in {buffer['space']}"
        lines.append(f"{buffer['name']}: {buffer['dtype']}{buffer['shape']}, {place}")
    return Reply({"buffers": buffers}, "\n".join(lines) or "This block has no on-chip tensor.")


def _lines(inside: Inside) -> Reply:
    rows = []
    lines = []
    for (file, line), (busy, stalled) in sorted(inside.opened.line_cycles.items()):
        if busy or stalled:
            rows.append({"file": file, "line": line, "cycles": busy, "stall_cycles": stalled})
            lines.append(f"{Frame(file, line, '').site}: {busy:,} cycles, {stalled:,} stalled")
    return Reply({"lines": rows}, "\n".join(lines))


def _pipes(inside: Inside) -> Reply:
    total = inside.opened.timing.block_cycles[inside.block]
    rows = []
    lines = [f"Block {inside.block} takes {counted(total, 'cycle')}."]
    for pipe, (busy, stalls) in inside.opened.pipe_use(inside.block).items():
        rows.append({"pipe": PIPES[pipe], "cycles": busy, "stall_cycles": dict(stalls)})
        waits = "".join(f", waits {cycles:,} for {awaited}" for awaited, cycles in stalls.items())
        lines.append(f"{PIPES[pipe]}: busy for {busy:,}{waits}")
    return Reply({"block": inside.block, "cycles": total, "pipes": rows}, "\n".join(lines))


TOPICS = {"pipes": _pipes, "buffers": _buffers, "lines": _lines}
"""What `info` lists inside a kernel."""
COMMANDS = {
    "into": Command(
        _into,
        "into [INSTRUCTION]",
        "Step inside the task's kernel. Steps then go by instruction, and `next` by pipe.",
    ),
    "finish": Command(_finish, "finish", "Leave the kernel."),
    "block": Command(_block, "block NUMBER", "Inside a kernel, go to the first instruction of that block."),
}
