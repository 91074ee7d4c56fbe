"""Nodes that `onnx.reference` lacks or gets wrong, restated as nodes that it gets right."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from npudbg.kernels.tensors import Array

Run = Callable[[Sequence[Any]], list[Array]]
_RECENT_OPSET = 19


class Restated(NamedTuple):
    """The node to give to the reference in place of the original."""

    proto: onnx.NodeProto
    opset: int
    around: Callable[[Run, Sequence[Any]], list[Array]] = lambda run, arrays: run(arrays)
    """Computes the original's outputs from its inputs and a function that runs the new node."""


def _changed(
    proto: onnx.NodeProto, attrs: dict[str, Any], op_type: str = "", inputs: Sequence[str] = ()
) -> onnx.NodeProto:
    return helper.make_node(op_type or proto.op_type, inputs or proto.input, proto.output, **attrs)


def _by_group(groups: int, run: Run, arrays: Sequence[Any]) -> list[Array]:
    """Run a grouped transposed convolution one group at a time."""
    parts: list[Any] = []
    for slot, array in enumerate(arrays):
        channel_axis = 1 if slot == 0 else 0
        parts.append([None] * groups if array is None else np.split(array, groups, channel_axis))
    return [np.concatenate([run(group)[0] for group in zip(*parts, strict=True)], 1)]


def _as_matrix(axis: int, run: Run, arrays: Sequence[Any]) -> list[Array]:
    shape = arrays[0].shape
    return [run([arrays[0].reshape(prod(shape[:axis]), prod(shape[axis:]))])[0].reshape(shape)]


def restated(proto: onnx.NodeProto, opset: int) -> Restated:
    op = proto.op_type
    attrs = {attr.name: helper.get_attribute_value(attr) for attr in proto.attribute}
    if op in ("Resize", "Upsample") and opset < 11 and len(proto.input) == 2:
        attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return Restated(_changed(proto, attrs, "Resize", [proto.input[0], "", proto.input[1]]), _RECENT_OPSET)
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return Restated(proto, max(opset, _RECENT_OPSET))
    if op == "Hardmax" and opset < 13:
        return Restated(_changed(proto, {"axis": 1}), 13, lambda *given: _as_matrix(attrs.get("axis", 1), *given))
    if op == "ConvTranspose" and attrs.get("group", 1) > 1:
        return Restated(_changed(proto, attrs | {"group": 1}), opset, lambda *given: _by_group(attrs["group"], *given))
    return Restated(proto, opset)
