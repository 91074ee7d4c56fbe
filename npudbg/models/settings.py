"""The options of a compilation, in the vendor converter's spelling, and what they do to a graph."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import STORED_TYPES, Shape
from npudbg.models import aipp_file
from npudbg.models.graph import Gear, GearKind, Graph, Port
from npudbg.models.lowering import cast_node
from npudbg.models.option_files import read_text
from npudbg.models.preprocessing import insert_aipp
from npudbg.text import counted, suggestion

_OUTPUT_TYPES = {"FP32": "float32", "FP16": "float16", "UINT8": "uint8", "INT8": "int8"}
_GEAR_OPTIONS: dict[GearKind, str] = {
    "batch": "dynamic_batch_size",
    "image": "dynamic_image_size",
    "dims": "dynamic_dims",
}
_MOST_GEARS = 100


@dataclass(frozen=True)
class Settings:
    input_shape: str = ""
    dynamic_batch_size: str = ""
    dynamic_image_size: str = ""
    dynamic_dims: str = ""
    input_fp16_nodes: str = ""
    output_type: str = ""
    soc_version: str = ""
    input_format: str = ""
    out_nodes: str = ""
    insert_op_conf: str = ""
    precision_mode: str = ""
    precision_mode_v2: str = ""
    keep_dtype: str = ""


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.strip().strip("\"'").split(";") if entry.strip()]


def _index(ports: list[Port], name: str, option: str) -> int:
    names = [port.name for port in ports]
    if name not in names:
        raise NpudbgError(f"--{option} names {name!r}.{suggestion(name, names)} The model has: {', '.join(names)}")
    return names.index(name)


def _set_shapes(graph: Graph, text: str) -> None:
    for entry in _entries(text):
        name, colon, sizes = entry.rpartition(":")
        found = [re.fullmatch(r"\s*(-1|\d{1,12})(?:~(\d{1,12}))?\s*", one) for one in sizes.strip("[] ").split(",")]
        matches = [match for match in found if match]
        if not colon or (sizes.strip() and len(matches) < len(found)):
            raise NpudbgError(f"--input_shape has {entry!r}. Write it like x:1,3,224,224;y:-1,8 or with a range, 1~8")
        at = _index(graph.inputs, name.strip(), "input_shape")
        old = graph.inputs[at].shape
        shape = tuple(-1 if match[2] else int(match[1]) for match in matches)
        if old is not None and len(old) != len(shape):
            raise NpudbgError(f"--input_shape gives {name!r} {len(shape)} sizes, but its shape is {list(old)}")
        bounds: tuple[tuple[int, int], ...] = ()
        if "~" in sizes:
            bounds = tuple((max(int(match[1]), 0), int(match[2] or match[1])) for match in matches)
        graph.inputs[at] = structs.replace(graph.inputs[at], shape=shape, bounds=bounds)


def _filled(graph: Graph, kind: str, sizes: Shape) -> Iterator[Shape]:
    """Yield each input's shape with a gear's sizes in its open axes."""
    rest = list(sizes)
    for port in graph.inputs:
        shape = port.shape or ()
        open_axes = [axis for axis, size in enumerate(shape) if size == -1]
        fits = {"batch": open_axes == [0], "image": len(open_axes) == 2, "dims": True}[kind]
        if open_axes and not fits:
            wanted = "only its first size" if kind == "batch" else "its height and width"
            raise NpudbgError(f"the input {port.name!r} is {list(shape)}. Give --input_shape with -1 for {wanted}")
        if kind != "dims":  # Every input takes the same batch or image size.
            rest = list(sizes)
        yield tuple(rest.pop(0) if size == -1 else size for size in shape)


def _set_gears(graph: Graph, settings: Settings) -> None:
    given = [(kind, option) for kind, option in _GEAR_OPTIONS.items() if getattr(settings, option)]
    if len(given) > 1:
        raise NpudbgError(f"--{given[0][1]} and --{given[1][1]} exclude each other. Give one")
    for kind, option in given:
        count = sum((port.shape or ()).count(-1) for port in graph.inputs)
        if not count:
            raise NpudbgError(f"--{option} needs an open size. Mark it with -1 in --input_shape")
        count = {"batch": 1, "image": 2}.get(kind, count)  # The sizes in one gear.
        text = getattr(settings, option)
        entries = _entries(text.replace(",", ";") if kind == "batch" else text)
        for entry in entries or [""]:
            if not re.fullmatch(",".join([r"\s*0*[1-9]\d{0,8}\s*"] * count), entry) or len(entries) > _MOST_GEARS:
                example = "1,2,4" if kind == "batch" else ";".join(",".join([n] * count) for n in ("32", "64"))
                raise NpudbgError(f"--{option} has {entry!r}. Give up to {_MOST_GEARS} choices, like {example}")
        choices = dict.fromkeys(tuple(map(int, entry.split(","))) for entry in entries)
        graph.gears = [Gear(sizes, tuple(_filled(graph, kind, sizes)), ()) for sizes in choices]
        graph.gear_kind = kind


def _set_layout(graph: Graph, layout: str) -> None:
    """Note the layout that the inputs already have. Nothing is transposed."""
    for at, port in enumerate(graph.inputs):
        if layout == "ND" or len(port.shape or ()) == len(layout):
            graph.inputs[at] = structs.replace(port, format=layout)


def _named_tensor(graph: Graph, entry: str) -> str:
    """Return the tensor that an entry of --out_nodes names: as NODE:INDEX, or else by its own name."""
    name, _, slot = entry.rpartition(":")
    nodes = {node.name: node for node in graph.nodes}
    if name in nodes and re.fullmatch("[0-9]{1,9}", slot):
        outputs = nodes[name].outputs
        if int(slot) >= len(outputs) or not outputs[int(slot)]:
            has = counted(len(outputs), "output")
            raise NpudbgError(f"--out_nodes has {entry!r}, but that node has {has}, counted from 0")
        return outputs[int(slot)]
    if any(entry in node.outputs for node in graph.nodes):
        return entry
    for node in graph.nodes:
        if name and name in node.outputs:
            right = f"{node.name}:{node.outputs.index(name)}"
            raise NpudbgError(f"--out_nodes has {entry!r}, but {name!r} is a tensor. Name its node: {right}")
    known = [f"{name}:0" for name in nodes]
    raise NpudbgError(f"--out_nodes has {entry!r}, which is no node.{suggestion(entry, known)} Write NODE:INDEX;...")


def _set_outputs(graph: Graph, text: str, types: dict[str, str]) -> None:
    own = {port.name: port for port in graph.outputs}
    outputs = []
    for entry in _entries(text):
        tensor = _named_tensor(graph, entry)
        if types.get(tensor) not in STORED_TYPES:
            raise NpudbgError(f"--out_nodes has {entry!r}, whose type ONNX cannot tell. Name a node before it")
        outputs.append(own.get(tensor) or Port(tensor, tensor, types[tensor], None))
    graph.outputs = outputs or graph.outputs


def kept_nodes(graph: Graph, path: str) -> set[str]:
    """Return the nodes that the file of --keep_dtype lists: a name, or OpType::TYPE, on each line."""
    kept: set[str] = set()
    nodes: dict[str, list[str]] = {}
    for node in graph.nodes:
        for key in (node.name, f"OpType::{node.op}"):
            nodes.setdefault(key, []).append(node.name)
    for number, line in enumerate(read_text(path, "keep_dtype").splitlines() if path else (), 1):
        if (name := line.strip()) in nodes:
            kept.update(nodes[name])
        elif name and not name.startswith("#"):
            why = f"the model has no node {name[:200]!r}.{suggestion(name[:200], nodes)}"
            raise NpudbgError(f"{path}, line {number}: {why} Write a node's name, or OpType::TYPE, on each line")
    return kept


def _set_types(graph: Graph, settings: Settings) -> None:
    for name in _entries(settings.input_fp16_nodes):
        at = _index(graph.inputs, name, "input_fp16_nodes")
        port = graph.inputs[at]
        outer = f"{name} as float16"
        if port.dtype not in ("float16", "float32", "float64"):
            raise NpudbgError(f"--input_fp16_nodes names {name!r}, which is {port.dtype}. Name inputs that are floats")
        if port.dtype != "float16":
            graph.nodes.insert(0, cast_node(outer, name, port.dtype))
            graph.inputs[at] = structs.replace(port, dtype="float16", tensor=outer)
    for entry in _entries(settings.output_type):
        where, _, word = entry.rpartition(":")
        if word.upper() not in _OUTPUT_TYPES:
            raise NpudbgError(f"--output_type has {entry!r}. Give {', '.join(_OUTPUT_TYPES)}, or NODE:INDEX:TYPE")
        for at in [_output_at(graph, where)] if where else range(len(graph.outputs)):
            port = graph.outputs[at]
            dtype = _OUTPUT_TYPES[word.upper()]
            if port.dtype != dtype and (where or "float" in port.dtype):
                graph.nodes.append(cast_node(port.name, f"{port.name} as {dtype}", dtype))
                graph.outputs[at] = structs.replace(port, dtype=dtype, tensor=f"{port.name} as {dtype}")


def _output_at(graph: Graph, where: str) -> int:
    """Return the index of the output that is written as NODE:INDEX, as OUTPUT:INDEX or by its name alone."""
    name, _, slot = where.rpartition(":")
    node = next((node for node in graph.nodes if node.name == name), None)
    if node and slot.isdecimal() and int(slot) < len(node.outputs):
        where = node.outputs[int(slot)]
    elif any(port.name == name for port in graph.outputs):
        where = name
    return _index(graph.outputs, where, "output_type")


def apply(graph: Graph, settings: Settings, types: dict[str, str]) -> bool:
    """Change the graph's ends as the options say. Return whether they changed a size that the file had fixed."""
    before = [port.shape or () for port in graph.inputs]
    _set_outputs(graph, settings.out_nodes, types)
    _set_shapes(graph, settings.input_shape)
    pairs = zip(before, graph.inputs, strict=True)
    is_resized = any(
        -1 != old != new for shape, port in pairs for old, new in zip(shape, port.shape or (), strict=False)
    )
    _set_layout(graph, settings.input_format)
    _set_gears(graph, settings)
    _set_types(graph, settings)
    if path := settings.insert_op_conf:
        insert_aipp(graph, aipp_file.parse(read_text(path, "insert_op_conf"), path))
    return is_resized
