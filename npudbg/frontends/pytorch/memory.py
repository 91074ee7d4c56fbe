"""`torch.npu.memory`."""

import pickle
import sys
from typing import Any

from npudbg.frontends.pytorch import streams
from npudbg.frontends.pytorch.accounts import Account
from npudbg.frontends.pytorch.session import current, plain_entry
from npudbg.runtime.ops import memory
from npudbg.text import size

__all__ = [
    "_dump_snapshot",
    "_record_memory_history",
    "_snapshot",
    "empty_cache",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
]

_empty_cache = plain_entry("torch.npu.empty_cache", memory.empty_cache)
_usage = plain_entry("torch.npu.mem_get_info", memory.usage)


def _account(device: Any = None) -> Account:
    session = current()
    number = session.index(device)
    account = session.accounts.get(number) or session.use(number)
    session.settle()
    return account


def empty_cache() -> None:
    session = current()
    for number in list(session.accounts):
        streams.synchronize(number)
        _empty_cache(session)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    session = current()
    session.use(session.index(device))
    free_bytes, total_bytes = _usage(session)
    return free_bytes, total_bytes


def memory_allocated(device: Any = None) -> int:
    return _account(device).device.allocated_bytes


def max_memory_allocated(device: Any = None) -> int:
    return _account(device).peaks["allocated"]


def memory_reserved(device: Any = None) -> int:
    return _account(device).reserved_bytes


def max_memory_reserved(device: Any = None) -> int:
    return _account(device).peaks["reserved"]


def reset_peak_memory_stats(device: Any = None) -> None:
    _account(device).reset_peaks()


def reset_accumulated_memory_stats(device: Any = None) -> None:
    _account(device).failures = 0


memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_peak_memory_stats
reset_max_memory_cached = reset_peak_memory_stats


def memory_stats(device: Any = None) -> dict[str, int]:
    return _account(device).statistics()


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    rows = [f"{name:<40}{size(n) if 'bytes' in name else n:>12}" for name, n in memory_stats(device).items()]
    return "\n".join([f"PyTorch NPU memory summary, device ID {current().index(device)}", *rows, ""])


def _record_memory_history(enabled: Any = "all", *_: Any, max_entries: int = sys.maxsize, **__: Any) -> None:
    """Start or stop keeping the allocator's events for a snapshot. Their frames are always kept."""
    session = current()
    session.settle()
    session.history_length = None if enabled in (None, False, "state") else max_entries
    for account in session.accounts.values():
        account.keep_history(session.history_length)


def memory_snapshot() -> list[dict[str, Any]]:
    return [segment for number in sorted(current().accounts) for segment in _account(number).segments()]


def _snapshot(device: Any = None) -> dict[str, Any]:
    session = current()
    segments = memory_snapshot()
    accounts = map(session.accounts.get, range(len(session.process.visible)))
    traces = [account.trace() if account else [] for account in accounts]
    return {"segments": segments, "device_traces": traces, "source": "simulated"}


def _dump_snapshot(filename: Any = "dump_snapshot.pickle") -> None:
    with open(filename, "wb") as file:
        pickle.dump(_snapshot(), file)
