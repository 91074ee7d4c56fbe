"""Sorts files into runs, and picks those files of each run that say everything once.

A run is what one process profiled: one rank of a job, or one of several profiles that were given together. Profilers
write the same tasks in several forms, so reading all files of a run would count them more than once.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path

from npudbg.formats.files import Source
from npudbg.formats.headers import REQUIRED_COLUMNS
from npudbg.formats.tables import Table

_ONCE_IN_A_RUN = ("op_summary", "task_time", "chrome", "database", "snapshot", "communication", "step_trace_time")
FAULT_KINDS = ("log", "dump", "flight_recorder")
CLUSTER_KINDS = ("cluster_step_trace_time", "cluster_communication", "cluster_communication_matrix")
_KINDS_WITH_TIMES = ("op_summary", "task_time", "chrome", "database", "communication", "step_trace_time")
_MANY_IN_A_RUN = (*FAULT_KINDS, "run_info", "op_basic_info", "op_blocks", "memscope", "memscope_table")
_FRAMEWORKS_NAME = re.compile("trace_view|kernel_details|ascend_pytorch|ascend_mindspore")
_MSPROFS_NAME = re.compile("^(msprof|op_summary|communication.json|[a-z_]+.csv)")
_EXPORT_TIME = re.compile(r"_(\d{14})(?=\.)")
_SLICE = re.compile(r"_slice_(\d{1,9})")


@dataclass(eq=False)
class Run:
    sources: list[Source] = field(default_factory=list)
    rank: int | None = None
    process_id: int = 1
    own_device: int | None = None
    """The first device that the run's files name."""
    chip: str | None = None
    devices: dict[int, int] = field(default_factory=dict)
    """The trace's number for each device number in the run's files."""
    steps: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The first start and the last end of the tasks of each step, where only a table tells the steps."""

    groups: dict[str, list[int]] = field(default_factory=dict)
    """The global ranks of each group, by the hash of its name."""

    @cached_property
    def has_all_ranks(self) -> bool:
        """Whether the files are those of a cluster's analysis. Their device numbers are then global ranks."""
        return any(source.kind in CLUSTER_KINDS for source in self.sources)

    @property
    def has_times(self) -> bool:
        """Whether the files tell how one rank spent its time."""
        return any(source.kind in _KINDS_WITH_TIMES for source in self.sources)

    @property
    def name(self) -> str:
        """The name of the profiler's folder, or else of the run's first file."""
        first = self.sources[0]
        return (_profiler_folder(first) or first.path).name

    def add_to_step(self, step: str, start_ns: int, end_ns: int) -> None:
        first_ns, last_ns = self.steps.get(step, (start_ns, end_ns))
        self.steps[step] = min(first_ns, start_ns), max(last_ns, end_ns)

    def main_device(self) -> int:
        """Return the device that is meant where a file of this run names none."""
        if self.own_device is not None:
            return self.own_device
        return next(iter(self.devices), self.rank or 0)

    def of_kind(self, kind: str) -> list[Source]:
        return [source for source in self.sources if source.kind == kind]


def small_number(value: object) -> int | None:
    """Return a rank or the number of a device, or None if the value cannot be one."""
    found = re.fullmatch(r"([0-9]{1,6})(\.0*)?", str(value))
    return int(found[1]) if found else None


def _grouped(sources: list[Source], key: Callable[[Source], Hashable]) -> list[list[Source]]:
    groups = defaultdict(list)
    for source in sources:
        groups[key(source)].append(source)
    return list(groups.values())


def _profiler_folder(source: Source) -> Path | None:
    """Return the folder that a profiler made for the file's run, if the file is in one."""
    parents = list(source.path.absolute().parents)[:6]
    for parent in parents:
        if parent.name == "ASCEND_PROFILER_OUTPUT":
            return parent.parent
        if parent.name.endswith(("_ascend_pt", "_ascend_ms")) and (parent / "ASCEND_PROFILER_OUTPUT").is_dir():
            return parent
    nearest = parents[:3]
    is_in_msprofs_folder = any(parent.name.startswith("PROF_") for parent in nearest)
    for parent in nearest if is_in_msprofs_folder else nearest[:1]:
        if (parent / "ASCEND_PROFILER_OUTPUT").is_dir():
            return parent
    for parent in nearest:
        if parent.name.startswith("PROF_") or (parent / "mindstudio_profiler_output").is_dir():
            return parent
        # Releases of 2023 wrote a folder for each device.
        if parent.name.startswith("device_") and ((parent / "summary").is_dir() or (parent / "timeline").is_dir()):
            return parent
    return None


def _undated_name(source: Source) -> str:
    return _EXPORT_TIME.sub("", source.unpacked_name)


def _family(source: Source) -> tuple[Path, str]:
    """Return what the slices and the repeated exports of one file have in common."""
    return source.path.parent, _SLICE.sub("", _undated_name(source))


def _is_frameworks(source: Source) -> bool:
    return bool(_FRAMEWORKS_NAME.search(source.path.name))


def _fingerprint(source: Source) -> object:
    """Return what is equal for two exports of one run, and differs between runs. If possible, that is a first time."""
    if source.kind in ("op_summary", "task_time"):
        start_column = REQUIRED_COLUMNS[source.kind][0]
        return min(Table(source).sampled(start_column), default=None)
    head = source.head()
    first_time = re.search(rb'"ts"\s*:\s*"?([1-9]\d*)', head) if source.kind == "chrome" else None
    return first_time[1] if first_time else head


def _first_slices(sources: list[Source], kind: str) -> list[Source]:
    """Return the files of one kind, without those that only continue another."""

    def slice_number(source: Source) -> int:
        found = _SLICE.search(source.path.name)
        return int(found[1]) if found else 0

    found = []
    for family in _grouped([source for source in sources if source.kind == kind], _family):
        first = min(map(slice_number, family))
        found += [source for source in family if slice_number(source) == first]
    return found


