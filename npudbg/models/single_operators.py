"""Compiles the file of --singleop: a JSON list of operators, each with its tensors and attributes.

Operators are built in, so a run needs none of the models. Compiling tells early which entry would fail there.
"""

import re
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from npudbg.chips.catalog import explain
from npudbg.chips.chip import Chip
from npudbg.errors import NpudbgError, NpuError
from npudbg.kernels import registry
from npudbg.kernels.tensors import EVERY_TYPE, FORMAT_NUMBERS, NUMPY_TYPES, TYPE_NUMBERS, Spec
from npudbg.models.graph import Graph, Node, Port
from npudbg.models.option_files import read_text
from npudbg.text import suggestion

_TYPES = {"float": "float32", "half": "float16", "double": "float64", "bf16": "bfloat16"}
_LONGEST_STEM = 200


class _Tensor(Struct):
    type: str
    format: str = "ND"
    shape: tuple[int, ...] = ()
    is_const: bool = False
    const_value: list[int | float | bool] = []


class _Attribute(Struct):
    name: str
    type: str
    value: Any


class _Entry(Struct):
    op: str
    output_desc: list[_Tensor]
    input_desc: list[_Tensor] = []
    attr: list[_Attribute] = []
    name: str = ""


def _dtype(word: str) -> str:
    short = word.lower().removeprefix("dt_")
    dtype = _TYPES.get(short, short)
    if dtype not in EVERY_TYPE:
        raise NpudbgError(f"the type {word!r} is unknown.{suggestion(short, EVERY_TYPE)} Give one like float or int32")
    return dtype


def _spec(tensor: _Tensor) -> Spec | None:
    """Return a tensor's description, or None for an optional input that is left out."""
    if tensor.type.upper() == "UNDEFINED":
        return None
    dtype = _dtype(tensor.type)
    layout = tensor.format.upper()
    if layout not in FORMAT_NUMBERS:
        raise NpudbgError(f"the format {tensor.format!r} is unknown. Give one of {', '.join(FORMAT_NUMBERS)}")
    try:
        constant = np.array(tensor.const_value, NUMPY_TYPES[dtype]).tobytes() if tensor.is_const else None
    except OverflowError:
        raise NpudbgError(f"const_value does not fit into {dtype}") from None
    return Spec(dtype, tensor.shape, layout, constant)


def _attribute(given: _Attribute) -> Any:
    if given.type == "data_type":
        return TYPE_NUMBERS[_dtype(str(given.value))]
    return tuple(given.value) if isinstance(given.value, list) else given.value


def _compiled(entry: _Entry, chip: Chip) -> tuple[str, Graph]:
    """Return an entry's name, made of its types, formats and shapes as the converter makes it, and its graph."""
    inputs = [_spec(tensor) for tensor in entry.input_desc]
    outputs = [spec for tensor in entry.output_desc if (spec := _spec(tensor))]
    attrs = {given.name: _attribute(given) for given in entry.attr}
    specs = [spec for spec in (*inputs, *outputs) if spec]
    registry.find(entry.op)
    if all(size >= 0 for spec in specs for size in spec.shape):  # Open sizes are checked when it runs.
        registry.pick(chip, entry.op, registry.problem_for(entry.op, inputs, attrs, outputs))
    numbers = [n for spec in specs for n in (TYPE_NUMBERS[spec.dtype], FORMAT_NUMBERS[spec.format], *spec.shape)]
    ports = [
        [Port(f"{side}{at}", f"{side}{at}", spec.dtype, spec.shape) for at, spec in enumerate(given) if spec]
        for side, given in (("in", inputs), ("out", outputs))
    ]
    reads, writes = (tuple(port.tensor for port in side) for side in ports)
    node = Node(entry.op, entry.op, reads, writes, {name: str(value) for name, value in attrs.items()})
    return "_".join((entry.op, *map(str, numbers))), Graph({}, ports[0], ports[1], [node], chip=chip.name)


def compile_list(path: str, chip: Chip) -> dict[str, Graph]:
    """Return a graph for each entry of the file, by the name of the file that is to hold it."""
    text = read_text(path, "singleop")
    try:
        entries = msgspec.json.decode(text, type=list[_Entry])
    except msgspec.ValidationError as error:
        raise NpudbgError(f"{path} is no list of operators: {explain(error)}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        at = re.search(r" \(byte (\d+)\)", str(error))
        line = text.encode()[: int(at[1]) if at else None].count(b"\n") + 1
        raise NpudbgError(f"{path}, line {line}: {str(error).replace(at[0], '') if at else error}") from None
    if not entries:
        raise NpudbgError(f"{path} lists no operator")
    graphs = {}
    for index, entry in enumerate(entries):
        try:
            described, graph = _compiled(entry, chip)
        except NpudbgError as error:
            why = error.message if isinstance(error, NpuError) else error
            raise NpudbgError(f"{path}, operator {index + 1}: {why}") from None
        stem = re.sub(r"[^\w.-]", "_", entry.name or f"{index}_{described}", flags=re.ASCII)[:_LONGEST_STEM]
        if f"{stem}.om" in graphs:
            raise NpudbgError(f"{path}, operator {index + 1}: an earlier one has the name {entry.name!r} too")
        graphs[f"{stem}.om"] = graph
    return graphs
