"""Sorts files into runs, one per rank, and picks the files of each run that say everything once."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npudbg.formats.files import Source

_ONCE_IN_A_RUN = ("op_summary", "task_time", "chrome", "database", "snapshot", "communication", "step_trace_time")
_FAMILIES = {
    "0": "Ascend310",
    "1": "Ascend910A",
    "4": "Ascend310P",
    "5": "Ascend910B",
    "7": "Ascend310B",
    "15": "Ascend950",
}
_FRAMEWORKS_OWN = re.compile("trace_view|kernel_details|ascend_pytorch|ascend_mindspore")


@dataclass(eq=False)
class Run:
    sources: list[Source] = field(default_factory=list)
    rank: int | None = None
    own_device: int | None = None
    """The first device that its files name."""
    chip: str | None = None
    devices: dict[int, int] = field(default_factory=dict)
    """From the numbers in its files to the trace's."""
    left_out: list[Source] = field(default_factory=list)

    def main_device(self) -> int:
        """Return the device that is meant where a file of this run names none."""
        if self.own_device is not None:
            return self.own_device
        return next(iter(self.devices), self.rank or 0)

    def of_kind(self, kind: str) -> list[Source]:
        return [source for source in self.sources if source.kind == kind]


def _root(source: Source) -> Path | None:
    """The profiler's folder that the file is in, if any."""
    parents = list(source.path.absolute().parents)[:6]
    for parent in parents:
        if parent.name == "ASCEND_PROFILER_OUTPUT":
            return parent.parent
        if parent.name.endswith(("_ascend_pt", "_ascend_ms")) and (parent / "ASCEND_PROFILER_OUTPUT").is_dir():
            return parent
    for parent in parents[:3]:
        if (parent / "ASCEND_PROFILER_OUTPUT").is_dir() and (
            parent == parents[0] or any(p.name.startswith("PROF_") for p in parents[:3])
        ):
            return parent
    for parent in parents[:3]:
        is_old_device = parent.name.startswith("device_") and any(
            (parent / n).is_dir() for n in ("summary", "timeline")
        )
        if is_old_device or parent.name.startswith("PROF_") or (parent / "mindstudio_profiler_output").is_dir():
            return parent
    return None


def _family(source: Source) -> str:
    """Files of one family are parts, or repeated exports, of one thing."""
    return re.sub(r"_slice_\d+|_\d{14}(?=\.)|\.gz$", "", source.path.name)


def _is_same_run(sources: list[Source]) -> bool:
    for kind in _ONCE_IN_A_RUN:
        mine = [source for source in sources if source.kind == kind]
        families = {(source.path.parent, _family(source)) for source in mine}
        layouts = {bool(_FRAMEWORKS_OWN.search(name)) for _, name in families}
        if len(families) > max(len(layouts), 1):
            return False
    return True


def _loose_runs(sources: list[Source]) -> list[list[Source]]:
    """Files outside a profiler's folder are one run, unless two of them play the same part."""
    if _is_same_run(sources):
        return [sources]
    groups: dict[object, list[Source]] = defaultdict(list)
    names = {source.path.absolute().parent.name for source in sources}
    for source in sources:
        numbers = re.findall(r"\d+", source.path.name)
        groups[source.path.absolute().parent.name if len(names) > 1 else tuple(numbers[:1])].append(source)
    if len(groups) == 1:
        return [[source] for source in sources]
    return [run for group in groups.values() for run in _loose_runs(group)]


def _newest(sources: list[Source]) -> list[Source]:
    """Of repeated exports the last, but all the slices of one."""
    latest = {re.sub(r"_\d{14}(?=\.)|\.gz$", "", s.path.name): s for s in sorted(sources, key=lambda s: s.path.name)}
    return list(latest.values())


def _keep_best(run: Run) -> None:
    """A PROF folder inside a framework's is the same run, and a database says all that the text files do."""
    kept = []
    for kind in dict.fromkeys(source.kind for source in run.sources):
        mine = run.of_kind(kind)
        if kind not in ("log", "dump", "run_info", "unreadable"):
            for preferred in (_FRAMEWORKS_OWN, re.compile("^(msprof|op_summary|communication.json|[a-z_]+.csv)")):
                mine = [source for source in mine if preferred.search(source.path.name)] or mine
            mine = _newest(mine)
        kept += mine
    kinds = {source.kind: bool(_FRAMEWORKS_OWN.search(source.path.name)) for source in kept}
    dropped = []
    if "database" in kinds and kinds["database"] >= kinds.get("chrome", False):
        dropped = ["chrome", "op_summary", "task_time", *["operator_memory", "memory_record"] * kinds["database"]]
    elif "chrome" in kinds:
        dropped = ["database", "task_time"]
    dropped += ["operator_memory"] * ("snapshot" in kinds)
    kept = [source for source in kept if source.kind not in dropped]
    run.sources, run.left_out = kept, [source for source in run.sources if source not in kept]


def small_number(value: Any) -> int | None:
    return int(value) if re.fullmatch(r"[0-9]{1,6}", str(value)) else None


def read_info(run: Run, source: Source) -> dict[str, Any]:
    """Returns the facts for the trace's meta."""
    try:
        info = json.loads(b"".join(source.text_pieces()).decode("utf-8", "replace"))
        device = (info.get("DeviceInfo") or [{}])[0]
        facts = {key: device.get(key) for key in ("ai_core_num", "aiv_num", "aic_frequency")}
        facts |= {key: info.get(key) for key in ("cann_version", "torch_npu_version", "platform_version")}
        facts["profiler_level"] = info.get("config", {}).get("experimental_config", {}).get("_profiler_level")
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        return {}
    if run.rank is None:
        run.rank = small_number(info.get("rank_id"))
    if run.own_device is None:
        run.own_device = small_number(device.get("id"))
    run.chip = run.chip or _FAMILIES.get(str(facts["platform_version"]))
    return {key: value for key, value in (facts | {"rank": run.rank}).items() if value is not None}


def runs_of(sources: list[Source]) -> list[Run]:
    roots: dict[Path | None, list[Source]] = defaultdict(list)
    for source in sources:
        roots[_root(source)].append(source)
    runs = [Run(group) for root, mine in roots.items() for group in ([mine] if root else _loose_runs(mine))]
    for run in runs:
        _keep_best(run)
        paths = ["/".join(source.path.absolute().parts[-4:]) for source in run.sources]
        if len(runs) > 1 and (named := re.findall(r"rank[-_]?(\d{1,6})", paths[0], re.IGNORECASE)):
            run.rank = None if run.of_kind("run_info") else int(named[-1])
    return runs
