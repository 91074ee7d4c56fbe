"""Runs the node cases that the onnx package generates through acl.mdl's runtime. As a script it prints the counts."""

import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from npudbg.runtime import Context, Model, NpuError, simulate

# What CNNs, detectors and transformers are made of.
COMMON = set(
    """Abs Add And ArgMax ArgMin Attention AveragePool BatchNormalization Cast Ceil Clip Concat Constant
    ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp
    Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity
    InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LRN MatMul Max
    MaxPool Mean Min Mish Mod Mul Neg NonMaxSuppression NonZero Not Or Pad Pow PRelu Range Reciprocal
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize RMSNormalization
    RoiAlign RotaryEmbedding Round ScatterElements ScatterND Shape Sigmoid Sign Sin Size Slice Softmax
    Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose Trilu Unsqueeze Where
    Xor""".split()  # noqa: SIM905
)


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def is_common(case):
    return len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in COMMON


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def outcome(case, folder):
    """Return the verdict and its reason. A case is passed, refused with a message before anything ran, or wrong."""
    path = Path(folder, "case.onnx")
    path.write_bytes(case.model.SerializeToString())
    try:
        model = Model(path)
    except NpuError as error:
        return "refused", error.message
    with model:
        inputs, expected = ([_array(value) for value in side] for side in case.data_sets[0])
        try:
            for got, wanted in zip(model.run(*inputs), map(np.asarray, expected), strict=True):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (got.dtype, got.shape, wanted.shape)
                rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)
        except (NpuError, AssertionError) as error:
            return "wrong", " ".join(str(error).split())[:300]
    return "passed", ""


def outcomes(chosen, folder):
    with simulate(), Context():
        return {case.name: outcome(case, folder) for case in chosen}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = outcomes(cases(), scratch)
    for name, (verdict, why) in found.items():
        if "-v" in sys.argv and verdict != "passed":
            print(verdict, name, why)
    for title, chosen in (("common operators", list(filter(is_common, cases()))), ("all", cases())):
        print(f"{title}: {len(chosen)} cases,", dict(Counter(found[case.name][0] for case in chosen)))
