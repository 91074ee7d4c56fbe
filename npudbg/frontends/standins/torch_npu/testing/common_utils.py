"""Makers of test data, and the skip by chip."""

from npudbg.frontends.pytorch.testing import SupportedDevices, create_common_tensor, freeze_rng_state, get_npu_device

__all__ = ["SupportedDevices", "create_common_tensor", "freeze_rng_state", "get_npu_device"]
