"""`torch.npu`'s devices, ranges and settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch.session import current, plain_entry
from npudbg.runtime.ops import spans

__all__ = [
    "_is_in_bad_fork",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "mstx",
    "set_compile_mode",
    "set_device",
    "set_option",
]

start_range = plain_entry("torch.npu.mstx.range_start", spans.start, "local")
stop_range = plain_entry("torch.npu.mstx.range_end", spans.stop, "local")
_mark = plain_entry("torch.npu.mstx.mark", spans.mark, "local")


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return active_gate() is not None and bool(current().accounts)


def index_of(device: Any) -> int:
    return current().index(device)


def existing(device: Any) -> int:
    return current().index(device)


def _is_in_bad_fork() -> bool:
    return False


is_current_stream_capturing = _is_in_bad_fork


def init() -> None:
    set_device(current_device())


def device_count() -> int:
    return len(current().process.visible)


def current_device() -> int:
    return current().thread.device


def set_device(device: Any) -> None:
    session = current()
    session.thread.device = session.index(device)
    session.use(session.thread.device)


@contextmanager
def device(device: Any) -> Iterator[None]:
    thread = current().thread
    before = thread.device
    thread.device = current().index(device)
    try:
        yield
    finally:
        thread.device = before


def device_of(tensor: Any) -> Any:
    return device(tensor.device if tensor.device.type == "npu" else None)


def get_device_properties(device: Any = None) -> SimpleNamespace:
    current().index(device)
    chip = current().cluster.chip
    units = chip.units()
    return SimpleNamespace(
        name=chip.name,
        total_memory=chip.memory.size_bytes,
        cube_core_num=units.get("cube", 0),
        vector_core_num=units.get("vector", 0),
        L2_cache_size=chip.memory.l2_bytes,
    )


def get_device_name(device: Any = None) -> str:
    return str(get_device_properties(device).name)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return current().cluster.chip.features.bf16


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


def set_compile_mode(jit_compile: bool = False) -> None:
    """Kernels are never compiled here, so there is nothing to choose."""


def set_option(option: dict[str, Any]) -> None:
    current().cluster.tell(f"torch.npu.set_option has no effect here: {', '.join(map(str, option))}")


class mstx:
    """Marks and ranges. They are spans of the host, whatever stream they name."""

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        _mark(current(), "mark", str(message))

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        return int(start_range(current(), "range", str(message)))

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        stop_range(current(), range_id)

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Any:
        return _range(message)


@contextmanager
def _range(message: str) -> Iterator[None]:
    number = mstx.range_start(message)
    try:
        yield
    finally:
        mstx.range_end(number)
