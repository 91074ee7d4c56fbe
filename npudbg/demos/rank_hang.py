"""Two ranks train with DDP. Rank 0 alone logs the mean loss, with an all-reduce that rank 1 never calls."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
IS_FIXED = "--fixed" in sys.argv


def mean_of_all_ranks(loss: torch.Tensor) -> float:
    total = loss.detach().clone()
    dist.all_reduce(total)
    return float(total) / RANKS


def train(rank: int, rendezvous: str) -> None:
    os.environ["RANK"] = str(rank)
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", init_method=rendezvous, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(256, 256).npu())
    for step in range(4):
        loss = model(torch.randn(32, 256).npu()).square().mean()
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        model.zero_grad()
        if step == 2 and (rank == 0 or IS_FIXED):
            print(f"rank {rank}: the mean loss is {mean_of_all_ranks(loss):.3f}")
    torch.npu.synchronize()
    dist.destroy_process_group()


with tempfile.TemporaryDirectory() as folder:
    try:
        torch.multiprocessing.start_processes(train, (f"file://{folder}/store",), RANKS, start_method="fork")
    except torch.multiprocessing.ProcessExitedException as error:
        sys.exit(str(error))
