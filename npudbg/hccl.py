"""Collectives, named after HCCL's C API and with its order of arguments. See docs/devices.md.

A buffer is a device pointer, a `Buffer` or a `Tensor`, and a stream a pyACL handle or a `Stream`. Each call queues a
task and returns. A failure raises `NpuError`.
"""

from npudbg.runtime.api.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    recv,
    reduce,
    reduce_scatter,
    send,
)
from npudbg.runtime.api.ranks import (
    Comm,
    comm_destroy,
    comm_init_all,
    comm_init_root_info,
    create_sub_comm,
    get_root_info,
    launch,
)

__all__ = [
    "Comm",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "comm_destroy",
    "comm_init_all",
    "comm_init_root_info",
    "create_sub_comm",
    "get_root_info",
    "launch",
    "recv",
    "reduce",
    "reduce_scatter",
    "send",
]
