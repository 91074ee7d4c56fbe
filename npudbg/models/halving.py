"""Rewrites a float32 graph to compute in float16, with a cast wherever the two types meet.

A tensor keeps its name for its float32 form. The nodes keep theirs, so runs in both types can be compared.
"""

from collections.abc import Collection
from itertools import chain, repeat

import numpy as np
import onnx
from msgspec import structs

from npudbg.kernels.tensors import Array, float_limits
from npudbg.models.graph import Graph, Node
from npudbg.models.lowering import ONNX_TYPES, cast_node
from npudbg.models.precision import Policy, is_halved

_WITH_SUBGRAPHS = ("If", "Loop", "Scan", "SequenceMap")
_OF_SHAPES = ("Shape", "Size")
_ONLY_FIRST_INPUT = ("BatchNormalization", "Resize", "Upsample")
"""Operators whose other inputs are statistics or coordinates, which stay in float32."""
_NEVER = (
    "BitCast",
    "QuantizeLinear",
    "DequantizeLinear",
    "Bernoulli",
    "EyeLike",
    "OptionalGetElement",
    "RandomNormalLike",
    "RandomUniformLike",
)
"""Operators whose results would change in more than their precision."""


def _type_variables(node: Node, opsets: dict[str, int]) -> tuple[list[str], list[str]]:
    """Return the type variable of each input and output in ONNX's schema, or "" where that cannot be float16."""
    if node.op in (*_WITH_SUBGRAPHS, *_NEVER) or not onnx.defs.has(node.op, opsets.get("", 0)):
        return [""] * len(node.inputs), [""] * len(node.outputs)
    schema = onnx.defs.get_schema(node.op, opsets.get("", 0))
    sides = []
    for formals, names in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        variables = [formal.type_str if "tensor(float16)" in formal.types else "" for formal in formals] or [""]
        sides.append([variable for variable, _ in zip(chain(variables, repeat(variables[-1])), names, strict=False)])
    if node.op in _ONLY_FIRST_INPUT and len(node.outputs) == 1:
        sides[0][1:] = [""] * (len(node.inputs) - 1)
    return sides[0], sides[1]


class Halving:
    """One pass over a graph whose nodes are in order, made when it is constructed.

    It changes the graph, and adds to `constants`. Nodes that it leaves unused are for the caller to drop.
    """

    def __init__(
        self, graph: Graph, constants: dict[str, Array], types: dict[str, str], policy: Policy, kept: Collection[str]
    ) -> None:
        self.clamped: list[str] = []
        """The weights with values beyond float16's range."""
        self._graph = graph
        self._constants = constants
        self._types = types
        self._policy = policy
        self._kept = kept
        self._nodes: list[Node] = []
        self._halves: dict[str, str] = {}
        """The float16 form of each float32 tensor that has one."""
        self._born_half: set[str] = set()
        """The float32 tensors that are only a cast of their float16 form."""
        self._varying = {port.tensor for port in graph.inputs}
        """The tensors that depend on the inputs' values. The others are folded, in their own types."""
        for node in graph.nodes:
            self._visit(node)
        graph.nodes = self._nodes

    def _half(self, name: str) -> str:
        if name not in self._halves:
            half = self._halves[name] = f"{name} in float16"
            if name in self._constants:
                self._constants[half] = self._rounded(name)
            else:
                self._nodes.append(cast_node(name, half, "float16"))
        return self._halves[name]

    def _rounded(self, name: str) -> Array:
        value = self._constants[name]
        largest = float_limits("float16")[0]
        is_beyond = np.isfinite(value) & (np.abs(value) > largest)
        if is_beyond.any():
            self.clamped.append(name)
            value = np.where(is_beyond, np.copysign(largest, value), value)
        return np.asarray(value, np.float16)

    def _visit(self, node: Node) -> None:
        is_varying = not self._varying.isdisjoint(node.inputs)
        if is_varying and node.op not in _OF_SHAPES:
            self._varying.update(filter(None, node.outputs))
        if node.op in (*_OF_SHAPES, "Cast") and node.inputs[0] in self._born_half:
            self._read_half(node)
        elif node.op == "Cast":
            if self._types.get(node.inputs[0]) == "float16" and self._types.get(node.outputs[0]) == "float32":
                self._note_half(node.outputs[0], node.inputs[0])
            self._nodes.append(node)
        elif is_varying and node.op not in _OF_SHAPES and node.name not in self._kept:
            self._halve(node)
        else:
            self._nodes.append(node)

    def _note_half(self, name: str, half: str) -> None:
        self._halves[name] = half
        self._born_half.add(name)

    def _read_half(self, node: Node) -> None:
        """Add a node that takes any type, so that its input needs no cast back to float32."""
        half = self._halves[node.inputs[0]]
        self._nodes.append(structs.replace(node, inputs=(half,)))
        target = ONNX_TYPES.get(node.attrs.get("to", 0))
        if target == "float32":
            self._note_half(node.outputs[0], half)
        for at, port in enumerate(self._graph.outputs):
            if target == "float16" and port.tensor == node.outputs[0]:
                self._graph.outputs[at] = structs.replace(port, tensor=half)

    def _halve(self, node: Node) -> None:
        of_inputs, of_outputs = _type_variables(node, self._graph.opsets)
        slots = [at for at, name in enumerate(node.inputs) if of_inputs[at] and self._types.get(name) == "float32"]
        are_types_known = all(name in self._types for name in node.inputs if name)
        varying = [node.inputs[at] for at in slots if node.inputs[at] in self._varying]
        follows = bool(varying) and self._born_half.issuperset(varying)
        if not (slots and are_types_known and is_halved(self._policy, node.op, follows)):
            self._nodes.append(node)
            return
        inputs = tuple(self._half(name) if at in slots else name for at, name in enumerate(node.inputs))
        halved = {of_inputs[at] for at in slots}
        made = [name for name, variable in zip(node.outputs, of_outputs, strict=True) if name and variable in halved]
        for name in made:
            self._note_half(name, f"{name} in float16")
        outputs = tuple(self._halves[name] if name in made else name for name in node.outputs)
        self._nodes.append(structs.replace(node, inputs=inputs, outputs=outputs))
        for name in made:
            cast = cast_node(self._halves[name], name, "float32")
            self._nodes.append(structs.replace(cast, name=f"cast {name} to float32"))
