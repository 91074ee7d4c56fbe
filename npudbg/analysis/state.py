"""What streams, events and pools are doing at a moment, and why."""

from typing import Any, NamedTuple

from npudbg.text import counted, duration, size
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Moment, Signal, Task

RESOURCE_NOUNS = {
    "cube": "cube core",
    "vector": "vector core",
    "aicpu": "AI CPU",
    "to_device": "host-to-device copy engine",
    "to_host": "device-to-host copy engine",
    "core": "core",
    "copy": "copy engine",
    "link": "link",
    "on_device": "on-device copy engine",
}


def _hangs(trace: Trace, task: Task) -> bool:
    fired = trace.parse(trace.meta["injected"]) if "injected" in trace.meta else {}
    return any(spec.lower().startswith("hang") and task_id == task.id for spec, task_id in fired.items())


def task_state(trace: Trace, task: Task, moment: Moment) -> str:
    """future, queued, blocked, running, or the status that it ended with."""
    now = moment.time_ns
    if task.end_ns is not None and task.moment <= moment:
        return task.status
    if task.submit_ns > now:
        return "future"
    if task.start_ns is not None and task.start_ns <= now:
        plan = trace.plan_of(task)
        holds = (
            plan.kind == "wait"
            or (plan.kind == "collective" and (task.cause_id or task.end_ns is None))
            or plan.name == "blocking callback"
            or _hangs(trace, task)
        )
        cause = trace.task(task.cause_id) if holds and task.cause_id else None
        return "blocked" if holds and not (cause and cause.moment <= moment) else "running"
    return "blocked" if task.ready_ns is not None and task.ready_ns <= now else "queued"


class Reason(NamedTuple):
    text: str
    task_id: int | None = None
    """The task that it waits for."""


def _other(trace: Trace, task: Task) -> str:
    return f"task {task.id} on {trace.stream_name(task.stream_id)}"


def _releaser(trace: Trace, task: Task, signal_id: int) -> Task | None:
    """The record that let a wait pass, or else one that is still pending."""
    if task.cause_id:
        return trace.task(task.cause_id)
    sql = """SELECT t.* FROM _task t INDEXED BY _task_by_end JOIN _launch l ON l.id = t.launch_id
             JOIN _plan p ON p.id = l.plan_id
             WHERE t.end_ns IS NULL AND l.signal_id = ? AND p.kind = 'record' ORDER BY t.id DESC LIMIT 1"""
    return trace.one(Task, sql, signal_id) if task.end_ns is None else None


def held_by(trace: Trace, task: Task, moment: Moment) -> Reason | None:
    """What keeps or kept a task at the head of its stream, as a noun phrase."""
    launch = trace.launch(task.launch_id)
    plan = launch.plan
    if _hangs(trace, task):
        return Reason("nothing: it was made to hang with --inject")
    if plan.kind == "wait" and launch.signal_id is not None:
        signal = trace.signal(launch.signal_id)
        name = f"{'notify' if signal.flavour == 'notify' else 'event'} {signal.name}"
        record = _releaser(trace, task, signal.id)
        if record is None:
            return Reason(f"{name}, of which no record is queued")
        late = ", not yet submitted" if record.submit_ns > moment.time_ns else ""
        return Reason(f"{name}, recorded by {_other(trace, record)}{late}", record.id)
    if plan.kind == "collective" and not trace.is_imported:
        last = trace.task(task.cause_id)
        if last is None:
            return Reason("the other ranks") if task.end_ns is None else None
        return Reason(f"the last rank, which ran {_other(trace, last)} first, and for the transfer", last.id)
    if plan.name == "blocking callback":
        return Reason("the host to run its callback")
    if plan.resource and task.ready_ns is not None and task.ready_ns != task.start_ns:
        needs = counted(plan.units, RESOURCE_NOUNS.get(plan.resource, plan.resource))
        holder = trace.task(task.cause_id) if task.cause_id else None
        return Reason(f"{needs}, held by {_other(trace, holder)}", holder.id) if holder else Reason(needs)
    return None


def _term(name: str, value: float) -> str:
    word, _, unit = name.rpartition("_")
    if unit == "ns":
        return f"{word} {duration(value)}"
    return f"{word} {size(value)}" if unit == "bytes" else f"{name.replace('_', ' ')} {value:,.3g}"


def _decisions(trace: Trace, task: Task) -> list[Reason]:
    """Why it ran here and now, if affinity decided that."""
    reasons = []
    sql = "SELECT id, subject, chosen, reason FROM _decision WHERE task_id = ?"
    for decision_id, subject, chosen, reason in trace.all(lambda *row: row, sql, task.id):
        reasons.append(Reason(f"why here? {chosen}: {reason}" if subject == "placement" else f"{subject}: {reason}"))
        for name, costs in trace.rows("SELECT name, costs FROM _candidate WHERE decision_id = ?", (decision_id,)):
            terms = ", ".join(_term(*term) for term in trace.parse(costs).items() if term[1]) or "no cost"
            reasons.append(Reason(f" {'→' if name == chosen else ' '} {name}: {terms}"))
    return reasons


