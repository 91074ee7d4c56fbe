"""Commands that set and remove breakpoints."""

from npudbg.debugger import conditions, expressions, reach
from npudbg.debugger.conditions import Breakpoint
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.text import counted


def _add(debugger: Debugger, point: Breakpoint) -> Reply:
    conditions.check_expression(debugger.trace, point)
    debugger.cursor.breakpoints.append(point)
    debugger.breakpoints_made += 1
    warning = reach.obstacle(debugger, point)
    data = {"breakpoint": point.number, "kind": point.kind, "text": point.text, "warning": warning}
    return Reply(data, f"{point.title} {warning}" if warning else point.title)


def _break(debugger: Debugger, rest: str) -> Reply:
    if not rest:
        raise Usage
    return _add(debugger, conditions.parse_breakpoint(debugger.trace, debugger.breakpoints_made + 1, rest))


def _operand_range(debugger: Debugger, text: str) -> tuple[int, int, str]:
    """Return the address, size and memory space of an operand, or of a slice of one."""
    tensor = expressions.parse_tensor(debugger.trace, debugger.cursor.position.task, text)
    if tensor.operand.address is None:
        raise NpudbgError(f"{text} is {tensor.operand.space} memory, which has no address to watch.")
    return *tensor.extent(), tensor.operand.space


def _address_range(debugger: Debugger, words: list[str]) -> tuple[int, int, str]:
    """Return the address, size and memory space of `ADDRESS [BYTES]`. The default size is the rest of the buffer."""
    if not 1 <= len(words) <= 2:
        raise Usage
    trace = debugger.trace
    address = expressions.integer(words[0], "address")
    owner = trace.allocation_at(address, debugger.moment.time_ns) or trace.first_allocation_at(address)
    rest_of_buffer = max(owner.address + owner.size_bytes - address, 1) if owner else 1
    size_bytes = expressions.byte_count(words[1]) if len(words) == 2 else rest_of_buffer
    return address, size_bytes, "pinned" if owner and owner.pool == "pinned" else "device"


def _watch(debugger: Debugger, rest: str) -> Reply:
    place, expression = conditions.split_condition(rest)
    is_operand = place.startswith(("in", "out"))
    watched = _operand_range(debugger, place) if is_operand else _address_range(debugger, place.split())
    return _add(debugger, conditions.watchpoint(debugger.breakpoints_made + 1, *watched, expression))


def _delete(debugger: Debugger, rest: str) -> Reply:
    points = debugger.cursor.breakpoints
    known = [point.number for point in points]
    numbers = [expressions.integer(word, "breakpoint number") for word in rest.split()] or known
    for number in numbers:
        if number not in known:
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
