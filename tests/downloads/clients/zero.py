"""Trains under DeepSpeed's ZeRO at each stage, and compares the outputs with those of plain PyTorch on the CPU."""

import copy
import os

import deepspeed
import torch
import torch.nn.functional as F
from torch import nn

rank = int(os.environ["RANK"])
size = int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
initial = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
batches = torch.randn(3, 2, 8, 16)

reference = copy.deepcopy(initial)
optimizer = torch.optim.AdamW(reference.parameters(), 1e-2, eps=1e-4)
for x, y in batches:
    F.mse_loss(reference(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()

for stage in (1, 2, 3):
    model = copy.deepcopy(initial)
    buckets = {"reduce_bucket_size": 600, "allgather_bucket_size": 600, "overlap_comm": True}
    config = {"train_batch_size": 8, "gradient_clipping": 0, "zero_optimization": {"stage": stage, **buckets}}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert engine.device.type == "npu"
    for batch in batches:
        x, y = batch.chunk(size, 1)[rank].to(engine.device)
        engine.backward(F.mse_loss(engine(x), y))
        engine.step()
    with torch.no_grad():
        x = batches[0, 0]
        torch.testing.assert_close(engine(x.to(engine.device)).cpu(), reference(x), atol=1e-4, rtol=1e-4)
    print(f"stage {stage} agrees on rank {rank}")
