"""`torch.npu`'s settings: those that cap the cores, and those that a card's compiler reads."""

from types import SimpleNamespace
from typing import Any

import torch

from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch import devices
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.runtime.ops import cores

__all__ = [
    "_sleep",
    "config",
    "conv",
    "get_device_limit",
    "get_stream_limit",
    "is_jit_compile_false",
    "matmul",
    "reset_stream_limit",
    "set_compile_mode",
    "set_deterministic_level",
    "set_device_limit",
    "set_option",
    "set_stream_limit",
]

# These choose precisions and layouts, which change nothing here.
matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=True)
config = SimpleNamespace(allow_internal_format=False)
_compiler = SimpleNamespace(compiles=False)

_limit = plain_entry("torch.npu.set_core_limit", cores.limit, "local")
_reset_limit = plain_entry("torch.npu.reset_stream_limit", cores.reset_limit, "local")
_limits = plain_entry("torch.npu.get_core_limit", cores.limits, "local")
_queue_sleep = plain_entry("torch.npu._sleep", cores.sleep, "launch")


def set_compile_mode(jit_compile: bool = False) -> None:
    """Kernels are never compiled here, so the choice is only remembered."""
    _compiler.compiles = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not _compiler.compiles


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(with_trailer("npu option must be a dict.", "ERR00001"))
    current().cluster.tell(f"torch.npu.set_option has no effect here: {', '.join(map(str, option))}")


def set_deterministic_level(level: int) -> None:
    """Results here are the same in every run, so this only sets PyTorch's own switch."""
    if level not in (0, 1, 2):
        raise ValueError(with_trailer(f"The deterministic level must be 0, 1 or 2, not {level!r}", "ERR00003"))
    torch.use_deterministic_algorithms(level > 0)


def on_stream(stream: Any) -> tuple[Session, int]:
    """Return the session and the stream's handle, with the context of its device made current."""
    if not isinstance(stream, torch.Stream):
        raise TypeError(with_trailer(f"stream must be a torch.npu.Stream, not {type(stream).__name__}", "ERR00002"))
    session = current()
    handle = torch.npu.Stream(stream_id=stream.stream_id, device=stream.device).npu_stream
    session.use(stream.device_index)
    return session, handle


def _on_device(device: Any) -> tuple[Session, None]:
    session = current()
    session.use(devices.existing(device))
    return session, None


def _named(counts: tuple[int, int]) -> dict[str, int]:
    return {"cube_core_num": counts[0], "vector_core_num": counts[1]}


def set_stream_limit(stream: Any, cube_num: int = -1, vector_num: int = -1) -> None:
    _limit(*on_stream(stream), cube_num, vector_num)


def reset_stream_limit(stream: Any) -> None:
    _reset_limit(*on_stream(stream))


def get_stream_limit(stream: Any) -> dict[str, int]:
    return _named(_limits(*on_stream(stream)))


def set_device_limit(device: Any, cube_num: int = -1, vector_num: int = -1) -> None:
    _limit(*_on_device(device), cube_num, vector_num)


def get_device_limit(device: Any) -> dict[str, int]:
    return _named(_limits(*_on_device(device)))


def _sleep(cycles: int) -> None:
    if not isinstance(cycles, int):
        raise TypeError(with_trailer(f"cycles must be an int, not {type(cycles).__name__}", "ERR00002"))
    _queue_sleep(*on_stream(torch.npu.current_stream()), cycles)
