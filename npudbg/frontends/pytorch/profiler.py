"""`torch_npu.profiler`. Every run is recorded anyway, so a profile is a stretch of the trace in a card's files."""

import json
import os
import socket
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import msgspec
import torch

from npudbg.diagnosis.trailers import with_trailer
from npudbg.formats.write_profile.folder import opened, write_memory_timeline, write_output, write_timeline
from npudbg.formats.write_profile.host_tables import write_stacks
from npudbg.formats.write_profile.profile import STEP_PREFIX, Request
from npudbg.frontends.pytorch import Unsupported, devices, ranges
from npudbg.frontends.pytorch.profiler_settings import (
    AiCMetrics,
    ExportType,
    ProfilerAction,
    ProfilerActivity,
    ProfilerLevel,
    _ExperimentalConfig,
    schedule,
    supported_activities,
    supported_ai_core_metrics,
    supported_export_type,
    supported_profiler_level,
)
from npudbg.frontends.pytorch.session import current
from npudbg.runtime.host.entries import Entry
from npudbg.runtime.host.published import publish

__all__ = [
    "AiCMetrics",
    "ExportType",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "analyse",
    "profile",
    "schedule",
    "supported_activities",
    "supported_ai_core_metrics",
    "supported_export_type",
    "supported_profiler_level",
    "tensorboard_trace_handler",
]

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)
_REQUEST = Path("FRAMEWORK", "simulated.json")
"""Stands in for a card's raw data: it names the trace and the stretch of it."""
_STACK_METRICS = {"self_cpu_time_total": False, "self_npu_time_total": True}
_now = Entry("torch_npu.profiler.step", lambda me: (me.id, me.clock_ns), "local")
_publish = Entry("torch_npu.profiler.stop", publish, "local")


def analyse(profiler_path: str | os.PathLike[str], max_process_number: int = 1, export_type: Any = None) -> None:
    """Write ASCEND_PROFILER_OUTPUT in a profile's folder, or in each that lies in this one."""
    root = Path(profiler_path)
    found = [folder for folder in (root, *sorted(root.glob("*_ascend_pt"))) if (folder / _REQUEST).is_file()]
    if not found:
        warnings.warn(f"{root} holds no profile that npudbg simulated, so there is nothing to analyse.", stacklevel=2)
    for folder in found:
        request = msgspec.json.decode((folder / _REQUEST).read_bytes(), type=Request)
        if export_type:
            request.as_text = ExportType.Text in export_type
        with opened(request) as recorded:
            write_output(recorded, folder / "ASCEND_PROFILER_OUTPUT")


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[["profile"], None]:
    def handle(profiler: profile) -> None:
        folder = profiler._write_raw(dir_name, worker_name)
        if analyse_flag:
            analyse(folder)

    return handle


def _rank() -> int | None:
    if torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    return int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None


