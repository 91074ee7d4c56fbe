"""Says whether a node made its error or only magnified one, and what would keep it in float32.

The test is an experiment. The more precise run's kernels are run again on what the other run's earlier nodes gave. If
that reproduces the other run's result, the node's own arithmetic is innocent, and the search goes on before it.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from npudbg.analysis.precision.distance import Distance, Side, Tensor, aligned, distance
from npudbg.analysis.precision.nodes import Node, Pair, is_cast
from npudbg.analysis.precision.sweep import results_of
from npudbg.analysis.values import Rebuild, operand_values
from npudbg.analysis.work import operand_of, work_of
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import FLOATS, Array, float_limits, widened
from npudbg.trace import progress, rows
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task

_MOST_HOPS = 12
_MOST_TASKS_SEARCHED = 20_000
_MOST_KERNELS = 500
_LONGEST_VALUES = 160


class Verdict(NamedTuple):
    """What one node did to the error."""

    pair: Pair
    kind: Literal["made", "magnified"]
    is_tested: bool
    """Whether the experiment could be made. Otherwise the errors of its inputs and its result decided."""
    input_error: float
    """The largest relative error among the earlier nodes that it reads."""
    other_data: str | None = None
    """An input that no compared node gave, such as a weight, if it differs by more than rounding."""
    other_attribute: str | None = None
    """An attribute that differs, with both its values."""


class Cause(NamedTuple):
    suspect: Side
    """The less precise side."""
    chain: list[Verdict]
    """The node that diverged, and then those through which its error came, back to the one that made it."""


def _step(dtype: str) -> float:
    return float_limits(dtype)[1] if dtype in FLOATS else 0


def narrowest_type(trace: Trace, node: Node) -> str:
    """Return the least precise type among a node's results, and those of the kernels inside it."""
    outputs = [row for task in node.tasks for row in trace.launch(task.launch_id).operands if row.is_output]
    return max([row.dtype for row in (*node.outputs, *outputs)], key=_step)


class _Inputs(NamedTuple):
    """What a node's result is computed from, in one run."""

    kernels: list[Task]
    """The node's own kernels, and those between the node and the earlier nodes, in order."""
    earlier: list[Pair]


def _known_input(trace: Trace, task: Task, row: rows.Operand) -> Tensor | None:
    values = operand_values(trace, task, row)
    return Tensor(values.array, row.format if row.space == "dump" else "ND") if values.known is None else None


def _is_more_than_rounding(one: Array, other: Array) -> bool:
    step = max(_step(one.dtype.name), _step(other.dtype.name))
    narrow = max(one.dtype, other.dtype, key=lambda dtype: _step(dtype.name))
    if step:
        largest = float_limits(narrow.name)[0]
        with np.errstate(all="ignore"):
            one, other = (widened(widened(array).clip(-largest, largest).astype(narrow)) for array in (one, other))
    return distance(one, other).relative_error > 2 * step


