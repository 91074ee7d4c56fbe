"""One training step of a transformer or of a ResNet, for measuring how much of it `into` opens."""

import sys

import torch
import torch_npu  # noqa: F401
from torch import nn


class Residual(nn.Module):
    def __init__(self, given, made):
        super().__init__()
        stride = made // given
        self.path = nn.Sequential(
            *(nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.BatchNorm2d(made), nn.ReLU(inplace=True)),
            *(nn.Conv2d(made, made, 3, 1, 1, bias=False), nn.BatchNorm2d(made)),
        )
        self.skip = nn.Identity() if stride == 1 else nn.Sequential(nn.Conv2d(given, made, 1, 2), nn.BatchNorm2d(made))

    def forward(self, x):
        return torch.relu(self.path(x) + self.skip(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.split = nn.Linear(width, 3 * width)
        self.join = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.split(self.norm(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.join(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


torch.manual_seed(0)
is_small = "--small" in sys.argv
if sys.argv[1] == "resnet":  # ResNet-18, or a slice of it.
    widths = (8, 8, 16) if is_small else (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = nn.Conv2d(3, widths[0], 7, 2, 3), nn.BatchNorm2d(widths[0]), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    layers = [
        *stem,
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 1000),
    ]
    inputs = torch.randn(2, 3, 30, 30) if is_small else torch.randn(32, 3, 224, 224)
    targets = torch.randint(1000, inputs.shape[:1])
else:  # Of the size of GPT-2, or a slice of it.
    words, width, depth, shape = (50, 64, 1, (2, 24)) if is_small else (50257, 768, 12, (4, 512))
    blocks = [Block(width) for _ in range(depth)]
    layers = [nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words), nn.Flatten(0, 1)]
    inputs = torch.randint(words, shape)
    targets = inputs.flatten().roll(1)
model = nn.Sequential(*layers).npu()
optimizer = (
    torch.optim.SGD(model.parameters(), 0.1, 0.9) if sys.argv[1] == "resnet" else torch.optim.AdamW(model.parameters())
)
nn.functional.cross_entropy(model(inputs.npu()), targets.npu()).backward()
optimizer.step()
torch.npu.synchronize()
