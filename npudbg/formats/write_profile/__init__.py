"""Writes a stretch of a simulated run as the folder that `torch_npu.profiler` writes."""
