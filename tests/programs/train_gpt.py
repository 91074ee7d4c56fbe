"""Trains a small GPT for six steps, the fourth on a larger batch. The arguments are its width and its layers."""

import sys

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401
from torch import nn

WIDTH = int(sys.argv[1])
LAYERS = int(sys.argv[2])
HEADS = 4
WORDS = 8 * WIDTH
LENGTH = 128
BATCH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


torch.manual_seed(0)
model = GPT().npu()
optimiser = torch.optim.AdamW(model.parameters())
for step in range(6):
    ids = torch.randint(WORDS, (BATCH * (3 if step == 3 else 1), LENGTH)).npu()
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(step, loss.item())