def history(trace: Trace, task: Task) -> list[Reason]:
    """Where a task's time went between its submission and its end."""
    reasons = []
    if trace.is_imported:
        is_linked = (task.start_ns or 0) > task.submit_ns and (task.call_id or task.span_id)  # Else the clocks differ.
        return (
            [Reason(f"started {duration((task.start_ns or 0) - task.submit_ns)} after its launch")] if is_linked else []
        )
    ahead = trace.preceding(task, 1)
    if ahead and ahead[0].moment.time_ns > task.submit_ns and ahead[0].end_ns == task.ready_ns:
        spent = "" if task.ready_ns is None else f" {duration(task.ready_ns - task.submit_ns)}"
        behind = f"behind task {ahead[0].id} ({trace.plan_of(ahead[0]).title})"
        reasons.append(Reason(f"queued{spent} {behind}", ahead[0].id))
    elif task.ready_ns is not None and task.ready_ns > task.submit_ns:
        reasons.append(Reason(f"took {duration(task.ready_ns - task.submit_ns)} to reach the device"))
    if held := held_by(trace, task, task.moment):
        until = task.start_ns if trace.plan_of(task).resource else task.end_ns
        spent = "waits" if until is None or task.ready_ns is None else f"waited {duration(until - task.ready_ns)}"
        reasons.append(held._replace(text=f"{spent} for {held.text}"))
    reasons += _decisions(trace, task)
    cold_ns, shared_ns = trace.delays(task)
    reasons += [Reason(f"lost {duration(cold_ns)} on inputs that were not in L2")] * bool(cold_ns)
    reasons += [Reason(f"lost {duration(shared_ns)} sharing the memory's bandwidth")] * bool(shared_ns)
    return reasons


class StreamState(NamedTuple):
    stream_id: int
    state: str
    """idle, queued, blocked or running."""
    head: Task | None
    done: int
    unfinished: int
    """Submitted and not ended, the head among them."""
    reason: Reason | None


def head_state(trace: Trace, stream_id: int, moment: Moment) -> str:
    """Like a StreamState's, with one seek."""
    for head in trace.following(stream_id, moment, 1):
        return task_state(trace, head, moment).replace("future", "idle")
    return "idle"


def stream_state(trace: Trace, stream_id: int, moment: Moment) -> StreamState:
    upcoming, last = trace.following(stream_id, moment, 1), trace.last_of(stream_id)
    total = last.position + 1 if last else 0
    if not upcoming or upcoming[0].submit_ns > moment.time_ns:
        return StreamState(stream_id, "idle", None, upcoming[0].position if upcoming else total, 0, None)
    head = upcoming[0]
    later = trace.first_from(moment, True, "t.submit_ns > ?", (moment.time_ns,), stream_id)
    if later is None:
        sql = """SELECT * FROM _task INDEXED BY _task_by_stream
                 WHERE stream_id = ? AND end_ns IS NULL AND submit_ns > ? ORDER BY id LIMIT 1"""
        later = trace.one(Task, sql, stream_id, moment.time_ns)
    state = task_state(trace, head, moment)
    reason = held_by(trace, head, moment) if state == "blocked" else None
    unfinished = (later.position if later else total) - head.position
    return StreamState(stream_id, state, head, head.position, unfinished, reason)


def streams_at(trace: Trace, moment: Moment, device: int | None = None) -> list[dict[str, Any]]:
    """Every stream that is alive or has run something, for people and for JSON."""
    found = []
    sql = "SELECT id FROM _stream WHERE created_ns <= ? AND device = coalesce(?, device) ORDER BY device, id"
    for stream_id in trace.all(int, sql, max(moment.time_ns, 0), device):
        stream, now = trace.stream(stream_id), stream_state(trace, stream_id, moment)
        gone = stream.destroyed_ns is not None and stream.destroyed_ns < moment.time_ns
        if gone or (stream.number is None and now.head is None):
            continue
        found.append({
            "device": stream.device, "stream": stream.number, "priority": stream.priority, "state": now.state,
            "done": now.done, "unfinished": now.unfinished, "task_id": now.head and now.head.id,
            "task": now.head and trace.plan_of(now.head).title, "waits_for": now.reason and now.reason.text,
        })  # fmt: skip
    return found


def events_at(trace: Trace, moment: Moment, most: int = 200) -> list[dict[str, Any]]:
    """The newest events and notifies that are alive."""
    sql = """SELECT * FROM _signal WHERE created_ns <= ?1 AND coalesce(destroyed_ns >= ?1, 1)
             ORDER BY id DESC LIMIT ?2"""
    signals = trace.all(Signal, sql, moment.time_ns, most)[::-1]
    latest: dict[int, dict[str, Any]] = {signal.id: {"state": "never recorded", "waiting": []} for signal in signals}
    sql = """SELECT t.*, l.signal_id FROM _task t JOIN _launch l ON l.id = t.launch_id
             WHERE l.signal_id >= ? AND t.submit_ns <= ? ORDER BY t.id"""
    for *row, signal_id in trace.rows(sql, (signals[0].id if signals else LAST_ID, moment.time_ns)):
        if signal_id in latest:
            _note_use(trace, latest[signal_id], Task(*row), moment)
    return [
        {"name": s.name, "flavour": s.flavour, "device": s.device, "record_task_id": None} | latest[s.id]
        for s in signals
    ]


def _note_use(trace: Trace, entry: dict[str, Any], task: Task, moment: Moment) -> None:
    launch, ended = trace.launch(task.launch_id), task.end_ns is not None and task.moment <= moment
    if launch.plan.kind == "record":
        state = "record queued" if not ended else "recorded" if task.status == "ok" else "record dropped"
        entry.update(state=state, record_task_id=task.id)
    elif not ended:
        if launch.plan.kind == "wait":
            entry["waiting"].append(task.id)
    elif task.status == "ok" and entry["state"] == "recorded":
        flavour = trace.signal(launch.signal_id or 0).flavour
        if flavour == "notify" or (flavour == "flagged" and launch.plan.kind == "control"):
            entry["state"] = "reset"


def pools_at(trace: Trace, moment: Moment) -> list[dict[str, Any]]:
    from npudbg.analysis.memory.history import history_of  # It needs NumPy, which the first screen does without.

    history = history_of(trace)
    return history.pools_at(history.count_at(moment.time_ns))
