"""Crash dumps: each fault with the state around it, and which faults follow from which."""

from math import prod
from typing import Any

import numpy as np

from npudbg.analysis import logged_dumps, origin, state, statistics, values
from npudbg.analysis.kernel import Inside, OpenKernel
from npudbg.analysis.memory import failures
from npudbg.analysis.memory.history import history_of
from npudbg.analysis.work import work_of
from npudbg.diagnosis.codes import FATAL, Code, meaning
from npudbg.diagnosis.error_bits import error_bits_meaning
from npudbg.errors import NpudbgError
from npudbg.text import size
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Error, Moment, Operand, Task
from npudbg.trace.run_options import options_of

Dump = dict[str, Any]

_TASKS_BEFORE = 8
_PREVIEW = 16
_LARGEST_PREVIEWED = 64 << 20
_LONGEST_TRAIL = 200_000


def role_of(fault_id: int, caused_by: int | None) -> str:
    return "consequence" if caused_by else "first cause" if fault_id == 1 else "separate cause"


def _code(trace: Trace, stack_id: int | None) -> str | None:
    frames = trace.stack(stack_id)
    return trace.code(frames[trace.telling_depth(stack_id)]) if frames else None


def _failed_task(trace: Trace, error: Error) -> Task:
    task = trace.task(error.task_id)
    if task is None:
        raise trace.damaged(f"the failed task {error.task_id} is missing")
    return task


def causes(trace: Trace, errors: list[Error]) -> dict[int, int]:
    """For each fault that follows from an earlier one, that one's id.

    A failed or dropped task leaves its outputs stale. Whatever is computed from them is spoiled too.
    """
    if trace.is_imported:
        return logged_dumps.causes(trace, errors)
    errors = [error for error in errors if error.task_id]
    if len(errors) < 2:
        return {}
    by_task = {error.task_id: error for error in errors}
    found: dict[int, int] = {}
    spoiled: dict[int, Ranges] = {}
    is_served, seen = trace.has_requests(), dict[object, int]()
    last_root, last = errors[0].id, _failed_task(trace, errors[-1]).moment
    for task in trace.tasks_from(_failed_task(trace, errors[0]).moment_before, True, limit=_LONGEST_TRAIL):
        if task.moment > last:
            break
        work, error = work_of(trace, task.launch_id), by_task.get(task.id)
        root = next((root for root, ranges in spoiled.items() if ranges.overlaps(work.reads)), None)
        if error:
            details = trace.parse(error.details)
            by_itself = "injected" in details or "address" in details or error.code in FATAL
            if error.code == Code.WAIT_TIMEOUT and error.id != last_root and _lost_record(trace, task):
                root = last_root
            if trace.plan_of(task).kind == "collective" and (first := _first_rank(trace, errors, error)):
                root, by_itself = found.get(first, first), False
            if is_served and "value" in details:  # A server runs a bad sample again, to find it.
                root = seen.setdefault((trace.launch(task.launch_id).node, details["value"]), error.id)
                root = None if root == error.id else root
            if root is not None and not by_itself:
                found[error.id] = root
            root = last_root = found.get(error.id, error.id)
        elif task.status == "dropped":
            root = last_root
        for ranges in spoiled.values():
            ranges.remove(work.writes)
        if root is not None:
            spoiled.setdefault(root, Ranges()).add(work.writes)
    return found


def _first_rank(trace: Trace, errors: list[Error], error: Error) -> int | None:
    """The earlier fault that this rank of a collective only heard of."""
    follows = trace.parse(error.details).get("follows_task_id")
    same = (e.id for e in errors if e.id < error.id and (e.task_id == follows or e[1:3] == error[1:3]))
    return next(same, None)


def _lost_record(trace: Trace, wait: Task) -> bool:
    where = "t.status = 2 AND t.launch_id IN (SELECT id FROM _launch WHERE signal_id = ?)"
    return bool(trace.first_from(wait.moment, False, where, (trace.launch(wait.launch_id).signal_id,)))


def bad_bytes(trace: Trace, task: Task, details: dict[str, Any]) -> tuple[Operand, int, int] | None:
    """The operand that a fault blames, and the offset and size of the bad element in it, or of all."""
    operand = next((o for o in trace.launch(task.launch_id).operands if o.name == details.get("operand")), None)
    if operand is None:
        return None
    if "position" not in details:
        return operand, 0, operand.size_bytes
    item = operand.size_bytes // max(prod(operand.shape), 1)
    return operand, details["position"] * item, item


