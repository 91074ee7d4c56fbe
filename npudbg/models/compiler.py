"""Compiles a file into a model, and a model into the program for particular input shapes."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from npudbg.errors import NpudbgError
from npudbg.kernels import aipp
from npudbg.kernels.tensors import NUMPY_TYPES, STORED_TYPES, Array, Spec
from npudbg.models import graph as container
from npudbg.models import settings as options
from npudbg.models.graph import Graph, Node, Port
from npudbg.models.precision import Policy, policy_of
from npudbg.models.schedule import Schedule, schedule
from npudbg.models.settings import Settings
from npudbg.models.specialise import Kernel, Walk, with_onnx
from npudbg.text import listed

_MOST_PROGRAMS = 256


class Program(NamedTuple):
    """The kernels that a model runs for particular input shapes."""

    schedule: Schedule
    outputs: list[tuple[str, Spec | None]]
    """Each output's tensor and its spec, which is None if a node before it fails."""
    constants: dict[str, Array]
    """The tensors that became constants for these shapes."""


class Model:
    """A graph and the block of bytes that holds its weights."""

    def __init__(self, graph: Graph, block: bytes | memoryview) -> None:
        self.graph = graph
        self.block = block
        self.notes: list[str] = []
        """What the compiler has to tell whoever compiled it."""
        self.values: dict[str, Array] = {
            name: np.ndarray(weight.shape, NUMPY_TYPES[weight.dtype], block, weight.offset)
            for name, weight in graph.weights.items()
        }
        self._programs: dict[tuple[Spec, ...], Program | None] = {}
        self._references: dict[int, Any] = {}

    def program(self, inputs: Sequence[Spec], values: Sequence[Array] | None = None) -> Program | None:
        """Return the program for these inputs, or None if the shapes depend on `values` and none are given."""
        key = tuple(inputs)
        names = [port.tensor for port in self.graph.inputs]
        if values is None and key in self._programs:
            return self._programs[key]
        known = None if values is None else dict(zip(names, values, strict=True))
        walk = Walk(self.graph, self.values, dict(zip(names, inputs, strict=True)), known, self._references)
        found = None if walk.open_at else self._scheduled(walk)
        if values is None:
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            self._programs[key] = found
        return found

    def _scheduled(self, walk: Walk) -> Program:
        kernels = walk.kernels
        outputs = {}
        made = {name for kernel in kernels for name, _ in kernel.outputs}
        for at, port in enumerate(self.graph.outputs):
            name = port.tensor
            spec = None if walk.is_cut_short else walk.specs.get(name)
            if spec is None and not walk.is_cut_short:
                raise NpudbgError(f"no node gives the output {port.name!r}")
            # An output that is an input, a constant or another output needs a copy into its own buffer.
            if spec is None or name not in made or name in outputs:
                name = f"output {at}"
                if spec:
                    kernels.append(_copy(port, name, spec))
            outputs[name] = spec
        folded = {name: value for name, value in walk.constants.items() if name not in self.values}
        return Program(schedule(kernels, outputs), list(outputs.items()), folded)


def _copy(port: Port, target: str, spec: Spec) -> Kernel:
    """Return a kernel that copies an output's tensor. Less common types are copied as bytes."""
    if spec.dtype not in ("float32", "float16", "int32", "int64"):
        spec = Spec("uint8", (spec.size_bytes,))
    return Kernel(port.name, "Reshape", ((port.tensor, spec),), ((target, spec),), (("shape", spec.shape),))


def _needed(nodes: Sequence[Node], graph: Graph) -> list[Node]:
    """Keep the nodes that the graph's outputs depend on."""
    wanted = {port.tensor for port in graph.outputs}
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.outputs)):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def _in_order(graph: Graph, constants: dict[str, Array]) -> list[Node]:
    """Return the nodes in an order in which they can run: the file's own, if that is one."""
    makers = {name: at for at, node in enumerate(graph.nodes) for name in node.outputs if name}
    given = {"", *constants, *makers, *(port.tensor for port in graph.inputs)}
    for node in graph.nodes:
        for name in node.inputs:
            if name not in given:
                raise NpudbgError(f"the node {node.name!r} ({node.op}) reads {name!r}, which nothing gives")
    needs = {at: [makers[name] for name in node.inputs if name in makers] for at, node in enumerate(graph.nodes)}
    if all(need < at for at in needs for need in needs[at]):
        return graph.nodes
    try:
        return [graph.nodes[at] for at in TopologicalSorter(needs).static_order()]
    except CycleError as cycle:
        raise NpudbgError(f"the node {graph.nodes[cycle.args[1][0]].name!r} depends on itself") from None


