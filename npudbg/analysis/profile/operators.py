"""Operators grouped by type, shape or source line: their time, their pipes and what bounds them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npudbg.analysis.predict import shapes_text, work_in
from npudbg.analysis.profile.schedule import COLLECTIVE, Schedule
from npudbg.chips.counters import PIPE_RATIO
from npudbg.chips.engines import ENGINES
from npudbg.chips.shapes import Work
from npudbg.trace.queries import profile as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import WORK_KINDS, Launch

GROUPINGS = ("type", "shape", "line")
_BOUND_NAMES = {"mac": "cube", "vec": "vector", "scalar": "scalar", "mte1": "L1 to L0"}
_MOST_STACKS = 1 << 30
_BUSY_SHARE = 0.4
_CUBE_BOUND_SHARE = 0.7


class Use(NamedTuple):
    """The runs of one launch from one stack."""

    launch: Launch
    stack_id: int | None
    runs: int
    total_ns: int
    longest_ns: int
    task_id: int
    """The id of the longest run."""
    work: Work | None
    pipes: dict[str, float]


class Group(NamedTuple):
    """One row of the table of operators."""

    name: str
    op_type: str
    resource: str | None
    runs: int
    total_ns: int
    longest_ns: int
    task_id: int | None
    pipes: dict[str, float]
    """Each pipe's busy share, weighted by time."""
    bound: str | None
    flops: int = 0
    moved_bytes: int = 0
    card_type: str | None = None
    """The kernel's type in a card's profile, for a simulated operator of PyTorch or aclnn."""


def _pipes_by_launch(trace: Trace) -> dict[int, dict[str, float]]:
    """Return each pipe's busy share. A kernel on both kinds of core shows the busier of its two pipes of one name."""
    shares: dict[int, dict[str, float]] = defaultdict(dict)
    for launch_id, metric, value in queries.ratios_by_launch(trace):
        match = PIPE_RATIO.fullmatch(str(metric))
        if match and isinstance(value, int | float) and value > 0:
            pipe = match[1]
            shares[launch_id][pipe] = min(max(shares[launch_id].get(pipe, 0), value), 1)
    return shares


