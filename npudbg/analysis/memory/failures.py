"""Each failed allocation with its verdict, the lines responsible, and the settings that would have saved it."""

from collections import defaultdict
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from npudbg.analysis.memory import leaks, what_if
from npudbg.analysis.memory.history import OOM, History, Layout, history_of, hole_sizes, live_blocks, own_allocator
from npudbg.diagnosis.verdicts import Figures, Verdict, cause_text, judge
from npudbg.kernels.tensors import Array
from npudbg.settings.policies import Policy, parse_policy
from npudbg.trace.processes import processes_text
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error, Frame, site_text, telling_depth

_MOST_LINES = 5
_WIDE_HOLE_SHARE = 16
"""Only holes of at least a sixteenth of the widest one are blamed on the blocks beside them."""
_LARGEST_ROUNDING_BYTES = 20 << 20
"""The most that the caching allocator asks of the device beyond a request."""
_SAVIOURS: "WeakKeyDictionary[History, dict[int, list[str]]]" = WeakKeyDictionary()


def failed(history: History) -> list[int]:
    """Return the indices of the events that are failed requests."""
    return [int(index) for index in np.flatnonzero(history.events["action"] == OOM)]


def pins(history: History, layout: Layout, starts: Array, stops: Array) -> Array:
    """Return the blocks that touch these holes."""
    block_starts = history.address[layout.blocks]
    block_stops = block_starts + history.actual[layout.blocks]
    return np.asarray(layout.blocks[np.isin(block_starts, stops) | np.isin(block_stops, starts)])


def _blocks_between_holes(history: History, layouts: list[Layout]) -> Array:
    widest = hole_sizes(layouts).max(initial=0)
    blocks = [np.zeros(0, np.int64)]
    for layout in layouts:
        starts, stops = layout.holes
        is_wide = (stops - starts) * _WIDE_HOLE_SHARE >= widest
        blocks.append(pins(history, layout, starts[is_wide], stops[is_wide]))
    return np.concatenate(blocks)


def _lines_holding(trace: Trace, history: History, blocks: Array) -> list[dict[str, Any]]:
    return [
        {"site": trace.site(stack_id), "stack": trace.stack_json(stack_id), "blocks": count, "bytes": size_bytes}
        for stack_id, count, size_bytes in history.by_stack(blocks)[:_MOST_LINES]
    ]


def _lines_leaking(trace: Trace, history: History, piles: list[leaks.Pile]) -> list[dict[str, Any]]:
    """Return the lines that keep adding. What is allocated inside a module is put down to the line that calls it."""
    piles_by_caller: dict[tuple[Frame, ...], list[leaks.Pile]] = defaultdict(list)
    for pile in piles:
        frames = trace.stack(pile.stack_id)
        callers = tuple(takewhile(lambda frame: not leaks.calls_a_module(frame), reversed(frames)))
        piles_by_caller[callers[::-1] or frames].append(pile)
    lines: list[dict[str, Any]] = []
    for frames, own_piles in piles_by_caller.items():
        blocks = np.concatenate([pile.blocks for pile in own_piles])
        if frames == trace.stack(own_piles[0].stack_id):
            site = trace.site(own_piles[0].stack_id)
        else:
            site = site_text(frames, telling_depth(frames, trace.is_helper), with_caller=False)
        stack = [frame._asdict() for frame in frames]
        lines.append({"site": site, "stack": stack, "blocks": len(blocks), "bytes": int(history.actual[blocks].sum())})
    return sorted(lines, key=lambda line: -line["bytes"])[:_MOST_LINES]


def _implied_cap(requested: int, reserved: int, capacity: int) -> int | None:
    """Return the most that a snapshot's process can have allowed itself, if only a cap explains the failure.

    A snapshot does not record the cap. But if the device had room for the request, the process itself refused it.
    """
    device_free = capacity - reserved
    if device_free >= requested + _LARGEST_ROUNDING_BYTES and 20 * (device_free - requested) >= capacity:
        return reserved + requested - 1
    return None


def _figures(
    history: History, index: int, layouts: list[Layout], piles: list[leaks.Pile], others: list[Layout]
) -> Figures:
    event = history.events[index]
    requested = int(event["size"])
    capacity = int(event["actual"]) if history.is_measured else history.capacity
    allocated = history.side_bytes + int(history.actual[live_blocks(layouts)].sum())
    reserved = history.side_bytes + sum(layout.reserved_bytes for layout in layouts)
    allowed = _implied_cap(requested, reserved, capacity) if history.is_measured else history.allowed
    external = history.external + sum(layout.reserved_bytes for layout in others)
    unreserved = min(capacity - external, allowed or capacity) - reserved
    return Figures(
        requested=requested,
        total=capacity,
        external=external,
        allocated=allocated,
        in_pieces=max(reserved - allocated, 0),
        largest_free=max(int(hole_sizes(layouts).max(initial=0)), unreserved),
        leaked=sum(int(history.actual[pile.blocks[:-1]].sum()) for pile in piles),  # A round needs its own block.
        allowed=allowed,
    )


def _is_frameworks(trace: Trace) -> bool:
    return trace.is_imported or "framework_allocator" in trace.meta


def _as_setting(trace: Trace, policy: str) -> str:
    """Return how the user chooses an allocator for this program."""
    if not _is_frameworks(trace):
        return f"--allocator {policy}"
    if policy == "expandable":
        return "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"
    _, _, option = policy.partition(",")
    return f"PYTORCH_NPU_ALLOC_CONF={option.replace('=', ':')}" if option else "the default allocator settings"


