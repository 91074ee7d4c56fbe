"""Commands that move the cursor or steer a live run."""

from functools import partial
from typing import Any

from npudbg.analysis.structure import structure_of
from npudbg.debugger import conditions, expressions, variables
from npudbg.debugger.commands import inside, striding
from npudbg.debugger.cursor import Cursor, Position, Stop
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.runner.live import LiveRun
from npudbg.runner.orders import LinePause
from npudbg.text import duration, size, suggestion
from npudbg.trace.queries import names
from npudbg.trace.reader import Trace
from npudbg.trace.rows import START, Frame, Task


def describe_task(trace: Trace, task: Task) -> str:
    outcome = f"ended at {duration(task.end_ns)}" if task.end_ns is not None and task.status == "ok" else task.status
    text = f"Task {task.id}: {trace.plan_of(task).title} on {trace.stream_name(task.stream_id)}"
    text += f", {outcome}, from {trace.site(task.stack_id)}"
    if forward_stack_id := trace.launch(task.launch_id).forward_stack_id:
        text += f", backward of {trace.site(forward_stack_id)}"
    if task.status == "failed" and (error := trace.error_of(task)):
        text += f"\n{error.code}: {error.message}"
    return text


_STOP_TEXTS = {
    "fault": "Stopped at the first device fault.",
    "start": "No earlier task.",
    "end": "No later task.",
    "pause": "Paused.",
    "stall": "Only held streams can go on. `release` one.",
}


def _why_stopped(debugger: Debugger, stop: Stop) -> str:
    live = debugger.cursor.live
    if failed := stop.allocation:
        return f"Out of memory: {size(failed.size_bytes)} requested at {debugger.trace.site(failed.stack_id)}."
    if stop.finding:
        summary = stop.finding.summary.partition("\n")[0]
        return f"Stopped at a {stop.finding.kind}, which tab 4 explains. {summary}"
    if stop.breakpoint:
        return stop.breakpoint.title
    if stop.reason in ("start", "end") and live is None and not debugger.trace.extent[0]:
        return f"This is the {stop.reason} of the trace."
    if stop.reason == "pause" and live and not live.paused and live.exit_code is None:
        return "The program is busy in Python. It will pause after its next task."
    if stop.reason == "end" and live and live.exit_code is not None:
        return f"The program has ended with status {live.exit_code}."
    return _STOP_TEXTS.get(stop.reason, "")


def _stopped_at_line(debugger: Debugger, line: LinePause, data: dict[str, Any], why: str) -> Reply:
    frame = Frame(*line.frames[0])
    data = data | frame._asdict() | {"has_run": line.has_run, "locals": variables.as_rows(line)}
    why += " The line has run, and launched nothing." if line.has_run else " The line has yet to run."
    whose = ""
    if line.process:
        data["process"] = line.process
        whose = f"{line.process.capitalize()} stands at "
    if debugger.interactive:
        return Reply(data, f"{why} It is {line.process}'s." if line.process else why)
    place = f"{whose}{frame.title}:  {debugger.trace.code(frame) or ''}".rstrip()
    return Reply(data, "\n".join([why, place, *variables.as_lines(debugger.trace, line)]))


def _moved(debugger: Debugger, stop: Stop) -> Reply:
    """Return the reply of a command that has moved the cursor."""
    task = debugger.cursor.position.task
    why = _why_stopped(debugger, stop)
    data = {
        "task_id": task.id if task else None,
        "reason": stop.reason,
        "breakpoint": stop.breakpoint.number if stop.breakpoint else None,
    }
    if stop.breakpoint and (line := debugger.cursor.line):
        return _stopped_at_line(debugger, line, data, why)
    if debugger.interactive:  # The panes say the rest.
        return Reply(data, why)
    if task:
        place = describe_task(debugger.trace, task)
    elif debugger.moment.time_ns < 0:
        place = "At the start."
    else:
        place = f"At {debugger.trace.when(debugger.moment.time_ns)}."
    return Reply(data, f"{why}\n{place}".strip())


def step(debugger: Debugger, forward: bool, stream_id: int | None, count: int = 1) -> Reply:
    if debugger.cursor.inside:
        return inside.step(debugger, forward, stream_id is not None, count)
    stop = Stop("step")
    for _ in range(count):
        stop = debugger.cursor.step(forward, stream_id)
        if stop.reason != "step" or debugger.cursor.cancel.is_set():
            break
    return _moved(debugger, stop)


_STRIDES = {
    "module": striding.to_module,
    "iteration": striding.to_step,
    "step": striding.to_step,
    "memory": Cursor.step_in_memory,
}


def _step(forward: bool, this_stream: bool, debugger: Debugger, rest: str) -> Reply:
    if rest in _STRIDES:
        return _moved(debugger, _STRIDES[rest](debugger.cursor, forward))
    task = debugger.cursor.position.task
    stream_id = task.stream_id if task and this_stream else None
    return step(debugger, forward, stream_id, expressions.integer(rest or "1", "count"))


def _continue(forward: bool, debugger: Debugger, rest: str) -> Reply:
    if rest:
        raise Usage
    if debugger.cursor.inside and (reply := inside.run_to_breakpoint(debugger, forward)):
        return reply
    stop = debugger.cursor.run(forward)
    is_at_task = stop.reason == "breakpoint" and debugger.cursor.line is None
    if is_at_task and (reply := inside.run_to_breakpoint(debugger, forward)):
        return reply
    return _moved(debugger, stop)


