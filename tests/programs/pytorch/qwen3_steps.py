"""One prefill step and one decode step of Qwen3-8B, split over two ranks as a serving engine splits it.

Usage: npudbg run --chip 910B2 --timing-only --ranks 2 --virtual-clock qwen3_steps.py

It prints the two times in milliseconds, as the program's own clock gives them.
"""

import time

import torch
import torch.distributed as dist
import torch.nn.functional as functional
import torch_npu

LAYERS, HIDDEN, HEAD_SIZE, BLOCK = 36, 4096, 128, 128
HEADS, KEY_HEADS, INNER, VOCABULARY = 32 // 2, 8 // 2, 12288 // 2, 151936 // 2
SCALE = HEAD_SIZE**-0.5


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="npu")


class Layer:
    def __init__(self):
        self.qkv = empty((HEADS + 2 * KEY_HEADS) * HEAD_SIZE, HIDDEN)
        self.out = empty(HIDDEN, HEADS * HEAD_SIZE)
        self.up = empty(2 * INNER, HIDDEN)
        self.down = empty(HIDDEN, INNER)
        self.gain = empty(HIDDEN)
        self.head_gain = empty(HEAD_SIZE)
        self.keys = empty(2000, BLOCK, KEY_HEADS, HEAD_SIZE)
        self.values = empty(2000, BLOCK, KEY_HEADS, HEAD_SIZE)

    def __call__(self, x, residual, angles, slots, attend):
        x, _, residual = torch_npu.npu_add_rms_norm(x, residual, self.gain)
        heads = functional.linear(x, self.qkv).view(len(x), -1, HEAD_SIZE)
        query, key, value = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        query, key = (self.turned(part, angles) for part in (query, key))
        torch_npu._npu_reshape_and_cache(key, value, self.keys, self.values, slots)
        x = functional.linear(attend(self, query, key, value).view(len(x), -1), self.out)
        dist.all_reduce(x)
        x, _, residual = torch_npu.npu_add_rms_norm(x, residual, self.gain)
        x = functional.linear(torch_npu.npu_swiglu(functional.linear(x, self.up)), self.down)
        dist.all_reduce(x)
        return x, residual

    def turned(self, heads, angles):
        normed = torch_npu.npu_rms_norm(heads, self.head_gain)[0]
        return torch_npu.npu_rotary_mul(normed[None], angles, angles)[0]


def prefill(layer, query, key, value):
    ends = [1024 * count for count in range(1, 9)]
    options = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "scale": SCALE, "input_layout": "TND"}
    lengths = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends}
    return torch_npu.npu_fused_infer_attention_score(
        query, key, value, atten_mask=mask, sparse_mode=3, **options, **lengths
    )[0]


def decode(layer, query, key, value):
    out = torch.empty_like(query)
    lengths = torch.full((32,), 1537, dtype=torch.int32)
    torch_npu._npu_paged_attention(query, layer.keys, layer.values, KEY_HEADS, HEADS, SCALE, table, lengths, out)
    return out


def step_ms(tokens, sequences, attend):
    x = residual = empty(tokens, HIDDEN)
    angles, slots = empty(1, tokens, 1, HEAD_SIZE), empty(tokens, dtype=torch.int32)
    torch.npu.synchronize()
    start = time.perf_counter()
    for layer in layers:
        x, residual = layer(x, residual, angles, slots, attend)
    logits = functional.linear(x[:sequences], head)
    dist.all_gather_into_tensor(empty(2 * sequences, VOCABULARY), logits)
    torch.npu.synchronize()
    return (time.perf_counter() - start) * 1000


dist.init_process_group("hccl")
dist.barrier()
layers = [Layer() for _ in range(LAYERS)]
head = empty(VOCABULARY, HIDDEN)
mask = empty(2048, 2048, dtype=torch.bool)
table = empty(32, 256, dtype=torch.int32)
print(step_ms(8 * 1024, 8, prefill), step_ms(32, 32, decode))
dist.destroy_process_group()
