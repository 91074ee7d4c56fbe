"""Runs PyTorch programs out of memory, each on a device of its own, and saves a snapshot of them all.

Give it 256 MiB devices, one for each function in PROGRAMS. A function's name begins with the verdict that it deserves,
and the line that is to blame for a leak ends with `# keeps adding`.
"""

import contextlib
import gc
import random

import torch
import torch_npu  # noqa: F401
from torch import nn

MIB = 1 << 20


def mlp(width=256, layers=3):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh()))).npu()


def batch(rows, width=256):
    return torch.zeros(rows, width).npu()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(256, 512)
        self.down = nn.Linear(512, 256)

    def forward(self, x):
        hidden = self.up(x).sigmoid()
        gate = x.tanh()
        return self.down(hidden) * gate + x


def leak_of_outputs_with_varying_shapes():
    model = mlp()
    outputs = []
    rng = random.Random(0)
    with torch.no_grad():
        while True:
            outputs.append(model(batch(rng.randrange(200, 12_000))))  # keeps adding


def leak_of_graphs_through_a_sum():
    model = nn.Sequential(Block(), Block()).npu()
    total = 0
    rng = random.Random(1)
    while True:
        x = batch(rng.randrange(300, 1500))
        loss = model(x).square().mean()  # keeps adding
        total = total + loss


def leak_in_a_few_large_steps():
    model = mlp()
    x = batch(20_000)
    losses = []
    while True:
        losses.append(model(x).sum())  # keeps adding


def leak_beside_training():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    predictions = []
    for step in range(10_000):
        x = batch(4000 + 500 * (step % 7))
        y = model(x)
        y.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        predictions.append(y.detach().clone())  # keeps adding


def leak_over_batches_that_are_on_the_device():
    batches = [batch(512) for _ in range(100)]
    model = mlp()
    kept = []
    for x in batches:
        kept.append(model(x).repeat(8, 1))  # keeps adding


def leak_of_fresh_tensors():
    kept = []
    while True:
        kept.append(torch.randn(MIB + len(kept), device="npu"))  # keeps adding


def capacity_of_one_deep_pass():
    mlp(layers=60)(batch(5000)).sum().backward()


def capacity_of_one_pass_through_blocks():
    nn.Sequential(*(Block() for _ in range(30))).npu()(batch(10_200))


def capacity_of_a_model_that_is_moved():
    mlp(width=1000, layers=80)


def capacity_of_a_model_that_is_made_on_the_device():
    with torch.device("npu"):
        nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(80)))


def capacity_of_optimiser_state():
    model = mlp(width=1000, layers=22)
    optimizer = torch.optim.Adam(model.parameters())
    model(batch(8, 1000)).sum().backward()
    optimizer.step()


def capacity_of_batches_that_grow():
    model = mlp(layers=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for rows in range(12_000, 100_000, 12_000):
        model(batch(rows)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def capacity_with_a_small_request():
    held = [torch.ones(20 * MIB - 512, dtype=torch.uint8, device="npu") for _ in range(12)]
    held.append(torch.empty(14 * MIB - 512, dtype=torch.uint8, device="npu"))
    torch.empty(3 * MIB, dtype=torch.uint8, device="npu")


def capacity_beside_a_bounded_history():
    model = mlp()
    recent = []
    with torch.no_grad():
        for _ in range(60):
            recent = [*recent[-15:], model(batch(10_240))]
    torch.empty(150 * MIB, dtype=torch.uint8, device="npu")


def fragmentation_by_small_survivors():
    survivors = []
    for _ in range(3):
        torch.empty(78 * MIB, dtype=torch.uint8, device="npu")
        survivors.append(torch.empty(23 * MIB, dtype=torch.uint8, device="npu"))
        survivors.append(torch.empty(23 * MIB, dtype=torch.uint8, device="npu"))
    del survivors[::2]
    torch.empty(100 * MIB, dtype=torch.uint8, device="npu")


PROGRAMS = [
    function for name, function in list(globals().items()) if name.startswith(("leak", "capacity", "fragmentation"))
]

if __name__ == "__main__":
    torch.npu.memory._record_memory_history()
    for device, program in enumerate(PROGRAMS):
        torch.npu.set_device(device)
        with contextlib.suppress(torch.OutOfMemoryError):
            program()
        gc.collect()
        print(program.__name__)
    torch.npu.memory._dump_snapshot("snapshot.pickle")
