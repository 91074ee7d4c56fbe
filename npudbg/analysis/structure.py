"""The structure of a run: its steps, and the phase and module that each task belongs to.

A recorded task names its module itself. An imported one has only the span that launched it, so its module is read
from the spans around that one. Either way a task belongs to the step in which the host launched it, however much
later the device ran it.
"""

import re
from bisect import bisect_right
from collections import Counter
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

from npudbg.errors import NpudbgError
from npudbg.trace.queries import structure as queries
from npudbg.trace.queries import task_conditions
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END, LAST_ID, START, Launch, Moment, Span, Task

_STEP_NAME = re.compile(r"(?:ProfilerStep#|step )(\d{1,18})")
_NEARLY_ALL = 0.75
_MODULE_PREFIX = "nn.Module: "
_BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
_NO_STEPS = (
    "Steps come from the profiler's step(), from an optimiser's step(), from acl.prof's step timestamps, "
    "or from a model that runs more than once."
)


class Step(NamedTuple):
    """A training step or an inference. Its tasks are those launched from `start_ns` until just before `end_ns`."""

    number: int
    start_ns: int
    end_ns: int

    @property
    def condition(self) -> task_conditions.Condition:
        return task_conditions.submitted_between(self.start_ns, self.end_ns - 1)


class Scope(NamedTuple):
    """What a task was launched inside of."""

    phase: str | None = None
    """forward, backward or optimiser."""
    modules: tuple[str, ...] = ()
    """The modules and named ranges around it, outermost first."""
    operator: str | None = None
    """In an import, the framework's operator, which may have launched several kernels."""

    @property
    def path(self) -> str:
        return ".".join(self.modules)


@lru_cache(20_000)
def path_parts(node: str) -> tuple[str, ...]:
    """Split a module's path or an ONNX node's name into levels. An index stays with its list, as in `blocks.3`."""
    if "/" in node:
        return tuple(filter(None, node.split("/")))
    return tuple(filter(None, re.split(r"\.(?!\d+(?:\.|$))", node)))


def is_in_module(path: str, name: str) -> bool:
    """Say whether a name is a run of whole parts of a path. `Conv2d` also fits a profiler's `Conv2d_3`."""
    dotted = f".{path.replace('/', '.').lower()}."
    wanted = f".{name.replace('/', '.').strip('.').lower()}."
    return wanted in dotted or wanted in re.sub(r"_\d+\.", ".", dotted)


def _inside(outer: Scope, span: Span, is_imported: bool) -> Scope:
    """Return the scope within a span."""
    name = span.name
    if _STEP_NAME.fullmatch(name):
        return outer
    if name.startswith("Optimizer."):
        return outer._replace(phase="optimiser")
    if name.startswith(_BACKWARD_PREFIX):
        return outer._replace(phase="backward", operator=name.removeprefix(_BACKWARD_PREFIX))
    if name.startswith(_MODULE_PREFIX):
        return Scope(outer.phase or "forward", (*outer.modules, name.removeprefix(_MODULE_PREFIX)), outer.operator)
    if is_imported and name.startswith(("aten::", "autograd::")):
        return outer._replace(operator=outer.operator or name)
    return outer._replace(modules=(*outer.modules, name))


class ThreadScopes(NamedTuple):
    """The scope of a host thread over time: `scopes[n]` holds from `times[n]` until the next of the times."""

    times: list[int]
    scopes: list[Scope]


def _thread_scopes(spans: list[Span], is_imported: bool) -> ThreadScopes:
    found = ThreadScopes([-1], [Scope()])
    open_spans = [(LAST_ID + 1, Scope())]

    def close_until(time_ns: int) -> None:
        while open_spans[-1][0] <= time_ns:
            found.times.append(open_spans.pop()[0])
            found.scopes.append(open_spans[-1][1])

    for span in spans:
        close_until(span.start_ns)
        outer_end_ns, outer = open_spans[-1]
        scope = _inside(outer, span, is_imported)
        if scope != outer:
            open_spans.append((min(_end_of(span), outer_end_ns), scope))
            found.times.append(span.start_ns)
            found.scopes.append(scope)
    close_until(LAST_ID)
    return found


