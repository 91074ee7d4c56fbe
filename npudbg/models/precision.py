"""The converter's precision modes, and which operators each computes in float16."""

import re
from collections.abc import Iterable
from typing import Literal

from npudbg.errors import NpudbgError
from npudbg.text import suggestion

Policy = Literal["keep", "matrix", "mixed", "all"]
"""What goes into float16: nothing, the matrix operators, those and what safely follows them, or everything."""

MODES: dict[str, dict[str, Policy]] = {
    "precision_mode": {
        "force_fp16": "all",
        "allow_fp32_to_fp16": "matrix",
        "allow_mix_precision": "mixed",
        "allow_mix_precision_fp16": "mixed",
        "must_keep_origin_dtype": "keep",
        "force_fp32": "keep",
    },
    "precision_mode_v2": {"fp16": "all", "mixed_float16": "mixed", "origin": "keep"},
}
_MATRIX = "Attention Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN"
# After ONNX's operators come the kernels that have other names.
_SENSITIVE = """CumSum Div Exp GlobalAveragePool GroupNormalization InstanceNormalization LayerNormalization Log
LogSoftmax LpNormalization LRN MeanVarianceNormalization Pow Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
ReduceMean ReduceProd ReduceSum ReduceSumSquare RMSNormalization Softmax Softplus Sqrt InstanceNorm LayerNorm RmsNorm"""
MATRIX_OPERATORS = frozenset(_MATRIX.split())
_SENSITIVE_OPERATORS = frozenset(_SENSITIVE.split())
_CARDS_MATRIX_KERNEL = re.compile("[Cc]onv|MatMul|FullyConnection")


def policy_of(mode: str, mode_v2: str) -> Policy:
    """Return what the two options ask for. With neither, a graph keeps its types."""
    if mode and mode_v2:
        raise NpudbgError("--precision_mode and --precision_mode_v2 exclude each other. Give one")
    option, word = ("precision_mode", mode) if mode else ("precision_mode_v2", mode_v2 or "origin")
    known = MODES[option]
    if word.lower() not in known:
        raise NpudbgError(f"--{option} is {word!r}.{suggestion(word, known)} npudbg has: {', '.join(known)}")
    return known[word.lower()]


def is_halved(policy: Policy, op: str, follows_float16: bool) -> bool:
    """Whether an operator computes in float16. `follows_float16` says that all its inputs were computed so."""
    if policy == "keep":
        return False
    if policy == "all" or op in MATRIX_OPERATORS:
        return True
    return policy == "mixed" and follows_float16 and op not in _SENSITIVE_OPERATORS


def mode_that_keeps(op_types: Iterable[str]) -> str:
    """Return the fastest precision mode under which kernels of these types are sure to compute in float32."""
    ops = {op_type.removeprefix("onnx.") for op_type in op_types}
    if any(op in MATRIX_OPERATORS or _CARDS_MATRIX_KERNEL.search(op) for op in ops):
        return "must_keep_origin_dtype"
    return "allow_mix_precision" if ops <= _SENSITIVE_OPERATORS else "allow_fp32_to_fp16"
