"""CPU seconds for small operators: the same loop on the device that the argument names."""

import sys
import time

import torch

device, count = sys.argv[1], int(sys.argv[2])
if device == "npu":
    import torch_npu  # noqa: F401

torch.set_num_threads(1)
x, weights = torch.randn(16, 16).to(device), (torch.randn(16, 16) / 4).to(device)
start = time.process_time()
for _ in range(count // 4):
    x = (x @ weights + x).tanh().mul_(0.9)
print(time.process_time() - start)
