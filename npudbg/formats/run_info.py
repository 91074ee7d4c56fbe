"""Reads profiler_info.json, profiler_metadata.json and info.json, which tell a run's rank, groups and chip."""

import json
from typing import Any

from npudbg.formats.files import Source
from npudbg.formats.peers import read_groups
from npudbg.formats.runs import Run, small_number

_CHIP_FAMILIES_BY_PLATFORM = {
    0: "Ascend310",
    1: "Ascend910A",
    4: "Ascend310P",
    5: "Ascend910B",
    7: "Ascend310B",
    15: "Ascend950",
}


def read_info(run: Run, source: Source) -> dict[str, Any]:
    """Complete the run, and return facts for the trace's meta. A damaged file is marked, since all else is usable."""
    try:
        info = json.loads(source.text())
        read_groups(run, info)
        device = (info.get("DeviceInfo") or [{}])[0]
        facts = {key: device.get(key) for key in ("ai_core_num", "aiv_num", "aic_frequency")}
        facts |= {key: info.get(key) for key in ("cann_version", "torch_npu_version", "platform_version")}
        facts["source"] = "simulated" if info.get("source") == "simulated" else None
        facts["profiler_level"] = info.get("config", {}).get("experimental_config", {}).get("_profiler_level")
    except (ValueError, AttributeError, LookupError, TypeError, OverflowError, RecursionError) as error:
        source.kind = "unreadable"
        source.reason = f"the file is damaged ({error}), so the run's rank and chip may be missing"
        return {}
    if run.rank is None:
        run.rank = small_number(info.get("rank_id"))
    if run.own_device is None:
        run.own_device = small_number(device.get("id"))
    if run.chip is None and (platform := small_number(facts["platform_version"])) is not None:
        run.chip = _CHIP_FAMILIES_BY_PLATFORM.get(platform)
    facts["rank"] = run.rank
    return {key: value for key, value in facts.items() if value is not None}
