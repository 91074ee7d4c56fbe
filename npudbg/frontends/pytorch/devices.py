"""`torch.npu`'s devices and their properties."""

import os
import warnings
from collections.abc import Callable
from contextlib import ContextDecorator
from dataclasses import dataclass
from typing import Any
from uuid import UUID
from weakref import WeakSet

import torch

from npudbg._core.calls import active_gate
from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch import forks
from npudbg.frontends.pytorch.session import DEVICE_TYPES, Session, current, plain_entry
from npudbg.runtime.ops import cores
from npudbg.settings.visible_devices import VARIABLE

__all__ = [
    "_get_device_index",
    "_is_in_bad_fork",
    "_lazy_call",
    "_lazy_init",
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "is_support_inf_nan",
    "set_device",
    "utilization",
]

_CAPABILITY = "TORCH_NPU_DEVICE_CAPABILITY"
_SOC_VERSIONS = {
    "Ascend910A": 102,
    "Ascend310P3": 202,
    "Ascend910B1": 220,
    "Ascend910B2": 221,
    "Ascend910B3": 223,
    "Ascend910B4": 224,
    "Ascend310B1": 240,
    "Ascend310B4": 243,
    "Ascend910_9391": 250,
    "Ascend910_9392": 251,
    "Ascend910_9381": 252,
    "Ascend910_9382": 253,
    "Ascend910_9372": 254,
    "Ascend910_9362": 255,
}
_have_chosen: WeakSet[Session] = WeakSet()
_utilization = plain_entry("torch.npu.utilization", cores.utilization)


class BadDevice(AssertionError, RuntimeError):
    """A device that does not exist. torch_npu raises one of these two for it, depending on the call."""


def is_available() -> bool:
    return VARIABLE not in os.environ or device_count() > 0


def is_initialized() -> bool:
    return active_gate() is not None and bool(current().accounts)


def _is_in_bad_fork() -> bool:
    return bool(forks.parents_device_count)


def _lazy_init() -> None:
    """PyTorch calls this before it first uses the device. Each device is set up by the first call that needs it."""
    forks.refuse_bad_fork()


def _lazy_call(function: Callable[[], object], **_: Any) -> None:
    function()


def init() -> None:
    set_device(current_device())


def device_count() -> int:
    return forks.parents_device_count or current().device_count


def current_device() -> int:
    return current().thread.device


def known_device() -> int:
    """Return the current device for an error's last line, or -1 if there is none yet."""
    return current_device() if is_initialized() else -1


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    """Return the number that a device is given by, whether or not it exists. The CPU has -1."""
    if isinstance(device, int):
        return device
    if isinstance(device, _Scope):
        return device.idx
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type not in DEVICE_TYPES:
            raise ValueError(with_trailer(f"Expected a npu device, but got: {device}", "ERR00003"))
        if device.index is not None:
            return int(device.index)
    elif device is not None:
        raise TypeError(with_trailer(f"Expected a device, its name or its number, but got: {device!r}", "ERR00002"))
    if not optional:
        why = f"Expected a npu device with a specified index or an integer, but got: {device}"
        raise ValueError(with_trailer(why, "ERR00003"))
    return current_device()


def index_of(device: Any) -> int:
    """Return the number of a device that exists. None and a negative number mean the current one."""
    return current().index(_get_device_index(device, optional=True))


def existing(device: Any, role: str = "device") -> int:
    """Return a device's number as `index_of` does, but refuse a negative one."""
    number = _get_device_index(device, optional=True)
    if not 0 <= number < device_count():
        why = f"Invalid {role} id {number}: this run has {device_count()}. Pass --devices for more"
        raise BadDevice(with_trailer(why, "ERR00003"))
    return number


def chosen_device(rank: int) -> int:
    """Return the device that the program has chosen or, as torch_npu guesses for a barrier, that of its rank."""
    return current_device() if current_device() or current() in _have_chosen else rank % device_count()


def set_device(device: Any) -> None:
    session = current()
    _have_chosen.add(session)
    session.thread.device = index_of(device)
    session.use(session.thread.device)


class device(ContextDecorator):
    """A scope in which a device is current. A negative number changes nothing."""

    def __init__(self, device: Any) -> None:
        self.idx = _get_device_index(device, optional=True)
        self._before: list[int] = []

    def __enter__(self) -> None:
        self._before.append(current_device())
        current().thread.device = index_of(self.idx)

    def __exit__(self, *_: object) -> None:
        current().thread.device = self._before.pop()


_Scope = device


class device_of(device):
    """A scope in which the device of a tensor or a storage is current, if that is an npu."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.device if tensor.device.type == "npu" else -1)


@dataclass(frozen=True)
class _NPUDeviceProperties:
    """A device's properties. The fields that only CUDA fills are None."""

    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int
    multi_processor_count: int
    uuid: str
    major: int | None = None
    minor: int | None = None
    warp_size: int | None = None
    max_threads_per_multi_processor: int | None = None
    is_integrated: int | None = None
    is_multi_gpu_board: int | None = None
    gcnArchName: str | None = None


def get_device_properties(device: Any = None) -> _NPUDeviceProperties:
    number = existing(device)
    chip = current().cluster.chip
    return _NPUDeviceProperties(
        name=chip.name,
        total_memory=chip.memory.size_bytes,
        cube_core_num=chip.cores.cube,
        vector_core_num=chip.cores.vector,
        L2_cache_size=chip.memory.l2_bytes,
        multi_processor_count=chip.cores.vector or chip.cores.cube,
        uuid=str(UUID(int=number)),
    )


def get_device_name(device: Any = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    text = os.environ.get(_CAPABILITY, "")
    major, _, minor = text.partition(".")
    if major.isdecimal() and minor.isdecimal():
        return int(major), int(minor)
    advice = f"Set {_CAPABILITY} to a pair such as 8.0 for code that needs one."
    warnings.warn(f"torch.npu.get_device_capability isn't implemented: an npu has none. {advice}", stacklevel=2)
    return None


def can_device_access_peer(device_id: Any, peer_device_id: Any) -> bool:
    return existing(device_id) != existing(peer_device_id, "peer device")


def utilization(device: Any = None) -> int:
    session = current()
    session.use(existing(device))
    return int(_utilization(session))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return current().cluster.chip.features.bf16


def is_support_inf_nan() -> bool:
    return current().cluster.chip.features.inf_nan


def get_soc_version() -> int:
    """Return torch_npu's number for the chip, by whose range libraries tell the generation. It is -1 for any other."""
    return _SOC_VERSIONS.get(current().cluster.chip.name, -1)
