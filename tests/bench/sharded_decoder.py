"""One FSDP step of a decoder with Llama-2-70B's shapes, in mixed precision. The argument is the number of layers."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_npu
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

WIDTH = 8192
HEADS = 64
KEY_HEADS = 8
HIDDEN = 28672
WORDS = 32000
LENGTH = 4096


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(WIDTH))
        self.second = nn.Parameter(torch.ones(WIDTH))
        self.qkv = nn.Linear(WIDTH, WIDTH + 2 * KEY_HEADS * WIDTH // HEADS, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def compute(self, x):
        heads = self.qkv(torch_npu.npu_rms_norm(x, self.first)[0]).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(torch_npu.npu_swiglu(self.up(torch_npu.npu_rms_norm(x, self.second)[0])))

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False)


torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
with torch.device("meta"):
    layers = [Layer() for _ in range(int(sys.argv[1]))]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS, bias=False))
for part in (*layers, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
model.to_empty(device="npu")
optimizer = torch.optim.AdamW(model.parameters())
ids = torch.randint(WORDS, (1, LENGTH)).npu()
F.cross_entropy(model(ids).flatten(0, 1).float(), ids.flatten()).backward()
optimizer.step()
torch.npu.synchronize()
print(sum(parameter.numel() for parameter in model.parameters()), torch.npu.max_memory_allocated())
dist.destroy_process_group()
