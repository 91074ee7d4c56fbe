"""DDP steps of a small decoder on the device that the first argument names. The second is the number of steps."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH = 128
WORDS = 512
LENGTH = 64
ROWS = 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.rest = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.rest(x)


device = sys.argv[1]
torch.set_num_threads(1)
if device == "npu":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl" if device == "npu" else "gloo")
torch.manual_seed(dist.get_rank())
decoder = nn.Sequential(nn.Embedding(WORDS, WIDTH), *(Layer() for _ in range(4)), nn.Linear(WIDTH, WORDS))
model = DistributedDataParallel(decoder.to(device))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(int(sys.argv[2])):
    ids = torch.randint(WORDS, (ROWS, LENGTH)).to(device)
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
dist.destroy_process_group()
