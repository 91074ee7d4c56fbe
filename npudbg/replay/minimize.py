"""Cuts a trace down to what its first fault depends on, and proves by a replay that it still fails."""

import dataclasses
import tempfile
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from msgspec import structs

from npudbg.analysis.work import work_of
from npudbg.errors import NpudbgError
from npudbg.replay.player import Progress
from npudbg.replay.replaying import check_output, codes, play
from npudbg.replay.script import Operation, Script
from npudbg.runtime.ops.recorded import COMPOUND
from npudbg.trace.queries import replay as queries
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Allocation, Call, Error, Moment, Task
from npudbg.trace.run_options import options_of
from npudbg.trace.writer import seal

_SETUP = (
    "devices.",
    "streams.create",
    "streams.destroy",
    "streams.configure",
    "streams.set_",
    "pools.create",
    "communicators.",
    "processes.set_rank",
)
_SYNCS = ("streams.synchronize", "streams.is_idle", "devices.synchronize")
_IDLE = ("devices.current_context", "devices.synchronize")
_TAKE_A_HANDLE = ("events.create", "events.create_notify")
_WIDER_CHOICES = ((), ("events.",), ("events.", "callbacks.", "memory.", "pools.", "graphs.", COMPOUND))
"""The operations that each attempt keeps beside the set-up."""
_BLAME = ("operand", "element", "value", "valid")
"""The details that must agree for a fault to be the same one."""


def _with_other_ranks(trace: Trace, task: Task) -> list[Task]:
    """Return a task and, if it is a collective's, those of the other ranks, which end with it."""
    plan = trace.plan_of(task)
    if plan.kind != "collective" or task.end_ns is None:
        return [task]
    from_then_on = trace.tasks_from(Moment(task.end_ns, 0), True)
    at_once = takewhile(lambda other: other.end_ns == task.end_ns, from_then_on)
    return [one for one in at_once if trace.plan_of(one).attrs.get("communicator") == plan.attrs.get("communicator")]


def _steps_of(script: Script, call: Call) -> list[Operation]:
    """Return a call's operations, less the frees that a framework's calls carry along."""
    name, arguments = script.operation(call.operation_id)
    if name != COMPOUND:
        return [(name, arguments)]
    steps = [script.operation(step) for step in arguments]
    return [step for step in steps if not step[0].startswith("memory.free")] or steps


def _needed_tasks(trace: Trace, failed: Task) -> list[Task]:
    """Return the failed task, and those whose outputs reach its inputs."""
    needed = _with_other_ranks(trace, failed)
    wanted = Ranges(read for task in needed for read in work_of(trace, task.launch_id).reads)
    for task in trace.tasks_from(failed.moment_before, False):
        if not wanted:
            break
        work = work_of(trace, task.launch_id)
        if task.status == "ok" and wanted.overlaps(work.writes):
            wanted.remove(work.writes)
            for part in _with_other_ranks(trace, task):
                needed.append(part)
                wanted.add(work_of(trace, part.launch_id).reads)
    return needed


def _needed_memory_calls(trace: Trace, tasks: list[Task], details: dict[str, Any]) -> set[int | None]:
    """Return the ids of the calls that allocated and freed the tasks' operands."""
    operands = ((task, operand) for task in tasks for operand in trace.launch(task.launch_id).operands)
    uses = {(operand.address, task.submit_ns) for task, operand in operands if operand.address}
    owners: set[Allocation | None] = {trace.allocation_at(address, time_ns) for address, time_ns in uses}
    if details.get("allocation_id"):
        owners.add(trace.allocation(details["allocation_id"]))
    return {call_id for owner in owners if owner for call_id in (owner.alloc_call_id, owner.free_call_id)}


