"""The nodes of a run, and which of another run's each belongs to.

A node is a task of a compiled model, a file of a card's dump, or the kernels that a PyTorch module launches in a row.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from npudbg.analysis.values import TIMING_ONLY
from npudbg.errors import NpudbgError
from npudbg.trace import rows
from npudbg.trace.queries import structure as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Launch, Task
from npudbg.trace.run_options import options_of

_PYTORCH_CASTS = ("aten::_to_copy", "aten::copy_", "npu::npu_dtype_cast")
_COMPILERS_CAST = re.compile(r"cast .* to \w+", re.DOTALL)
_NOT_RESULTS = ("buffer", "workspace", "WORKSPACE")
"""The formats of outputs that are scratch memory."""


@dataclass(eq=False)
class Node:
    """One run of a node."""

    name: str
    rank: int
    tasks: list[Task]
    op_type: str
    """The type of its last kernel that is no cast."""
    outputs: list[rows.Operand]
    """The node's results, which are outputs of its last task."""

    @property
    def last(self) -> Task:
        return self.tasks[-1]

    @property
    def is_dumped(self) -> bool:
        return self.outputs[0].space == "dump"

    @property
    def is_pytorchs(self) -> bool:
        return "::" in self.op_type


class Pair(NamedTuple):
    a: Node
    b: Node
    run: int
    """Which run of the node this is, from 1."""


def is_cast(launch: Launch) -> bool:
    """Whether a kernel only changes a type, so that a run in another precision may lack it."""
    op_type = launch.plan.op_type
    return op_type in _PYTORCH_CASTS or (op_type == "Cast" and bool(_COMPILERS_CAST.fullmatch(launch.node or "")))


def _results(launch: Launch) -> list[rows.Operand]:
    outputs = [row for row in launch.operands if row.is_output and row.format not in _NOT_RESULTS]
    outputs = [row for row in outputs if row.space in ("device", "dump")]
    if outputs and "::" in (launch.plan.op_type or ""):  # Its other outputs are statistics for the backward pass.
        return [max(outputs, key=lambda row: (row.dtype != "int64", row.size_bytes))]
    return outputs


def _continues(trace: Trace, node: Node, task: Task, launch: Launch) -> bool:
    """Whether a kernel belongs to the same call of a module as the kernels before it."""
    if not node.is_pytorchs or launch.node != node.name:
        return False
    if is_cast(launch):
        return any(row.address == node.outputs[0].address for row in launch.operands if not row.is_output)
    first = node.tasks[0]
    return (task.stack_id, launch.plan.op_type) != (first.stack_id, trace.plan_of(first).op_type)


def _kernels(trace: Trace) -> list[Task]:
    """Return the kernels with results. Older cards name an ordinary dump as they name that of a failed kernel."""
    return queries.ended_kernels(trace) or queries.ended_kernels(trace, have_failed=trace.is_imported)


def nodes_of(trace: Trace, by_operator: bool = False) -> list[Node]:
    """Return the forward nodes in the order of their launch. `by_operator` makes each kernel one, under its type."""
    if not trace.is_imported and options_of(trace).timing_only:
        raise NpudbgError(f"The values of {trace.name_shown} are {TIMING_ONLY}.")
    nodes: list[Node] = []
    latest: dict[int, Node] = {}
    for task in _kernels(trace):
        launch = trace.launch(task.launch_id)
        plan = launch.plan
        outputs = _results(launch)
        name = plan.name if trace.is_imported else plan.title if by_operator else launch.node
        if not name or not outputs or launch.forward_stack_id:
            continue
        process = trace.process(trace.stream(task.stream_id).process_id)
        node = latest.get(process.id)
        if node and not by_operator and _continues(trace, node, task, launch):
            node.tasks.append(task)
            node.outputs = outputs
            node.op_type = node.op_type if is_cast(launch) else plan.title
        elif not is_cast(launch):
            latest[process.id] = Node(name, process.rank or 0, [task], plan.op_type or "", outputs)
            nodes.append(latest[process.id])
    return nodes


def _as_in_a_file_name(name: str) -> str:
    return re.sub(r"[./\\ ]", "_", name)


def _last_of_fused(name: str, known: dict[str, str]) -> str | None:
    """Return the node whose result a card's kernel has, if its name is those of several nodes run together."""
    if any(name[:end] in known for end in range(1, len(name))):
        return next((known[name[start:]] for start in range(1, len(name)) if name[start:] in known), None)
    return None


def _folded_norms(trace: Trace, nodes: list[Node]) -> dict[str, str]:
    """Return the name of each convolution that feeds a batch normalisation, with that one's name."""
    convolutions: dict[int | None, str] = {}
    norms = {}
    for node in nodes:
        if node.op_type == "BNInfer":
            source = trace.launch(node.tasks[0].launch_id).operands[0].address
            if source in convolutions:
                norms[convolutions[source]] = node.name
        convolutions.pop(node.outputs[0].address, None)
        if "Conv" in node.op_type:
            convolutions[node.outputs[0].address] = node.name
    return norms


def adopt_names(dumped: list[Node], trace: Trace, others: list[Node]) -> None:
    """Give dumped nodes the names that the other run, whose trace this is, has for them.

    A card's converter folds a batch normalisation into the weights before it, and keeps the convolution's name.
    """
    names = {node.name for node in others}
    known = {_as_in_a_file_name(name): name for name in sorted(names)}
    for node in dumped:
        if node.is_dumped and node.name not in names:
            plain = _as_in_a_file_name(node.name)
            node.name = known.get(plain) or _last_of_fused(plain, known) or node.name
    dumped_names = {node.name for node in dumped}
    if not trace.is_imported:
        norms = _folded_norms(trace, others)
        for node in dumped:
            if node.is_dumped and norms.get(node.name, node.name) not in dumped_names:
                node.name = norms[node.name]


def paired(a: list[Node], b: list[Node]) -> list[Pair]:
    """Pair the nth run of each node with the nth of the other side's, in the order of a side that was recorded."""
    others: dict[tuple[int, str], list[Node]] = defaultdict(list)
    for node in b:
        others[node.rank, node.name].append(node)
    runs: Counter[tuple[int, str]] = Counter()
    pairs = []
    for node in a:
        key = node.rank, node.name
        runs[key] += 1
        if runs[key] <= len(others[key]):
            pairs.append(Pair(node, others[key][runs[key] - 1], runs[key]))
    if pairs and pairs[0].a.is_dumped and not pairs[0].b.is_dumped:
        pairs.sort(key=lambda pair: pair.b.last.id)
    return pairs
