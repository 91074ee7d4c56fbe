"""AscendCL in C: the calls that pyACL shares, and in these modules those that only C has."""

from npudbg.frontends import acl
from npudbg.frontends.native.api import callbacks, devices, graphs, memory, sharing, streams, virtual_memory

__all__ = ["acl", "callbacks", "devices", "graphs", "memory", "sharing", "streams", "virtual_memory"]

callbacks.let_listeners_hear()
