"""Every operation, by its stored name."""

from npudbg.runtime.ops import (
    affinity,
    caches,
    callbacks,
    collectives,
    copies,
    cores,
    devices,
    events,
    executions,
    graphs,
    memory,
    pools,
    spans,
    streams,
)
from npudbg.runtime.ops.recorded import REGISTERED

FAMILIES = (
    affinity,
    caches,
    callbacks,
    collectives,
    copies,
    cores,
    devices,
    events,
    executions,
    graphs,
    memory,
    pools,
    spans,
    streams,
)
"""The modules that define operations. Importing one registers them."""
OPERATIONS = REGISTERED
