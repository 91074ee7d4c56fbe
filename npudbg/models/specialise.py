"""Walks a graph with known input shapes: folds what is constant, and turns every other node into a kernel."""

from collections.abc import Sequence
from importlib import import_module
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npudbg.errors import NpudbgError, NpuError
from npudbg.kernels import registry
from npudbg.kernels.operator import Foreign, KernelFault, Problem, UnknownValue
from npudbg.kernels.tensors import EVERY_TYPE, STORED_TYPES, Array, Spec
from npudbg.models.graph import Graph, Node
from npudbg.models.lowering import RULES, Use

if TYPE_CHECKING:
    from npudbg.models.reference import ReferenceNode

_LARGEST_FOLDED_GROWTH = 1 << 24


class Kernel(NamedTuple):
    """A node as one task. Operands are (tensor, spec); an omitted input is None."""

    node: str
    op_type: str
    inputs: tuple[tuple[str, Spec] | None, ...]
    outputs: tuple[tuple[str, Spec], ...]
    attrs: tuple[tuple[str, Any], ...]
    foreign: Foreign | None = None

    @property
    def reads(self) -> list[str]:
        return [operand[0] for operand in self.inputs if operand]


def with_onnx(module: str) -> Any:
    """Import a module of this package that needs onnx, which is optional."""
    try:
        return import_module(f"npudbg.models.{module}")
    except ImportError:
        raise NpudbgError("that needs the onnx package. Install it with `pip install onnx`") from None


def spec_of(array: Array) -> Spec:
    return Spec(array.dtype.name, array.shape)