def _end_of(span: Span) -> int:
    """Return the first time that lies outside a span."""
    return LAST_ID if span.end_ns is None else span.end_ns + 1


def _numbered_steps(spans: list[Span]) -> list[Step]:
    """Return the steps that a profiler has marked. Those of several ranks that share a number are one step."""
    by_number: dict[int, Step] = {}
    for span in spans:
        if found := _STEP_NAME.fullmatch(span.name):
            step = Step(int(found[1]), span.start_ns, _end_of(span))
            known = by_number.get(step.number, step)
            by_number[step.number] = Step(
                step.number, min(known.start_ns, step.start_ns), max(known.end_ns, step.end_ns)
            )
    steps = sorted(by_number.values(), key=lambda step: step.start_ns)
    apart = [step._replace(end_ns=min(step.end_ns, later.start_ns)) for step, later in pairwise(steps)]
    return apart + steps[-1:]


def _between(edges: list[int]) -> list[Step]:
    return [Step(number, *pair) for number, pair in enumerate(pairwise(sorted(set(edges))), 1)]


def _next_work_ns(trace: Trace, time_ns: int) -> int:
    """Return when the host next launched anything but a download. Reading the loss is still part of a step."""
    later = task_conditions.submitted_between(time_ns, LAST_ID)
    task = trace.first_from(Moment(time_ns, 0), True, *task_conditions.all_of(later, task_conditions.NOT_A_DOWNLOAD))
    return task.submit_ns if task else LAST_ID


def _optimiser_steps(trace: Trace, spans: list[Span]) -> list[Step]:
    """Return steps that each end with an optimiser's step. Of several optimisers, the last to step counts."""
    updates = [span for span in spans if span.name.startswith("Optimizer.step") and span.end_ns is not None]
    if not updates:
        return []
    last = max(updates, key=lambda span: span.start_ns)
    same = [
        one for one in updates if (one.name, one.thread_id, one.stack_id) == (last.name, last.thread_id, last.stack_id)
    ]
    ends = [_next_work_ns(trace, _end_of(span)) for span in same]
    # Setting a model up is no part of the first step, which begins where a module first runs.
    first = trace.first_from(START, True, *task_conditions.IN_ANY_NODE) if queries.has_nodes(trace) else None
    return _between([first.submit_ns if first and first.submit_ns < ends[0] else 0, *ends])


def _steps_of(trace: Trace, spans: list[Span]) -> list[Step]:
    if steps := _numbered_steps(spans) or _optimiser_steps(trace, spans):
        return steps
    starts = queries.execution_starts(trace)
    if len(starts) > 1:
        return _between([*starts, LAST_ID])
    stated = queries.stated_steps(trace)
    if len(stated) == 1 and stated[0].isdecimal():
        return [Step(int(stated[0]), 0, LAST_ID)]
    return []


def _telling_levels(paths: list[tuple[str, ...]]) -> range:
    """Return the levels at which modules differ. The outer ones that nearly all share say nothing."""
    depth = max(map(len, paths), default=0)
    for level in range(depth - 1):
        commonest = Counter(path[level] for path in paths if len(path) > level).most_common(1)[0][1]
        if commonest < _NEARLY_ALL * len(paths):
            return range(level, depth)
    return range(max(depth - 1, 0), depth)


