"""Cuts a trace down to what its first fault depends on, and proves by a replay that it still fails."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from npudbg.analysis.work import work_of
from npudbg.errors import NpudbgError
from npudbg.replay.player import Progress
from npudbg.replay.replaying import check_output, codes, play
from npudbg.replay.script import Script
from npudbg.trace.queries import replay as queries
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Allocation, Call, Error, Task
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
_WIDER_CHOICES = ((), ("events.",), ("events.", "callbacks.", "memory.", "pools.", "graphs.", "compound"))
"""The operations that each attempt keeps beside the set-up."""
_BLAME = ("operand", "element", "value", "valid")
"""The details that must agree for a fault to be the same one."""


def _needed_tasks(trace: Trace, failed: Task) -> list[Task]:
    """Return the failed task, and those whose outputs reach its inputs."""
    needed = [failed]
    wanted = Ranges(work_of(trace, failed.launch_id).reads)
    for task in trace.tasks_from(failed.moment_before, False):
        if not wanted:
            break
        work = work_of(trace, task.launch_id)
        if task.status == "ok" and wanted.overlaps(work.writes):
            needed.append(task)
            wanted.remove(work.writes)
            wanted.add(work.reads)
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
    calls = [c for c in script.calls if c.start_ns <= (error.time_ns or 0) or c.id <= (error.report_call_id or 0)]
    core = {task.call_id for task in tasks} | _needed_memory_calls(trace, tasks, trace.parse(error.details))
    core.add(error.report_call_id)
    for extra in _WIDER_CHOICES:
        chosen: list[Call] = []
        synced: set[object] = set()
        for call in calls:
            name, arguments = script.operation(call)
            key = call.thread_id, name, arguments
            if call.id in core or (name.startswith((*_SETUP, *extra)) and name not in _IDLE and call.result == 0):
                chosen.append(call)
                synced.clear()
            elif name in _SYNCS and call.result == 0 and key not in synced:  # One after each kept call is enough.
                chosen.append(call)
                synced.add(key)
        yield chosen
    yield calls


def _script(script: Script, chosen: list[Call], whole: bool) -> Script:
    if whole:
        return Script(chosen, script.operations, script.holds)
    kept = {call.id for call in chosen}
    last = chosen[-1].id
    takes_handle = [
        c for c in script.calls if c.id < last and c.result == 0 and script.operation(c)[0] in _TAKE_A_HANDLE
    ]
    skipped = [call for call in takes_handle if call.id not in kept]
    # With no gaps between them: the time that the calls left out took is no part of the failure.
    calls = [call._replace(start_ns=at, end_ns=at + 1) for at, call in enumerate(sorted(chosen + skipped))]
    return Script(calls, script.operations, [], frozenset(call.id for call in skipped))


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
