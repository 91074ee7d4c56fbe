"""The names under which a card's profile lists the kernels of PyTorch's and aclnn's operators.

An operator calls one aclnn function, which launches a kernel of some type. The profile's row is named
`aclnn<function>_<launcher>_<type>`. An operator that is not listed here has no card name: none is made up.
"""

from functools import lru_cache
from typing import NamedTuple

_VECTOR = "AI_VECTOR_CORE"
_CUBE = "AI_CORE"
_MIXED_CUBE = "MIX_AIC"
_MIXED_VECTOR = "MIX_AIV"


class CardKernel(NamedTuple):
    """The columns `Name`, `Type` and `Accelerator Core` of a kernel's row in kernel_details.csv."""

    name: str
    op_type: str
    core: str


class _Launch(NamedTuple):
    """What an aclnn function launches. Without a launcher, that is the type with `AiCore` after it."""

    op_type: str
    core: str = _VECTOR
    launcher: str = ""


def _own(op_type: str, core: str = _VECTOR) -> _Launch:
    """Describe a kernel whose launcher has the name of its type."""
    return _Launch(op_type, core, op_type)


_MATMUL = _Launch("MatMulV2", _CUBE, "MatMulCommon")
_COMPARISONS = {"Eq": "Equal", "Ne": "NotEqual", "Gt": "Greater", "Ge": "GreaterEqual", "Lt": "Less", "Le": "LessEqual"}
_LAUNCHES: dict[str, _Launch] = {
    **dict.fromkeys(("Addmm", "Mm", "Matmul"), _MATMUL),
    **{name: _Launch(name) for name in ("Add", "Sub", "Mul", "Exp", "Log", "Sin", "Cos", "Abs", "Cast", "Index")},
    **{f"{short}{form}": _Launch(name) for short, name in _COMPARISONS.items() for form in ("Tensor", "Scalar")},
    **{name: _own(name) for name in ("Gelu", "Relu", "RmsNorm", "RmsNormGrad", "AddRmsNorm", "SwiGlu", "SwiGluGrad")},
    **{name: _own(name) for name in ("RotaryPositionEmbedding", "MoeTokenPermute", "ApplyAdamWV2")},
    **{name: _own(name, _MIXED_CUBE) for name in ("FlashAttentionScore", "FlashAttentionScoreGrad")},
    **dict.fromkeys(("Div", "Divs"), _Launch("RealDiv")),
    **dict.fromkeys(("Subs", "Rsubs"), _Launch("Sub")),
    "Adds": _Launch("Add"),
    "Muls": _Launch("Mul"),
    "PowTensorScalar": _Launch("Pows"),
    "Copy": _Launch("TensorMove"),
    "Cat": _Launch("ConcatD"),
    "Zero": _Launch("ZerosLike"),
    "One": _Launch("OnesLike"),
    "FillScalar": _Launch("Fill"),
    "Arange": _Launch("Range"),
    "ReduceSum": _Launch("ReduceSum", _MIXED_VECTOR, "ReduceSumOpAiCore"),
    "LinalgVectorNorm": _Launch("LpNormV2", _MIXED_VECTOR),
    "MaxDim": _Launch("ArgMaxWithValue"),
    "Topk": _Launch("TopKV2", _MIXED_VECTOR, "TopkV2"),
    "LogSoftmax": _Launch("LogSoftmaxV2", launcher="LogSoftmaxAiCore"),
    "LogSoftmaxBackward": _own("LogSoftmaxGrad"),
    "NLLLoss": _Launch("NLLLoss", _MIXED_VECTOR),
    "NLLLossBackward": _Launch("NLLLossGrad"),
    "ThresholdBackward": _own("ReluGrad"),
    "IndexPutImpl": _Launch("IndexPutV2"),
    "NonzeroV2": _Launch("NonZero", _MIXED_VECTOR),
    "ForeachAddListV2": _Launch("ForeachAddList", launcher="ForeachAddListV2"),
    "ForeachMulScalarV2": _Launch("ForeachMulScalar", launcher="ForeachMulScalarV2"),
    "AdaptiveAvgPool2d": _Launch("AdaptiveAvgPool3d"),
    "AdaptiveAvgPool2dBackward": _Launch("AdaptiveAvgPool3dGrad", _MIXED_VECTOR),
    "MaxPool2dWithMask": _Launch("MaxPoolWithArgmaxV1"),
    "MaxPool2dWithMaskBackward": _Launch("MaxPoolGradWithArgmaxV1"),
    # The types below are assumed: no public profile that was read has them.
    "BatchMatMul": _Launch("BatchMatMulV2", _CUBE),
    "Convolution": _Launch("Conv2D", _CUBE),
    "Embedding": _Launch("GatherV2"),
    "Softmax": _Launch("SoftmaxV2"),
    "LayerNorm": _Launch("LayerNormV3"),
    "SWhere": _Launch("SelectV2"),
    "Mean": _Launch("ReduceMean"),
    **{name: _own(name, _MIXED_CUBE) for name in ("FusedInferAttentionScore", "GroupedMatmul")},
    **{name: _own(name) for name in ("MoeTokenUnpermute", "MoeGatingTopKSoftmax", "MoeGatingTopK", "DynamicQuant")},
    **{name: _own(name) for name in ("MoeTokenPermuteGrad", "MoeTokenUnpermuteGrad", "RotaryPositionEmbeddingGrad")},
    **{name: _own(name) for name in ("ApplyRotaryPosEmb", "InterleaveRope", "ScatterPaKvCache", "ScatterNdUpdate")},
    "DequantSwigluQuant": _own("DequantSwigluQuant"),
}

