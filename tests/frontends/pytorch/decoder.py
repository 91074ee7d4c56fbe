"""One AdamW step of a decoder with Llama-2-7B's shapes, in bfloat16. The argument is the number of layers."""

import resource
import sys

import torch
import torch.nn.functional as F
import torch_npu
from torch import nn

WIDTH, HEADS, HIDDEN, WORDS, LENGTH = 4096, 32, 11008, 32000, 512


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(torch_npu.npu_swiglu(self.up(torch_npu.npu_rms_norm(x, self.second)[0])))


torch.set_default_dtype(torch.bfloat16)
with torch.device("npu"):
    layers = [Layer() for _ in range(int(sys.argv[1]))]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS, False))
optimiser = torch.optim.AdamW(model.parameters(), foreach=False)
ids = torch.randint(WORDS, (1, LENGTH)).npu()
loss = F.cross_entropy(model(ids).flatten(0, 1).float(), ids.flatten())
loss.backward()
optimiser.step()
host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(sum(p.numel() for p in model.parameters()), torch.npu.max_memory_allocated(), host_bytes, int(loss.item()))
