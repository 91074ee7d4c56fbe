"""Every operation, by its stored name."""

from npudbg.runtime.ops import (
    affinity,
    branches,
    caches,
    callbacks,
    collectives,
    copies,
    cores,
    devices,
    events,
    executions,
    graphs,
    kernels,
    memory,
    pools,
    processes,
    spans,
    steering,
    streams,
    virtual_memory,
    words,
)
from npudbg.runtime.ops.recorded import REGISTERED

FAMILIES = (
    affinity,
    branches,
    caches,
    callbacks,
    collectives,
    copies,
    cores,
    devices,
    events,
    executions,
    graphs,
    kernels,
    memory,
    pools,
    processes,
    spans,
    steering,
    streams,
    virtual_memory,
    words,
)
"""The modules that define operations. Importing one registers them."""
OPERATIONS = REGISTERED
