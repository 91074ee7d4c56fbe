"""Kernels as lists of instructions. The tile language and Ascend C both make them, and all else here serves both."""
