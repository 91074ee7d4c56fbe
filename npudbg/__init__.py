"""A time-travel debugger and profiler for Ascend NPU programs."""

from npudbg.errors import NpudbgError

__version__ = "0.1.0"
__all__ = ["NpudbgError", "__version__"]