def _writers(trace: Trace, task: Task, details: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Who wrote the bad value; None if the fault is not about a value."""
    blamed = bad_bytes(trace, task, details)
    if blamed is None or "error_bits" in details or blamed[0].space != "device":
        return None
    hops = origin.chain(trace, (blamed[0].address or 0) + blamed[1], blamed[2], task.moment_before)
    return [
        {
            "task_id": hop.task.id,
            "text": origin.describe(trace, hop),
            "code": _code(trace, hop.task.stack_id),
            "stack": trace.stack_json(hop.task.stack_id),
        }
        for hop in hops
    ]


def _operand(trace: Trace, task: Task, operand: Operand) -> dict[str, Any]:
    owner = trace.allocation_at(operand.address, task.moment.time_ns) if operand.address else None
    found: dict[str, Any] = {
        "name": operand.name, "dtype": operand.dtype, "shape": list(operand.shape), "space": operand.space,
        "address": operand.address, "size_bytes": operand.size_bytes, "allocation_id": owner and owner.id,
        "allocated_at": owner and trace.site(owner.alloc_stack_id), "first_values": None, "statistics": None,
        "note": "too large to show here; use `print` with a slice",
    }  # fmt: skip
    if operand.size_bytes <= _LARGEST_PREVIEWED:
        try:
            data = values.operand_values(trace, task, operand)
        except NpudbgError as error:
            return found | {"note": str(error)}
        known = None if data.known is None else np.ravel(data.known)[:_PREVIEW]
        first = values.Values(np.ravel(data.array)[:_PREVIEW], known)
        found |= {"first_values": statistics.as_lists(first), "note": data.note}
        found["statistics"] = None if data.missing else statistics.summarize(data)._asdict()
    return found


def _core(trace: Trace, task: Task, details: dict[str, Any]) -> dict[str, Any] | None:
    """Work is dealt to blocks in equal runs, and block k runs on the k-th of the task's cores."""
    plan, blamed = trace.plan_of(task), bad_bytes(trace, task, details)
    if plan.kind != "kernel" or plan.resource is None:
        return None
    block, pipe = 0, None
    if blamed:
        operand, offset, _ = blamed
        pipe = "scalar"
        if "error_bits" in details:
            offset, pipe = (
                details.get("address", 0) - (operand.address or 0),
                "mte3" if operand.is_output else "mte2",
            )
        block = min(max(offset, 0) * plan.units // max(operand.size_bytes, 1), plan.units - 1)
    cycles = (task.duration_ns or 0) * options_of(trace).chip.cores.clock_mhz // 1000
    return {
        "kind": plan.resource,
        "id": block,
        "block": block,
        "blocks": plan.units,
        "pipe": pipe,
        "cycles": cycles,
    }


def _instruction(trace: Trace, task: Task) -> dict[str, Any] | None:
    """The instruction at which a tiled kernel failed, with its block's buffers as they then were."""
    opened = OpenKernel(trace, task)
    if opened.fault is None:
        return None
    inside, run = Inside(opened, opened.fault), opened.run_to(trace, opened.fault)
    buffers, views = inside.buffers(), inside.views()
    for buffer in buffers:
        first = None if isinstance(run, str) else np.ravel(run.array(views[buffer["name"]], 0))[:_PREVIEW]
        buffer["first_values"] = None if first is None else statistics.as_lists(values.Values(first))
    return inside.describe() | {"blocks": len(opened.program.block_starts), "buffers": buffers}


def _brief(trace: Trace, task: Task) -> dict[str, Any]:
    return {
        "task_id": task.id, "name": trace.plan_of(task).title, "stream": trace.stream(task.stream_id).number,
        "status": task.status, "end_ns": task.end_ns, "site": trace.site(task.stack_id),
    }  # fmt: skip


def _allocation(trace: Trace, allocation_id: int | None, time_ns: int) -> dict[str, Any] | None:
    if allocation_id is None:
        return None
    found = trace.allocation(allocation_id)
    freed = found.free_ns is not None and found.free_ns <= time_ns
    return {
        "id": found.id, "address": found.address, "size_bytes": found.size_bytes,
        "alloc_stack": trace.stack_json(found.alloc_stack_id),
        "free_stack": trace.stack_json(found.free_stack_id) if freed else None,
    }  # fmt: skip


def _shared(trace: Trace, error: Error, caused_by: int | None, stack_id: int | None) -> Dump:
    """What the dumps of a device fault and of a failed allocation both have."""
    report = trace.call(error.report_call_id)
    frames = trace.stack(stack_id) + trace.stack(report and report.stack_id)
    # Tasks that a fault drops end at the same instant, so the state is taken just before it.
    before = Moment((error.time_ns or 0) - 1, LAST_ID)
    earlier = list(trace.tasks_from(before, False, limit=_TASKS_BEFORE))[::-1]
    return {
        "id": error.id, "code": error.code, "meaning": meaning(error.code), "message": error.message,
        "role": role_of(error.id, caused_by), "caused_by": caused_by, "fatal": error.code in FATAL,
        "injected": trace.parse(error.details).get("injected"), "source": trace.meta.get("source"),
        "chip": trace.meta.get("chip"), "time_ns": error.time_ns, "device": error.device,
        "launch_stack": trace.stack_json(stack_id), "report_call": report and trace.name(report.name_id),
        "report_stack": report and trace.stack_json(report.stack_id),
        "source_lines": {f"{frame.file}:{frame.line}": trace.code(frame) for frame in frames},
        "tasks_before": [_brief(trace, task) for task in earlier], "streams": state.streams_at(trace, before),
        "events": state.events_at(trace, before), "pools": state.pools_at(trace, before), "out_of_memory": None,
    }  # fmt: skip


def _memory_dump(trace: Trace, error: Error) -> Dump:
    history, index = history_of(trace), trace.parse(error.details).get("memory_event_id", 0) - 1
    if index not in failures.failed(history):
        raise trace.damaged(f"the memory event of error {error.id} is missing")
    found = failures.failure(trace, history, index, failures.saviours(history))
    shared = _shared(trace, error, None, int(history.events["stack"][index]))
    cause = "a failure was injected, though it is judged as" if shared["injected"] else "the cause is"
    message = f"Out of memory for {size(found['requested_bytes'])} on device {error.device}: {cause} {found['verdict']}"
    return (
        shared | dict.fromkeys(("stream", "task", "task_id", "kernel")) | {"message": message, "out_of_memory": found}
    )


def dump(trace: Trace, error: Error, caused_by: int | None) -> Dump:
    if error.time_ns is None:
        dumped = trace.task(error.task_id)
        operands = [_operand(trace, dumped, one) for one in trace.launch(dumped.launch_id).operands] if dumped else []
        role = {"role": role_of(error.id, caused_by), "caused_by": caused_by, "operands": operands}
        return logged_dumps.logged_dump(trace, error) | role
    if error.task_id is None:
        return _memory_dump(trace, error)
    task, details = _failed_task(trace, error), trace.parse(error.details)
    launch, core = trace.launch(task.launch_id), _core(trace, task, details)
    execution = trace.execution(task)
    instruction = _instruction(trace, task) if "instruction" in details else None
    if core and instruction:
        core |= {"id": instruction["core"], "cycles": instruction["end_cycle"] or instruction["start_cycle"] or 0}
        core |= {key: instruction[key] for key in ("block", "blocks", "pipe")}
    bits = details.get("error_bits", 0) if core and core["kind"] != "aicpu" and error.code not in FATAL else None
    index = {key: details[key] for key in ("operand", "element", "value", "valid")} if "valid" in details else None
    return _shared(trace, error, caused_by, task.stack_id) | {
        "stream": trace.stream(task.stream_id).number, "task": task.position & 0xFFFF, "task_id": task.id,
        "node": launch.node, "model": execution and execution.model, "execution": execution and execution.number,
        "core_code": details.get("core_code"), "forward_stack": trace.stack_json(launch.forward_stack_id) or None,
        "kernel": launch.plan.name, "op_type": launch.plan.op_type, "core": core, "instruction": instruction,
        "error_bits": bits, "error_bits_meaning": None if bits is None else error_bits_meaning(bits),
        "bad_index": index, "bad_address": details.get("address"),
        "nearest_allocation": _allocation(trace, details.get("allocation_id"), error.time_ns),
        "written_by": _writers(trace, task, details),
        "operands": [_operand(trace, task, operand) for operand in launch.operands],
        "dropped_tasks": trace.value("SELECT count(*) FROM _task WHERE end_ns = ? AND status = 2", task.end_ns),
    }  # fmt: skip


def dumps(trace: Trace, limit: int) -> list[Dump]:
    errors = trace.errors(limit)
    roots = causes(trace, errors)
    return [dump(trace, error, roots.get(error.id)) for error in errors]
