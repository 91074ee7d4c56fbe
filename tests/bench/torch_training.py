"""Trains a decoder of four layers and 0.9M parameters with AdamW, on 256 tokens a step. Arguments: device and steps."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, WORDS, BATCH, LENGTH = 128, 4, 512, 4, 64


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


device = sys.argv[1]
torch.set_num_threads(1)
torch.manual_seed(0)
blocks = [Block() for _ in range(4)]
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)).to(device)
optimiser = torch.optim.AdamW(model.parameters())
for _ in range(int(sys.argv[2])):
    ids = torch.randint(WORDS, (BATCH, LENGTH)).to(device)
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    last_loss = loss.item()
print(last_loss)
