"""Device time as a tree: by step, by phase and module, or by source line, top-down or bottom-up.

Tasks with the same launch, stack and scope have the same place in every tree, and are called a source here. A tree
works out a node's children only when they are asked for, and reads nothing from the trace.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from npudbg.analysis.profile import operators
from npudbg.analysis.profile.schedule import MEMSET, Schedule
from npudbg.analysis.profile.steps import Steps
from npudbg.analysis.structure import Scope, Structure
from npudbg.trace.columns import Numbers
from npudbg.trace.queries import profile as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame, is_installed

_OUTSIDE_STEPS = "outside the steps"


class Part(NamedTuple):
    """One level of a path."""

    name: str
    kind: str
    """step, phase, module, line or operator."""
    resource: str | None = None
    frame: Frame | None = None


class Entry(NamedTuple):
    """The time of some tasks with the same path."""

    path: tuple[Part, ...]
    total_ns: int
    runs: int
    first_id: int
    longest_ns: int
    longest_id: int | None


class Node:
    def __init__(self, part: Part, total_ns: int, make_children: Callable[[], list["Node"]]) -> None:
        self.part = part
        self.total_ns = total_ns
        self.runs = 0
        self.task_id: int | None = None
        """The longest task below."""
        self._make_children = make_children

    @cached_property
    def children(self) -> list["Node"]:
        return self._make_children()


def _node(part: Part, entries: list[Entry], depth: int, in_order: bool) -> Node:
    node = Node(part, sum(entry.total_ns for entry in entries), partial(_children, entries, depth, in_order))
    node.runs = sum(entry.runs for entry in entries)
    node.task_id = max(entries, key=lambda entry: entry.longest_ns).longest_id if entries else None
    return node


def _children(entries: list[Entry], depth: int, in_order: bool) -> list[Node]:
    """Group entries by their part at a depth: in the order in which they first ran, or else the heaviest first."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.first_id):
        if len(entry.path) > depth and entry.total_ns:
            part = entry.path[depth]
            groups.setdefault((part.kind, part.name), []).append(entry)
    nodes = [_node(group[0].path[depth], group, depth + 1, in_order) for group in groups.values()]
    has_only_operators = all(kind == "operator" for kind, _ in groups)
    return nodes if in_order and not has_only_operators else sorted(nodes, key=lambda node: -node.total_ns)


def _span_scopes(schedule: Schedule, structure: Structure) -> tuple[list[Scope], Numbers]:
    """Return the scopes that spans give, and for each task the index of the one that it was launched in."""
    scopes = list(dict.fromkeys([Scope(), *structure.span_scopes]))
    if len(scopes) == 1:
        return scopes, np.zeros(len(schedule.id), np.int64)
    trace = schedule.trace
    numbers = {scope: number for number, scope in enumerate(scopes)}
    known = schedule.launcher[schedule.launcher > 0]
    wanted = range(int(known.min()), int(known.max()) + 1) if len(known) else range(0)
    ids, threads, starts = queries.launchers(trace, wanted)
    by_launcher = np.zeros(len(ids) + 1, np.int64)
    for thread_id, thread in structure.threads.items():
        own = np.flatnonzero(threads == thread_id)
        in_time = np.array([numbers[scope] for scope in thread.scopes])
        by_launcher[own] = in_time[np.searchsorted(thread.times, starts[own], "right") - 1]
    return scopes, by_launcher[np.where(schedule.launcher > 0, np.searchsorted(ids, schedule.launcher), len(ids))]


def _line_parts(trace: Trace, stack_id: int | None) -> list[Part]:
    """Return the program's own frames, outermost first. If all are in libraries, the innermost has to do."""
    frames = trace.stack(stack_id)
    own = [frame for frame in frames if not is_installed(frame)] or list(frames[:1])
    parts = [Part(f"{frame.site} {frame.function}", "line", frame=frame) for frame in reversed(own)]
    return parts or [Part("no stack", "line")]


def _paths(trace: Trace, structure: Structure, around: Scope, launch_id: int, stack_id: int) -> dict[str, list[Part]]:
    launch = trace.launch(launch_id)
    scope = structure.scope_within(around, launch, stack_id)
    leaf = [Part(launch.plan.title, "operator", launch.plan.resource)]
    if scope.operator:
        leaf.insert(0, Part(scope.operator, "module"))
    phase = [Part(scope.phase or "other", "phase")] if structure.has_phases else []
    lines = _line_parts(trace, stack_id)
    if launch.forward_stack_id:  # Under the call of backward() go the lines whose gradients it computes.
        lines += _line_parts(trace, launch.forward_stack_id)
    return {"module": [*phase, *(Part(name, "module") for name in scope.modules), *leaf], "line": [*lines, *leaf]}


def groupings_of(structure: Structure, has_lines: bool, has_steps: bool) -> list[str]:
    """Return what the trees of a run can go by. The first says the most."""
    groupings = ["module", "step"] if has_steps else ["module"]
    if has_lines and (structure.module_paths or structure.has_phases):
        return [*groupings, "line"]
    return ["line", *groupings] if has_lines else groupings


