"""Crash dumps: each fault with the state around it, as the dictionaries that `dump --json` prints."""

from math import prod
from typing import Any

import numpy as np

from npudbg.analysis import logged_dumps, origin, state, statistics, values
from npudbg.analysis.fault_causes import causes as causes
from npudbg.analysis.fault_causes import failed_task
from npudbg.analysis.kernel import Inside, OpenKernel
from npudbg.analysis.memory import failures
from npudbg.chips.engines import ENGINES
from npudbg.diagnosis.codes import FATAL, meaning
from npudbg.diagnosis.error_bits import error_bits_meaning
from npudbg.errors import NpudbgError
from npudbg.text import size
from npudbg.trace.queries.faults import count_dropped_with
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Error, Moment, Operand, Plan, Task

Dump = dict[str, Any]

_TASKS_BEFORE = 8
_ELEMENTS_PREVIEWED = 16
_LARGEST_PREVIEWED_BYTES = 64 << 20


def role_of(fault_id: int, caused_by: int | None) -> str:
    if caused_by:
        return "consequence"
    return "first cause" if fault_id == 1 else "separate cause"


def bad_bytes(trace: Trace, task: Task, details: dict[str, Any]) -> tuple[Operand, int, int] | None:
    """Return the operand that a fault blames, with the offset and size of its bad element, or else of all of it."""
    operands = {operand.name: operand for operand in trace.launch(task.launch_id).operands}
    operand = operands.get(details.get("operand", ""))
    if operand is None:
        return None
    if "position" not in details:
        return operand, 0, operand.size_bytes
    item_bytes = operand.size_bytes // max(prod(operand.shape), 1)
    return operand, details["position"] * item_bytes, item_bytes


