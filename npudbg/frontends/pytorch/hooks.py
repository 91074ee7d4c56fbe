"""The functions that the device's C++ side calls, by these names."""

from npudbg.frontends.pytorch.devices import device_count
from npudbg.frontends.pytorch.events import (
    drop_event,
    elapsed_ms,
    is_event_complete,
    record_event,
    wait_event,
    wait_for_event,
)
from npudbg.frontends.pytorch.lineage import note_view
from npudbg.frontends.pytorch.operators import launch
from npudbg.frontends.pytorch.session import check_device, is_in_use
from npudbg.frontends.pytorch.storage import (
    allocate,
    allocate_pinned,
    device_of_pointer,
    drop,
    is_pinned,
    record_stream,
)
from npudbg.frontends.pytorch.streams import (
    is_stream_captured,
    is_stream_idle,
    next_stream,
    stream_handle,
    wait_for_device,
    wait_for_stream,
)
from npudbg.frontends.pytorch.transfers import copy_bytes

__all__ = [
    "allocate",
    "allocate_pinned",
    "check_device",
    "copy_bytes",
    "device_count",
    "device_of_pointer",
    "drop",
    "drop_event",
    "elapsed_ms",
    "is_event_complete",
    "is_in_use",
    "is_pinned",
    "is_stream_captured",
    "is_stream_idle",
    "launch",
    "next_stream",
    "note_view",
    "record_event",
    "record_stream",
    "stream_handle",
    "wait_event",
    "wait_for_device",
    "wait_for_event",
    "wait_for_stream",
]