_FUNCTIONS = {
    **{name.lower(): name for name in ("Addmm", "Mm", "Exp", "Log", "Sin", "Cos", "Abs", "Cat", "Arange", "Topk")},
    **{name.lower(): name for name in ("Index", "Gelu", "Relu", "Embedding", "Mean", "Convolution")},
    "bmm": "BatchMatMul",
    "_to_copy": "Cast",
    "copy": "InplaceCopy",
    "zero": "InplaceZero",
    "fill": "InplaceFillScalar",
    "sum": "ReduceSum",
    "linalg_vector_norm": "LinalgVectorNorm",
    "_log_softmax": "LogSoftmax",
    "_log_softmax_backward_data": "LogSoftmaxBackward",
    "nll_loss_forward": "NLLLoss",
    "nll_loss_backward": "NLLLossBackward",
    "threshold_backward": "ThresholdBackward",
    "index_put": "IndexPutImpl",
    "_index_put_impl": "IndexPutImpl",
    "nonzero": "NonzeroV2",
    "_fused_adamw": "ApplyAdamWV2",
    "_softmax": "Softmax",
    "_safe_softmax": "Softmax",
    "native_layer_norm": "LayerNorm",
    "where": "SWhere",
    "_adaptive_avg_pool2d": "AdaptiveAvgPool2d",
    "_adaptive_avg_pool2d_backward": "AdaptiveAvgPool2dBackward",
    "max_pool2d_with_indices": "MaxPool2dWithMask",
    "max_pool2d_with_indices_backward": "MaxPool2dWithMaskBackward",
    "_scaled_dot_product_flash_attention_for_cpu": "FlashAttentionScore",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "FlashAttentionScoreGrad",
    "scaled_dot_product_attention": "FlashAttentionScore",
    "scaled_dot_product_attention_backward": "FlashAttentionScoreGrad",
    "npu_fusion_attention": "FlashAttentionScore",
    "npu_fusion_attention_backward": "FlashAttentionScoreGrad",
    "npu_fusion_attention_grad": "FlashAttentionScoreGrad",
    "npu_fused_infer_attention_score": "FusedInferAttentionScore",
    "npu_fused_infer_attention_score_v2": "FusedInferAttentionScore",
    "npu_rms_norm": "RmsNorm",
    "npu_rms_norm_backward": "RmsNormGrad",
    "npu_add_rms_norm": "AddRmsNorm",
    "npu_swiglu": "SwiGlu",
    "npu_swiglu_backward": "SwiGluGrad",
    "npu_gemma_rms_norm": "GemmaRmsNorm",
    "npu_geglu": "GeGluV3",
    "npu_geglu_grad": "GeGluV3Backward",
    "npu_fast_gelu": "FastGelu",
    "npu_fast_gelu_backward": "FastGeluBackward",
    "npu_rotary_mul": "RotaryPositionEmbedding",
    "npu_rotary_mul_backward": "RotaryPositionEmbeddingGrad",
    "npu_apply_rotary_pos_emb": "ApplyRotaryPosEmb",
    "npu_interleave_rope": "InterleaveRope",
    "npu_moe_token_permute": "MoeTokenPermute",
    "npu_moe_token_permute_grad": "MoeTokenPermuteGrad",
    "npu_moe_token_unpermute": "MoeTokenUnpermute",
    "npu_moe_token_unpermute_grad": "MoeTokenUnpermuteGrad",
    "npu_moe_gating_top_k_softmax": "MoeGatingTopKSoftmax",
    "npu_moe_gating_top_k": "MoeGatingTopK",
    "npu_grouped_matmul": "GroupedMatmul",
    "npu_dynamic_quant": "DynamicQuant",
    "npu_dequant_swiglu_quant": "DequantSwigluQuant",
    "npu_scatter_pa_kv_cache": "ScatterPaKvCache",
    "npu_scatter_nd_update": "ScatterNdUpdate",
}
"""The aclnn function of each of PyTorch's operators, by its name without the underscore of an in-place form."""

