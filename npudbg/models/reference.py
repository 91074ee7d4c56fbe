"""Runs the ONNX operators that the registry lacks through `onnx.reference`."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from npudbg.errors import NpudbgError
from npudbg.kernels import indexing
from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.operator import Foreign, KernelFault, Problem
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Shape, Spec, widened
from npudbg.models.corrections import restated
from npudbg.models.graph import Node
from npudbg.models.onnx_file import dtype_name, shape_of

_MOST_PARAMETER_VALUES = 1024
# For these operators, ONNX's shape inference gives a shape that the values may contradict.
_BY_VALUES = ("If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress")
_SERIAL = """Bernoulli BlackmanWindow Det DFT HammingWindow HannWindow ImageDecoder MelWeightMatrix Multinomial
RandomNormal RandomNormalLike RandomUniform RandomUniformLike STFT TfIdfVectorizer"""
_ON_AICPU = frozenset((*_BY_VALUES, *_SERIAL.split()))
"""The operators that a card's AI cores are taken to lack. The others are timed on the cube or the vector unit."""


def _cause(error: Exception) -> str:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def _indexing(node: Node) -> Indexing | None:
    """Describe the gathers, which read a part of their first input. The scatters copy all of theirs."""

    def pick(_: Problem, inputs: Sequence[Any], shape: Shape) -> Pick:
        if node.op == "GatherND":
            return indexing.by_tuples(shape, inputs[1], node.attrs.get("batch_dims", 0))
        form = indexing.rows if node.op == "Gather" else indexing.elements
        return form(shape, node.attrs.get("axis", 0), inputs[1])

    return Indexing((0,), (1,), pick) if node.op in ("Gather", "GatherElements", "GatherND") else None


class ReferenceNode:
    """One node as the reference runs it."""

    def __init__(self, node: Node, opsets: dict[str, int]) -> None:
        self.node = node
        self._opsets = opsets
        self.foreign = Foreign(self._run, on_aicpu=node.op in _ON_AICPU, indexing=_indexing(node))
        self._evaluators: dict[tuple[str, ...], ReferenceEvaluator] = {}
        try:
            self._proto = onnx.NodeProto.FromString(node.proto)
            domain = "" if self._proto.domain == "ai.onnx" else self._proto.domain
            self._proto.domain = domain
            # The compiler may have led the node to its tensors' float16 forms.
            self._proto.input[:] = node.inputs[: len(self._proto.input)]
            self._proto.output[:] = node.outputs
            self._schema = onnx.defs.get_schema(self._proto.op_type, opsets[domain], domain)
            self._restated = restated(self._proto, opsets.get("", 0))
        except Exception:
            raise NpudbgError("neither npudbg nor the ONNX standard has this operator") from None

    def _types(self, specs: Sequence[Spec | None]) -> dict[str, onnx.TypeProto]:
        return {
            name: helper.make_tensor_type_proto(_type_number(spec.dtype), spec.shape)
            for name, spec in zip(self.node.inputs, specs, strict=True)
            if spec
        }

    def evaluator(self, specs: Sequence[Spec | None]) -> ReferenceEvaluator:
        key = tuple(map(str, specs))
        if key not in self._evaluators:
            inputs = [helper.make_value_info(name, kind) for name, kind in self._types(specs).items()]
            outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.outputs if name]
            try:
                graph = helper.make_graph([self._restated.proto], "node", inputs, outputs)
                self._evaluators[key] = ReferenceEvaluator(graph, opsets=self._opsets | {"": self._restated.opset})
            except Exception as error:
                raise NpudbgError(f"onnx.reference cannot run it ({_cause(error)})") from None
        return self._evaluators[key]

    def infer(self, specs: Sequence[Spec | None], values: Sequence[Array | None]) -> list[Spec] | None:
        """Return the outputs' specs, or None if values that are not known decide them."""
        self.evaluator(specs)
        if self.node.op in _BY_VALUES:
            return None
        data = {
            name: numpy_helper.from_array(np.asarray(value, order="C"), name)
            for name, value in zip(self.node.inputs, values, strict=True)
            if value is not None and value.size <= _MOST_PARAMETER_VALUES
        }
        imports = [helper.make_opsetid(*one) for one in self._opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                self._schema, self._proto, self._types(specs), data, opset_imports=imports
            )
        except Exception as error:
            if len(data) == len(self._types(specs)):  # All inputs are known, and running the node may yet work.
                return None
            raise NpudbgError(_cause(error)) from None
        specs_found = []
        for name in filter(None, self.node.outputs):
            shape = shape_of(found[name]) if name in found else None
            if shape is None or -1 in shape or not found[name].tensor_type.elem_type:
                return None
            specs_found.append(Spec(dtype_name(found[name].tensor_type.elem_type), shape))
        return specs_found

    def compute(self, arrays: Sequence[Array | None]) -> list[Array]:
        evaluator = self.evaluator([None if array is None else Spec(array.dtype.name, array.shape) for array in arrays])

        def run(given: Sequence[Array | None]) -> list[Array]:
            # Copies, since some of its operators write into their inputs.
            feeds = {
                name: array.copy() for name, array in zip(self.node.inputs, given, strict=True) if array is not None
            }
            results: Any = evaluator.run(None, feeds)
            return [np.asarray(result) for result in results]

        try:
            with warnings.catch_warnings(action="ignore"):
                return self._restated.around(run, arrays)
        except Exception as error:
            raise KernelFault(_cause(error)) from None

    def _run(self, problem: Problem, arrays: Sequence[Array | None], _: Sequence[Array]) -> list[Array]:
        if self.node.op not in (*_BY_VALUES, "BitCast") and all(spec.dtype == "float16" for spec in problem.outputs):
            # Cores sum in float32, and round once.
            arrays = [widened(array) if array is not None and array.dtype == np.float16 else array for array in arrays]
        results = self.compute(arrays)
        if [result.size for result in results] != [spec.elements for spec in problem.outputs]:
            planned = ", ".join(map(str, problem.outputs))
            raise KernelFault(
                f"it gave the shapes {[list(result.shape) for result in results]}, but {planned} was planned"
            )
        return [
            result.astype(NUMPY_TYPES[spec.dtype], copy=False).reshape(spec.shape)
            for result, spec in zip(results, problem.outputs, strict=True)
        ]


def _type_number(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