def _rivals(sources: list[Source]) -> list[Source]:
    """Return files that play the same part and so cannot all be of one run, or nothing if there are no such files."""
    for kind in _ONCE_IN_A_RUN:
        files = _first_slices(sources, kind)
        if len(files) < 2:
            continue
        # The framework and msprof each write one file of a kind. Only for task tables can the two be compared.
        for by_one_writer in [files] if kind == "op_summary" else _grouped(files, _is_frameworks):
            if len(_grouped(by_one_writer, _fingerprint)) > 1:
                return by_one_writer
        for by_one_writer in _grouped(files, _is_frameworks):
            if len(_grouped(by_one_writer, _family)) > 1:
                return by_one_writer
    return []


def _export_time(source: Source) -> datetime | None:
    found = _EXPORT_TIME.search(source.path.name)
    try:
        return datetime.strptime(found[1], "%Y%m%d%H%M%S") if found else None
    except ValueError:
        return None


def _loose_runs(sources: list[Source]) -> list[list[Source]]:
    """Divide files that are in no profiler's folder. They are one run, unless some of them play the same part."""
    rivals = _rivals(sources)
    if not rivals:
        return [sources]
    is_one_family = len(_grouped(rivals, _family)) == 1
    rival_times = [time for time in map(_export_time, rivals) if time and is_one_family]

    def nearest_export(source: Source) -> datetime | None:
        """The files of one export are written within seconds of each other."""
        own = _export_time(source)
        return min(rival_times, key=lambda time: abs(time - own), default=None) if own else None

    ways_to_divide: list[Callable[[Source], Hashable]] = [
        lambda source: source.path.absolute().parent.name,
        lambda source: source.path.absolute().parent,
        nearest_export,
        lambda source: tuple(re.findall(r"\d+", source.path.name)[:1]),
    ]
    for key in ways_to_divide:
        groups = _grouped(sources, key)
        if len(groups) > 1:
            return [run for group in groups for run in _loose_runs(group)]
    return [[source] for source in sources]


def _best_of_kind(sources: list[Source]) -> list[Source]:
    """Prefer the framework's files to msprof's, the newest export to older ones, and an original to its copies."""
    for usual_name in (_FRAMEWORKS_NAME, _MSPROFS_NAME):
        sources = [source for source in sources if usual_name.search(source.path.name)] or sources
    by_name = sorted(sources, key=lambda source: source.path.name)
    newest = [exports[-1] for exports in _grouped(by_name, _undated_name)]
    if len(newest) == 1:
        return newest
    copies = _grouped(newest, lambda source: (source.path.stat().st_size, source.head()))
    return [min(group, key=lambda source: len(source.path.name)) for group in copies]


def _redundant_kinds(sources: list[Source]) -> set[str]:
    """Return the kinds whose content the run's database, timeline or snapshot holds too."""
    is_frameworks = {source.kind: _is_frameworks(source) for source in sources}
    redundant = {"operator_memory"} if "snapshot" in is_frameworks else set()
    if is_frameworks.get("database"):
        redundant |= {"chrome", "op_summary", "task_time", "operator_memory", "memory_record"}
    elif "database" in is_frameworks and not is_frameworks.get("chrome"):
        redundant |= {"chrome", "op_summary", "task_time"}
    elif "chrome" in is_frameworks:
        redundant |= {"database", "task_time"}
    return redundant


def _keep_best(sources: list[Source]) -> list[Source]:
    """Return the files of one run that should be read, and mark the others with the reason why they are not."""
    kept = []
    for group in _grouped(sources, lambda source: source.kind):
        kept += group if group[0].kind in _MANY_IN_A_RUN else _best_of_kind(group)
    redundant = _redundant_kinds(kept)
    kept = [source for source in kept if source.kind not in redundant]
    newest = {(source.path.parent, _undated_name(source)): source for source in kept}
    for source in set(sources) - set(kept):
        newer = newest.get((source.path.parent, _undated_name(source)))
        if newer and source.kind in _ONCE_IN_A_RUN and _fingerprint(source) != _fingerprint(newer):
            source.kind = "unreadable"
            source.reason = f"it differs from {newer.path.name}, which is read in its place; to read it, give it alone"
        else:
            # Only a profiler's own folder proves that files of different kinds are of one run.
            source.kind = "repeated" if source.kind in redundant and _profiler_folder(source) else "other"
            source.reason = "other files of the same run were read instead"
    return kept


def runs_of(sources: list[Source]) -> list[Run]:
    """Sort the sources into runs. Among several runs with no file that tells their rank, their paths may tell it."""
    runs = []
    of_the_cluster = [source for source in sources if source.kind in CLUSTER_KINDS]
    for group in _grouped([source for source in sources if source.kind not in CLUSTER_KINDS], _profiler_folder):
        parts = [group] if _profiler_folder(group[0]) else _loose_runs(group)
        runs += [Run(_keep_best(part)) for part in parts]
    for run in runs:
        path_end = "/".join(run.sources[0].path.absolute().parts[-4:])
        ranks = re.findall(r"rank[-_]?(\d{1,6})", path_end, re.IGNORECASE)
        if ranks and len(runs) > 1 and not run.of_kind("run_info"):
            run.rank = int(ranks[-1])
    if of_the_cluster and not any(run.has_times for run in runs):
        return [*runs, Run(_keep_best(of_the_cluster))]
    for source in of_the_cluster:
        source.kind = "other"
        source.reason = "the ranks' own profiles were read instead; to read the cluster's analysis, give it alone"
    return runs
