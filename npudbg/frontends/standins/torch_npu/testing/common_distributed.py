"""The skip for tests that need several devices."""

from npudbg.frontends.pytorch.testing import skipIfUnsupportMultiNPU

__all__ = ["skipIfUnsupportMultiNPU"]