def merged_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Return one entry for all those with the same path."""
    by_path: dict[tuple[Part, ...], Entry] = {}
    for entry in entries:
        known = by_path.setdefault(entry.path, entry)
        if known is not entry:
            by_path[entry.path] = max(known, entry, key=lambda one: one.longest_ns)._replace(
                total_ns=known.total_ns + entry.total_ns,
                runs=known.runs + entry.runs,
                first_id=min(known.first_id, entry.first_id),
            )
    return list(by_path.values())


def tree_of(entries: list[Entry], is_bottom_up: bool, step: int | None) -> Node:
    """Return the root of a tree. Bottom-up, it starts at the operators and goes out to what launched them."""
    if is_bottom_up:
        entries = [entry._replace(path=entry.path[::-1]) for entry in entries]
    root = Part("all" if step is None else f"step {step}", "step")
    return _node(root, entries, 0, in_order=not is_bottom_up)


class Flames:
    """Makes the trees of one run. All reading of the trace happens when it is created."""

    def __init__(self, steps: Steps) -> None:
        schedule = steps.whole
        trace = schedule.trace
        self._steps = steps
        self._ids = schedule.id
        counts = (schedule.kind <= MEMSET) & (schedule.status <= 1) & (schedule.status >= 0)
        self._times = np.where(counts, np.maximum(schedule.end - schedule.start, 0), -1)
        scopes, scope_numbers = _span_scopes(schedule, steps.structure)
        stacks = np.maximum(schedule.stack, 0)
        keys = (schedule.launch * (int(stacks.max(initial=0)) + 1) + stacks) * len(scopes) + scope_numbers
        _, firsts, self._sources = np.unique(keys, return_index=True, return_inverse=True)
        self._collectives: dict[int | None, list[operators.Group]] = {None: operators.whole_collectives(schedule)}
        if self._collectives[None]:
            self._collectives |= {
                number: operators.whole_collectives(steps.schedule_of(number)) for number in steps.indices
            }
        has_pieces = bool(self._collectives[None]) or schedule.background.has_only_pieces
        self._paths = []
        for index in firsts.tolist():
            launch_id = int(schedule.launch[index])
            is_piece = has_pieces and operators.is_piece_of_a_collective(trace.launch(launch_id))
            around = scopes[scope_numbers[index]]
            self._paths.append(
                {} if is_piece else _paths(trace, steps.structure, around, launch_id, int(stacks[index]))
            )
        is_counted = np.array([bool(paths) for paths in self._paths], bool)
        self._times[~is_counted[self._sources]] = -1
        has_lines = any(paths and paths["line"][0].frame for paths in self._paths)
        self.groupings = groupings_of(steps.structure, has_lines, len(steps.indices) > 1)

    def _entries(self, grouping: str, indices: Numbers, step: int | None, with_collectives: bool = True) -> list[Entry]:
        indices = indices[self._times[indices] >= 0]
        sources = self._sources[indices]
        times = self._times[indices]
        totals, longest, first_ids, longest_ids = np.zeros((4, len(self._paths)), np.int64)
        np.add.at(totals, sources, times)
        np.maximum.at(longest, sources, times)
        first_ids[sources[::-1]] = self._ids[indices[::-1]]
        is_longest = times == longest[sources]
        longest_ids[sources[is_longest]] = self._ids[indices[is_longest]]
        runs = np.bincount(sources, minlength=len(self._paths))
        table = np.c_[totals, runs, first_ids, longest, longest_ids]
        entries = [Entry(tuple(self._paths[one][grouping]), *table[one].tolist()) for one in np.flatnonzero(runs)]
        last_id = int(self._ids[-1]) + 1 if len(self._ids) else 0
        for group in self._collectives.get(step, []) if with_collectives else []:
            path = Part("communication", "phase"), Part(group.name, "operator", group.resource)
            entries.append(Entry(path, group.total_ns, group.runs, last_id, group.longest_ns, None))
        return entries

    def _step_node(self, name: str, indices: Numbers, step: int | None) -> Node:
        def children() -> list[Node]:
            return _children(self._entries("module", indices, step, with_collectives=step is not None), 0, True)

        times = self._times[indices]
        collectives = self._collectives.get(step, []) if step is not None else []
        total_ns = int(times[times > 0].sum()) + sum(group.total_ns for group in collectives)
        node = Node(Part(name, "step"), total_ns, children)
        node.runs = int((times >= 0).sum()) + sum(group.runs for group in collectives)
        node.task_id = int(self._ids[indices[times.argmax()]])
        return node

    def _by_step(self) -> Node:
        nodes = [self._step_node(f"step {number}", indices, number) for number, indices in self._steps.indices.items()]
        is_outside = np.ones(len(self._ids), bool)
        for indices in self._steps.indices.values():
            is_outside[indices] = False
        if is_outside.any():
            nodes.append(self._step_node(_OUTSIDE_STEPS, np.flatnonzero(is_outside), None))
        nodes = [node for node in nodes if node.total_ns]
        root = Node(Part("all", "step"), sum(node.total_ns for node in nodes), lambda: nodes)
        root.runs = sum(node.runs for node in nodes)
        return root

    def entries(self, grouping: str, step: int | None = None) -> list[Entry]:
        indices = np.arange(len(self._ids)) if step is None else self._steps.indices.get(step, np.arange(0))
        return self._entries("line" if grouping == "line" else "module", indices, step)

    def tree(self, grouping: str, is_bottom_up: bool, step: int | None = None) -> Node:
        if grouping == "step" and step is None and not is_bottom_up:
            return self._by_step()
        return tree_of(self.entries(grouping, step), is_bottom_up, step)
