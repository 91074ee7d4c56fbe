"""Gives the results of many nodes of a run, computing each task again only once."""

from collections.abc import Sequence
from typing import NamedTuple

from npudbg.analysis.precision.distance import Tensor
from npudbg.analysis.precision.nodes import Node
from npudbg.analysis.values import Rebuild, operand_values
from npudbg.analysis.work import Work, operand_of
from npudbg.kernels import effects
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task


class Results(NamedTuple):
    tensors: list[Tensor]
    missing: str | None = None
    """Why there are no tensors."""
    is_saturated: bool = False
    """Whether a kernel of the node gave Inf or NaN, which its chip made finite."""


class _Scratch(Rebuild):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.saturated: set[int] = set()

    def run_again(self, task: Task, work: Work) -> effects.Result | None:
        result = super().run_again(task, work)
        if result and result.overflowed and work.recipe.saturates:
            self.saturated.add(task.id)
        return result


def results_of(trace: Trace, node: Node) -> Results:
    """Return the results of a single node."""
    found = [operand_values(trace, node.last, row) for row in node.outputs]
    if unknown := [values for values in found if values.known is not None]:
        return Results([], unknown[0].note)
    formats = [row.format if node.is_dumped else "ND" for row in node.outputs]
    return Results([Tensor(values.array, layout) for values, layout in zip(found, formats, strict=True)])


class Sweep:
    """One pass forwards through a run. A result that comes before it is asked for is kept until then."""

    def __init__(self, trace: Trace, nodes: Sequence[Node]) -> None:
        self._trace = trace
        self._nodes = {node.last.id: node for node in nodes if not node.is_dumped}
        self._early: dict[Node, Results] = {}
        if self._nodes:
            self._scratch = _Scratch(trace)
            end = max(node.last.moment for node in self._nodes.values())
            self._steps = iter(self._scratch.steps_to(end, Ranges(), self._nodes))

    def _read(self, node: Node) -> Results:
        scratch = self._scratch
        tensors = []
        for row in node.outputs:
            operand = operand_of(self._trace, row)
            view = scratch.view(operand)
            if view is None or (scratch.unknown and scratch.unknown.overlaps(operand.ranges())):
                return Results([], scratch.why)
            tensors.append(Tensor(view.copy()))
        return Results(tensors, None, any(task.id in scratch.saturated for task in node.tasks))

    def take(self, node: Node) -> Results:
        """Return a node's results. Each can be taken once."""
        if node.is_dumped:
            return results_of(self._trace, node)
        while node not in self._early:
            task, run = next(self._steps)
            run()
            if task and task.id in self._nodes:
                self._early[self._nodes[task.id]] = self._read(self._nodes[task.id])
        return self._early.pop(node)
