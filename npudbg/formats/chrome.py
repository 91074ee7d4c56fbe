"""Reads timelines in Chrome's trace event format: msprof_*.json, trace_view.json and Kineto traces."""

import json
import re
from typing import Any

import numpy as np

from npudbg._core.events import ScanError, Scanner
from npudbg.formats.builder import Builder
from npudbg.formats.descriptions import COLUMNS, SIMULATED_PROCESS
from npudbg.formats.files import Source
from npudbg.formats.peers import PIECE_KEYS
from npudbg.formats.runs import Run, small_number
from npudbg.formats.staging import Staging, Track, parsed

_DESCRIBING_KEYS = frozenset(json.dumps(name).encode() for name in (*COLUMNS, *PIECE_KEYS))
_HEADER_KEYS = (b'"deviceProperties"', b'"distributedInfo"', b'"otherData"')
_PROCESS_NAMES_BY_ROLE = {
    "device": "Ascend Hardware|Task Scheduler",
    "runtime": "CANN|AscendCL|Runtime|GE|ACL",
    "framework": "Python|MindSpore",
    "communication": "HCCL|Communication",
    "restated": "Overlap Analysis|Step Trace.*|Ascend Hardware .*",
}


def _member(value: Any, *path: str | int) -> Any:
    """Follow keys and indices into a JSON value. Return None where one of them leads nowhere."""
    for step in path:
        try:
            value = value[step]
        except (LookupError, TypeError):
            return None
    return value


def _role_of(process: str) -> str:
    return next((role for role, names in _PROCESS_NAMES_BY_ROLE.items() if re.fullmatch(names, process)), "")


class ChromeReader:
    """Stages the events of one run, which may be spread over several files."""

    def __init__(self, builder: Builder, staging: Staging, run: Run) -> None:
        self._builder = builder
        self._staging = staging
        self._run = run
        self._track_ids: dict[tuple[str, str], int] = {}
        self._names: dict[tuple[str, ...], str] = {}
        """What metadata events said, by their name and their pid, and for a thread's name also their tid."""

    def _on_metadata(self, raw: bytes) -> None:
        event = parsed(raw)
        what = _member(event, "name")
        value = _member(event, "args", "name") or _member(event, "args", "labels")
        if value is None or not isinstance(what, str):
            return
        if value == SIMULATED_PROCESS:
            self._builder.facts["source"] = "simulated"
        if what == "thread_name":
            self._names[what, str(event.get("pid")), str(event.get("tid"))] = str(value)
        else:
            self._names[what, str(event.get("pid"))] = str(value)

    def _on_header(self, key: bytes, raw: bytes) -> None:
        if key not in _HEADER_KEYS:
            return
        value = parsed(raw)
        chip = _member(value, 0, "name") or _member(value, "chip")
        if isinstance(chip, str):
            self._run.chip = chip
        if (rank := small_number(_member(value, "rank"))) is not None:
            self._run.rank = rank
        if _member(value, "source") == "simulated":
            self._builder.facts["source"] = "simulated"

    def read(self, source: Source) -> None:
        staging = self._staging

        def track_of(raw_pid: bytes, raw_tid: bytes) -> int:
            key = str(parsed(raw_pid)), str(parsed(raw_tid))
            if key not in self._track_ids:
                self._track_ids[key] = staging.add_track(Track(self._run, source, *key))
            return self._track_ids[key]

        scanner = Scanner(staging.ids, staging.texts, _DESCRIBING_KEYS, track_of, self._on_metadata, self._on_header)
        try:
            for piece in source.text_pieces():
                staging.write(np.frombuffer(scanner.feed(piece.encode()), np.int64))
        except ScanError as error:
            raise source.refuse(str(error)) from None
        if scanner.events <= scanner.damaged:
            raise source.refuse("holds no whole trace event")
        note = self._builder.note
        note(source, "read", "events", scanner.events)
        note(source, "skipped", "events with no usable time", scanner.damaged)
        note(source, "left out", "instants and other events of a kind that npudbg does not show", scanner.unused)
        if not scanner.is_complete:
            note(source, "repaired", f"the file is truncated; all {scanner.events:,} whole events are kept")
        self._name_tracks()

    def _name_tracks(self) -> None:
        """Give the tracks their names and roles. This comes last, since names may follow the events that they name."""
        for (pid, tid), track_id in self._track_ids.items():
            track = self._staging.tracks[track_id]
            track.process = self._names.get(("process_name", pid), pid)
            track.name = self._names.get(("thread_name", pid, tid))
            track.role = _role_of(track.process)
            label = re.fullmatch(r"[NG]PU (\d{1,6})", self._names.get(("process_labels", pid), ""))
            track.device = int(label[1]) if label else None
            if track.role == "device" and self._run.own_device is None:
                self._run.own_device = track.device
