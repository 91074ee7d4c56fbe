"""Collects the events of all timelines on disk, and hands them out in batches of rising time."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npudbg._core.staged import Field, Type, link
from npudbg.formats.files import Source, decoded
from npudbg.formats.runs import Run
from npudbg.kernels.tensors import Array

BATCH_ROWS = 100_000
_EVERY = 97
_ROW_BYTES = Field.FIELDS * 8
Counters = tuple[Sequence[str], Sequence[float | None]]


@dataclass(eq=False)
class Track:
    """A row of a timeline. `role` is device, runtime, framework, communication, restated, or empty if unknown."""

    run: Run
    source: Source
    process: str
    thread: str
    role: str = ""
    device: int | None = None
    name: str | None = None


def parsed(raw: bytes) -> Any:
    try:
        return json.loads(decoded(raw), strict=False)
    except (ValueError, RecursionError):
        return None


class Staging:
    def __init__(self, folder: Path) -> None:
        self.ids: dict[Any, int] = {}
        self.texts: list[Any] = [None]
        """Raw JSON from the scanner, or else a value."""
        self.tracks: list[Track] = []
        self.counters: list[Counters | None] = [None]
        """A task's EXTRA is a text's id, or minus its place here."""
        self.count = 0
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this object
        self._rows: list[int] = []
        self._salts: list[int] = []
        self._times: list[Array] = []

    def intern(self, value: Any) -> int:
        if value is not None and value not in self.ids:
            self.ids[value] = len(self.texts)
            self.texts.append(value)
        return self.ids.get(value, 0)

    def text(self, text_id: int) -> str:
        value = self.texts[text_id]
        if isinstance(value, bytes):
            value = parsed(value) if b"\\" in value else decoded(value).strip('"')
        return "" if value is None else str(value)

    def about(self, text_id: int) -> dict[str, Any]:
        value = self.texts[text_id]
        return dict((parsed(b"{%s}" % value) if isinstance(value, bytes) else value) or {})

    def add_track(self, track: Track) -> int:
        self.tracks.append(track)
        self._salts.append(link(id(track.run) & 0xFFFFFFFF, 0))
        return len(self.tracks) - 1

    def add(
        self, kind: Type, track: int, time_ns: int, duration_ns: int = 0, name: str | None = None,
        category: str | None = None, *, hardware_id: int | None = None, stream: int | None = None,
        device: int | None = None, key: int = -1, about: dict[str, Any] | None = None, extra: int = 0,
    ) -> None:  # fmt: skip
        ids = [-2 if value is None else value for value in (hardware_id, stream, device)]
        described = self.intern(tuple(about.items())) if about else 0
        self._rows += (kind, track, time_ns, duration_ns, self.intern(name), self.intern(category), *ids)
        self._rows += (key, described, extra)
        if len(self._rows) >= BATCH_ROWS:
            self.flush()

    def add_counters(self, counters: Counters) -> int:
        self.counters.append(counters)
        return 1 - len(self.counters)

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        self.write(np.array(rows, np.int64))

    def write(self, flat: Array) -> None:
        rows = flat.reshape(-1, Field.FIELDS)
        if len(rows):
            keys = rows[:, Field.LINK]  # Ranks number their flows alike.
            keys ^= np.where(keys >= 0, np.array(self._salts)[rows[:, Field.TRACK]], 0)
            self._times.append(rows[-self.count % _EVERY :: _EVERY, Field.TIME].copy())
            self.count += len(rows)
            self._file.write(rows.data)

    def stored(self) -> Iterator[Array]:
        self.flush()
        self._file.seek(0)
        while data := self._file.read(BATCH_ROWS * _ROW_BYTES):
            yield np.frombuffer(data, np.int64).reshape(-1, Field.FIELDS).copy()
        self._file.close()

    def edges(self) -> Array:
        """Times that cut the events into batches. They lie just off an event, so that its twins stay together."""
        self.flush()
        times = np.sort(np.concatenate([np.zeros(0, np.int64), *self._times]))
        return np.asarray(times[BATCH_ROWS // _EVERY :: BATCH_ROWS // _EVERY] - 11)


class Batches:
    """Rows sorted into stretches of time, in one file."""

    def __init__(self, folder: Path, edges: Array) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this object
        self._edges = edges
        self._parts: list[list[tuple[int, int]]] = [[] for _ in range(len(edges) + 1)]

    def add(self, rows: Array, times: Array) -> None:
        numbers = np.searchsorted(self._edges, times)
        order, start = np.argsort(numbers, kind="stable"), self._file.tell()
        self._file.write(rows[order].tobytes())
        for number, count in zip(*(part.tolist() for part in np.unique(numbers, return_counts=True)), strict=True):
            self._parts[number].append((start, count * _ROW_BYTES))
            start += count * _ROW_BYTES

    def __iter__(self) -> Iterator[Array]:
        for parts in filter(None, self._parts):
            data = bytearray()
            for start, size_bytes in parts:
                self._file.seek(start)
                data += self._file.read(size_bytes)
            yield np.frombuffer(data, np.int64).reshape(-1, Field.FIELDS)
        self._file.close()
