"""`torch.npu.memory`."""

import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch import Unsupported, devices, environment, streams
from npudbg.frontends.pytorch.pools import MemPool, release_abandoned, use_mem_pool
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.frontends.pytorch.sharing import ipc_collect
from npudbg.runtime.ops import caches, memory
from npudbg.text import size

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "_dump_snapshot",
    "_record_memory_history",
    "_snapshot",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "empty_host_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]

_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "requested_bytes": "Requested memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
    "oversize_allocations": "Oversize allocations",
    "oversize_segments": "Oversize NPU segments",
}
_SUMMARY_COLUMNS = {"current": "Cur Usage", "peak": "Peak Usage", "allocated": "Tot Alloc", "freed": "Tot Freed"}
_SUMMARY_WIDTH = 75

_empty_cache = plain_entry("torch.npu.empty_cache", memory.empty_cache)
_usage = plain_entry("torch.npu.mem_get_info", memory.usage)
_statistics = plain_entry("torch.npu.memory_stats", caches.statistics, "local")
_reset = plain_entry("torch.npu.reset_memory_stats", caches.reset_statistics, "local")
_limit = plain_entry("torch.npu.set_per_process_memory_fraction", caches.limit, "local")
_fraction = plain_entry("torch.npu.get_per_process_memory_fraction", caches.fraction, "local")
_keep_history = plain_entry("torch.npu.memory._record_memory_history", caches.keep_history, "local")
_take_snapshot = plain_entry("torch.npu.memory_snapshot", caches.snapshot, "local")
_allocate = plain_entry("torch.npu.caching_allocator_alloc", memory.allocate_cached, "local")
_free = plain_entry("torch.npu.caching_allocator_delete", memory.free, "local")


def _on(device: Any) -> Session:
    """Return the session, with the device's context made current."""
    session = current()
    session.use(devices.index_of(device))
    return session


def empty_cache() -> None:
    if devices.is_initialized():
        release_abandoned()
        ipc_collect()
        for number in list(current().accounts):
            streams.synchronize(number)
            _empty_cache(_on(number))


def empty_host_cache() -> None:
    """Pinned memory is not cached here, so this only frees that of tensors which have died."""
    if devices.is_initialized():
        current().settle()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    free_bytes, total_bytes = _usage(_on(devices.existing(device)))
    return free_bytes, total_bytes


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(with_trailer("Invalid type for fraction argument, must be `float`", "ERR00002"))
    if not 0 <= fraction <= 1:
        raise ValueError(with_trailer(f"Invalid fraction value: {fraction}. Allowed range: 0~1", "ERR00003"))
    _limit(_on(device), fraction)


def get_per_process_memory_fraction(device: Any = None) -> float:
    return float(_fraction(_on(device)))


def caching_allocator_alloc(size: int, device: Any = None, stream: Any = None) -> int:
    """Return the address of a new block. `stream` is a stream or its raw handle."""
    number = devices.index_of(device)
    if stream is None:
        stream = streams.current_stream(number)
    handle = getattr(stream, "npu_stream", stream)
    if not isinstance(handle, int):
        why = "Invalid type for stream argument, must be `torch_npu.npu.Stream` or `int` representing a pointer"
        raise TypeError(with_trailer(why, "ERR00002"))
    return int(_allocate(_on(number), size, handle)) if size else 0


def caching_allocator_delete(mem_ptr: int) -> None:
    if mem_ptr:
        session = current()
        _free(session, session.process.locate(mem_ptr))


def get_allocator_backend() -> str:
    return "native"


class NPUPluggableAllocator:
    """An allocator in a shared library. That would call the vendor's runtime, so it can be named but not used."""

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        self.path = path_to_so_file

    def allocator(self) -> "NPUPluggableAllocator":
        return self


def change_current_allocator(allocator: NPUPluggableAllocator) -> None:
    if devices.is_initialized():
        raise RuntimeError(with_trailer("Can't swap an already initialized allocator", "ERR00007"))
    raise Unsupported("torch.npu.memory.change_current_allocator", environment.OTHER_ALLOCATORS)


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    return dict(_statistics(_on(device)))


