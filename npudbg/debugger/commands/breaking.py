"""Commands that set and remove breakpoints."""

from npudbg.debugger import conditions, expressions
from npudbg.debugger.conditions import Breakpoint
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.text import counted


def _added(debugger: Debugger, point: Breakpoint) -> Reply:
    debugger.cursor.breakpoints.append(conditions.checked(debugger.trace, point))
    debugger.breakpoints_made += 1
    text, trace = f"Breakpoint {point.number}: {point.text}.", debugger.trace
    if debugger.cursor.live is None and point.kind in ("op", "line") and not debugger.cursor.inside:
        everything = "SELECT id AS launch_id, NULL AS stack_id FROM _launch UNION ALL SELECT NULL, id FROM _stack"
        if not trace.value(f"SELECT 1 FROM ({everything}) t WHERE {point.place.sql} LIMIT 1", *point.place.parameters):
            text += " Nothing in this trace fits it."
    return Reply({"breakpoint": point.number, "kind": point.kind, "text": point.text}, text)


def _break(debugger: Debugger, rest: str) -> Reply:
    if not rest:
        raise Usage
    return _added(debugger, conditions.parse_breakpoint(debugger.breakpoints_made + 1, rest))


def _watch(debugger: Debugger, rest: str) -> Reply:
    place, expression = conditions.split_condition(rest)
    trace, (moment, task), words = debugger.trace, debugger.cursor.position, place.split()
    if place.startswith(("in", "out")):
        tensor = expressions.parse_tensor(trace, task, place)
        if tensor.operand.address is None:
            raise NpudbgError(f"{place} is {tensor.operand.space} memory, which has no address to watch.")
        (address, size_bytes), space = tensor.extent(), tensor.operand.space
    elif 1 <= len(words) <= 2:
        address = expressions.integer(words[0], "address")
        owner = trace.allocation_at(address, moment.time_ns) or trace.first_allocation_at(address)
        rest_of_buffer = max(owner.address + owner.size_bytes - address, 1) if owner else 1
        size_bytes = expressions.byte_count(words[1]) if words[1:] else rest_of_buffer
        space = "pinned" if owner and owner.pool == "pinned" else "device"
    else:
        raise Usage
    return _added(
        debugger, conditions.watchpoint(debugger.breakpoints_made + 1, address, size_bytes, space, expression)
    )


def _delete(debugger: Debugger, rest: str) -> Reply:
    points = debugger.cursor.breakpoints
    numbers = [expressions.integer(word, "breakpoint number") for word in rest.split()] or [p.number for p in points]
    for number in set(numbers) - {point.number for point in points}:
        raise NpudbgError(f"There is no breakpoint {number}. `info breakpoints` lists them.")
    points[:] = [point for point in points if point.number not in numbers]
    return Reply({"deleted": numbers}, f"Deleted {counted(len(set(numbers)), 'breakpoint')}.")


COMMANDS = {
    "break": Command(_break, conditions.BREAK_USAGE, "Stop there, in both directions.", "b"),
    "watch": Command(
        _watch,
        "watch ADDRESS [BYTES] | OPERAND [if SQL_EXPRESSION]",
        "Stop at tasks that write the range or buffer.",
    ),
    "delete": Command(_delete, "delete [NUMBER...]", "Remove those breakpoints, or all.", "d"),
}
