"""msprof_*.json, trace_view.json and Kineto traces: all are Chrome trace events."""

import json
import re
from typing import Any

import numpy as np

from npudbg._core.events import ScanError, Scanner
from npudbg.formats.builder import Builder
from npudbg.formats.descriptions import COLUMNS
from npudbg.formats.files import Source
from npudbg.formats.runs import Run, small_number
from npudbg.formats.staging import Staging, Track, parsed

_ABOUT = frozenset(json.dumps(name).encode() for name in COLUMNS)
_ROLES = {
    "device": "Ascend Hardware|Task Scheduler",
    "runtime": "CANN|AscendCL|Runtime|GE|ACL",
    "framework": "Python|MindSpore",
    "communication": "HCCL|Communication",
    "restated": "Overlap Analysis|Step Trace.*|Ascend Hardware .*",
}


def _member(value: Any, *path: str | int) -> Any:
    for step in path:
        try:
            value = value[step]
        except (LookupError, TypeError):
            return None
    return value


class ChromeReader:
    """The slices of one run, which may be in several files. Names may follow the events that they name."""

    def __init__(self, builder: Builder, staging: Staging, run: Run) -> None:
        self.builder, self.staging, self.run = builder, staging, run
        self._tracks: dict[tuple[str, str], int] = {}
        self._names: dict[tuple[str, ...], str] = {}

    def _on_metadata(self, raw: bytes) -> None:
        event = parsed(raw)
        what, value = _member(event, "name"), _member(event, "args", "name") or _member(event, "args", "labels")
        if value is not None and isinstance(what, str):
            thread = (str(event.get("tid")),) * (what == "thread_name")
            self._names[what, str(event.get("pid")), *thread] = str(value)

    def _on_header(self, key: bytes, raw: bytes) -> None:
        value = parsed(raw) if key in (b'"deviceProperties"', b'"distributedInfo"', b'"otherData"') else None
        chip = _member(value, 0, "name") or _member(value, "chip")
        self.run.chip = chip if isinstance(chip, str) else self.run.chip
        if (rank := small_number(_member(value, "rank"))) is not None:
            self.run.rank = rank
        if _member(value, "source") == "simulated":
            self.builder.facts["source"] = "simulated"

    def read(self, source: Source) -> None:
        def track_of(*raw: bytes) -> int:
            pid, tid = (str(parsed(part)) for part in raw)
            if (pid, tid) not in self._tracks:
                self._tracks[pid, tid] = self.staging.add_track(Track(self.run, source, pid, tid))
            return self._tracks[pid, tid]

        staging, note = self.staging, self.builder.note
        scanner = Scanner(staging.ids, staging.texts, _ABOUT, track_of, self._on_metadata, self._on_header)
        try:
            for piece in source.text_pieces():
                staging.write(np.frombuffer(scanner.feed(piece), np.int64))
        except ScanError as error:
            raise source.refuse(str(error)) from None
        if scanner.events <= scanner.damaged:
            raise source.refuse("holds no whole trace event")
        note(source, "read", "events", scanner.events)
        note(source, "skipped", "events with no usable time", scanner.damaged)
        note(source, "left out", "instants and other events of a kind that npudbg does not show", scanner.unused)
        if not scanner.is_complete:
            note(source, "repaired", f"the file is truncated; all {scanner.events:,} whole events are kept")

    def finish(self) -> None:
        for (pid, tid), track_id in self._tracks.items():
            track = self.staging.tracks[track_id]
            track.process, track.name = (
                self._names.get(("process_name", pid), pid),
                self._names.get(("thread_name", pid, tid)),
            )
            track.role = next((role for role, names in _ROLES.items() if re.fullmatch(names, track.process)), "")
            label = re.fullmatch(r"[NG]PU (\d{1,6})", self._names.get(("process_labels", pid), ""))
            track.device = int(label[1]) if label else None
            if track.role == "device" and self.run.own_device is None:
                self.run.own_device = track.device