class Walk:
    """One pass over a graph's nodes, made when it is constructed.

    Given the inputs' `values`, it also computes every node, to learn the shapes that depend on them.
    """

    def __init__(
        self,
        graph: Graph,
        constants: dict[str, Array],
        inputs: dict[str, Spec],
        values: dict[str, Array] | None = None,
        references: "dict[int, ReferenceNode] | None" = None,
    ) -> None:
        self.graph = graph
        self.constants = dict(constants)
        self._computes = values is not None
        self.specs = {name: spec_of(value) for name, value in constants.items()} | inputs
        self.kernels: list[Kernel] = []
        self.unfolded: list[Node] = []
        """The nodes that were not folded."""
        self.open_at: Node | None = None
        """The first node whose shapes are not known."""
        self.is_cut_short = False
        """Whether a node failed on the given values, which ended the walk."""
        self._known = self.constants | (values or {})
        self._references = {} if references is None else references
        for node in graph.nodes:
            try:
                self._visit(node)
            except NpudbgError as error:
                why = error.message if isinstance(error, NpuError) else error
                raise NpudbgError(f"the node {node.name!r} ({node.op}) is not supported: {why}") from None
            if self.is_cut_short:
                break

    def _reference(self, node: Node) -> "ReferenceNode":
        if id(node) not in self._references:
            self._references[id(node)] = with_onnx("reference").ReferenceNode(node, self.graph.opsets)
        return self._references[id(node)]

    def _leave_open(self, node: Node) -> None:
        """Keep a node for a later walk, in which its shapes are known."""
        if node.op not in RULES:
            self._reference(node)  # This raises if there is no such operator.
        self.open_at = self.open_at or node
        self.unfolded.append(node)

    def _visit(self, node: Node) -> None:
        if any(name and name not in self.specs for name in node.inputs):
            return self._leave_open(node)
        specs = [self.specs.get(name) for name in node.inputs]
        use = Use(node, self.graph.opsets.get("", 0), specs, [self._known.get(name) for name in node.inputs])
        names = [name for name in node.outputs if name]
        if node.op in ("Shape", "Size") and use.slots:
            shape = use.shape()[use.attr("start", 0) : use.attr("end")]
            return self._learn(
                names, [np.array(shape if node.op == "Shape" else prod(shape), np.int64)], are_constant=True
            )
        is_constant = all(name in self.constants for name in node.inputs if name)
        try:
            kernel = self._native(use, names) or self._foreign(use, names, is_constant)
        except UnknownValue:
            return self._leave_open(node)
        if kernel is None:
            return None
        largest = max((spec.elements for spec in specs if spec), default=0)
        folds = is_constant and all(spec.elements <= largest + _LARGEST_FOLDED_GROWTH for _, spec in kernel.outputs)
        if not folds:
            for name, spec in filter(None, (*kernel.inputs, *kernel.outputs)):
                if spec.dtype not in STORED_TYPES:
                    raise NpudbgError(f"its tensor {name!r} is of the type {spec.dtype}")
            self.kernels.append(kernel)
            self.unfolded.append(node)
            self.specs.update(kernel.outputs)
        if (folds or self._computes) and names[0] not in self._known:
            self._evaluate(kernel, names, folds)
        return None

    def _learn(self, names: Sequence[str], values: Sequence[Array], are_constant: bool) -> None:
        for name, value in zip(names, values, strict=True):
            self._known[name] = value
            self.specs[name] = spec_of(value)
            if are_constant:
                self.constants[name] = value

    def _evaluate(self, kernel: Kernel, names: Sequence[str], folds: bool) -> None:
        arrays = [operand and self._known[operand[0]].reshape(operand[1].shape) for operand in kernel.inputs]
        specs = [operand and operand[1] for operand in kernel.inputs]
        outputs = [spec for _, spec in kernel.outputs]
        try:
            with np.errstate(all="ignore"):
                if kernel.foreign:
                    values = kernel.foreign.run(Problem(specs, {}, outputs), arrays, ())
                else:
                    problem = registry.problem_for(kernel.op_type, specs, dict(kernel.attrs), outputs)
                    values = registry.compute(kernel.op_type, problem, arrays)
        except KernelFault as fault:
            if folds:
                raise NpudbgError(f"it fails on its constant inputs: {fault}") from None
            self.is_cut_short = True  # Its task will fail too, and tell why.
        else:
            self._learn(names, values, folds)

    def _native(self, use: Use, names: Sequence[str]) -> Kernel | None:
        """Return the registry's kernel for a node, or None if it has none for this case."""
        node = use.node
        fits = node.op == "Split" or list(node.outputs[:1]) == names
        if node.op not in RULES or not fits or any(spec and spec.dtype not in EVERY_TYPE for spec in use.specs):
            return None
        try:
            call = RULES[node.op](use)
            if call is None:
                return None
            specs = [self.specs[node.inputs[slot]] for slot in call.slots]
            for slot, shape in enumerate(call.input_shapes):
                specs[slot] = specs[slot]._replace(shape=shape)
            results = registry.infer(call.op_type, registry.problem_for(call.op_type, specs, call.attrs))
        except (NpuError, ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
            return None  # The reference may know this case, or else says what is wrong with it.
        outputs = [spec if call.output_shape is None else spec._replace(shape=call.output_shape) for spec in results]
        inputs = tuple((node.inputs[slot], spec) for slot, spec in zip(call.slots, specs, strict=True))
        attrs = tuple(sorted(call.attrs.items()))
        return Kernel(node.name, call.op_type, inputs, tuple(zip(names, outputs, strict=False)), attrs)

    def _foreign(self, use: Use, names: Sequence[str], is_constant: bool) -> Kernel | None:
        """Return the reference's kernel for a node, or None if the node had to be folded to learn its shapes."""
        node = use.node
        reference = self._reference(node)
        outputs = reference.infer(use.specs, use.values)
        if outputs is None and not (is_constant or self._computes):
            raise UnknownValue(node.name)
        if outputs is None:
            try:
                self._learn(names, reference.compute(use.values), is_constant)
            except KernelFault as fault:
                if is_constant:
                    raise NpudbgError(f"it fails on its constant inputs: {fault}") from None
                self.is_cut_short = True
            if is_constant:
                return None
            outputs = [self.specs.get(name, Spec("uint8", (0,))) for name in names]
        inputs = tuple(spec and (name, spec) for name, spec in zip(node.inputs, use.specs, strict=True))
        attrs = tuple((name, use.attr(name)) for name in sorted(node.attrs) if np.size(node.attrs[name]) <= 16)
        results = tuple(zip(names, outputs, strict=True))
        return Kernel(node.name, f"onnx.{node.op}", inputs, results, attrs, reference.foreign)
