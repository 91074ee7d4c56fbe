"""Commands that ask about the state at the cursor."""

from collections.abc import Callable
from typing import Any, NamedTuple

from npudbg.analysis import dump_text, state
from npudbg.analysis.memory import report
from npudbg.chips.chip import MAX_MEMORY_BYTES
from npudbg.debugger import expressions, variables
from npudbg.debugger.commands import inside
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.trace.rows import HOW_TO_GET_LINES, Frame

Rows = list[dict[str, Any]]


class Topic(NamedTuple):
    """Something that `info` lists: how to read its rows at the cursor, and how to word them."""

    read: Callable[[Debugger], Rows]
    to_lines: Callable[[Rows], list[dump_text.Line]]


def _breakpoint_rows(debugger: Debugger) -> Rows:
    points = debugger.cursor.breakpoints
    return [{"breakpoint": point.number, "kind": point.kind, "text": point.text} for point in points]


def _breakpoint_lines(rows: Rows) -> list[dump_text.Line]:
    return [dump_text.Line(f"{row['breakpoint']}: {row['text']}") for row in rows]


def _stream_rows(debugger: Debugger) -> Rows:
    rows = state.streams_at(debugger.trace, debugger.moment)
    return [row | {"state": "held"} if (row["device"], row["stream"]) in debugger.held else row for row in rows]


TOPICS = {
    "streams": Topic(_stream_rows, dump_text.stream_lines),
    "events": Topic(lambda debugger: state.events_at(debugger.trace, debugger.moment), dump_text.event_lines),
    "pools": Topic(lambda debugger: state.pools_at(debugger.trace, debugger.moment), dump_text.pool_lines),
    "breakpoints": Topic(_breakpoint_rows, _breakpoint_lines),
}


def _info(debugger: Debugger, rest: str) -> Reply:
    if rest in inside.TOPICS:
        return inside.TOPICS[rest](inside.require(debugger))
    if rest == "locals":
        line = variables.require(debugger.cursor)
        text = "\n".join(variables.as_lines(debugger.trace, line))
        return Reply({"locals": variables.as_rows(line)}, text or "This frame has no variables.")
    name = next((name for name in TOPICS if rest and name.startswith(rest)), None)
    if name is None:
        raise Usage
    rows = TOPICS[name].read(debugger)
    text = "\n".join(line.text for line in TOPICS[name].to_lines(rows))
    return Reply({name: rows}, text or f"No {name} here.")


def _backtrace(debugger: Debugger, _: str) -> Reply:
    trace = debugger.trace
    task = debugger.cursor.position.task
    if line := debugger.cursor.line:
        frames = tuple(Frame(*frame) for frame in line.frames)
    else:
        frames = trace.stack(trace.stack_at(debugger.moment, task) or debugger.task().stack_id)
    if in_kernel := debugger.cursor.inside:
        frames = (in_kernel.opened.frame(in_kernel.number), *frames)
    lines = []
    for depth, frame in enumerate(frames):
        place = frame.file if frame.has_only_offset else f"{frame.file}:{frame.line}"
        lines.append(f"#{depth} {place} in {frame.function}")
        if code := trace.code(frame):
            lines.append(f"     {code}")
    if frames and frames[0].has_only_offset:
        lines.append(HOW_TO_GET_LINES)
    data = {"task_id": task.id if task else None, "stack": [frame.as_json() for frame in frames]}
    return Reply(data, "\n".join(lines) or "No stack was recorded.")


def _named_stream(debugger: Debugger, text: str) -> int:
    """Return the id of the stream that has this number at the cursor. Numbers are used again."""
    device, number = expressions.stream_number(text)
    streams = [one for one in debugger.trace.streams.values() if (one.device, one.number) == (device, number)]
    if not streams:
        raise NpudbgError(f"There is no stream {number} with tasks. `info streams` lists the streams.")
    created = [stream for stream in streams if stream.created_ns <= debugger.moment.time_ns]
    return created[-1].id if created else streams[0].id


def _chain_of_waits(debugger: Debugger, stream_id: int) -> list[state.Reason]:
    """Say what the stream does now, then the stream that it waits for, and so on."""
    trace = debugger.trace
    reasons = []
    seen = set()
    while stream_id not in seen:
        seen.add(stream_id)
        stream = trace.stream(stream_id)
        now = state.stream_state(trace, stream_id, debugger.moment)
        doing = "held" if (stream.device, stream.number) in debugger.held else now.state
        text = f"Now {trace.stream_name(stream_id)}: {doing}"
        if now.head:
            link = " " if now.state == "running" else " at "
            text += f"{link}task {now.head.id} ({trace.plan_of(now.head).title})"
        if now.reason is None:
            reasons.append(state.Reason(f"{text}."))
            break
        reasons.append(state.Reason(f"{text}; it waits for {now.reason.text}.", now.reason.task_id))
        if awaited := trace.task(now.reason.task_id):
            stream_id = awaited.stream_id
    return reasons


def _why(debugger: Debugger, rest: str) -> Reply:
    task = debugger.cursor.position.task
    if rest:
        reasons = _chain_of_waits(debugger, _named_stream(debugger, rest))
    else:
        task = debugger.task()
        past = state.history(debugger.trace, task) or [state.Reason("waited for nothing")]
        reasons = [reason._replace(text=f"Task {task.id} {reason.text}.") for reason in past]
        reasons += _chain_of_waits(debugger, task.stream_id)
    data = {"task_id": task.id if task else None, "waits": [reason._asdict() for reason in reasons]}
    return Reply(data, "\n".join(reason.text for reason in reasons))


def _what_if(debugger: Debugger, rest: str) -> Reply:
    policy, _, device_size = (rest or "all").partition(" on ")
    capacity = min(expressions.byte_count(device_size), MAX_MEMORY_BYTES) if device_size else None
    result = report.report(debugger.trace, policy.strip(), capacity)
    rows = [f"{row[0]:<28}{row[1]:>11}{row[2]:>14}{row[3]:>16}" for row in report.comparison_rows(result)]
    verdicts = [f"{oom['verdict']} at {oom['site']}: {oom['arithmetic']}." for oom in result["ooms"][:3]]
    return Reply(result, "\n".join([*rows, "", *verdicts]))


COMMANDS = {
    "what-if": Command(
        _what_if,
        "what-if [POLICY[,option=value] | all] [on SIZE]",
        "Replay the memory requests under another allocator.",
    ),
    "info": Command(
        _info,
        "info streams | events | pools | breakpoints | locals | pipes | buffers | lines",
        "List them as they are at the cursor. `locals` works on a line of plain Python, the last three in a kernel.",
        "i",
    ),
    "bt": Command(_backtrace, "bt", "Show the stack that submitted this task."),
    "why": Command(_why, "why [stream N]", "Say what this task waited for, and what its stream waits for now."),
}
