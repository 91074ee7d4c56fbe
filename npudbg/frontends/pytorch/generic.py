"""`torch.Stream` and `torch.Event`, which serve any device.

PyTorch's own classes ask the device's C++ side, which a device written in Python lacks, and every stream would be the
default one. So for the npu these classes give `torch.npu`'s streams and events.
"""

import sys
from typing import Any

import torch

from npudbg.frontends.pytorch import streams
from npudbg.frontends.pytorch.session import DEVICE_TYPES

_Stream = torch.Stream
_Event = torch.Event


def _is_for_npu(device: Any) -> bool:
    """With no device, or only a number, PyTorch means the accelerator."""
    return device is None or isinstance(device, int) or torch.device(device).type in DEVICE_TYPES


class _StandsIn(type):
    """Makes a stand-in class count the instances of the classes in its `stands_for` as its own."""

    stands_for: tuple[type, ...]

    def __instancecheck__(cls, value: object) -> bool:
        return cls.__subclasscheck__(type(value))

    def __subclasscheck__(cls, other: type) -> bool:
        if "stands_for" in vars(cls):
            return issubclass(other, cls.stands_for)
        return super().__subclasscheck__(other)


def _new_stream(device: Any = None, priority: int = 0) -> Any:
    return streams.Stream(device, priority) if _is_for_npu(device) else _Stream(device, priority=priority)


def _known_stream(stream_id: int, device_index: int, device_type: int, priority: int = 0) -> Any:
    if device_type == streams.DEVICE_TYPE:
        return streams.Stream(device_index, stream_id=stream_id)
    return _Stream(stream_id, device_index, device_type, priority=priority)


class Stream(_Stream, metaclass=_StandsIn):  # type: ignore[misc, valid-type]
    stands_for = (_Stream, streams.Stream)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls is not Stream:  # The subclass of another device.
            return super().__new__(cls, *arguments, **keywords)
        is_known = len(arguments) >= 3 or "device_type" in keywords
        return (_known_stream if is_known else _new_stream)(*arguments, **keywords)


class Event(_Event, metaclass=_StandsIn):  # type: ignore[misc, valid-type]
    stands_for = (_Event, streams.Event)

    def __new__(cls, device: Any = None, **options: bool) -> Any:
        if cls is Event and _is_for_npu(device):
            return streams.Event(**options)
        return super().__new__(cls, device, **options)


def replace_classes() -> None:
    """Put the stand-ins in `torch`, and in each module that has already done `from torch import Stream`."""
    torch.Stream = Stream
    torch.Event = Event
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("torch", "npudbg"):
            names = getattr(module, "__dict__", {})
            for key, value in list(names.items()):
                if value is _Stream or value is _Event:
                    names[key] = Stream if value is _Stream else Event
