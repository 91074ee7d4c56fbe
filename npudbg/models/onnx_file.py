"""Reads an ONNX model into a graph and its constants."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from onnx import AttributeProto, helper, numpy_helper

from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import STORED_TYPES, Array
from npudbg.models.graph import Graph, Node, Port

_PLAIN = (AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.FLOATS, AttributeProto.INTS)
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


class Source(NamedTuple):
    graph: Graph
    constants: dict[str, Array]
    types: dict[str, str]
    """The element type of each tensor for which ONNX can tell it."""


def dtype_name(number: int) -> str:
    return "string" if number == onnx.TensorProto.STRING else helper.tensor_dtype_to_np_dtype(number).name


def shape_of(kind: onnx.TypeProto) -> tuple[int, ...] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in kind.tensor_type.shape.dim)


def _unsupported(kind: onnx.TypeProto) -> str | None:
    """Name the type in words if npudbg cannot hold it, and return None if it can."""
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        return f"a {str(kind.WhichOneof('value')).removesuffix('_type').replace('_', ' ')}"
    number = kind.tensor_type.elem_type
    return f"a tensor of {dtype_name(number)}" if number and dtype_name(number) not in STORED_TYPES else None


def _port(value: onnx.ValueInfoProto, side: str) -> Port:
    if (what := _unsupported(value.type)) or not value.type.tensor_type.elem_type:
        raise NpudbgError(f"the {side} {value.name!r} is {what or 'of no known type'}, which npudbg does not support")
    return Port(value.name, value.name, dtype_name(value.type.tensor_type.elem_type), shape_of(value.type))


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    graphs: list[onnx.GraphProto] = []
    for attr in node.attribute:
        graphs += attr.graphs
        if attr.HasField("g"):
            graphs.append(attr.g)
    return graphs


def _outer_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the tensors of the enclosing graph that a node's subgraphs use."""
    for graph in _subgraphs(node):
        own = {"", *(one.name for one in (*graph.input, *graph.initializer))}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in (*inner.input, *_outer_names(inner))]
        yield from (name for name in (*used, *(one.name for one in graph.output)) if name not in own)


def _node(node: onnx.NodeProto, index: int) -> Node:
    attrs: dict[str, Any] = {}
    for attr in node.attribute:
        if attr.type in _PLAIN:
            attrs[attr.name] = helper.get_attribute_value(attr)
        elif attr.type == AttributeProto.STRING:
            attrs[attr.name] = attr.s.decode("utf-8", "replace")
    if node.op_type in _RANDOM and "seed" not in attrs:  # With a seed, every run gives the same values.
        node.attribute.append(helper.make_attribute("seed", float(index)))
    op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    inputs = (*node.input, *dict.fromkeys(_outer_names(node)))
    name = node.name or f"{node.op_type}_{index}"
    return Node(op, name, inputs, tuple(node.output), attrs, node.SerializeToString())


def _with_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Infer the types of all tensors. The large weights are left out, since inference would copy them twice."""
    light = helper.make_graph(model.graph.node, "g", model.graph.input, model.graph.output)
    for tensor in model.graph.initializer:
        if tensor.ByteSize() <= 1024:
            light.initializer.append(tensor)
        elif all(one.name != tensor.name for one in model.graph.input):
            light.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return onnx.shape_inference.infer_shapes(helper.make_model(light, opset_imports=model.opset_import))


def _parsed(data: bytes, folder: Path | None) -> onnx.ModelProto:
    model = onnx.load_model_from_string(data)
    if not model.graph.output or not model.opset_import:
        raise ValueError("it has no graph with outputs")
    if folder is None and any(tensor.external_data for tensor in model.graph.initializer):
        raise NpudbgError("its weights lie in other files, so it must be loaded by its path")
    if folder is not None:
        onnx.load_external_data_for_model(model, str(folder))
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _read(model: onnx.ModelProto) -> Source:
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    inputs = [_port(one, "input") for one in model.graph.input if one.name not in values]
    typed = _with_types(model).graph
    nodes = []
    for index, node in enumerate(model.graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            values[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        else:
            nodes.append(_node(node, index))
    makers = {name: node for node in nodes for name in node.outputs}
    varying = {port.name for port in inputs}  # The rest is folded, so it may be of any type.
    for known in nodes:
        if varying.intersection(known.inputs):
            varying.update(known.outputs)
    for value in typed.value_info:
        if value.name in varying and value.name in makers and (what := _unsupported(value.type)):
            maker = makers[value.name]
            raise NpudbgError(f"the node {maker.name!r} ({maker.op}) gives {what}, which npudbg does not support")
    opsets = {"" if one.domain == "ai.onnx" else one.domain: one.version for one in model.opset_import}
    numbers = {one.name: one.type.tensor_type.elem_type for one in (*typed.input, *typed.value_info, *typed.output)}
    types = {name: dtype_name(number) for name, number in numbers.items() if number}
    return Source(Graph(opsets, inputs, [_port(one, "output") for one in typed.output], nodes), values, types)


def read(data: bytes, folder: Path | None) -> Source:
    """Read an ONNX file's bytes. Weights that lie in other files are looked for in `folder`."""
    try:
        return _read(_parsed(data, folder))
    except (NpudbgError, MemoryError):
        raise
    except Exception as error:  # Each of protobuf, onnx and NumPy has its own kinds.
        raise NpudbgError(f"it is no valid ONNX model ({str(error).strip().splitlines()[0][:200]})") from None
