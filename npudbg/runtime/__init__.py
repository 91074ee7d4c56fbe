"""The simulated runtime's Python API. It loads on first use, since it needs NumPy."""

from typing import TYPE_CHECKING

from npudbg.errors import DeadlockError, NpuError

if TYPE_CHECKING:
    from npudbg.runtime.api import (
        Buffer,
        Context,
        Event,
        MemoryPool,
        Notify,
        Stream,
        SubAllocation,
        Tensor,
        label,
        simulate,
        span,
    )

__all__ = [
    "Buffer",
    "Context",
    "DeadlockError",
    "Event",
    "MemoryPool",
    "Notify",
    "NpuError",
    "Stream",
    "SubAllocation",
    "Tensor",
    "label",
    "simulate",
    "span",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from npudbg.runtime import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