def _writers(trace: Trace, task: Task, details: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the tasks that the bad value came through, last first, or None if the fault is not about a value."""
    blamed = bad_bytes(trace, task, details)
    if blamed is None or "error_bits" in details:
        return None
    operand, offset, size_bytes = blamed
    if operand.space != "device":
        return None
    writers = []
    for hop in origin.chain(trace, (operand.address or 0) + offset, size_bytes, task.moment_before):
        frame = trace.telling_frame(hop.task.stack_id)
        writers.append(
            {
                "task_id": hop.task.id,
                "text": origin.describe(trace, hop),
                "code": trace.code(frame) if frame else None,
                "stack": trace.stack_json(hop.task.stack_id),
            }
        )
    return writers


def _preview(trace: Trace, task: Task, operand: Operand) -> dict[str, Any]:
    """Return an operand's first values and statistics, and a note on what is not known of them."""
    nothing = {"first_values": None, "statistics": None}
    if note := values.why_unwritten(task, operand):
        return nothing | {"note": note}
    if operand.size_bytes > _LARGEST_PREVIEWED_BYTES:
        return nothing | {"note": "too large to show here; use `print` with a slice"}
    try:
        data = values.operand_values(trace, task, operand)
    except NpudbgError as error:
        return nothing | {"note": str(error)}
    known = None if data.known is None else np.ravel(data.known)[:_ELEMENTS_PREVIEWED]
    first = values.Values(np.ravel(data.array)[:_ELEMENTS_PREVIEWED], known)
    return {
        "first_values": statistics.as_lists(first),
        "statistics": None if data.missing else statistics.summarize(data)._asdict(),
        "note": data.note,
    }


def _operands(trace: Trace, task: Task) -> list[dict[str, Any]]:
    described = []
    for operand in trace.launch(task.launch_id).operands:
        owner = trace.allocation_at(operand.address, task.moment.time_ns) if operand.address else None
        facts = {
            "name": operand.name,
            "dtype": operand.dtype,
            "shape": list(operand.shape),
            "space": operand.space,
            "address": operand.address,
            "size_bytes": operand.size_bytes,
            "allocation_id": owner.id if owner else None,
            "allocated_at": trace.site(owner.alloc_stack_id) if owner else None,
        }
        described.append(facts | _preview(trace, task, operand))
    return described


def _instruction(trace: Trace, task: Task) -> dict[str, Any] | None:
    """Return the instruction at which a tiled kernel failed, with its block's buffers as they then were."""
    opened = OpenKernel(trace, task)
    if opened.fault is None:
        return None
    inside = Inside(opened, opened.fault)
    run = opened.run_to(trace, opened.fault)
    views = inside.views()
    buffers = inside.buffers()
    for buffer in buffers:
        buffer["first_values"] = None
        if not isinstance(run, str) and (array := run.array(views[buffer["name"]], inside.block)) is not None:
            first = np.ravel(array)[:_ELEMENTS_PREVIEWED]
            buffer["first_values"] = statistics.as_lists(values.Values(first))
    return inside.describe() | {"blocks": len(opened.program.block_starts), "buffers": buffers}


def _core(plan: Plan, instruction: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return where a kernel failed. Only the kind of core is known, unless it ran instruction by instruction."""
    if plan.kind != "kernel" or plan.resource is None:
        return None
    if instruction is None:
        return {"kind": plan.resource, "id": None, "block": None, "blocks": None, "pipe": None, "cycles": None}
    return {
        "kind": plan.resource,
        "id": instruction["core"],
        "block": instruction["block"],
        "blocks": instruction["blocks"],
        "pipe": instruction["pipe"],
        "cycles": instruction["end_cycle"] or instruction["start_cycle"],
    }


def _task_in_brief(trace: Trace, task: Task) -> dict[str, Any]:
    return {
        "task_id": task.id,
        "name": trace.plan_of(task).title,
        "stream": trace.stream(task.stream_id).number,
        "status": task.status,
        "end_ns": task.end_ns,
        "site": trace.site(task.stack_id),
    }


def _allocation(trace: Trace, allocation_id: int | None, time_ns: int) -> dict[str, Any] | None:
    if allocation_id is None:
        return None
    allocation = trace.allocation(allocation_id)
    is_freed = allocation.free_ns is not None and allocation.free_ns <= time_ns
    return {
        "id": allocation.id,
        "address": allocation.address,
        "size_bytes": allocation.size_bytes,
        "alloc_stack": trace.stack_json(allocation.alloc_stack_id),
        "free_stack": trace.stack_json(allocation.free_stack_id) if is_freed else None,
    }


def _whose(trace: Trace, error: Error) -> Dump:
    owner = trace.owner_of_error(error) if trace.is_a_job else None
    return {} if owner is None else {"process": owner.id, "rank": owner.rank}


def _suspect_ranks(trace: Trace, error: Error, caused_by: int | None) -> list[int]:
    """Return the rank of a simulated job that came too late, that ended, or whose own task failed."""
    details = trace.parse(error.details)
    if "late_rank" in details:
        return [details["late_rank"]]
    if "ended_process" in details:
        rank = trace.process(details["ended_process"]).rank
    elif caused_by or error.task_id is None or trace.plan_of(failed_task(trace, error)).kind == "collective":
        rank = None
    else:
        rank = _whose(trace, error).get("rank")
    return [] if rank is None else [rank]


def _common_part(trace: Trace, error: Error, caused_by: int | None, stack_id: int | None) -> Dump:
    """Return what the dumps of a device fault and of a failed allocation both have."""
    report = trace.call(error.report_call_id)
    frames = trace.stack(stack_id) + trace.stack(report.stack_id if report else None)
    # Tasks that a fault drops end at the same instant, so the state is taken just before it.
    before = Moment((error.time_ns or 0) - 1, LAST_ID)
    earlier = list(trace.tasks_from(before, False, limit=_TASKS_BEFORE))[::-1]
    return {
        "id": error.id,
        "code": error.code,
        "meaning": meaning(error.code),
        "message": error.message,
        "role": role_of(error.id, caused_by),
        "caused_by": caused_by,
        "fatal": error.code in FATAL,
        "injected": trace.parse(error.details).get("injected"),
        "source": trace.meta.get("source"),
        "chip": trace.meta.get("chip"),
        "time_ns": error.time_ns,
        "device": error.device,
        "launch_stack": trace.stack_json(stack_id),
        "report_call": trace.name(report.name_id) if report else None,
        "report_stack": trace.stack_json(report.stack_id) if report else None,
        "source_lines": {f"{frame.file}:{frame.line}": trace.code(frame) for frame in frames},
        "tasks_before": [_task_in_brief(trace, task) for task in earlier],
        "streams": state.streams_at(trace, before),
        "events": state.events_at(trace, before),
        "pools": state.pools_at(trace, before),
        "out_of_memory": None,
        "operator": trace.name(report.name_id) if report else None,
        "suspect_ranks": _suspect_ranks(trace, error, caused_by),
        **_whose(trace, error),
    }


def _memory_dump(trace: Trace, error: Error) -> Dump:
    failure, stack_id = failures.failure_of(trace, error)
    common = _common_part(trace, error, None, stack_id)
    cause = "a failure was injected, though it is judged as" if common["injected"] else "the cause is"
    request = f"{size(failure['requested_bytes'])} on device {error.device}"
    return common | {
        "message": f"Out of memory for {request}: {cause} {failure['cause']}",
        "out_of_memory": failure,
        "stream": None,
        "task": None,
        "task_id": None,
        "kernel": None,
    }


def _fault_dump(trace: Trace, error: Error, caused_by: int | None) -> Dump:
    task = failed_task(trace, error)
    details = trace.parse(error.details)
    launch = trace.launch(task.launch_id)
    execution = trace.execution(task)
    instruction = _instruction(trace, task) if "instruction" in details else None
    core = _core(launch.plan, instruction)
    has_error_bits = core is not None and core["kind"] not in ("aicpu", *ENGINES) and error.code not in FATAL
    error_bits = details.get("error_bits", 0) if has_error_bits else None
    bad_index = {key: details[key] for key in ("operand", "element", "value", "valid")} if "valid" in details else None
    return _common_part(trace, error, caused_by, task.stack_id) | {
        "stream": trace.stream(task.stream_id).number,
        "task": trace.hardware_id(task),
        "task_id": task.id,
        "node": launch.node,
        "model": execution.model if execution else None,
        "execution": execution.number if execution else None,
        "core_code": details.get("core_code"),
        "forward_stack": trace.stack_json(launch.forward_stack_id) or None,
        "kernel": launch.plan.name,
        "op_type": launch.plan.op_type,
        "operator": launch.plan.op_type,
        "core": core,
        "instruction": instruction,
        "error_bits": error_bits,
        "error_bits_meaning": None if error_bits is None else error_bits_meaning(error_bits),
        "bad_index": bad_index,
        "bad_address": details.get("address"),
        "nearest_allocation": _allocation(trace, details.get("allocation_id"), error.time_ns or 0),
        "written_by": _writers(trace, task, details),
        "operands": _operands(trace, task),
        "dropped_tasks": count_dropped_with(trace, task),
    }


def _logged_dump(trace: Trace, error: Error, caused_by: int | None) -> Dump:
    dumped_task = trace.task(error.task_id)
    logged = logged_dumps.logged_dump(trace, error)
    if caused_by:
        logged["advice"] = f"Mend fault {caused_by} first. This one only follows from it."
    return logged | {
        "role": role_of(error.id, caused_by),
        "caused_by": caused_by,
        "operands": _operands(trace, dumped_task) if dumped_task else [],
    }


def dump(trace: Trace, error: Error, caused_by: int | None) -> Dump:
    """Return the dump of an error. `caused_by` is the id of the error that it follows from, as `causes` gives it."""
    if error.time_ns is None:
        return _logged_dump(trace, error, caused_by)
    if error.task_id is None:
        return _memory_dump(trace, error)
    return _fault_dump(trace, error, caused_by)


def dumps(trace: Trace, limit: int) -> list[Dump]:
    """Return the dumps of the first errors."""
    errors = trace.errors(limit)
    first_causes = causes(trace, errors)
    return [dump(trace, error, first_causes.get(error.id)) for error in errors]
