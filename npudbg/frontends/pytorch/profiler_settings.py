"""The settings of `torch_npu.profiler`: what is recorded, and in which steps."""

import warnings
from dataclasses import dataclass
from enum import Enum
from typing import Any


class ProfilerActivity(Enum):
    CPU = 0
    NPU = 1


class ProfilerAction(Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


class ProfilerLevel:
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics:
    AiCoreNone = "ACL_AICORE_NONE"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"
    L2Cache = "ACL_AICORE_L2_CACHE"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"


class ExportType:
    Text = "text"
    Db = "db"


def _values(kind: type) -> list[str]:
    return [value for name, value in vars(kind).items() if not name.startswith("_")]


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def supported_profiler_level() -> set[str]:
    return set(_values(ProfilerLevel))


def supported_ai_core_metrics() -> set[str]:
    return set(_values(AiCMetrics))


def supported_export_type() -> set[str]:
    return set(_values(ExportType))


def _reset(settings: object, name: str, default: object) -> None:
    """As in torch_npu, a bad setting only brings a warning, since profiling must not end a job."""
    warnings.warn(f"Invalid parameter {name}={getattr(settings, name)!r}: it is reset to {default!r}.", stacklevel=4)
    setattr(settings, name, default)


@dataclass
class schedule:
    """After `skip_first` steps, cycles of steps that wait, warm up and record. With `repeat` 0 they never end."""

    wait: int
    active: int
    warmup: int = 0
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name == "active" else 0
            if not isinstance(value, int) or value < least:
                _reset(self, name, least)

    def __call__(self, step: int) -> ProfilerAction:
        if step < 0:
            raise ValueError("Invalid parameter step, which must not be less than 0.")
        if step < self.skip_first:
            return ProfilerAction.NONE
        length = self.wait + self.warmup + self.active
        cycle, place = divmod(step - self.skip_first + (self.wait if self.skip_first_wait else 0), length)
        if place < self.wait or 0 < self.repeat <= cycle:
            return ProfilerAction.NONE
        if place < self.wait + self.warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD_AND_SAVE if place == length - 1 else ProfilerAction.RECORD


@dataclass
class _ExperimentalConfig:
    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: Any = ExportType.Text
    host_sys: Any = None
    mstx_domain_include: Any = None
    mstx_domain_exclude: Any = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def __post_init__(self) -> None:
        if self.profiler_level not in _values(ProfilerLevel):
            _reset(self, "profiler_level", ProfilerLevel.Level0)
        if self.aic_metrics not in _values(AiCMetrics):
            _reset(self, "aic_metrics", AiCMetrics.AiCoreNone)
        if not isinstance(self.export_type, list):
            self.export_type = [self.export_type or ExportType.Text]
        if not self.export_type or any(kind not in _values(ExportType) for kind in self.export_type):
            _reset(self, "export_type", [ExportType.Text])