def saviours(trace: Trace, history: History, device: int) -> list[str]:
    """Return the allocators under which, by the what-if, no request to a device fails. The process's cap stays."""
    side_pools = {pool.id for pool in history.pools_of(device) if not pool.is_main}
    if side_pools.intersection(history.events["pool"][failed(history)].tolist()):
        return []
    requests = what_if.Requests(history, device)
    own = parse_policy(own_allocator(trace))
    cap = {name: value for name, value in own.options.items() if name == "memory_fraction"}

    def fits(policy: Policy) -> bool:
        return requests.peak_if_it_fits(policy, history.available_on(device)) is not None

    if fits(own):  # The what-if does not show the failure, so it cannot show a cure.
        return []
    found: list[str] = []
    for candidate in what_if.CANDIDATES:
        policy = parse_policy(candidate)
        is_possible = policy.caches or not (cap or _is_frameworks(trace))
        is_needless = policy.name in found  # The same allocator does without the option.
        if is_possible and not is_needless and fits(policy._replace(options=policy.options | cap)):
            found.append(candidate)
    return found


def _full_advice(trace: Trace, history: History, verdict: Verdict, saved_by: list[str] | None) -> str:
    advice = verdict.advice
    if verdict.verdict == "leak" and _is_frameworks(trace):
        return (
            f"{advice} A tensor that is kept also keeps its whole graph: keep `.item()` or `.detach().cpu()` of it, "
            "or compute it under torch.no_grad()."
        )
    if verdict.verdict == "fragmentation" and saved_by:
        settings = " or ".join(_as_setting(trace, policy) for policy in saved_by)
        return f"Every recorded request fits with {settings}. Or: {advice}"
    if verdict.verdict == "fragmentation" and saved_by is not None:
        return f"The what-if shows no allocator setting that helps. {advice}"
    if verdict.verdict == "capacity" and history.is_measured:
        return f"{advice} A snapshot does not show other processes: if the card is much larger, they hold the rest."
    return advice


def failure(trace: Trace, history: History, index: int, with_settings: bool = True) -> dict[str, Any]:
    """Describe the failed request with this index. `with_settings` looks for allocator settings that would help."""
    event = history.events[index]
    pool = next(pool for pool in history.pools if pool.id == event["pool"])
    on_device = history.layouts(pool.device, index)
    layouts = [layout for layout in on_device if layout.pool.process == pool.process]
    others = [layout for layout in on_device if layout.pool.process != pool.process and layout.reserved_bytes]
    live = live_blocks(layouts)
    piles = leaks.find(trace, history, pool.device, live, index)
    figures = _figures(history, index, layouts, piles, others)
    verdict = judge(figures)
    arithmetic = verdict.arithmetic
    if history.is_measured and figures.allowed is not None:
        arithmetic += ". The cap is inferred, since the device had room for the request, and may be lower"

    saved_by: list[str] | None = [] if with_settings else None
    if verdict.verdict == "leak":
        lines = _lines_leaking(trace, history, piles)
    elif verdict.verdict == "fragmentation":
        lines = _lines_holding(trace, history, _blocks_between_holes(history, layouts))
        if with_settings:  # For any other verdict, a setting would only put the failure off by a request or two.
            saved_by = _saviours_once(trace, history, pool.device or 0)
    elif verdict.verdict == "external" and others:
        lines = _lines_holding(trace, history, live_blocks(others))
        holders = processes_text(list({layout.pool.process for layout in others if layout.pool.process}))
        advice = f"The device is shared with {holders} of this run. Give each process a device of its own, or less."
        verdict = verdict._replace(advice=advice)
    else:
        lines = _lines_holding(trace, history, live)
    return {
        "verdict": verdict.verdict,
        "cause": cause_text(verdict.verdict, figures.binding_cap),
        "requested_bytes": figures.requested,
        "device": pool.device,
        "pool": pool.name,
        "time_ns": int(event["time"]),
        "capacity_bytes": figures.total,
        "allowed_bytes": figures.allowed,
        "external_bytes": figures.external,
        "allocated_bytes": figures.allocated,
        "reserved_bytes": figures.allocated + figures.in_pieces,
        "cached_free_bytes": figures.in_pieces,
        "leaked_bytes": figures.leaked,
        "free_bytes": figures.free,
        "largest_free_bytes": figures.largest_free,
        "arithmetic": arithmetic,
        "advice": _full_advice(trace, history, verdict, saved_by),
        "saved_by": saved_by,
        "site": trace.site(int(event["stack"])),
        "stack": trace.stack_json(int(event["stack"])),
        "lines": lines,
    }


def _saviours_once(trace: Trace, history: History, device: int) -> list[str]:
    by_device = _SAVIOURS.setdefault(history, {})
    if device not in by_device:
        by_device[device] = saviours(trace, history, device)
    return by_device[device]


def failure_of(trace: Trace, error: Error) -> tuple[dict[str, Any], int]:
    """Return the failed allocation that an error stands for, and the id of the stack that asked for it."""
    history = history_of(trace)
    index = history.index_of(trace.parse(error.details).get("memory_event_id", 0))
    if index not in failed(history):
        raise trace.damaged(f"the memory event of error {error.id} is missing")
    return failure(trace, history, index), int(history.events["stack"][index])