def _flattened(prefix: str, nested: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in nested.items():
        if isinstance(value, dict):
            yield from _flattened(f"{prefix}{name}.", value)
        else:
            yield prefix + name, value


def memory_stats(device: Any = None) -> dict[str, int]:
    return OrderedDict(sorted(_flattened("", memory_stats_as_nested_dict(device))))


def _total(device: Any, figure: str, which: str) -> int:
    """Return one statistic. Asking does not start the use of a device."""
    if not devices.is_initialized() or devices.index_of(device) not in current().accounts:
        return 0
    return int(memory_stats_as_nested_dict(device)[figure]["all"][which])


def memory_allocated(device: Any = None) -> int:
    return _total(device, "allocated_bytes", "current")


def max_memory_allocated(device: Any = None) -> int:
    return _total(device, "allocated_bytes", "peak")


def memory_reserved(device: Any = None) -> int:
    return _total(device, "reserved_bytes", "current")


def max_memory_reserved(device: Any = None) -> int:
    return _total(device, "reserved_bytes", "peak")


def reset_peak_memory_stats(device: Any = None) -> None:
    _reset(_on(device), True)


def reset_accumulated_memory_stats(device: Any = None) -> None:
    _reset(_on(device), False)


memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_peak_memory_stats
reset_max_memory_cached = reset_peak_memory_stats


def _summary_row(title: str, cells: list[str]) -> str:
    return " | ".join([f" {title:<21}", *(f"{cell:>10}" for cell in cells)])


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    figures = memory_stats_as_nested_dict(device)
    lines = [
        f"PyTorch NPU memory summary, device ID {devices.index_of(device)}".center(_SUMMARY_WIDTH),
        f" NPU OOMs: {figures['num_ooms']}, npuMalloc retries: {figures['num_alloc_retries']}",
        _summary_row("Metric", list(_SUMMARY_COLUMNS.values())),
    ]
    for figure, title in _SUMMARY_ROWS.items():
        rows = {title: figures[figure].get("all", figures[figure])}
        if not abbreviated and "all" in figures[figure]:
            rows |= {f"      from {pool} pool": figures[figure][f"{pool}_pool"] for pool in ("large", "small")}
        lines.append("-" * _SUMMARY_WIDTH)
        for name, totals in rows.items():
            numbers = [totals[column] for column in _SUMMARY_COLUMNS]
            lines.append(_summary_row(name, [size(n) if figure.endswith("bytes") else str(n) for n in numbers]))
    return "".join(f"|{line:<{_SUMMARY_WIDTH}}|\n" for line in ["=" * _SUMMARY_WIDTH, *lines, "=" * _SUMMARY_WIDTH])


def _record_memory_history(enabled: Any = "all", *_: Any, max_entries: int = sys.maxsize, **options: Any) -> None:
    """Start or stop keeping the allocator's events for a snapshot. Their frames are always kept."""
    if enabled not in (None, False, True, "state", "all"):
        raise RuntimeError(with_trailer(f"enabled must be None, 'state' or 'all', not {enabled!r}", "ERR00001"))
    session = current()
    max_entries = options.get("trace_alloc_max_entries", max_entries)
    session.history_length = None if enabled in (None, False, "state") else max_entries
    for number in list(session.accounts):
        if options.get("clear_history"):
            _keep_history(_on(number), None)
        _keep_history(_on(number), session.history_length)


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    return [segment for segment in _snapshot()["segments"] if mempool_id in (None, segment["segment_pool_id"])]


def _snapshot(device: Any = None) -> dict[str, Any]:
    found = {number: _take_snapshot(_on(number)) for number in sorted(current().accounts)}
    segments = [segment for of_device, _ in found.values() for segment in of_device]
    traces: list[list[Any]] = [found[number][1] if number in found else [] for number in range(devices.device_count())]
    return {"segments": segments, "device_traces": traces, "source": "simulated"}


def _dump_snapshot(filename: Any = "dump_snapshot.pickle") -> None:
    with open(filename, "wb") as file:
        pickle.dump(_snapshot(), file)