def _trace_time(trace: Trace, text: str) -> int:
    """Read a time in ns. In an import it may count from the trace's start, or be on the file's own clock."""
    time_ns = expressions.integer(text, "time in ns")
    end_ns = trace.extent[1]
    if time_ns >= trace.origin_ns > end_ns:
        time_ns -= trace.origin_ns
    return min(time_ns, end_ns)


def _goto(debugger: Debugger, rest: str) -> Reply:
    if rest in ("start", "end"):
        debugger.cursor.position = Position() if rest == "start" else debugger.cursor.frontier()
        return _moved(debugger, Stop("step"))
    if rest.startswith("time "):
        debugger.cursor.position = debugger.cursor.at_time(_trace_time(debugger.trace, rest.removeprefix("time ")))
        return _moved(debugger, Stop("step"))
    if rest.startswith("step "):
        number = expressions.integer(rest.removeprefix("step "), "step")
        wanted = structure_of(debugger.trace).step_numbered(number)
        return _moved(debugger, striding.go_to_step(debugger.cursor, wanted))
    if not rest:
        raise Usage
    return _moved(debugger, debugger.cursor.go_to_id(expressions.integer(rest, "task id")))


def _filter(debugger: Debugger, rest: str) -> Reply:
    debugger.cursor.filter = conditions.parse_filter(rest)
    debugger.filter_text = rest
    return Reply({"filter": rest}, f"Steps now visit only: {rest}" if rest else "Steps visit every task.")


def _find(debugger: Debugger, rest: str) -> Reply:
    """Set the filter, and move to its next match. Past the last match the search goes on from the start."""
    if not rest:
        return _filter(debugger, rest)
    cursor = debugger.cursor
    wanted = conditions.parse_filter(rest)
    trace = debugger.trace
    match = None
    if not conditions.has_unknown_name(trace, rest):
        match = trace.first_from(debugger.moment, True, *wanted) or trace.first_from(START, True, *wanted)
    if match is None and cursor.live is None:
        raise NpudbgError(f"No task matches {rest}.{suggestion(rest, names.operator_types(debugger.trace))}")
    filtered = _filter(debugger, rest)
    if match is None:
        return Reply(filtered.data, f"No task matches {rest} so far. A step runs the program until one does.")
    cursor.go_to(match)
    moved = _moved(debugger, Stop("step"))
    text = "n and N go from match to match, and esc ends the search." if debugger.interactive else moved.text
    return Reply(moved.data | filtered.data, text)


def _live(debugger: Debugger) -> LiveRun:
    if debugger.cursor.live is None:
        raise NpudbgError("That needs a live run, and this is a recording. Start one with `npudbg debug PROG.py`.")
    return debugger.cursor.live


def _hold(held: bool, debugger: Debugger, rest: str) -> Reply:
    live = _live(debugger)
    if held and not rest:
        raise Usage
    streams = [expressions.stream_number(rest)] if rest else sorted(live.held)
    for device, number in streams:
        live.hold(device, number, held)
    listed = ", ".join(f"{device}:{number}" if device else str(number) for device, number in sorted(live.held))
    text = f"Held from the present on: stream {listed}." if listed else "No stream is held."
    return Reply({"held": [{"device": device, "stream": number} for device, number in sorted(live.held)]}, text)


def _restart(debugger: Debugger, _: str) -> Reply:
    live = _live(debugger)
    cursor = debugger.cursor
    cursor.trace.close()
    cursor.position = Position()
    debugger.followed = None
    try:
        live.restart()
    finally:
        cursor.trace = Trace(live.path)
    return Reply({"task_id": None}, "Restarted, and paused at the start.")


COMMANDS = {
    "step": Command(
        partial(_step, True, False),
        "step [COUNT | module | iteration | memory]",
        "Go to the next task to end, on any stream. Or go to the next module, training step or change of memory.",
        "s",
    ),
    "reverse-step": Command(
        partial(_step, False, False),
        "reverse-step [COUNT | module | iteration | memory]",
        "Do the same backwards.",
        "rs",
    ),
    "next": Command(partial(_step, True, True), "next [COUNT]", "Go to the next task of this stream.", "n"),
    "reverse-next": Command(
        partial(_step, False, True), "reverse-next [COUNT]", "Go one task back on this stream.", "rn"
    ),
    "continue": Command(
        partial(_continue, True),
        "continue",
        "Run to the next breakpoint, to what went wrong first, or to the end.",
        "c",
    ),
    "reverse-continue": Command(
        partial(_continue, False), "reverse-continue", "Run back to a breakpoint, or to the start.", "rc"
    ),
    "goto": Command(
        _goto,
        "goto TASK_ID | start | end | time NS | step N",
        "Go to just after that task, to that time, or to the first task of that training step.",
    ),
    "find": Command(_find, "find [WORD...]", "Set the filter, and go to the next task that passes it."),
    "filter": Command(
        _filter,
        "filter [WORD...]",
        "Step only through tasks that fit every word: a name, module, kind, status, `stream N` or FILE:LINE.",
    ),
    "hold": Command(partial(_hold, True), "hold STREAM", "In a live run, keep a stream from starting tasks."),
    "release": Command(partial(_hold, False), "release [STREAM]", "Let a held stream, or all, go on."),
    "restart": Command(_restart, "restart", "Run a live program again from its start. Breakpoints stay."),
}
