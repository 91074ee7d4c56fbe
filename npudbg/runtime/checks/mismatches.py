"""Ranks whose collective calls do not agree, side by side at their first difference."""

from collections.abc import Sequence
from typing import cast

from npudbg._core.engine import Task
from npudbg.runtime.state.communicators import Meeting
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Stream
from npudbg.trace.rows import Site

_MOST_SITES = 8


def ranks_text(ranks: Sequence[int]) -> str:
    if len(ranks) > 2 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]}–{ranks[-1]}"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _meeting_of(machine: Machine, task: Task | None) -> Meeting | None:
    return machine.meetings.get(task) if task else None


def _instead(machine: Machine, meeting: Meeting, rank: int) -> tuple[str, int | None]:
    """What a rank does that has not made the call, and where."""
    group = meeting.group
    if rank in group.left:
        return "no call: it destroys its communicator", group.left[rank]
    if rank not in group.devices:
        return "no call: it has not joined the communicator", None
    streams = [s for s in machine.streams.values() if s.context.device.number == group.devices[rank]]
    for head in (stream.head() for stream in streams):
        if head and (other := _meeting_of(machine, head)):
            call = next(other.calls[r] for r, task in other.tasks.items() if task is head)
            return f"no call: it waits in {call}, {other.title}", head.stack_id
    return "no call", None


def _row(machine: Machine, meeting: Meeting, rank: int) -> tuple[str, int | None]:
    if rank not in meeting.calls:
        return _instead(machine, meeting, rank)
    task, text = meeting.tasks[rank], str(meeting.calls[rank])
    head = task.stream.head()
    if not meeting.disagrees and head and head is not task and (other := _meeting_of(machine, head)):
        call = next(other.calls[r] for r, one in other.tasks.items() if one is head)
        return f"first {call}, {other.title}, and only then {text}", head.stack_id
    return text, task.stack_id


def _tell(machine: Machine, meeting: Meeting, what: str, advice: str, with_absent: bool) -> None:
    """Only a communicator's first is told, since the later ones follow from it."""
    finding = machine.findings.known.get(("collective-mismatch", meeting.group))
    if finding and meeting.group.first_mismatch is not meeting:
        return
    rows: dict[tuple[str, int | None], list[int]] = {}
    for rank in meeting.ranks if with_absent else sorted(meeting.calls):
        rows.setdefault(_row(machine, meeting, rank), []).append(rank)
    width = max(len(ranks_text(ranks)) for ranks in rows.values())
    lines, sites = [f"At {meeting.title}, {what}:"], []
    for (text, stack_id), ranks in rows.items():
        lines.append(f"  {ranks_text(ranks):<{width}}  {text}" + (f", at {at(stack_id)}" if stack_id else ""))
        task = meeting.tasks.get(ranks[0])
        sites += [Site("rank", stack_id, ranks_text(ranks).partition(" ")[2], task and task.id)] * bool(stack_id)
    meeting.group.first_mismatch = meeting
    if finding := finding or machine.findings.first("collective-mismatch", meeting.group):
        finding.tell("\n".join(lines), advice, sites[:_MOST_SITES])


def on_call(machine: Machine, meeting: Meeting, rank: int | None) -> None:
    """After a rank's call, or after one has destroyed its communicator."""
    first = next(iter(meeting.calls.values()))
    if rank is not None and meeting.calls[rank].differences(first):
        meeting.disagrees = True
    if meeting.disagrees:
        words = dict.fromkeys(word for call in meeting.calls.values() for word in call.differences(first))
        advice = "Make every rank call the same collectives in the same order, with equal counts and types."
        _tell(machine, meeting, f"the ranks differ in {' and '.join(words)}", advice, with_absent=False)
    elif any(gone in meeting.ranks and gone not in meeting.calls for gone in meeting.group.left):
        _absent(machine, meeting)
    elif meeting.arrived and len(meeting.calls) == len(meeting.ranks):
        on_wait(machine, meeting)


def _absent(machine: Machine, meeting: Meeting) -> None:
    missing = [rank for rank in meeting.ranks if rank not in meeting.calls]
    if not (meeting.failure or meeting.group.aborted_by):
        advice = "Make every rank reach this call: look for a branch, an early return or a loop of another length."
        _tell(
            machine, meeting, f"{ranks_text(missing)} never call{'s' * (len(missing) == 1)}", advice, with_absent=True
        )


def on_wait(machine: Machine, meeting: Meeting) -> None:
    """Look for meetings that each have a rank queued behind the next."""
    visited: set[Meeting | None] = set()
    frontier = [meeting]
    while frontier:
        here = frontier.pop()
        heads = {task.stream.head() for rank, task in here.tasks.items() if task.start_ns < 0} - set(
            here.tasks.values()
        )
        for other in {_meeting_of(machine, head) for head in heads} - visited - {None}:
            if other is meeting:
                advice = "Queue the collectives in one order on all ranks. Let one side of each pair receive first."
                return _tell(machine, meeting, "the ranks differ in order", advice, with_absent=True)
            visited.add(other)
            frontier += [other] if other and other.started_ns is None else []
    return None


def on_standstill(machine: Machine) -> None:
    """No more calls will come, so a meeting that lacks one never takes place."""
    waiting = [m for group in machine.groups.values() for m in group.meetings.values() if m.arrived]
    for meeting in sorted(waiting, key=lambda meeting: min(task.id for task in meeting.tasks.values())):
        devices = [machine.devices[meeting.group.devices[r]] for r in meeting.ranks if r in meeting.group.devices]
        is_explained = any(group.first_mismatch for group in machine.groups.values())
        if len(meeting.calls) < len(meeting.ranks) and not (is_explained or any(d.broken_by for d in devices)):
            _absent(machine, meeting)


def waits_for(machine: Machine, task: Task) -> tuple[str, Stream | None]:
    """For a deadlock's chain: why a collective's task stands, and the stream that holds it up."""
    meeting = _meeting_of(machine, task)
    if meeting is None or meeting.disagrees:
        return "the ranks' calls do not agree", None
    late = [rank for rank in meeting.ranks if rank not in meeting.arrived]
    behind = next((meeting.tasks[rank].stream for rank in late if rank in meeting.tasks), None)
    return f"{meeting.title} waits for {ranks_text(late)}", cast("Stream | None", behind)
