"""Keeps an exception in a backward hook from aborting the process.

Such an exception is still pending when autograd unwinds and asks the device guard, which is Python, for its type. The
call would fail where C++ may not throw. So the guard stores the exception, and `backward` raises it again.
"""

import ctypes
import threading
from typing import Any

import torch

_raise_pending = ctypes.pythonapi.PyErr_Occurred
"""ctypes raises whatever is pending after a call into Python's API."""
_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_pending = threading.local()


class Guard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    def type_(self) -> Any:
        try:
            _raise_pending()
        except BaseException as error:
            _pending.error = error
        return _TYPE


def raise_again() -> None:
    run = torch.autograd._engine_run_backward

    def run_backward(*arguments: Any, **keywords: Any) -> Any:
        try:
            return run(*arguments, **keywords)
        except BaseException:
            if "error" not in vars(_pending):
                raise
        raise vars(_pending).pop("error")

    torch.autograd._engine_run_backward = run_backward
