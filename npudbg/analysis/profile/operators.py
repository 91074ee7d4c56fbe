"""Operators by type, shape or source line: their time, their pipes and what bounds them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from npudbg.analysis.predict import shapes_text, work_in
from npudbg.analysis.profile.schedule import Schedule
from npudbg.chips.counters import PIPE_RATIO
from npudbg.chips.workload import Work
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Launch

GROUPINGS = ("type", "shape", "line")
_PIECES = ("SDMA", "RDMA")
_BOUNDS = {"mac": "cube", "vec": "vector", "scalar": "scalar", "mte1": "L1 to L0"}
_MOST_STACKS = 1 << 30
_BUSY, _CUBE_BOUND = 0.4, 0.7


class Use(NamedTuple):
    """The runs of one launch from one stack."""

    launch: Launch
    stack_id: int | None
    runs: int
    total_ns: int
    longest_ns: int
    task_id: int
    """Of the longest run."""
    work: Work | None
    pipes: dict[str, float]


class Group(NamedTuple):
    name: str
    op_type: str
    resource: str | None
    runs: int
    total_ns: int
    longest_ns: int
    task_id: int | None
    pipes: dict[str, float]
    """Busy shares, weighted by time."""
    bound: str | None
    flops: int = 0
    moved_bytes: int = 0


def _pipes(trace: Trace) -> dict[int, dict[str, float]]:
    """By launch. A kernel on both kinds of core shows the busier of each pipe."""
    sql = """SELECT l.id, metric, value FROM _launch l JOIN _plan_counter c ON c.plan_id = l.plan_id
             WHERE metric LIKE '%ratio' UNION ALL
             SELECT launch_id, text, avg(value) FROM _task_counter JOIN _name n ON n.id = name_id
             JOIN _task t ON t.id = task_id WHERE text LIKE '%ratio' GROUP BY 1, 2"""
    found: dict[int, dict[str, float]] = defaultdict(dict)
    for launch_id, metric, value in trace.rows(sql):
        if (pipe := PIPE_RATIO.fullmatch(str(metric))) and isinstance(value, int | float) and value > 0:
            found[launch_id][pipe[1]] = min(max(found[launch_id].get(pipe[1], 0), value), 1)
    return found


def _totals(schedule: Schedule) -> list[list[int]]:
    """For each launch and stack: their ids, the runs, the total and the longest time, and that task's id."""
    times, stacks = schedule.end - schedule.start, np.maximum(schedule.stack, 0)
    width = int(stacks.max(initial=0)) + 1
    if width > len(times) + _MOST_STACKS:
        raise schedule.trace.damaged("a task has no stack")
    keys = schedule.launch * width + stacks
    keys[(schedule.status < 0) | (schedule.status > 1) | (times < 0)] = 0  # No launch has the id 0.
    used = np.arange(keys.max(initial=0) + 1) if keys.max(initial=0) <= len(keys) else np.unique(keys)
    groups = keys if len(used) and used[-1] == len(used) - 1 else np.searchsorted(used, keys)
    runs, (totals, longest, task_ids) = np.bincount(groups, minlength=len(used)), np.zeros((3, len(used)), np.int64)
    np.add.at(totals, groups, times)
    np.maximum.at(longest, groups, times)
    best = times == longest[groups]
    task_ids[groups[best][::-1]] = schedule.id[best][::-1]
    rows: list[list[int]] = np.c_[used // width, used % width, runs, totals, longest, task_ids][
        (runs > 0) & (used > 0)
    ].tolist()
    return rows


def uses_of(schedule: Schedule) -> list[Use]:
    trace, pipes, found = schedule.trace, _pipes(schedule.trace), []
    for launch_id, stack_id, runs, total_ns, longest_ns, task_id in _totals(schedule):
        launch = trace.launch(launch_id)
        if launch.plan.kind in ("kernel", "copy", "memset", "collective"):
            found.append(
                Use(launch, stack_id or None, runs, total_ns, longest_ns, task_id, work_in(launch), pipes[launch_id])
            )
    return found


def bound_by(pipes: dict[str, float], resource: str | None) -> str | None:
    """The busiest pipe, or latency if none is busy. Loads and stores share the memory, so they add up."""
    if not pipes:
        return "AI CPU" if resource == "aicpu" else None
    shares = {name: pipes.get(pipe, 0) for pipe, name in _BOUNDS.items()}
    loads, stores = pipes.get("mte2", 0), pipes.get("mte3", 0)
    shares["memory"] = max(loads + stores if loads + stores <= 1 else max(loads, stores), pipes.get("fixpipe", 0))
    if shares["cube"] >= _CUBE_BOUND:  # Loads that run ahead of the cube look busy while they wait.
        return "cube"
    name = max(shares, key=lambda name: shares[name])
    return name if shares[name] >= _BUSY else "latency"


def _group(name: str, uses: Sequence[Use]) -> Group:
    longest, busy = max(uses, key=lambda use: use.longest_ns), Counter[str]()
    for use in uses:
        busy.update({pipe: round(share * use.total_ns) for pipe, share in use.pipes.items()})
    counted_ns = max(sum(use.total_ns for use in uses if use.pipes), 1)
    pipes, plan = {pipe: round(ns / counted_ns, 3) for pipe, ns in busy.most_common()}, longest.launch.plan
    works = [(use.runs, use.work) for use in uses if use.work]
    is_known = len(works) == len(uses)
    return Group(
        name, plan.title, plan.resource, sum(use.runs for use in uses), sum(use.total_ns for use in uses),
        longest.longest_ns, longest.task_id, pipes, bound_by(pipes, plan.resource),
        sum(runs * work.operations * (2 if work.core == "cube" else 1) for runs, work in works) * is_known,
        sum(runs * (work.read_bytes + work.written_bytes) for runs, work in works) * is_known,
    )  # fmt: skip


def _whole_collectives(trace: Trace) -> list[Group]:
    """Where the tasks are only their pieces."""
    sql = """SELECT coalesce(op_type, name), coalesce(op_type, name), 'link', count(*), sum(dur_ns), max(dur_ns)
             FROM _collective WHERE NOT EXISTS (SELECT 1 FROM _plan WHERE kind = 'collective') GROUP BY 1"""
    return trace.all(_stated, sql)


def _stated(*row: object) -> Group:
    return Group._make((*row, None, {}, None, 0, 0))


def grouped(trace: Trace, uses: Sequence[Use], grouping: str) -> list[Group]:
    """Longest total first. With no tasks, the rows of an imported op_statistic table."""
    if not uses:
        sql = """SELECT coalesce(op_type, ''), coalesce(op_type, ''), NULL, coalesce(sum(runs), 0),
                 coalesce(sum(total_ns), 0), coalesce(max(max_ns), 0) FROM _op_statistic GROUP BY 1 ORDER BY 5 DESC"""
        return trace.all(_stated, sql)
    names: dict[str, Callable[[Use], str]] = {
        "type": lambda use: use.launch.plan.title,
        "shape": lambda use: f"{use.launch.plan.title} {shapes_text(use.launch.operands)}".rstrip(),
        "line": lambda use: f"{trace.site(use.stack_id)} {use.launch.plan.title}",
    }
    members, whole = defaultdict(list), _whole_collectives(trace)
    for use in uses:
        if not (whole and use.launch.plan.name in _PIECES):
            members[names[grouping](use)].append(use)
    groups = [_group(*item) for item in members.items()] + whole
    return sorted(groups, key=lambda group: (-group.total_ns, group.name))
