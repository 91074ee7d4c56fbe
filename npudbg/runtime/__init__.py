"""The simulated runtime's Python API. It loads on first use, since it needs NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING

from npudbg.errors import DeadlockError, NpuError

if TYPE_CHECKING:
    from npudbg.runtime.api.base import Context, simulate, span
    from npudbg.runtime.api.memory import Buffer, MemoryPool, SubAllocation, Tensor, label
    from npudbg.runtime.api.models import Library, Model
    from npudbg.runtime.api.placed import AffinityContext, Placed
    from npudbg.runtime.api.serving import Request, Server
    from npudbg.runtime.api.streams import Event, Graph, Notify, Stream
    from npudbg.runtime.api.topology import Topology, bind_numa
    from npudbg.runtime.services.placement import Affinity

__all__ = [
    "Affinity",
    "AffinityContext",
    "Buffer",
    "Context",
    "DeadlockError",
    "Event",
    "Graph",
    "Library",
    "MemoryPool",
    "Model",
    "Notify",
    "NpuError",
    "Placed",
    "Request",
    "Server",
    "Stream",
    "SubAllocation",
    "Tensor",
    "Topology",
    "bind_numa",
    "label",
    "simulate",
    "span",
]
_MODULES = (
    "api.base",
    "api.memory",
    "api.streams",
    "api.topology",
    "api.models",
    "api.serving",
    "api.placed",
    "services.placement",
)


def __getattr__(name: str) -> object:
    for module in _MODULES if name in __all__ else ():
        found = getattr(import_module(f"{__name__}.{module}"), name, None)
        if getattr(found, "__module__", "") == f"{__name__}.{module}":
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
