"""Writes a profile's folder ASCEND_PROFILER_OUTPUT, and the single files that a program can ask for."""

import gzip
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npudbg.formats.write_chrome import write_trace_view
from npudbg.formats.write_profile import device_tables, host_tables
from npudbg.formats.write_profile.database import write_database
from npudbg.formats.write_profile.profile import Profile, Request
from npudbg.trace.windows import Window

_KNOWN_CATEGORIES = 8
"""PyTorch's memory timeline has this many columns before that of the tensors whose purpose is unknown."""


@contextmanager
def opened(request: Request) -> Iterator[Profile]:
    with Window(Path(request.trace), request.thread_id, request.start_ns, request.end_ns) as trace:
        yield Profile(trace, request)


def write_timeline(profile: Profile, path: Path) -> None:
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
        write_trace_view(profile.trace, file)


def write_memory_timeline(profile: Profile, path: Path, device: int) -> None:
    states = [state for state in host_tables.memory_states(profile) if state.event.device == device]
    times = [state.event.time_ns // 1000 for state in states]
    sizes = [[*[0] * _KNOWN_CATEGORIES, state.totals[0]] for state in states]
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
        json.dump([times, sizes], file)


def write_output(profile: Profile, folder: Path) -> None:
    request = profile.request
    folder.mkdir(exist_ok=True)
    suffix = "" if request.rank is None else f"_{request.rank}"
    write_database(profile, folder / f"ascend_pytorch_profiler{suffix}.db")
    if not request.as_text:
        return
    write_timeline(profile, folder / "trace_view.json")
    host_tables.write_operator_details(profile, folder / "operator_details.csv")
    device_tables.write_step_times(profile, folder / "step_trace_time.csv")
    if request.has_device:
        device_tables.write_kernel_details(profile, folder / "kernel_details.csv")
        device_tables.write_task_time(profile, folder / "task_time.csv")
    if request.has_device and request.level:
        host_tables.write_api_statistic(profile, folder / "api_statistic.csv")
        device_tables.write_op_statistic(profile, folder / "op_statistic.csv")
        device_tables.write_communication(profile, folder)
    if request.has_memory:
        host_tables.write_memory(profile, folder)
