"""Writes ascend_pytorch_profiler.db."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from npudbg.formats.descriptions import TENSOR_COLUMNS
from npudbg.formats.write_profile.profile import STEP_PREFIX, Profile, Row

_COUNTER_NAMES = {"aicore_time": "aic_total_time", "aiv_time": "aiv_total_time"}


class _Tables:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._strings: dict[str, int] = {}
        self.rows: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def _text(self, text: object) -> int:
        return self._strings.setdefault("N/A" if text is None else str(text), len(self._strings))

    def _add_kernel(self, row: Row) -> None:
        cells = row.cells
        texts = {"name": "Op Name", "opType": "OP Type", "taskType": "Task Type"}
        texts |= {title[0].lower() + title[1:].replace(" ", ""): title for title in TENSOR_COLUMNS}
        kernel = {column: self._text(cells.get(title)) for column, title in texts.items()}
        self.rows["COMPUTE_TASK_INFO"].append({"globalTaskId": row.task.id, "blockNum": cells["Block Num"], **kernel})
        if self._profile.request.level and self._profile.request.has_counters:
            for metric, value in self._profile.trace.task_counters(row.task).items():
                name = metric.removesuffix("(us)")
                counter = {"name": self._text(_COUNTER_NAMES.get(name, name)), "value": float(value)}
                if name != metric:
                    counter["value"] *= 1000
                self.rows["TASK_PMU_INFO"].append({"globalTaskId": row.task.id, **counter})

    def _add_task(self, row: Row) -> None:
        cells = row.cells
        times = {"startNs": row.start_ns, "endNs": row.start_ns + row.duration_ns}
        shared = times | {"connectionId": row.task.call_id, "deviceId": cells["Device_id"]}
        if one := self._profile.collective_of(row):
            texts = {"opName": cells["Op Name"], "opType": one.op_type, "groupName": one.group}
            self.rows["COMMUNICATION_OP"].append(
                shared | {key: self._text(text) for key, text in texts.items()} | {"opId": row.task.id}
            )
            return
        ids = {"streamId": cells["Stream ID"], "taskId": cells["Task ID"], "globalTaskId": row.task.id}
        self.rows["TASK"].append(shared | ids | {"taskType": self._text(cells["Task Type"])})
        if row.kind == "kernel":
            self._add_kernel(row)

    def _add_host(self) -> None:
        profile = self._profile
        for call in profile.calls:
            times = {"startNs": call.start_ns, "endNs": call.end_ns, "globalTid": call.thread_id}
            name = self._text(profile.trace.name(call.name_id))
            self.rows["CANN_API"].append(times | {"name": name, "connectionId": call.id})
        for span in profile.spans:
            texts = {"startNs": str(span.start_ns), "endNs": str(span.end_ns)}
            self.rows["PYTORCH_API"].append({**texts, "globalTid": span.thread_id, "name": self._text(span.name)})
        for span in profile.steps:
            number = span.name.removeprefix(STEP_PREFIX)
            self.rows["STEP_TIME"].append({"id": number, "startNs": span.start_ns, "endNs": span.end_ns})

    def fill(self) -> None:
        profile = self._profile
        about = {"SCHEMA_VERSION": "1.2.0", "SOURCE": "simulated"}
        self.rows["META_DATA"] = [{"name": name, "value": value} for name, value in about.items()]
        rank = -1 if profile.request.rank is None else profile.request.rank
        for device in sorted({row.cells["Device_id"] for row in profile.rows}):
            self.rows["NPU_INFO"].append({"id": device, "name": profile.trace.meta.get("chip")})
            self.rows["RANK_DEVICE_MAP"].append({"rankId": rank, "deviceId": device})
        for row in profile.rows:
            self._add_task(row)
        self._add_host()
        self.rows["STRING_IDS"] = [{"id": number, "value": text} for text, number in self._strings.items()]


def write_database(profile: Profile, path: Path) -> None:
    import sqlite_utils  # Every PyTorch program imports this module, and few of them profile.

    tables = _Tables(profile)
    tables.fill()
    db = sqlite_utils.Database(path, recreate=True, execute_plugins=False)
    db.execute("PRAGMA synchronous = OFF")
    for name, rows in tables.rows.items():
        db.table(name).insert_all(rows, batch_size=1000)
    db.close()
