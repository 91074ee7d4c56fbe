"""`torch_npu.testing`: what the tests of libraries for the npu build on."""

import os
import random
import unittest
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from numbers import Number
from typing import Any

import numpy as np
import torch

from npudbg.frontends.pytorch.npu_formats import npu_format_cast

_Test = Callable[..., Any]
_SEED = 666


def run_tests() -> None:
    unittest.main()


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def create_common_tensor(item: Sequence[Any], minValue: float, maxValue: float, device: Any = None) -> tuple[Any, Any]:
    """Return the same random values on the CPU and the npu. `item` is a NumPy type, a format or -1, and a shape."""
    dtype, npu_format, shape = item[:3]
    on_cpu = torch.from_numpy(np.array(np.random.uniform(minValue, maxValue, shape)).astype(dtype))
    on_npu = on_cpu.to(device or get_npu_device())
    return on_cpu, on_npu if npu_format == -1 else npu_format_cast(on_npu, npu_format)


@contextmanager
def freeze_rng_state() -> Iterator[None]:
    with torch.random.fork_rng([torch.npu.current_device()], device_type="npu"):
        yield


def _skipped_unless(holds: Callable[[], bool], reason: str) -> Callable[[_Test], _Test]:
    def decorate(test: _Test) -> _Test:
        @wraps(test)
        def run(*arguments: Any, **keywords: Any) -> Any:
            if not holds():
                raise unittest.SkipTest(reason)
            return test(*arguments, **keywords)

        return run

    return decorate


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[_Test], _Test]:
    families = tuple(supported_devices)
    return _skipped_unless(lambda: torch.npu.get_device_name().startswith(families), f"needs one of {families}")


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    reason = f"needs {npu_number_needed} devices: pass --devices"
    return _skipped_unless(lambda: torch.npu.device_count() >= npu_number_needed, reason)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic | Number)


def _as_tensor(value: Any) -> torch.Tensor:
    tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    return tensor.double() if tensor.is_floating_point() else tensor


class TestCase(unittest.TestCase):
    """A test case that is seeded, and whose assertions take tensors on any device."""

    precision = 1e-5

    def setUp(self) -> None:
        random.seed(_SEED)
        np.random.seed(_SEED)
        torch.manual_seed(_SEED)

    def _compare(self, x: Any, y: Any, message: Any, compare_numbers: Callable[[Any, Any], None]) -> None:
        if _is_numeric(x) and _is_numeric(y):
            compare_numbers(x, y)
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            for key in x:
                self._compare(x[key], y[key], message, compare_numbers)
        elif isinstance(x, list | tuple | torch.Tensor) and isinstance(y, list | tuple | torch.Tensor):
            super().assertEqual(len(x), len(y), message)
            for one, other in zip(x, y, strict=True):
                self._compare(one, other, message, compare_numbers)
        else:
            super().assertEqual(x, y, message)

    def _assert_close(self, x: Any, y: Any, message: Any, atol: float, rtol: float) -> None:
        if isinstance(x, int) and isinstance(y, int) and atol < 1:
            super().assertEqual(x, y, message)
            return
        one, other = _as_tensor(x), _as_tensor(y)
        if one.numel() == other.numel() == 1:
            other = other.reshape(one.shape)
        torch.testing.assert_close(
            one, other, atol=atol, rtol=rtol, equal_nan=True, check_dtype=False, msg=message or None
        )

    def assertEqual(self, x: Any, y: Any, prec: Any = None, message: Any = None, **options: Any) -> None:  # type: ignore[override]
        """Compare to within `prec`, or PyTorch's `atol` and `rtol`. A text in the place of `prec` is the message."""
        if isinstance(prec, str):
            prec, message = None, prec
        message = message or options.get("msg")
        atol = options.get("atol", self.precision if prec is None else prec)
        self._compare(x, y, message, lambda a, b: self._assert_close(a, b, message, atol, options.get("rtol", 0)))

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: Any = None, **options: Any) -> None:  # type: ignore[override]
        with self.assertRaises(AssertionError, msg=message):
            self.assertEqual(x, y, prec, **options)

    def assertRtolEqual(self, x: Any, y: Any, prec: float = 1e-4, prec16: float = 1e-3, **options: Any) -> None:
        """Compare to within `prec` both absolutely and relatively, or `prec16` for 16-bit floats."""

        def compare_numbers(one: Any, other: Any) -> None:
            tolerance = prec16 if str(getattr(one, "dtype", "")).endswith("float16") else prec
            self._assert_close(one, other, options.get("message"), tolerance, tolerance)

        self._compare(x, y, options.get("message"), compare_numbers)
