"""The `npu` device changes PyTorch for good, so these tests run it in programs of their own."""

import importlib.util

import pytest


@pytest.fixture(autouse=True, scope="package")
def needs_torch():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed: pip install torch==2.13.0")
