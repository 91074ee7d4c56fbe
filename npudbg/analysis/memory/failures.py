"""Each failed allocation with its verdict, the lines responsible and what would have saved it."""

from typing import Any

import numpy as np

from npudbg.analysis.memory import what_if
from npudbg.analysis.memory.history import FREE, OOM, History, Layout, history_of, hole_sizes, live_blocks
from npudbg.diagnosis.verdicts import judge
from npudbg.kernels.tensors import Array
from npudbg.settings.policies import parse_policy
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error

_FEWEST_LEAKED, _FEWEST_UNUSED, _ROUNDS_JUDGED, _MOST_LINES = 4, 8, 16, 5


def pins(history: History, layout: Layout, starts: Array, stops: Array) -> Array:
    """The blocks that touch these holes."""
    low = history.address[layout.blocks]
    return np.asarray(layout.blocks[np.isin(low, stops) | np.isin(low + history.actual[layout.blocks], starts)])


def _is_leaking(trace: Trace, history: History, blocks: Array, failure: int) -> bool:
    """Whether these blocks of one line piled up round after round. Loading weights in a loop only uploads."""
    latest = np.sort(blocks)[-_ROUNDS_JUDGED:]
    if len(blocks) < _FEWEST_LEAKED or failure - latest[-1] > 4 * (latest[-1] - latest[0]) + 16:
        return False
    frees = int((history.events["action"][latest[0] : latest[-1]] == FREE).sum())
    sql = """SELECT count(*), total(kind = 'kernel'), total(name = 'D2H') FROM tasks
             WHERE end_ns >= ?1 AND submit_ns BETWEEN ?1 AND ?2"""
    span = int(history.time[latest[0]]), int(history.time[latest[-1]])
    tasks, kernels, downloads = trace.one(lambda *row: row, sql, *span) or (0, 0, 0)
    ids = ",".join(map(str, history.events["life"][latest]))
    if trace.is_imported:  # A snapshot has no tasks, and its first blocks have no line.
        return bool(history.events["stack"][latest[0]]) and frees >= len(latest) - 1
    if trace.value(f"SELECT 1 FROM _allocation WHERE purpose = 'weight' AND id IN ({ids})"):
        return False
    return bool(2 * (frees + kernels + downloads) >= len(latest) - 1 or (tasks == 0 and len(blocks) >= _FEWEST_UNUSED))


def _as_setting(policy: str) -> str:
    option = "expandable_segments:True" if policy == "expandable" else policy.partition(",")[2].replace("=", ":")
    return f"PYTORCH_NPU_ALLOC_CONF={option}" if option else "the default allocator settings"


def failure(trace: Trace, history: History, index: int, saved_by: list[str] | None = None) -> dict[str, Any]:
    event = history.events[index]
    device = next(pool.device for pool in history.pools if pool.id == event["pool"])
    layouts, requested = history.layouts(device, index), int(event["size"])
    capacity = int(event["actual"]) if history.is_measured else history.capacity
    live, holes = live_blocks(layouts), hole_sizes(layouts)
    allocated, sites = int(history.actual[live].sum()), history.by_stack(live)
    reserved = sum(int((layout.reserved[1] - layout.reserved[0]).sum()) for layout in layouts)
    largest = max(int(holes.max(initial=0)), capacity - history.external - reserved)
    stacks = history.events["stack"][live]
    leak = next((s for s in sites[:_MOST_LINES] if _is_leaking(trace, history, live[stacks == s[0]], index)), None)
    leaked = leak[2] - leak[2] // leak[1] if leak else 0
    verdict = judge(requested, capacity, history.external, allocated, largest, leaked)
    advice = verdict.advice
    if verdict.verdict == "leak" and leak:
        sites = [leak]
    elif verdict.verdict == "fragmentation":
        wide = [
            pins(
                history, one, *(edge[np.subtract(*one.holes[::-1]) * 16 >= holes.max(initial=0)] for edge in one.holes)
            )
            for one in layouts
        ]
        sites = history.by_stack(np.concatenate(wide)) if wide else []
    if saved_by is not None and verdict.verdict != "leak":  # Any allocator only puts a leak's end off.
        in_framework = trace.is_imported or "framework_allocator" in trace.meta
        saved_by = [policy for policy in saved_by if parse_policy(policy).caches or not in_framework]
        options = " or ".join(map(_as_setting if in_framework else "--allocator {}".format, saved_by))
        advice = (
            f"Every recorded request fits with {options}. Or: {advice}"
            if saved_by
            else f"None of the usual allocator settings fits these requests. {advice}"
        )
    return {
        "verdict": verdict.verdict, "requested_bytes": requested, "device": device, "time_ns": int(event["time"]),
        "capacity_bytes": capacity, "external_bytes": history.external, "allocated_bytes": allocated,
        "reserved_bytes": reserved, "free_bytes": capacity - history.external - allocated,
        "largest_free_bytes": largest, "arithmetic": verdict.arithmetic, "advice": advice,
        "saved_by": [] if verdict.verdict == "leak" else saved_by,
        "site": trace.site(int(event["stack"])), "stack": trace.stack_json(int(event["stack"])),
        "lines": [
            {"site": trace.site(stack), "stack": trace.stack_json(stack), "blocks": count, "bytes": size_bytes}
            for stack, count, size_bytes in sites[:_MOST_LINES]
        ],
    }  # fmt: skip


def saviours(history: History) -> list[str]:
    """The allocators under which no request fails."""
    requests = what_if.requests_of(history)

    def fits(policy: str) -> bool:
        return all(one.peak_if_it_fits(parse_policy(policy), history.capacity) is not None for one in requests)

    side = {pool.id for pool in history.pools if not pool.is_main}
    if not requests or side.intersection(history.events["pool"][failed(history)].tolist()):
        return []
    found = [p for p in what_if.CANDIDATES if (parse_policy(p).caches or not history.is_measured) and fits(p)]
    return [policy for policy in found if "," not in policy or policy.partition(",")[0] not in found]


def failed(history: History) -> list[int]:
    return [int(index) for index in np.flatnonzero(history.events["action"] == OOM)]


def failure_of(trace: Trace, error: Error) -> tuple[dict[str, Any], int]:
    """Return the failed allocation that an error stands for, and the id of the stack that asked for it."""
    history = history_of(trace)
    index = trace.parse(error.details).get("memory_event_id", 0) - 1
    if index not in failed(history):
        raise trace.damaged(f"the memory event of error {error.id} is missing")
    return failure(trace, history, index, saviours(history)), int(history.events["stack"][index])
