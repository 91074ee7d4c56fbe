"""Operators of torch_npu that are other spellings of one of aten's, or older forms of a fused one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import Call, Refusal, require
from npudbg.kernels.pytorch.fused.sequences import UNLIMITED

_TENSORS = "Tensor query, Tensor key, Tensor value"
_SHARED = (
    "Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None, int[]? actual_seq_lengths=None, "
    'int num_heads=1, float scale_value=1., str input_layout="BSH", int num_key_value_heads=0, '
    "Tensor? quant_scale1=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None"
)


def _infer_attention(call: Call, renamed: dict[str, str]) -> Tensor:
    """Launch the attention for serving, with the arguments that it calls otherwise renamed."""
    arguments = vars(call)
    if arguments.pop("padding_mask") is not None:
        raise Refusal("npudbg does not simulate the argument padding_mask", "ERR01007")
    renamed = renamed | {"scale_value": "scale"}
    given = {renamed.get(name, name): value for name, value in arguments.items()}
    result: Tensor = torch.ops.npu.npu_fused_infer_attention_score(**given)[0]
    return result


def _prompt_attention(call: Call) -> Tensor:
    return _infer_attention(call, {"deq_scale1": "dequant_scale1", "deq_scale2": "dequant_scale2"})


def _incremental_attention(call: Call) -> Tensor:
    tokens = call.query.shape[2 if call.input_layout == "BNSD" else 1] if call.query.dim() > 2 else 0
    require(tokens == 1, f"query has the shape {list(call.query.shape)}, but must have one token for each sequence")
    return _infer_attention(call, {"actual_seq_lengths": "actual_seq_lengths_kv"})


def _confusion_transpose(call: Call) -> Tensor:
    """Transpose and then reshape, or the other way round, with one copy."""
    source: Tensor = call.self if call.transpose_first else call.self.reshape(call.shape)
    moved = source.permute(call.perm).clone(memory_format=torch.contiguous_format)
    return moved.view(call.shape) if call.transpose_first else moved


SPELLINGS: dict[str, Callable[[Call], Any]] = {
    f"npu_prompt_flash_attention({_TENSORS}, *, {_SHARED}, int pre_tokens={UNLIMITED}, int next_tokens=0, "
    "int[]? actual_seq_lengths_kv=None, int sparse_mode=0, Tensor? deq_scale1=None, Tensor? deq_scale2=None) "
    "-> Tensor": _prompt_attention,
    f"npu_incre_flash_attention({_TENSORS}, *, {_SHARED}, Tensor? block_table=None, int block_size=0, "
    "int inner_precise=1, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? dequant_scale1=None, "
    "Tensor? dequant_scale2=None, Tensor? kv_padding_size=None) -> Tensor": _incremental_attention,
    "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) "
    "-> Tensor": _confusion_transpose,
    'npu_gelu(Tensor self, *, str approximate="none") -> Tensor': lambda call: torch.nn.functional.gelu(
        call.self, approximate=call.approximate
    ),
    "fast_gelu(Tensor self) -> Tensor": lambda call: torch.ops.npu.npu_fast_gelu(call.self),
    "npu_silu(Tensor self) -> Tensor": lambda call: torch.nn.functional.silu(call.self),
    "npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor": lambda call: call.self.to(call.dtype, copy=True),
    "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor": lambda call: torch.nn.functional.linear(
        call.input, call.weight, call.bias
    ),
}
"""What each does, by its schema."""
