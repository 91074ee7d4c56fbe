"""Runs a function on every rank: under a launcher as its own rank, and otherwise in a fork for each device.

Forks share one import of PyTorch, which is most of what a small job costs.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401


def _join(rank, size, backend, method, body, options):
    device = torch.device("npu", rank)
    torch.npu.set_device(device)
    dist.init_process_group(backend, init_method=method, rank=rank, world_size=size, device_id=device, **options)
    body(rank, size)
    dist.destroy_process_group()


def on_every_rank(body, size, backend="hccl", **options):
    if "RANK" in os.environ:
        _join(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), backend, "env://", body, options)
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def run(rank, method):
        _join(rank, size, backend, method, body, options)
        sys.stdout.flush()

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (f"file://{folder}/store",), size, start_method="fork")
