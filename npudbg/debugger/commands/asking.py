"""Commands that ask about the state at the cursor."""

from collections.abc import Callable
from typing import Any

from npudbg.analysis import dump_text, state
from npudbg.analysis.memory import report
from npudbg.chips.chip import MAX_MEMORY_BYTES
from npudbg.debugger import expressions
from npudbg.debugger.commands import inside
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError


def _breakpoint_rows(debugger: Debugger) -> list[dict[str, Any]]:
    return [{"breakpoint": p.number, "kind": p.kind, "text": p.text} for p in debugger.cursor.breakpoints]


def _stream_rows(debugger: Debugger) -> list[dict[str, Any]]:
    live, rows = debugger.cursor.live, state.streams_at(debugger.trace, debugger.cursor.position.moment)
    return [row | {"state": "held"} if live and (row["device"], row["stream"]) in live.held else row for row in rows]


def _at_cursor(read: Callable[..., list[dict[str, Any]]]) -> Callable[[Debugger], list[dict[str, Any]]]:
    return lambda debugger: read(debugger.trace, debugger.cursor.position.moment)


TOPICS: dict[str, tuple[Callable[[Debugger], list[dict[str, Any]]], Callable[..., list[dump_text.Line]]]] = {
    "streams": (_stream_rows, dump_text.stream_lines),
    "events": (_at_cursor(state.events_at), dump_text.event_lines),
    "pools": (_at_cursor(state.pools_at), dump_text.pool_lines),
    "breakpoints": (
        _breakpoint_rows,
        lambda rows: [dump_text.Line(f"{r['breakpoint']}: {r['text']}") for r in rows],
    ),
}


def _info(debugger: Debugger, rest: str) -> Reply:
    if rest in inside.TOPICS:
        return inside.info(debugger, rest)
    topics = [topic for topic in TOPICS if rest and topic.startswith(rest)]
    if not topics:
        raise Usage
    read, to_lines = TOPICS[topics[0]]
    entries = read(debugger)
    return Reply({topics[0]: entries}, "\n".join(line.text for line in to_lines(entries)) or f"No {topics[0]} here.")


def _backtrace(debugger: Debugger, _: str) -> Reply:
    task, trace = debugger.task(), debugger.trace
    frames, lines = trace.stack(trace.stack_at(debugger.cursor.position.moment, task)), []
    if here := debugger.cursor.inside:
        frames = (here.opened.frame(here.number), *frames)
    for depth, frame in enumerate(frames):
        lines.append(f"#{depth} {frame.file}:{frame.line} in {frame.function}")
        lines += [f"     {code}" for code in [trace.code(frame)] if code]
    return Reply(
        {"task_id": task.id, "stack": [frame._asdict() for frame in frames]},
        "\n".join(lines) or "No stack was recorded.",
    )


def _why(debugger: Debugger, rest: str) -> Reply:
    trace, (moment, task) = debugger.trace, debugger.cursor.position
    reasons, subject = [], task
    if rest:
        device, number = expressions.stream_number(rest)
        ids = [s.id for s in trace.streams.values() if (s.device, s.number) == (device, number)]
        if not ids:
            raise NpudbgError(f"There is no stream {number} with tasks. `info streams` lists the streams.")
        stream_id = next((i for i in reversed(ids) if trace.stream(i).created_ns <= moment.time_ns), ids[0])
    else:
        subject = debugger.task()
        stream_id = subject.stream_id
        reasons = [r._replace(text=f"Task {subject.id} {r.text}.") for r in state.history(trace, subject)]
        reasons = reasons or [state.Reason(f"Task {subject.id} waited for nothing.")]
    seen = set()
    while stream_id not in seen:  # Follow the chain of waits from stream to stream.
        seen.add(stream_id)
        now, name = state.stream_state(trace, stream_id, moment), trace.stream_name(stream_id)
        live = debugger.cursor.live
        text = f"Now {name}: {'held' if live and trace.stream(stream_id)[1:3] in live.held else now.state}"
        if now.head:
            text += f"{'' if now.state == 'running' else ' at'} task {now.head.id} ({trace.plan_of(now.head).title})"
        reasons.append(
            state.Reason(
                text + (f"; it waits for {now.reason.text}." if now.reason else "."),
                now.reason and now.reason.task_id,
            )
        )
        other = trace.task(now.reason.task_id) if now.reason and now.reason.task_id else None
        stream_id = other.stream_id if other else stream_id
    data = {"task_id": subject and subject.id, "waits": [reason._asdict() for reason in reasons]}
    return Reply(data, "\n".join(reason.text for reason in reasons))


def _what_if(debugger: Debugger, rest: str) -> Reply:
    policy, _, hbm = (rest or "all").partition(" on ")
    result = report.report(
        debugger.trace, policy.strip(), min(expressions.byte_count(hbm), MAX_MEMORY_BYTES) if hbm else None
    )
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
        "info streams | events | pools | breakpoints | pipes | buffers | lines",
        "List them as they are at the cursor. The last three work inside a kernel.",
        "i",
    ),
    "bt": Command(_backtrace, "bt", "Show the stack that submitted this task."),
    "why": Command(_why, "why [stream N]", "Say what this task waited for, and what its stream waits for now."),
}