_WITH_SCALAR_AND_TENSOR = {
    **{name.lower(): (f"{name}s", name) for name in ("Add", "Sub", "Mul", "Div")},
    **{name.lower(): (f"{name}Scalar", f"{name}Tensor") for name in _COMPARISONS},
    "rsub": ("Rsubs", ""),
    "pow": ("PowTensorScalar", ""),
}
"""The functions of the operators whose second operand is a number or a tensor."""

_HAS_IN_PLACE_FUNCTION = {*_WITH_SCALAR_AND_TENSOR, "addmm", "exp", "log", "sin", "cos", "relu"}


def _function_of(name: str, inputs: int, outputs: int) -> str:
    """Return the aclnn function that one of PyTorch's operators calls, or an empty string."""
    base = name.removesuffix("_")
    if base in _WITH_SCALAR_AND_TENSOR:
        with_scalar, with_tensor = _WITH_SCALAR_AND_TENSOR[base]
        function = with_tensor if inputs > 1 else with_scalar
    elif base == "max":
        function = "MaxDim" if outputs == 2 else ""
    elif base == "_foreach_add":
        function = "ForeachAddListV2" if inputs == 2 * outputs else ""
    elif base == "_foreach_mul":
        function = "ForeachMulScalarV2" if inputs == outputs else ""
    else:
        function = _FUNCTIONS.get(base, "")
    is_in_place = name != base and base in _HAS_IN_PLACE_FUNCTION
    return f"Inplace{function}" if is_in_place else function


@lru_cache(4096)
def card_kernel(op_type: str, inputs: int, outputs: int) -> CardKernel | None:
    """Return a card's names for an operator such as `aten::addmm` or `aclnnAdd`, or None if they are not known.

    `inputs` and `outputs` count the task's tensors, which tells the forms of one operator apart.
    """
    namespace, _, name = op_type.partition("::")
    if namespace in ("aten", "npu"):
        function = _function_of(name, inputs, outputs)
    elif op_type.startswith("aclnn"):
        function = op_type.removeprefix("aclnn")
    else:
        return None
    launch = _LAUNCHES.get(function.removeprefix("Inplace"))
    if launch is None:
        return None
    launcher = launch.launcher or f"{launch.op_type}AiCore"
    return CardKernel(f"aclnn{function}_{launcher}_{launch.op_type}", launch.op_type, launch.core)