class Structure:
    """A run's steps and scopes. It does not change, so any thread may use it. Without a trace it is empty."""

    def __init__(self, trace: Trace | None = None) -> None:
        self.steps: list[Step] = []
        self.threads: dict[int, ThreadScopes] = {}
        self.module_paths: list[tuple[str, ...]] = []
        """The levels of each module that has launched something."""
        self._forward_stacks: set[int] = set()
        if trace:
            spans = queries.telling_spans(trace)
            self.steps = _steps_of(trace, spans)
            for thread_id, own in groupby(spans, lambda span: span.thread_id):
                self.threads[thread_id] = _thread_scopes(list(own), trace.is_imported)
            paths = [scope.modules for scope in self.span_scopes] + list(map(path_parts, queries.node_names(trace)))
            self.module_paths = list(dict.fromkeys(filter(None, paths)))
            self._forward_stacks = queries.forward_stacks(trace)
        self.has_phases = bool(self._forward_stacks) or any(scope.phase for scope in self.span_scopes)
        self.telling_levels = _telling_levels(self.module_paths)

    @property
    def span_scopes(self) -> list[Scope]:
        """The distinct scopes that spans give."""
        return list(dict.fromkeys(scope for thread in self.threads.values() for scope in thread.scopes))

    def step_at(self, launch_ns: int) -> Step | None:
        index = bisect_right(self.steps, launch_ns, key=lambda step: step.start_ns) - 1
        return self.steps[index] if index >= 0 and launch_ns < self.steps[index].end_ns else None

    def step_numbered(self, number: int) -> Step:
        for step in self.steps:
            if step.number == number:
                return step
        if not self.steps:
            raise NpudbgError(f"This trace has no steps. {_NO_STEPS}")
        first = self.steps[0].number
        last = self.steps[-1].number
        known = f"Its only step is {first}" if first == last else f"Its steps run from {first} to {last}"
        raise NpudbgError(f"This trace has no step {number}. {known}.")

    def scope_at(self, thread_id: int, time_ns: int) -> Scope:
        thread = self.threads.get(thread_id)
        return thread.scopes[bisect_right(thread.times, time_ns) - 1] if thread else Scope()

    def scope_within(self, around: Scope, launch: Launch, stack_id: int | None) -> Scope:
        """Add what a recorded launch says of itself to the scope that the spans around it give."""
        phase = around.phase
        # One line may run both passes, so its stack does not tell whether a collective reduces gradients.
        is_on_a_forward_line = stack_id in self._forward_stacks and launch.plan.kind != "collective"
        if launch.forward_stack_id:
            phase = "backward"
        elif phase is None and self.has_phases and (launch.node or is_on_a_forward_line):
            phase = "forward"
        modules = path_parts(launch.node) if launch.node else around.modules
        return Scope(phase, modules, around.operator)

    def scope_of(self, trace: Trace, task: Task) -> Scope:
        around = Scope()
        if self.threads and (launcher := trace.span(task.span_id) if task.span_id else trace.call(task.call_id)):
            around = self.scope_at(launcher.thread_id, launcher.start_ns)
        return self.scope_within(around, trace.launch(task.launch_id), task.stack_id)

    def first_task(self, trace: Trace, step: Step) -> Task | None:
        """Return the first task to end of those that were launched in the step or, if it has none, later."""
        later = task_conditions.submitted_between(step.start_ns, LAST_ID)
        return trace.first_from(Moment(step.start_ns, 0), True, *later)

    def device_time(self, trace: Trace, step: Step) -> tuple[int, int] | None:
        """Return when the device started and ended a step's tasks. Only tasks near the two ends are read."""
        first = self.first_task(trace, step)
        if first is None or first.submit_ns >= step.end_ns:
            return None
        following = self.first_task(trace, step._replace(start_ns=step.end_ns))
        last = trace.first_from(following.moment if following else END, False, *step.condition) or first
        return first.start_ns or first.submit_ns, last.moment.time_ns


_LOADED: WeakKeyDictionary[Trace, tuple[object, Structure]] = WeakKeyDictionary()


def structure_of(trace: Trace) -> Structure:
    """Return the trace's structure, which is worked out again only when the trace has grown."""
    version = queries.row_counts(trace), trace.extent
    if trace not in _LOADED or _LOADED[trace][0] != version:
        _LOADED[trace] = version, Structure(trace)
    return _LOADED[trace][1]


def module_names(trace: Trace) -> list[str]:
    """Return the path of every module that has launched something, and of every module around one."""
    known = structure_of(trace).module_paths
    paths = (".".join(modules[:depth]) for modules in known for depth in range(1, len(modules) + 1))
    return list(dict.fromkeys(paths))