def _totals(schedule: Schedule) -> list[list[int]]:
    """Return a row for each launch and stack: their ids, the runs, the total and longest time, and the longest's id."""
    times = schedule.end - schedule.start
    stacks = np.maximum(schedule.stack, 0)
    stack_count = int(stacks.max(initial=0)) + 1
    if stack_count > len(times) + _MOST_STACKS:
        raise schedule.trace.damaged("a task has no stack")
    keys = schedule.launch * stack_count + stacks
    keys[(schedule.status < 0) | (schedule.status > 1) | (times < 0)] = 0  # Left out below: no launch has the id 0.

    # Where the keys are dense, they serve as the groups' numbers, which saves a sort.
    if keys.max(initial=0) <= len(keys):
        group_keys = np.arange(keys.max(initial=0) + 1)
        groups = keys
    else:
        group_keys = np.unique(keys)
        groups = np.searchsorted(group_keys, keys)

    runs = np.bincount(groups, minlength=len(group_keys))
    totals, longest, longest_ids = np.zeros((3, len(group_keys)), np.int64)
    np.add.at(totals, groups, times)
    np.maximum.at(longest, groups, times)
    is_longest = times == longest[groups]
    longest_ids[groups[is_longest][::-1]] = schedule.id[is_longest][::-1]  # Backwards, so that the first one wins.
    table = np.c_[group_keys // stack_count, group_keys % stack_count, runs, totals, longest, longest_ids]
    rows: list[list[int]] = table[(runs > 0) & (group_keys > 0)].tolist()
    return rows


def uses_of(schedule: Schedule) -> list[Use]:
    pipes = _pipes_by_launch(schedule.trace)
    uses = []
    for launch_id, stack_id, runs, total_ns, longest_ns, task_id in _totals(schedule):
        launch = schedule.trace.launch(launch_id)
        if launch.plan.kind in WORK_KINDS:
            work = work_in(launch)
            uses.append(Use(launch, stack_id or None, runs, total_ns, longest_ns, task_id, work, pipes[launch_id]))
    return uses


def bound_by(pipes: dict[str, float], resource: str | None) -> str | None:
    """Return the busiest pipe, or `latency` if none is busy. Loads and stores share the memory, so they add up."""
    if resource in ENGINES:
        return "DVPP"
    if not pipes:
        return "AI CPU" if resource == "aicpu" else None
    shares = {name: pipes.get(pipe, 0) for pipe, name in _BOUND_NAMES.items()}
    if shares["cube"] >= _CUBE_BOUND_SHARE:  # Loads that run ahead of the cube look busy while they wait.
        return "cube"
    loads, stores = pipes.get("mte2", 0), pipes.get("mte3", 0)
    loads_and_stores = loads + stores if loads + stores <= 1 else max(loads, stores)
    shares["memory"] = max(loads_and_stores, pipes.get("fixpipe", 0))
    busiest = max(shares, key=lambda name: shares[name])
    return busiest if shares[busiest] >= _BUSY_SHARE else "latency"


def _weighted_pipes(parts: Sequence[Use] | Sequence[Group]) -> dict[str, float]:
    busy_ns = Counter[str]()
    for part in parts:
        busy_ns.update({pipe: round(share * part.total_ns) for pipe, share in part.pipes.items()})
    counted_ns = max(sum(part.total_ns for part in parts if part.pipes), 1)
    return {pipe: round(time_ns / counted_ns, 3) for pipe, time_ns in busy_ns.most_common()}


def _flops_and_bytes(uses: Sequence[Use]) -> tuple[int, int]:
    """Return the arithmetic and the traffic of these runs, or zeros unless the work of all of them is known."""
    flops = moved_bytes = 0
    for use in uses:
        if use.work is None:
            return 0, 0
        flops_per_operation = 2 if use.work.core == "cube" else 1  # The cube multiplies and adds.
        flops += use.runs * use.work.operations * flops_per_operation
        moved_bytes += use.runs * (use.work.read_bytes + use.work.written_bytes)
    return flops, moved_bytes


def _group(trace: Trace, name: str, uses: Sequence[Use]) -> Group:
    longest = max(uses, key=lambda use: use.longest_ns)
    plan = longest.launch.plan
    pipes = _weighted_pipes(uses)
    flops, moved_bytes = _flops_and_bytes(uses)
    return Group(
        name=name,
        op_type=plan.title,
        resource=plan.resource,
        runs=sum(use.runs for use in uses),
        total_ns=sum(use.total_ns for use in uses),
        longest_ns=longest.longest_ns,
        task_id=longest.task_id,
        pipes=pipes,
        bound=bound_by(pipes, plan.resource),
        flops=flops,
        moved_bytes=moved_bytes,
        card_type=card.op_type if (card := trace.card_kernel(plan.id)) else None,
    )


def _stated_group(stated: queries.StatedTime, resource: str | None) -> Group:
    op_type, runs, total_ns, longest_ns = stated
    return Group(op_type, op_type, resource, runs, total_ns, longest_ns, task_id=None, pipes={}, bound=None)


def _group_name(trace: Trace, use: Use, grouping: str) -> str:
    title = use.launch.plan.title
    if grouping == "shape":
        return f"{title} {shapes_text(use.launch.operands)}".rstrip()
    if grouping == "line":
        return f"{trace.site(use.stack_id)} {title}"
    return title


def is_piece_of_a_collective(launch: Launch) -> bool:
    return launch.plan.name in ("SDMA", "RDMA") or "piece of" in launch.plan.attrs


def merged(groups: Sequence[Group]) -> Group:
    """Return one group for those of one name on several ranks, or in several stretches of a run."""
    pipes = _weighted_pipes(groups)
    has_work = all(group.flops or group.moved_bytes for group in groups)
    longest = max(groups, key=lambda group: group.longest_ns)
    return groups[0]._replace(
        runs=sum(group.runs for group in groups),
        total_ns=sum(group.total_ns for group in groups),
        longest_ns=longest.longest_ns,
        task_id=longest.task_id,
        pipes=pipes,
        bound=bound_by(pipes, groups[0].resource),
        flops=sum(group.flops for group in groups) if has_work else 0,
        moved_bytes=sum(group.moved_bytes for group in groups) if has_work else 0,
    )


def whole_collectives(schedule: Schedule) -> list[Group]:
    """Return a group for each kind of collective, if the tasks are only their pieces, which then do not count."""
    with_tasks = np.unique(schedule.device[schedule.kind == COLLECTIVE]).tolist()
    found = queries.whole_collective_times(schedule.trace, *schedule.collective_range, with_tasks)
    return [_stated_group(stated, "link") for stated in found]


def grouped(schedule: Schedule, uses: Sequence[Use], grouping: str) -> list[Group]:
    """Return the groups, longest total first. With no tasks, they are the rows of an imported op_statistic table."""
    trace = schedule.trace
    collectives = whole_collectives(schedule)
    if not uses:
        return [_stated_group(stated, None) for stated in queries.stated_operator_times(trace)] or collectives
    has_pieces = bool(collectives) or schedule.background.has_only_pieces
    members = defaultdict(list)
    for use in uses:
        if not (has_pieces and is_piece_of_a_collective(use.launch)):
            members[_group_name(trace, use, grouping)].append(use)
    groups = [_group(trace, name, own_uses) for name, own_uses in members.items()] + collectives
    return sorted(groups, key=lambda group: (-group.total_ns, group.name))
