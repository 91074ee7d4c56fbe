"""A prefetcher uploads each batch on a side stream. The allocator does not know that the main stream reads it."""

import sys

import torch
import torch_npu  # noqa: F401

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).npu()
main, uploads = torch.npu.current_stream(), torch.npu.Stream()
total = torch.zeros(10, device="npu")

with torch.no_grad():
    for _ in range(4):
        with torch.npu.stream(uploads):
            batch = torch.randn(64, 256).pin_memory().npu(non_blocking=True)
        main.wait_stream(uploads)
        if "--fixed" in sys.argv:
            batch.record_stream(main)
        total += model(batch).sum(0)
        del batch  # Its block goes back to the uploads' pool at once.

print("total", round(total.sum().item(), 2))
