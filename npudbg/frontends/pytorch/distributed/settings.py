"""The environment variables and the options of the backend `hccl`. This module needs no PyTorch."""

import os
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from npudbg.diagnosis.trailers import with_trailer

USUAL_TIMEOUT = timedelta(minutes=30)
_MIB = 1 << 20
_BUFFERS_LARGEST_SHARE = 64


@dataclass
class Options:
    """`ProcessGroupHCCL.Options`, which a program passes as `pg_options`."""

    is_high_priority_stream: bool = False
    hccl_config: dict[str, Any] = field(default_factory=dict)
    op_timeout: timedelta = USUAL_TIMEOUT
    global_ranks_in_group: list[int] = field(default_factory=list)
    group_id: str = ""
    _timeout: timedelta = USUAL_TIMEOUT
    backend: str = "hccl"


def _number(name: str, default: int, most: int = 1 << 31) -> int:
    """Read a variable. Some also have an older name, without TORCH_."""
    text = (os.environ.get(name) or os.environ.get(name.removeprefix("TORCH_")) or str(default)).strip()
    if not (text.isdecimal() and len(text) < 12 and int(text) <= most):
        raise RuntimeError(with_trailer(f"{name} must be a whole number from 0 to {most}, not {text!r}.", "ERR02003"))
    return int(text)


class Settings:
    """What the environment says when a group is made."""

    def __init__(self) -> None:
        self.device_limit = timedelta(seconds=_number("HCCL_EXEC_TIMEOUT", 1836))
        """How long a collective waits for its peers on the device. Zero is for ever."""
        self.blocks_in_wait = bool(_number("TORCH_HCCL_BLOCKING_WAIT", 0, 1))
        self.error_handling = 0 if self.blocks_in_wait else _number("TORCH_HCCL_ASYNC_ERROR_HANDLING", 1, 3)
        self.names_late_ranks = bool(_number("TORCH_HCCL_DESYNC_DEBUG", 0, 1))
        self.memory_reuse = _number("MULTI_STREAM_MEMORY_REUSE", 1, 3)
        self.recorded_entries = _number("TORCH_HCCL_TRACE_BUFFER_SIZE", 0)
        self.dumps_on_timeout = bool(_number("TORCH_HCCL_DUMP_ON_TIMEOUT", 0, 1))
        usual_prefix = os.path.join(tempfile.gettempdir(), "hccl_trace_rank_")
        self.dump_prefix = os.environ.get("TORCH_HCCL_DEBUG_INFO_TEMP_FILE") or usual_prefix

    def watchdog_limit(self, timeout: timedelta) -> timedelta:
        """Return the watchdog's limit for a group's `timeout`. The usual one leaves the device time to fail first."""
        return self.device_limit + USUAL_TIMEOUT if timeout == USUAL_TIMEOUT else timeout

    def first_limit(self, timeout: timedelta) -> timedelta:
        """Return the limit that a waiting collective reaches first, or zero if it has none."""
        limits = [self.device_limit]
        if self.error_handling or self.blocks_in_wait:
            limits.append(self.watchdog_limit(timeout))
        return min(filter(None, limits), default=timedelta())

    @property
    def wants_timeouts(self) -> bool:
        return self.blocks_in_wait or self.dumps_on_timeout or self.names_late_ranks


def buffer_bytes(options: Options, hbm_bytes: int) -> int:
    """Return what a communicator holds outside PyTorch's allocator. Unless asked, it spares a shrunken device."""
    asked_mib = options.hccl_config.get("hccl_buffer_size") or _number("HCCL_BUFFSIZE", 0)
    return 2 * int(asked_mib) * _MIB if asked_mib else min(2 * 200 * _MIB, hbm_bytes // _BUFFERS_LARGEST_SHARE)
