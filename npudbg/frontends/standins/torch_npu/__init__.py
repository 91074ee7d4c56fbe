"""Becomes the simulated `torch_npu` when a program imports it."""

from npudbg.frontends.pytorch import install

install(__name__)
del install