def _attempts(trace: Trace, script: Script, error: Error, failed: Task) -> Iterator[list[Call]]:
    """Yield ever larger choices of calls. A fault that a race causes needs the timing of all of them."""
    tasks = _needed_tasks(trace, failed)
    calls = [c for c in script.calls() if c.start_ns <= (error.time_ns or 0) or c.id <= (error.report_call_id or 0)]
    core = {task.call_id for task in tasks} | _needed_memory_calls(trace, tasks, trace.parse(error.details))
    core.add(error.report_call_id)
    for extra in _WIDER_CHOICES:
        chosen: list[Call] = []
        synced: set[object] = set()
        for call in calls:
            steps = _steps_of(script, call)
            names = [name for name, _ in steps if name not in _IDLE]
            key = call.thread_id, *steps
            is_kind_kept = any(name.startswith(_SETUP) for name in names) or (names and names[0].startswith(extra))
            is_all_kept = COMPOUND in extra and script.operation(call.operation_id)[0] == COMPOUND
            if call.id in core or ((is_kind_kept or is_all_kept) and call.result == 0):
                chosen.append(call)
                synced.clear()
            elif all(name in _SYNCS for name, _ in steps) and call.result == 0 and key not in synced:
                chosen.append(call)  # One after each kept call is enough.
                synced.add(key)
        yield chosen
    yield calls


def _script(script: Script, chosen: list[Call], whole: bool) -> Script:
    if whole:
        return script.with_only(chosen)
    kept = {call.id for call in chosen}
    last = chosen[-1].id
    succeeded = (call for call in script.calls() if call.id < last and call.result == 0)
    takes_handle = [call for call in succeeded if script.operation(call.operation_id)[0] in _TAKE_A_HANDLE]
    skipped = [call for call in takes_handle if call.id not in kept]
    # With no gaps between them: the time that the calls left out took is no part of the failure.
    # Calls that overlapped still do, since one rank may wait for another's next call.
    calls = sorted(chosen + skipped)
    times = sorted({time_ns for call in calls for time_ns in (call.start_ns, call.end_ns) if time_ns is not None})
    closer: dict[int | None, Any] = {None: None} | {time_ns: at for at, time_ns in enumerate(times)}
    calls = [call._replace(start_ns=closer[call.start_ns], end_ns=closer[call.end_ns]) for call in calls]
    skipped_ids = frozenset(call.id for call in skipped)
    return dataclasses.replace(script.with_only(calls), holds=[], skipped=skipped_ids, has_recorded_times=False)


def _signature(trace: Trace) -> tuple[object, ...] | None:
    """Return what identifies the trace's first fault."""
    if error := trace.first_fault():
        details = trace.parse(error.details)
        if task := trace.task(error.task_id):
            return error.code, trace.plan_of(task).name, trace.stack(task.stack_id), *map(details.get, _BLAME)
    return None


def _injections(trace: Trace, chosen: list[Call]) -> tuple[str, ...]:
    """Return the specs that fired on kept tasks, aimed at those tasks' new ids."""
    kept = {call.id for call in chosen}
    ids = [task.id for task in queries.tasks_as_submitted(trace) if task.call_id in kept]
    fired = trace.parse(trace.meta.get("injected", "{}"))
    return tuple(f"{spec.partition('@')[0]}@task={ids.index(task) + 1}" for spec, task in fired.items() if task in ids)


def minimize(trace: Trace, output: Path, replace: bool, progress: Progress | None = None) -> dict[str, Any]:
    check_output(trace, output)
    error = trace.first_fault()
    failed = error and trace.task(error.task_id)
    if not error or not failed:
        raise NpudbgError(f"{trace.path} has no device fault to keep. Replay it without --minimize.")
    script = Script.of(trace)
    wanted = _signature(trace)
    attempts = list(_attempts(trace, script, error, failed))
    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
        path = Path(folder, "attempt.db")
        for chosen in attempts:
            options = structs.replace(options_of(trace), inject=_injections(trace, chosen))
            play(trace, _script(script, chosen, chosen is attempts[-1]), options, path, True, progress=progress)
            with Trace(path) as attempt:
                if _signature(attempt) != wanted:
                    continue
                # The file that the user gets is a replay of the attempt: the proof that it stands alone.
                play(attempt, Script.of(attempt), options, output, replace, origin=trace.path.name)
            seal(output, shrink=True)
            with Trace(output) as small:
                same = _signature(small) == wanted
                return {
                    "identical": same,
                    "first_difference": None,
                    "codes": codes(small),
                    "still_fails": same,
                    "tasks": small.extent[0],
                    "recorded_tasks": trace.extent[0],
                    "source": "simulated",
                }
    if "data_budget" in trace.meta:
        raise NpudbgError(f"{trace.path} lacks data that its fault needs. Record it again with a larger --max-data.")
    raise NpudbgError(
        f"The fault in {trace.path} does not come back in a replay, so there is nothing to minimise. "
        f"`npudbg replay {trace.path}` shows the first difference."
    )
