"""What streams, events and pools are doing at a moment, and why."""

from typing import Any, NamedTuple

from npudbg.chips.engines import ENGINES
from npudbg.text import counted, duration, size
from npudbg.trace.queries import state as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment, Task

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
    **ENGINES,
}


def _was_made_to_hang(trace: Trace, task: Task) -> bool:
    injected = trace.parse(trace.meta["injected"]) if "injected" in trace.meta else {}
    return any(spec.lower().startswith("hang") and task_id == task.id for spec, task_id in injected.items())


def _can_block_once_started(trace: Trace, task: Task) -> bool:
    plan = trace.plan_of(task)
    if plan.kind == "collective" and (task.cause_id or task.end_ns is None):
        return True
    return plan.kind == "wait" or plan.name == "blocking callback" or _was_made_to_hang(trace, task)


def task_state(trace: Trace, task: Task, moment: Moment) -> str:
    """Return `future`, `queued`, `blocked`, `running`, or the status that the task has ended with."""
    now_ns = moment.time_ns
    if task.end_ns is not None and task.moment <= moment:
        return task.status
    if task.submit_ns > now_ns:
        return "future"
    if task.start_ns is None or task.start_ns > now_ns:
        return "blocked" if task.ready_ns is not None and task.ready_ns <= now_ns else "queued"
    if not _can_block_once_started(trace, task):
        return "running"
    cause = trace.task(task.cause_id)
    return "running" if cause and cause.moment <= moment else "blocked"


class Reason(NamedTuple):
    """Why a task waits or waited."""

    text: str
    task_id: int | None = None
    """The task that it waits for."""


def _task_on_stream(trace: Trace, task: Task) -> str:
    return f"task {task.id} on {trace.stream_name(task.stream_id)}"


def _awaited_signal(trace: Trace, wait: Task, signal_id: int, moment: Moment) -> Reason:
    """Name the event or notify, and the record that let the wait pass or else one that is still pending."""
    signal = trace.signal(signal_id)
    name = f"{'notify' if signal.flavour == 'notify' else 'event'} {signal.name}"
    record = None
    if wait.cause_id:
        record = trace.task(wait.cause_id)
    elif wait.end_ns is None:
        record = queries.pending_record(trace, signal_id)
    if record is None:
        return Reason(f"{name}, of which no record is queued")
    late = ", not yet submitted" if record.submit_ns > moment.time_ns else ""
    return Reason(f"{name}, recorded by {_task_on_stream(trace, record)}{late}", record.id)


def held_by(trace: Trace, task: Task, moment: Moment) -> Reason | None:
    """Return what keeps or kept a task at the head of its stream, as a noun phrase."""
    launch = trace.launch(task.launch_id)
    plan = launch.plan
    if _was_made_to_hang(trace, task):
        return Reason("nothing: it was made to hang with --inject")
    if plan.kind == "wait" and launch.signal_id is not None:
        return _awaited_signal(trace, task, launch.signal_id, moment)
    if plan.kind == "collective" and not trace.is_imported:
        last = trace.task(task.cause_id)
        if last is None:
            return Reason("the other ranks") if task.end_ns is None else None
        return Reason(f"the last rank, which ran {_task_on_stream(trace, last)} first, and for the transfer", last.id)
    if plan.name == "blocking callback":
        return Reason("the host to run its callback")
    if plan.resource and task.ready_ns is not None and task.ready_ns != task.start_ns:
        needs = counted(plan.units, RESOURCE_NOUNS.get(plan.resource, plan.resource))
        holder = trace.task(task.cause_id)
        return Reason(f"{needs}, held by {_task_on_stream(trace, holder)}", holder.id) if holder else Reason(needs)
    return None


def _cost_term(name: str, value: float) -> str:
    """Return one term of a candidate's cost, in the unit that its name ends with."""
    word, _, unit = name.rpartition("_")
    if unit == "ns":
        return f"{word} {duration(value)}"
    if unit == "bytes":
        return f"{word} {size(value)}"
    return f"{name.replace('_', ' ')} {value:,.3g}"


def _decisions(trace: Trace, task: Task) -> list[Reason]:
    """Return why a task ran where and when it did, if affinity decided that."""
    reasons = []
    for decision in queries.decisions_about(trace, task):
        if decision.subject == "placement":
            reasons.append(Reason(f"why here? {decision.chosen}: {decision.reason}"))
        else:
            reasons.append(Reason(f"{decision.subject}: {decision.reason}"))
        for name, costs in queries.candidates_of(trace, decision):
            terms = ", ".join(_cost_term(term, value) for term, value in costs.items() if value) or "no cost"
            mark = "→" if name == decision.chosen else " "
            reasons.append(Reason(f" {mark} {name}: {terms}"))
    return reasons


def _imported_history(task: Task) -> list[Reason]:
    lag_ns = (task.start_ns or 0) - task.submit_ns
    # A task that seems to start before its launch was timed by another clock than the host's.
    if lag_ns > 0 and (task.call_id or task.span_id):
        return [Reason(f"started {duration(lag_ns)} after its launch")]
    return []


