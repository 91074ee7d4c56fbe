"""The simulated runtime's Python API. It loads on first use, since it needs NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING

from npudbg.errors import DeadlockError, NpuError

if TYPE_CHECKING:
    from npudbg.runtime.api.base import Context, simulate, span
    from npudbg.runtime.api.memory import Buffer, MemoryPool, SubAllocation, Tensor, label
    from npudbg.runtime.api.models import Library, Model
    from npudbg.runtime.api.serving import Request, Server
    from npudbg.runtime.api.streams import Event, Graph, Notify, Stream

__all__ = [
    "Buffer", "Context", "DeadlockError", "Event", "Graph", "Library", "MemoryPool", "Model", "Notify", "NpuError",
    "Request", "Server", "Stream", "SubAllocation", "Tensor", "label", "simulate", "span",
]  # fmt: skip
_MODULES = ("base", "memory", "streams", "models", "serving")


def __getattr__(name: str) -> object:
    for module in _MODULES if name in __all__ else ():
        found = getattr(import_module(f"{__name__}.api.{module}"), name, None)
        if getattr(found, "__module__", "").endswith(f".api.{module}"):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