def _fold(graph: Graph, constants: dict[str, Array]) -> Walk:
    """Compute what is constant, and drop the nodes that are then unused."""
    graph.nodes = _needed(_in_order(graph, constants), graph)
    walk = Walk(graph, constants, {port.tensor: port.spec for port in graph.inputs if port.spec})
    graph.nodes = _needed(walk.unfolded, graph)
    return walk


def _halve(graph: Graph, walk: Walk, types: dict[str, str], policy: Policy, kept: set[str]) -> list[str]:
    """Make a folded graph compute in float16 as far as the policy says, and return what the user should know."""
    types = types | {port.tensor: port.dtype for port in graph.inputs}
    types |= {node.outputs[0]: "float16" for node in graph.nodes if node.op == aipp.OP_TYPE}
    types |= {name: spec.dtype for name, spec in walk.specs.items()}
    clamped = with_onnx("halving").Halving(graph, walk.constants, types, policy, kept).clamped
    graph.nodes = _needed(graph.nodes, graph)
    if not clamped:
        return []
    return [f"Values beyond float16's range became ±65504 in: {listed(clamped)}. --keep_dtype keeps a node in float32."]


def _packed(graph: Graph, walk: Walk) -> Model:
    used = [*(name for node in graph.nodes for name in node.inputs), *(port.tensor for port in graph.outputs)]
    weights = {name: walk.constants[name] for name in used if name in walk.constants}
    for name, value in weights.items():
        if value.dtype.name not in STORED_TYPES:
            user = next((f"the node {n.name!r} ({n.op})" for n in graph.nodes if name in n.inputs), "an output")
            raise NpudbgError(
                f"{user} takes {name!r}, which is {value.dtype.name}, a type that npudbg does not support"
            )
    return Model(graph, container.pack(graph, weights))


def _measure(model: Model, shapes: Sequence[tuple[int, ...]]) -> tuple[tuple[int, ...] | None, ...]:
    """Return the outputs' shapes for these input shapes, and grow the graph's workspace to fit them."""
    graph = model.graph
    program = model.program([Spec(port.dtype, shape) for port, shape in zip(graph.inputs, shapes, strict=True)])
    if program is None:
        return tuple(port.shape for port in graph.outputs)
    graph.workspace_bytes = max(graph.workspace_bytes, program.schedule.workspace_bytes)
    return tuple(spec and spec.shape for _, spec in program.outputs)


def compile_onnx(data: bytes, folder: Path | None, settings: Settings) -> Model:
    policy = policy_of(settings.precision_mode, settings.precision_mode_v2)
    graph, constants, types = with_onnx("onnx_file").read(data, folder)
    kept = options.kept_nodes(graph, settings.keep_dtype)
    is_resized = options.apply(graph, settings, types)
    walk = _fold(graph, constants)
    notes = [] if policy == "keep" else _halve(graph, walk, types, policy, kept)
    model = _packed(graph, walk)
    model.notes = notes
    graph.chip = settings.soc_version
    if is_resized:  # The file's output shapes no longer hold.
        graph.outputs = [structs.replace(port, shape=port.shape and (-1,) * len(port.shape)) for port in graph.outputs]
    graph.gears = [structs.replace(gear, outputs=_measure(model, gear.inputs)) for gear in graph.gears]
    if all(port.spec for port in graph.inputs):
        shapes = _measure(model, [port.shape for port in graph.inputs])
        graph.outputs = [structs.replace(port, shape=shape) for port, shape in zip(graph.outputs, shapes, strict=True)]
    elif all(port.spec or (port.bounds and all(high >= 0 for _, high in port.bounds)) for port in graph.inputs):
        largest = tuple(tuple(high for _, high in port.bounds) or port.shape for port in graph.inputs)
        graph.gears = graph.gears or [container.Gear((), largest, _measure(model, largest))]
    return model


def model_from(data: bytes, name: str, folder: Path | None, settings: Settings | None = None) -> Model:
    """Load the bytes of a compiled model, or compile those of an ONNX one."""
    if container.is_vendors(data):
        raise NpudbgError(f"{container.vendor_advice(name)}.")
    if data.startswith(container.MAGIC):
        if settings:
            raise NpudbgError(f"{name} is compiled already. Give the ONNX file.")
        return Model(*container.decode(data, name))
    try:
        if not data.startswith(b"\x08") and b"\x08" not in data[:1024]:
            raise NpudbgError("it is neither an ONNX model nor one from `npudbg compile`")
        return compile_onnx(data, folder, settings or Settings())
    except NpudbgError as error:
        raise NpudbgError(f"Cannot compile {name}: {str(error).rstrip('.')}.") from None
    except MemoryError:
        raise NpudbgError(f"Cannot compile {name}: it needs more memory than this machine has.") from None
