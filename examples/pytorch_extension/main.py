"""Calls the C++ operator on a side stream. Without --fixed, that stream does not wait for the product."""

import sys

import torch
import torch_npu  # noqa: F401

torch.ops.load_library("./copy_rows.so")

side = torch.npu.Stream()
weights = torch.ones(512, 512, device="npu")
rows = torch.empty(2, 512, device="npu")
product = weights @ weights
if "--fixed" in sys.argv:
    side.wait_stream(torch.npu.current_stream())
torch.ops.example.copy_rows(rows, product, side.npu_stream)
side.synchronize()
print(rows[0, 0].item())
