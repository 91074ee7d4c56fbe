"""Commands that enter a kernel, move among its instructions and leave it."""

from collections.abc import Callable

from npudbg.analysis.kernel import Inside, OpenKernel
from npudbg.debugger import conditions, expressions
from npudbg.debugger.conditions import Breakpoint
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.kernels.tile.program import PIPES
from npudbg.text import counted, duration, size
from npudbg.trace.rows import Frame


def require(debugger: Debugger) -> Inside:
    if debugger.cursor.inside is None:
        raise NpudbgError("The cursor is not inside a kernel. Enter one with `into`.")
    return debugger.cursor.inside


def _arrived(
    debugger: Debugger, inside: Inside, why: str = "", reason: str = "step", point: Breakpoint | None = None
) -> Reply:
    debugger.cursor.inside, facts = inside, inside.describe()
    if inside.number == inside.opened.fault and (error := debugger.trace.error_of(inside.opened.task)):
        why, reason = f"{error.code}: {error.message}.", "fault"
    data = {"task_id": inside.opened.task.id, "reason": reason, "breakpoint": point and point.number, **facts}
    if debugger.interactive:
        return Reply(data, why)
    when = "never ends" if facts["end_cycle"] is None else f"cycles {facts['start_cycle']:,} to {facts['end_cycle']:,}"
    place = f"Instruction {inside.number}, block {inside.block}, {facts['pipe']} pipe, {when}: {facts['text']}"
    return Reply(data, f"{why}\n{place}\n{inside.opened.frame(inside.number).site}  {facts['code'] or ''}".strip())


def _into(debugger: Debugger, rest: str) -> Reply:
    task, inside = debugger.task(), debugger.cursor.inside
    if task.status not in ("ok", "failed"):
        raise NpudbgError(f"Task {task.id} is {task.status}, so it has not run. Step to one that has.")
    opened = inside.opened if inside else OpenKernel(debugger.trace, task)
    number = expressions.integer(rest, "instruction") if rest else inside.number if inside else opened.fault or 0
    if number > opened.last:
        raise NpudbgError(f"There is no instruction {number}. Those that ran go from 0 to {opened.last:,}.")
    why = ""
    if opened.expanded_ns and not inside:
        why = (
            f"Expanded on demand: in tiles it takes {duration(opened.expanded_ns)}, "
            f"where the run's fast model gave {duration(task.duration_ns or 0)}."
        )
    return _arrived(debugger, Inside(opened, number), why)


def _finish(debugger: Debugger, _: str) -> Reply:
    task = require(debugger).opened.task
    debugger.cursor.inside = None
    return Reply(
        {"task_id": task.id, "reason": "finish", "breakpoint": None},
        f"After task {task.id}." * (not debugger.interactive),
    )


def _block(debugger: Debugger, rest: str) -> Reply:
    opened = require(debugger).opened
    if not rest:
        raise Usage
    number, last = expressions.integer(rest, "block"), opened.kernel.block_of(opened.last)
    if number > last or not opened.program.block(number):
        raise NpudbgError(f"Block {number} ran no instruction. Blocks go from 0 to {last}.")
    return _arrived(debugger, Inside(opened, opened.program.block(number).start))


def _search(opened: OpenKernel, after: int, forward: bool, fits: Callable[[int], bool]) -> int | None:
    return next(filter(fits, range(after + 1, opened.last + 1) if forward else range(after - 1, -1, -1)), None)


def step(debugger: Debugger, forward: bool, same_pipe: bool, count: int) -> Reply:
    """In the order of the source, block after block."""
    opened, number = inside = require(debugger)
    instructions = opened.program.instructions
    for _ in range(count):
        found = _search(
            opened, number, forward, lambda n: not same_pipe or instructions[n].pipe == inside.instruction.pipe
        )
        if found is None:
            why = f"No {'later' if forward else 'earlier'} instruction. `finish` leaves the kernel."
            return _arrived(debugger, Inside(opened, number), why, "end" if forward else "start")
        number = found
    return _arrived(debugger, Inside(opened, number))


def run_to_breakpoint(debugger: Debugger, forward: bool) -> Reply | None:
    """Within the task at the cursor: from the instruction at the cursor, or else from its first or last."""
    trace, task, inside = debugger.trace, debugger.task(), debugger.cursor.inside
    points = [
        p for p in debugger.cursor.breakpoints if p.site and conditions.matching(trace, p.if_condition, [task.id])
    ]
    sql = "SELECT file, line, '' FROM _program_line WHERE plan_id = ?"
    if inside is None and not any(p.is_at(f) for f in trace.all(Frame, sql, trace.plan_of(task).id) for p in points):
        return None
    opened = inside.opened if inside else OpenKernel(trace, task)
    at_site = [next((p for p in points if p.is_at(Frame(*site))), None) for site in opened.program.sites]
    instructions = opened.program.instructions

    def stops(number: int) -> bool:
        site = instructions[number].site  # A line with several instructions in a row stops at the first.
        is_first = number in opened.program.block_starts or instructions[number - 1].site != site
        return (at_site[site] is not None and is_first) or number == opened.fault

    found = _search(opened, inside.number if inside else -1 if forward else opened.last + 1, forward, stops)
    if found is None:
        return None
    point = at_site[instructions[found].site]
    return _arrived(
        debugger,
        Inside(opened, found),
        f"Breakpoint {point.number}: {point.text}." if point else "",
        "breakpoint",
        point,
    )


def info(debugger: Debugger, topic: str) -> Reply:
    inside = require(debugger)
    opened = inside.opened
    if topic == "buffers":
        buffers = inside.buffers()
        lines = [
            f"{b['name']}: {b['dtype']}{b['shape']}, {size(b['size_bytes'])} at {b['address']:#x} in {b['space']}"
            for b in buffers
        ]
        return Reply({"buffers": buffers}, "\n".join(lines) or "This block has no on-chip tensor.")
    if topic == "lines":
        rows = [(Frame(*site, ""), *cycles) for site, cycles in sorted(opened.line_cycles.items()) if any(cycles)]
        found = [
            {"file": at.file, "line": at.line, "cycles": busy, "stall_cycles": stalled} for at, busy, stalled in rows
        ]
        return Reply(
            {"lines": found},
            "\n".join(f"{at.site}: {busy:,} cycles, {stalled:,} stalled" for at, busy, stalled in rows),
        )
    use, total = opened.pipe_use(inside.block), opened.timing.block_cycles[inside.block]
    lines = [f"Block {inside.block} takes {counted(total, 'cycle')}."]
    for pipe, (busy, stalls) in use.items():
        lines.append(
            f"{PIPES[pipe]}: busy for {busy:,}" + "".join(f", waits {n:,} for {what}" for what, n in stalls.items())
        )
    pipes = [
        {"pipe": PIPES[pipe], "cycles": busy, "stall_cycles": dict(stalls)} for pipe, (busy, stalls) in use.items()
    ]
    return Reply({"block": inside.block, "cycles": total, "pipes": pipes}, "\n".join(lines))


TOPICS = ("pipes", "buffers", "lines")
COMMANDS = {
    "into": Command(
        _into,
        "into [INSTRUCTION]",
        "Step inside the task's kernel. Steps then go by instruction, and `next` by pipe.",
    ),
    "finish": Command(_finish, "finish", "Leave the kernel."),
    "block": Command(_block, "block NUMBER", "Inside a kernel, go to the first instruction of that block."),
}
