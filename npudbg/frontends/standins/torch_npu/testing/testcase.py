"""`TestCase` and `run_tests`, as tests written for torch_npu use them."""

from npudbg.frontends.pytorch.testing import TestCase, run_tests

__all__ = ["TestCase", "run_tests"]