class profile:
    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        self.activities = set(activities or ProfilerActivity)
        self.schedule = schedule
        self.on_trace_ready = on_trace_ready
        self.experimental_config = experimental_config or _ExperimentalConfig()
        self.step_num = 0
        self.current_action = self._action()
        self.metadata: dict[str, Any] = {}
        self._switches = {
            "record_shapes": record_shapes,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
            "with_flops": with_flops,
            "with_modules": with_modules,
        }
        self._is_running = False
        self._began_at: tuple[int, int] | None = None
        """The thread and the time, while a cycle is being recorded."""
        self._step_range: int | None = None
        self._request: Request | None = None
        """The latest cycle that is over."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _action(self) -> ProfilerAction:
        return self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD

    def start(self) -> None:
        if not self._is_running:
            self._is_running = True
            self._begin_step()

    def step(self) -> None:
        if not self._is_running:
            warnings.warn("The profiler is not running, so step() does nothing.", stacklevel=2)
            return
        ends_cycle = self.current_action is ProfilerAction.RECORD_AND_SAVE
        self.step_num += 1
        self.current_action = self._action()
        self._end_step(ends_cycle or self.current_action not in _RECORDING)
        self._begin_step()

    def stop(self) -> None:
        if self._is_running:
            self._is_running = False
            self._end_step(ends_cycle=True)

    def _begin_step(self) -> None:
        if self.current_action in _RECORDING:
            self._began_at = self._began_at or _now()
            if self.schedule:
                self._step_range = ranges.start_range(current(), "range", f"{STEP_PREFIX}{self.step_num}")

    def _end_step(self, ends_cycle: bool) -> None:
        if self._step_range is not None:
            ranges.stop_range(current(), self._step_range)
            self._step_range = None
        if ends_cycle and self._began_at:
            began_at, self._began_at = self._began_at, None
            self._request = self._end_cycle(*began_at)
            if self.on_trace_ready:
                self.on_trace_ready(self)

    def _end_cycle(self, thread_id: int, start_ns: int) -> Request:
        for number in list(current().accounts):
            torch.npu.synchronize(number)
        _, end_ns = _now()
        config = self.experimental_config
        activities = {activity.name for activity in self.activities}
        return Request(
            _publish(),
            thread_id,
            start_ns,
            end_ns,
            _rank(),
            level={ProfilerLevel.Level1: 1, ProfilerLevel.Level2: 2}.get(config.profiler_level, 0),
            has_host="CPU" in activities,
            has_device=activities != {"CPU"},
            has_counters=config.aic_metrics != AiCMetrics.AiCoreNone,
            has_shapes=self._switches["record_shapes"],
            has_stacks=self._switches["with_stack"],
            has_memory=self._switches["profile_memory"],
            as_text=ExportType.Text in config.export_type,
        )

    def _info(self, rank: int | None) -> dict[str, Any]:
        common = {
            "activities": sorted(map(str, self.activities)),
            "schedule": asdict(self.schedule) if isinstance(self.schedule, schedule) else {},
            **self._switches,
        }
        experimental = {f"_{name}": value for name, value in asdict(self.experimental_config).items()}
        info = {"source": "simulated", "config": {"common_config": common, "experimental_config": experimental}}
        return info if rank is None else info | {"rank_id": rank}

    def _write_raw(self, dir_name: str | None, worker_name: str | None) -> Path:
        """Make the folder of the latest cycle, with all but its analysis."""
        request = self._latest()
        work_path = os.environ.get("ASCEND_WORK_PATH")
        parent = Path(dir_name or (Path(work_path, "profiling_data") if work_path else "."))
        stamp = datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        folder = parent / f"{worker_name or socket.gethostname()}_{os.getpid()}_{stamp}_ascend_pt"
        for name in ("FRAMEWORK", "logs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        suffix = "" if request.rank is None else f"_{request.rank}"
        (folder / _REQUEST).write_bytes(msgspec.json.encode(request))
        (folder / f"profiler_info{suffix}.json").write_text(json.dumps(self._info(request.rank), indent=4, default=str))
        (folder / "profiler_metadata.json").write_text(json.dumps(self.metadata))
        return folder

    def _latest(self) -> Request:
        if self._request is None:
            raise RuntimeError(with_trailer("The profiler has recorded no step yet. Stop it first.", "ERR04009"))
        return self._request

    def add_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self.metadata[key] = json.loads(value)

    def export_chrome_trace(self, output_path: str) -> None:
        with opened(self._latest()) as recorded:
            write_timeline(recorded, _ready(output_path))

    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        if metric not in _STACK_METRICS:
            raise ValueError(with_trailer(f"metric must be one of {', '.join(_STACK_METRICS)}", "ERR04003"))
        with opened(self._latest()) as recorded:
            write_stacks(recorded, _ready(output_path), _STACK_METRICS[metric])

    def export_memory_timeline(self, output_path: str, device: str | None = None) -> None:
        if str(output_path).endswith((".html", ".raw.json.gz")):
            raise Unsupported("this form of the memory timeline", "Ask for a .json file, or see `npudbg memory`.")
        with opened(self._latest()) as recorded:
            write_memory_timeline(recorded, _ready(output_path), devices.index_of(device))


def _ready(output_path: str) -> Path:
    path = Path(output_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
