"""Commands that enter a kernel, move among its instructions and leave it."""

import numpy as np

from npudbg.analysis import kernel_advice
from npudbg.analysis.kernel import Inside, OpenKernel
from npudbg.debugger import expressions
from npudbg.debugger.conditions import Breakpoint
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import Array
from npudbg.kernels.tile.program import BLOCK, PIPE, PIPES, SITE, View
from npudbg.text import counted, duration, sentence, size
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
    data["is_model"] = opened.program.is_built_in
    if debugger.interactive:
        return Reply(data, why)
    when = "never ends" if facts["end_cycle"] is None else f"cycles {facts['start_cycle']:,} to {facts['end_cycle']:,}"
    place = (
        f"Instruction {inside.number}, {opened.block_title(inside.block)}, "
        f"{facts['pipe']} pipe, {when}: {facts['text']}"
    )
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
                "This is npudbg's model of the kernel, not the vendor's code. In these tiles it takes "
                f"{duration(opened.expanded_ns)}, where the run's fast model gave {duration(task.duration_ns or 0)}."
            )
        if len(opened.listed_blocks) < opened.blocks:
            why += (
                f" Of its {opened.blocks:,} blocks the first "
                f"{len(opened.listed_blocks):,} are listed, and `block` lists others."
            )
        if opened.program.gap:
            why += f" The kernel {opened.program.gap}."
    if rest:
        number = expressions.integer(rest, "instruction")
    if number > opened.last:
        raise NpudbgError(f"There is no instruction {number}. Those that ran go from 0 to {opened.last:,}.")
    return _move_to(debugger, Inside(opened, number), why.strip())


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
    last = opened.blocks - 1 if opened.fault is None else opened.first_block + opened.kernel.block_of(opened.last)
    if number <= last and number not in opened.listed_blocks:
        opened = OpenKernel(debugger.trace, opened.task, number)
    if number > last or not opened.program.block(number - opened.first_block):
        raise NpudbgError(f"Block {number} ran no instruction. Blocks go from 0 to {last}.")
    return _move_to(debugger, Inside(opened, opened.program.block(number - opened.first_block).start))


def _search(opened: OpenKernel, start: int, forward: bool, fits: Array) -> list[int]:
    """Return the instructions that fit, from the nearest to `start` on."""
    numbers = np.flatnonzero(fits[: opened.last + 1])
    found: list[int] = (numbers[numbers > start] if forward else numbers[numbers < start][::-1]).tolist()
    return found


def step(debugger: Debugger, forward: bool, same_pipe: bool, count: int) -> Reply:
    """Move by instructions, in the order of the source, block after block."""
    inside = require(debugger)
    opened, number = inside

    pipes = opened.program.code[:, PIPE]
    found = _search(opened, number, forward, (pipes == pipes[number]) | (not same_pipe))[:count]
    reached = Inside(opened, found[-1] if found else number)
    if len(found) < count:
        why = f"No {'later' if forward else 'earlier'} instruction. `finish` leaves the kernel."
        return _move_to(debugger, reached, why, "end" if forward else "start")
    return _move_to(debugger, reached)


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
    code = opened.program.code
    lines = np.array([hash(site[:2]) for site in opened.program.sites])[code[:, SITE]]
    stops = np.array([point is not None for point in by_site])[code[:, SITE]]
    # A line with several instructions in a row stops at the first, unless that is a loop around one call.
    is_repeat = (code[1:, SITE] == code[:-1, SITE]) & opened.program.is_native & (code[1:, PIPE] != 0)
    stops[1:] &= (lines[1:] != lines[:-1]) | (code[1:, BLOCK] != code[:-1, BLOCK]) | is_repeat
    if opened.fault is not None:
        stops[opened.fault] = True
    for found in _search(opened, start, forward, stops)[:1]:
        point = by_site[code[found, SITE]]
        return _move_to(debugger, Inside(opened, found), point.title if point else "", "breakpoint", point)
    return None


def _source_element(inside: Inside, element: int) -> tuple[View, int] | None:
    """Return where a copy took an element of its target from."""
    instruction = inside.instruction
    source = instruction.sources[0] if instruction.op in ("copy", "fixpipe") and instruction.sources else None
    return (source, element) if isinstance(source, View) else None


def follow(
    debugger: Debugger, opened: OpenKernel, view: View, element: int, before: Inside | None, as_read: bool
) -> Reply | None:
    """Move to the instruction that made an element of a view, back through copies. Return None if none wrote it.

    The view is meant as it is after `before`, or as that read it, or with no `before` at the kernel's end.
    """
    kernel = opened.kernel
    run = opened.run_to(debugger.trace, int(kernel.order[-1]) if len(kernel.order) else 0, whole=True)
    if isinstance(run, str):
        raise NpudbgError(f"The kernel's values are {run}.")
    place = len(kernel.order) if before is None else kernel.place_in_order(before.number) + (not as_read)
    chain: list[tuple[Inside, int]] = []
    wanted: tuple[View, int] | None = view, element
    while wanted:
        view, element = wanted
        offset = (run.offset_of(view) or 0) + int(kernel_advice.element_offsets(view.layout).flat[element])
        found = kernel_advice.last_writer(run, view.buffer, offset, before.block if before else None, place)
        if found is None:
            break
        before = Inside(opened, found[0])
        chain.append((before, found[1]))
        place = kernel.place_in_order(before.number)
        wanted = _source_element(before, found[1])
    if not chain:
        return None
    maker, element = chain[-1]
    hops = [f"{opened.program.call_of(one.number)} at {opened.frame(one.number).site}" for one, _ in chain]
    why = (
        f"It is element {element:,} of what {hops[-1]} wrote"
        + "".join(f", copied by {hop}" for hop in hops[-2::-1])
        + "."
    )
    if wanted:
        buffer = opened.program.buffers[view.buffer]
        index = offset // view.layout.item_bytes
        why += f" That took it from element {index:,} of {buffer.name}"
        why += "." if buffer.space == "gm" else ", which nothing had written."
    reply = _move_to(debugger, maker, why, "origin")
    reply.data.update(
        element=element, instructions=[one.number for one, _ in chain], chain=[opened.task.id], host_stack=None
    )
    return reply


def _buffers(inside: Inside) -> Reply:
    buffers = inside.buffers()
    lines = []
    for buffer in buffers:
        place = f"{size(buffer['size_bytes'])} at {buffer['address']:#x} in {buffer['space']}"
        state = f", {buffer['state']}" if buffer["state"] else ""
        lines.append(f"{buffer['name']}: {buffer['dtype']}{buffer['shape']}, {place}{state}")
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
    lines = [f"{sentence(inside.opened.block_title(inside.block))} takes {counted(total, 'cycle')}."]
    for pipe, (busy, stalls) in inside.opened.pipe_use(inside.block).items():
        rows.append({"pipe": PIPES[pipe], "cycles": busy, "stall_cycles": dict(stalls)})
        waits = "".join(f", waits {cycles:,} for {awaited}" for awaited, cycles in stalls.items())
        lines.append(f"{PIPES[pipe]}: busy for {busy:,}{waits}")
    bound = kernel_advice.bound_of(inside.opened, inside.block)
    lines.append(f"It is bound by {bound.pipe}, which is busy for {bound.share:.0%} of that. {bound.advice}")
    data = {"block": inside.block + inside.opened.first_block, "cycles": total, "pipes": rows}
    return Reply(data | {"bound_by": bound.pipe, "double_buffered_cycles": bound.doubled_cycles}, "\n".join(lines))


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