class Inquiry:
    """The search for the cause of one divergence."""

    def __init__(self, traces: tuple[Trace, Trace], distances: Mapping[Pair, Distance], first: Pair) -> None:
        self._traces = traces
        self._distances = distances
        self._suspect = self._less_precise(first)
        self._sound = 1 - self._suspect
        self._recorded = self._suspect if self._node(first, self._sound).is_dumped else self._sound
        """The side that tells what reads what."""
        self._by_task = {self._node(pair, self._recorded).last.id: pair for pair in distances}
        self._first = first

    @staticmethod
    def _node(pair: Pair, side: int) -> Node:
        return pair.b if side else pair.a

    def _less_precise(self, first: Pair) -> int:
        """Return the side that has narrower types at the node, or else in the whole run, or else lost its values."""
        for pairs in ([first], self._distances):
            steps = [
                sum(_step(narrowest_type(trace, self._node(pair, side))) for pair in pairs)
                for side, trace in enumerate(self._traces)
            ]
            if steps[0] != steps[1]:
                return steps.index(max(steps))
        if first.a.is_dumped != first.b.is_dumped:
            return 0 if first.a.is_dumped else 1
        return 0 if self._distances[first].lost_in == "A" else 1

    def _inputs(self, pair: Pair) -> _Inputs:
        """Follow the bytes that a node reads back to the compared nodes that wrote them."""
        trace = self._traces[self._recorded]
        node = self._node(pair, self._recorded)
        if node.is_dumped:  # A dump does not say what wrote an input, so the node before stands in.
            pairs = list(self._distances)
            return _Inputs([], pairs[: pairs.index(pair)][-1:])
        found = _Inputs([node.last], [])
        wanted = Ranges(work_of(trace, node.last.launch_id).reads)
        for task in islice(trace.tasks_from(node.last.moment_before, False), _MOST_TASKS_SEARCHED):
            if not wanted or len(found.kernels) >= _MOST_KERNELS:
                break
            work = work_of(trace, task.launch_id)
            if task.status != "ok" or not wanted.overlaps(work.writes):
                continue
            wanted.remove(work.writes)
            launch = trace.launch(task.launch_id)
            if task.id in self._by_task:
                found.earlier.append(self._by_task[task.id])
            elif (
                work.reads
                and not launch.forward_stack_id
                and (launch.node or is_cast(launch) or not work.recipe.op_type)
            ):
                found.kernels.append(task)
                wanted.add(work.reads)
        found.kernels.reverse()
        return found

    def _suspects_results(self, pair: Pair) -> list[Array] | None:
        """Return the suspect's results of a node, laid out as the other side's."""
        given = results_of(self._traces[self._suspect], self._node(pair, self._suspect)).tensors
        results = []
        for tensor, row in zip(given, self._node(pair, self._sound).outputs, strict=False):
            both = aligned(Tensor(np.broadcast_to(False, row.shape)), tensor)
            if both is None:
                return None
            results.append(both[1].reshape(row.shape))
        return results or None

    def _run_kernel(self, scratch: Rebuild, task: Task, written: Ranges) -> bool:
        """Run a kernel on the scratch memory. Its inputs come from the run, except where they are `written` anew."""
        trace = scratch.trace
        for row in trace.launch(task.launch_id).operands:
            operand = operand_of(trace, row)
            if not row.is_output and row.space == "device" and not written.overlaps(operand.ranges()):
                values = operand_values(trace, task, row)
                view = scratch.view(operand)
                if values.known is not None or view is None:
                    return False
                view[...] = values.array
        work = work_of(trace, task.launch_id)
        try:
            result = scratch.run_again(task, work)
        except KernelFault:
            return False
        for operand, array in zip(work.outputs, result.outputs if result else (), strict=False):
            if (view := scratch.view(operand)) is not None:
                view[...] = array
        written.add(work.writes)
        return result is not None

    def _error_left(self, pair: Pair, inputs: _Inputs) -> float | None:
        """Make the experiment, and return its relative error against the suspect, or None if it cannot be made."""
        trace = self._traces[self._sound]
        node = self._node(pair, self._sound)
        if node.is_dumped:
            return None
        scratch = Rebuild(trace)
        written = Ranges()
        earlier = {self._node(one, self._sound).last: one for one in inputs.earlier}
        for task in sorted([*earlier, *inputs.kernels], key=lambda task: task.moment):
            if task not in earlier:
                if not self._run_kernel(scratch, task, written):
                    return None
                continue
            arrays = self._suspects_results(earlier[task])
            if arrays is None:
                return None
            for row, array in zip(self._node(earlier[task], self._sound).outputs, arrays, strict=False):
                operand = operand_of(trace, row)
                if (view := scratch.view(operand)) is not None:
                    view[...] = widened(array)
                    written.add(operand.ranges())
        errors = []
        for row, array in zip(node.outputs, self._suspects_results(pair) or (), strict=False):
            if (view := scratch.view(operand_of(trace, row))) is not None:
                # An Inf that the comparison has let pass, such as a mask's, does not count here either.
                counts = np.isfinite(widened(array)) | (self._distances[pair].loss == "not finite")
                errors.append(distance(view[counts], array[counts]).relative_error)
        return max(errors, default=None)

    def _given_data(self, pair: Pair, side: int) -> list[tuple[Task, rows.Operand]]:
        trace = self._traces[side]
        tasks = [task for task in self._node(pair, side).tasks if not is_cast(trace.launch(task.launch_id))]
        return [(task, row) for task in tasks for row in trace.launch(task.launch_id).operands if not row.is_output]

    def _other_data(self, pair: Pair, inputs: _Inputs) -> str | None:
        """Return an input that differs between the runs although no compared node led to it."""
        trace = self._traces[self._recorded]
        derived = Ranges()
        for one in inputs.earlier:
            derived.add(work_of(trace, self._node(one, self._recorded).last.launch_id).writes)
        for task in inputs.kernels[:-1]:
            work = work_of(trace, task.launch_id)
            if derived.overlaps(work.reads) or task in self._node(pair, self._recorded).tasks:
                derived.add(work.writes)
        own, others = (self._given_data(pair, side) for side in (self._recorded, 1 - self._recorded))
        if len(own) != len(others):
            return None
        for (task, row), (other_task, other_row) in zip(own, others, strict=True):
            is_dumped = row.space == "dump"
            is_derived = bool(inputs.earlier) if is_dumped else derived.overlaps(operand_of(trace, row).ranges())
            if is_derived or "FRACTAL" in row.format + other_row.format:  # A card reorders its weights.
                continue
            mine = _known_input(trace, task, row)
            theirs = _known_input(self._traces[1 - self._recorded], other_task, other_row)
            both = aligned(mine, theirs) if mine and theirs else None
            if both and _is_more_than_rounding(*both):
                return f"{row.name} of {trace.plan_of(task).title}"
        return None

    def _other_attribute(self, pair: Pair) -> str | None:
        if pair.a.is_dumped or pair.b.is_dumped or pair.a.op_type != pair.b.op_type:
            return None
        in_a, in_b = (
            work_of(trace, self._node(pair, side).last.launch_id).recipe.problem.attrs
            for side, trace in enumerate(self._traces)
        )
        for name, value in in_a.items():
            if name in in_b and str(value) != str(in_b[name]):
                both = f"is {value} in A and {in_b[name]} in B"
                return f"its {name} {both if len(both) <= _LONGEST_VALUES else 'differs'}"
        return None

    def _judge(self, pair: Pair, inputs: _Inputs) -> Verdict:
        found = self._distances[pair]
        input_error = max((self._distances[one].relative_error for one in inputs.earlier), default=0.0)
        with np.errstate(all="ignore"):
            left = self._error_left(pair, inputs) if input_error else None
        if not input_error:
            is_made = True
        elif left is None:
            is_made = found.loss is not None or found.relative_error > 0.5 > 1000 * input_error
        else:
            is_made = left >= found.relative_error / 2
        if is_made:
            is_tested = left is not None or not input_error
            other_data = self._other_data(pair, inputs)
            return Verdict(pair, "made", is_tested, input_error, other_data, self._other_attribute(pair))
        return Verdict(pair, "magnified", left is not None, input_error)

    def cause(self) -> Cause:
        chain: list[Verdict] = []
        pair = self._first
        while len(chain) < _MOST_HOPS:
            progress.report(f"looking for the cause in {pair.a.name}")
            inputs = self._inputs(pair)
            chain.append(self._judge(pair, inputs))
            if chain[-1].kind == "made":
                break
            pair = max(inputs.earlier, key=lambda one: self._distances[one].relative_error)
        return Cause("B" if self._suspect else "A", chain)