def history(trace: Trace, task: Task) -> list[Reason]:
    """Return where a task's time went between its submission and its end."""
    if trace.is_imported:
        return _imported_history(task)
    reasons = []
    ahead = next(iter(trace.preceding(task, 1)), None)
    if ahead and ahead.moment.time_ns > task.submit_ns and ahead.end_ns == task.ready_ns:
        spent = "" if task.ready_ns is None else f" {duration(task.ready_ns - task.submit_ns)}"
        reasons.append(Reason(f"queued{spent} behind task {ahead.id} ({trace.plan_of(ahead).title})", ahead.id))
    elif task.ready_ns is not None and task.ready_ns > task.submit_ns:
        reasons.append(Reason(f"took {duration(task.ready_ns - task.submit_ns)} to reach the device"))
    if held := held_by(trace, task, task.moment):
        until_ns = task.start_ns if trace.plan_of(task).resource else task.end_ns
        spent = "waits" if until_ns is None or task.ready_ns is None else f"waited {duration(until_ns - task.ready_ns)}"
        reasons.append(held._replace(text=f"{spent} for {held.text}"))
    reasons += _decisions(trace, task)
    cold_ns, shared_ns = trace.delays(task)
    if cold_ns:
        reasons.append(Reason(f"lost {duration(cold_ns)} on inputs that were not in L2"))
    if shared_ns:
        reasons.append(Reason(f"lost {duration(shared_ns)} sharing the memory's bandwidth"))
    return reasons


class StreamState(NamedTuple):
    stream_id: int
    state: str
    """`idle`, `queued`, `blocked` or `running`."""
    head: Task | None
    done: int
    unfinished: int
    """The number of tasks that were submitted and have not ended, the head among them."""
    reason: Reason | None


def head_state(trace: Trace, stream_id: int, moment: Moment) -> str:
    """Return only the `state` of `stream_state`, which takes fewer seeks."""
    upcoming = trace.following(stream_id, moment, 1)
    state = task_state(trace, upcoming[0], moment) if upcoming else "idle"
    return "idle" if state == "future" else state


def stream_state(trace: Trace, stream_id: int, moment: Moment) -> StreamState:
    last = trace.last_of(stream_id)
    total = last.position + 1 if last else 0
    upcoming = trace.following(stream_id, moment, 1)
    if not upcoming:
        return StreamState(stream_id, "idle", None, total, 0, None)
    head = upcoming[0]
    if head.submit_ns > moment.time_ns:
        return StreamState(stream_id, "idle", None, head.position, 0, None)
    later = queries.first_submitted_after(trace, stream_id, moment)
    submitted = later.position if later else total
    state = task_state(trace, head, moment)
    reason = held_by(trace, head, moment) if state == "blocked" else None
    return StreamState(stream_id, state, head, head.position, submitted - head.position, reason)


def streams_at(trace: Trace, moment: Moment, device: int | None = None) -> list[dict[str, Any]]:
    """Describe each stream that exists at the moment. The hidden stream of synchronous copies counts while in use."""
    described = []
    for stream_id in queries.stream_ids_at(trace, max(moment.time_ns, 0), device):
        stream = trace.stream(stream_id)
        if stream.destroyed_ns is not None and stream.destroyed_ns < moment.time_ns:
            continue
        now = stream_state(trace, stream_id, moment)
        if stream.number is None and now.head is None:
            continue
        described.append(
            {
                **({"rank": trace.process(stream.process_id).rank} if trace.is_a_job else {}),
                "device": stream.device,
                "stream": stream.number,
                "priority": stream.priority,
                "state": now.state,
                "done": now.done,
                "unfinished": now.unfinished,
                "task_id": now.head.id if now.head else None,
                "task": trace.plan_of(now.head).title if now.head else None,
                "waits_for": now.reason.text if now.reason else None,
            }
        )
    return described


def events_at(trace: Trace, moment: Moment, most: int = 200) -> list[dict[str, Any]]:
    """Describe the newest events and notifies that exist at the moment."""
    described: dict[int, dict[str, Any]] = {
        signal.id: {
            "name": signal.name,
            "flavour": signal.flavour,
            "device": signal.device,
            "record_task_id": None,
            "state": "never recorded",
            "waiting": [],
        }
        for signal in queries.live_signals(trace, moment.time_ns, most)
    }
    if described:
        for signal_id, task in queries.signal_uses(trace, min(described), moment.time_ns):
            if signal_id in described:
                _apply_use(trace, described[signal_id], task, moment)
    return list(described.values())


def _apply_use(trace: Trace, event: dict[str, Any], task: Task, moment: Moment) -> None:
    """Update the description of an event or a notify with one task that records, awaits or resets it."""
    kind = trace.plan_of(task).kind
    has_ended = task.end_ns is not None and task.moment <= moment
    if kind == "record":
        event["record_task_id"] = task.id
        if not has_ended:
            event["state"] = "record queued"
        else:
            event["state"] = "recorded" if task.status == "ok" else "record dropped"
    elif not has_ended:
        if kind == "wait":
            event["waiting"].append(task.id)
    elif task.status == "ok" and event["state"] == "recorded":
        is_reset = event["flavour"] == "flagged" and kind == "control"
        if is_reset or event["flavour"] == "notify":
            event["state"] = "reset"


def pools_at(trace: Trace, moment: Moment) -> list[dict[str, Any]]:
    """Describe each memory pool at the moment."""
    from npudbg.analysis.memory.history import history_of  # This imports NumPy, which the first screen does without.

    memory = history_of(trace)
    return memory.pools_at(memory.count_at(moment.time_ns))
