"""Importing it sends a script that was written for CUDA to the NPU."""

from npudbg.frontends.pytorch.cuda import stand_in_for_cuda

stand_in_for_cuda()
del stand_in_for_cuda
