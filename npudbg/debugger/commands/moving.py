"""Commands that move the cursor or steer a live run."""

from functools import partial

from npudbg.debugger import conditions, expressions
from npudbg.debugger.commands import inside
from npudbg.debugger.cursor import Position, Stop
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.runner.live import LiveRun
from npudbg.text import duration, size
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Moment, Task


def describe_task(trace: Trace, task: Task) -> str:
    text = f"Task {task.id}: {trace.plan_of(task).title} on {trace.stream_name(task.stream_id)}"
    when = f"ended at {duration(task.end_ns)}" if task.end_ns is not None and task.status == "ok" else task.status
    error = trace.error_of(task) if task.status == "failed" else None
    forward = trace.launch(task.launch_id).forward_stack_id
    where = trace.site(task.stack_id) + (f", backward of {trace.site(forward)}" if forward else "")
    return f"{text}, {when}, from {where}" + (f"\n{error.code}: {error.message}" if error else "")


def _why_stopped(debugger: Debugger, stop: Stop) -> str:
    live, trace = debugger.cursor.live, debugger.trace
    if stop.memory_event_id:
        sql = "SELECT size_bytes, stack_id FROM _memory_event WHERE id = ?"
        size_bytes, stack_id = next(iter(list(trace.rows(sql, (stop.memory_event_id,)))))
        return f"Out of memory: {size(size_bytes)} requested at {trace.site(stack_id)}."
    if stop.breakpoint:
        return f"Breakpoint {stop.breakpoint.number}: {stop.breakpoint.text}."
    if stop.reason == "pause" and live and not live.paused and live.exit_code is None:
        return "The program is busy in Python. It will pause after its next task."
    if stop.reason == "end" and live and live.exit_code is not None:
        return f"The program has ended with status {live.exit_code}."
    return {
        "fault": "Stopped at the first device fault.",
        "start": "No earlier task.",
        "end": "No later task.",
        "pause": "Paused.",
        "stall": "Only held streams can go on. `release` one.",
    }.get(stop.reason, "")


def _moved(debugger: Debugger, stop: Stop) -> Reply:
    task, why = debugger.cursor.position.task, _why_stopped(debugger, stop)
    data = {
        "task_id": task and task.id,
        "reason": stop.reason,
        "breakpoint": stop.breakpoint and stop.breakpoint.number,
    }
    if debugger.interactive:  # The panes say the rest.
        return Reply(data, why)
    return Reply(data, f"{why}\n{describe_task(debugger.trace, task) if task else 'At the start.'}".strip())


def step(debugger: Debugger, forward: bool, stream_id: int | None, count: int = 1) -> Reply:
    if debugger.cursor.inside:
        return inside.step(debugger, forward, stream_id is not None, count)
    stop = Stop("step")
    for _ in range(count):
        stop = debugger.cursor.step(forward, stream_id)
        if stop.reason != "step" or debugger.cursor.cancel.is_set():
            break
    return _moved(debugger, stop)


def _step(forward: bool, this_stream: bool, debugger: Debugger, rest: str) -> Reply:
    task = debugger.cursor.position.task
    stream_id = task.stream_id if task and this_stream else None
    return step(debugger, forward, stream_id, expressions.integer(rest or "1", "count"))


def _continue(forward: bool, debugger: Debugger, rest: str) -> Reply:
    if rest:
        raise Usage
    if debugger.cursor.inside and (reply := inside.run_to_breakpoint(debugger, forward)):
        return reply
    stop = debugger.cursor.run(forward)
    return (stop.reason == "breakpoint" and inside.run_to_breakpoint(debugger, forward)) or _moved(debugger, stop)


def _goto(debugger: Debugger, rest: str) -> Reply:
    if rest in ("start", "end"):
        debugger.cursor.position = Position() if rest == "start" else debugger.cursor.frontier()
        return _moved(debugger, Stop("step"))
    if rest.startswith("time "):
        time_ns, origin, end = (
            expressions.integer(rest[5:], "time in ns"),
            debugger.trace.origin_ns,
            debugger.trace.extent[1],
        )
        moment = Moment(min(time_ns - origin if time_ns >= origin > end else time_ns, end), LAST_ID)
        debugger.cursor.position = Position(moment, debugger.trace.first_from(moment, False))
        return _moved(debugger, Stop("step"))
    if not rest:
        raise Usage
    return _moved(debugger, debugger.cursor.go_to_id(expressions.integer(rest, "task id")))


def _filter(debugger: Debugger, rest: str) -> Reply:
    debugger.cursor.filter, debugger.filter_text = conditions.parse_filter(rest), rest
    return Reply({"filter": rest}, f"Steps now visit only: {rest}" if rest else "Steps visit every task.")


def _live(debugger: Debugger) -> LiveRun:
    if debugger.cursor.live is None:
        raise NpudbgError("That needs a live run, and this is a recording. Start one with `npudbg debug PROG.py`.")
    return debugger.cursor.live


def _hold(held: bool, debugger: Debugger, rest: str) -> Reply:
    live = _live(debugger)
    if held and not rest:
        raise Usage
    for device, number in [expressions.stream_number(rest)] if rest else sorted(live.held):
        live.hold(device, number, held)
    names = ", ".join(f"{f'{device}:' if device else ''}{number}" for device, number in sorted(live.held))
    text = f"Held from the present on: stream {names}." if names else "No stream is held."
    return Reply({"held": [{"device": device, "stream": number} for device, number in sorted(live.held)]}, text)


def _restart(debugger: Debugger, _: str) -> Reply:
    live, cursor = _live(debugger), debugger.cursor
    cursor.trace.close()
    cursor.position, debugger.followed = Position(), None
    try:
        live.restart()
    finally:
        cursor.trace = Trace(live.path)
    return Reply({"task_id": None}, "Restarted, and paused at the start.")


COMMANDS = {
    "step": Command(partial(_step, True, False), "step [COUNT]", "Go to the next task to end, on any stream.", "s"),
    "reverse-step": Command(
        partial(_step, False, False), "reverse-step [COUNT]", "Go one task back, on any stream.", "rs"
    ),
    "next": Command(partial(_step, True, True), "next [COUNT]", "Go to the next task of this stream.", "n"),
    "reverse-next": Command(
        partial(_step, False, True), "reverse-next [COUNT]", "Go one task back on this stream.", "rn"
    ),
    "continue": Command(partial(_continue, True), "continue", "Run to the next breakpoint, or to the end.", "c"),
    "reverse-continue": Command(
        partial(_continue, False), "reverse-continue", "Run back to a breakpoint, or to the start.", "rc"
    ),
    "goto": Command(_goto, "goto TASK_ID | start | end | time NS", "Go to just after that task, or to that time."),
    "filter": Command(
        _filter,
        "filter [WORD...]",
        "Step only through tasks that fit every word: a name, kind, status, `stream N` or FILE:LINE.",
    ),
    "hold": Command(partial(_hold, True), "hold STREAM", "In a live run, keep a stream from starting tasks."),
    "release": Command(partial(_hold, False), "release [STREAM]", "Let a held stream, or all, go on."),
    "restart": Command(_restart, "restart", "Run a live program again from its start. Breakpoints stay."),
}
