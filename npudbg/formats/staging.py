"""Collects the events of all timelines on disk, and hands them out in batches of rising time.

A timeline can be larger than memory, and its events come in any order. So each event becomes a row of integers, whose
fields core/staged.pxd lists. Texts, tracks and counters stay in memory, and rows refer to them by number.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npudbg._core.staged import Field, Type, link
from npudbg.formats.files import Source
from npudbg.formats.runs import Run
from npudbg.kernels.tensors import Array

BATCH_ROWS = 100_000
NOT_GIVEN = -1
"""An id that the event does not have. The track may still tell its stream and its device."""
UNKNOWN = -2
"""An id that the event declares to be unknown."""
_SAMPLED_EVERY = 97
_EDGE_OFFSET_NS = 11
_ROW_BYTES = Field.FIELDS * 8
Counters = tuple[Sequence[str], Sequence[float | None]]
"""The names and the values of one task's counters."""


@dataclass(eq=False)
class Track:
    """A row of a timeline, or a table.

    `role` is device, runtime, framework or communication; restated, for rows that only repeat other rows; rounded, for
    a table whose times are inexact; or empty if it is unknown.
    """

    run: Run
    source: Source
    process: str
    thread: str
    role: str = ""
    device: int | None = None
    name: str | None = None


def parsed(raw: bytes) -> Any:
    """Return the value of a piece of JSON from the scanner, or None if it is not valid."""
    try:
        return json.loads(raw.decode(), strict=False)
    except (ValueError, RecursionError):
        return None


class Staging:
    """The events that have been read so far, in the order of reading."""

    def __init__(self, folder: Path) -> None:
        self.texts: list[Any] = [None]
        """Texts and descriptions by id. The scanner adds them as raw JSON, and other readers as values."""
        self.ids: dict[Any, int] = {}
        self.tracks: list[Track] = []
        self.count = 0
        self._counters: list[Counters] = []
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this object
        self._unwritten: list[int] = []
        self._link_salts: list[int] = []
        self._sampled_times: list[Array] = []

    def intern(self, value: Any) -> int:
        """Return the id of a text or a description. The id of None is 0."""
        if value is not None and value not in self.ids:
            self.ids[value] = len(self.texts)
            self.texts.append(value)
        return self.ids.get(value, 0)

    def text(self, text_id: int) -> str:
        value = self.texts[text_id]
        if isinstance(value, bytes):
            value = parsed(value) if b"\\" in value else value.decode().strip('"')
        return "" if value is None else str(value)

    def about(self, text_id: int) -> dict[str, Any]:
        """Return a task's description."""
        value = self.texts[text_id]
        if isinstance(value, bytes):
            value = parsed(b"{%s}" % value)
        return dict(value or {})

    def add_track(self, track: Track) -> int:
        self.tracks.append(track)
        self._link_salts.append(link(id(track.run) & 0xFFFFFFFF, 0))
        return len(self.tracks) - 1

    def add(
        self,
        kind: Type,
        track: int,
        time_ns: int,
        duration_ns: int = 0,
        name: str | None = None,
        category: str | None = None,
        *,
        hardware_id: int | None = None,
        stream: int | None = None,
        device: int | None = None,
        key: int = NOT_GIVEN,
        about: dict[str, Any] | None = None,
        extra: int = 0,
    ) -> None:
        """Add an event. Events with the same `key` are linked. `extra` is a stack's text or a task's counters."""
        ids = [UNKNOWN if value is None else value for value in (hardware_id, stream, device)]
        about_id = self.intern(tuple(about.items())) if about else 0
        self._unwritten += (kind, track, time_ns, duration_ns, self.intern(name), self.intern(category))
        self._unwritten += (*ids, key, about_id, extra)
        if len(self._unwritten) >= BATCH_ROWS:
            self.flush()

    def add_counters(self, counters: Counters) -> int:
        """Keep a task's counters, and return the task's `extra`. It is negative, to differ from the id of a text."""
        self._counters.append(counters)
        return -len(self._counters)

    def counters(self, extra: int) -> Iterator[tuple[str, Any]]:
        """Yield the name and the value of each counter of the task with this `extra`."""
        if extra < 0:
            return zip(*self._counters[-extra - 1], strict=True)
        given = parsed(self.texts[extra])
        return iter(given.items() if isinstance(given, dict) else ())

    def flush(self) -> None:
        self.write(np.array(self._unwritten, np.int64))
        self._unwritten = []

    def write(self, flat: Array) -> None:
        """Add rows that lie end to end."""
        rows = flat.reshape(-1, Field.FIELDS)
        if len(rows) == 0:
            return
        # All ranks number their flows alike, so each run's keys are scrambled in a way of its own.
        keys = rows[:, Field.LINK]
        keys ^= np.where(keys >= 0, np.array(self._link_salts)[rows[:, Field.TRACK]], 0)
        first_sampled = -self.count % _SAMPLED_EVERY
        self._sampled_times.append(rows[first_sampled::_SAMPLED_EVERY, Field.TIME].copy())
        self.count += len(rows)
        self._file.write(rows.data)

    def stored(self) -> Iterator[Array]:
        """Yield all rows, some at a time. This can be done once."""
        self.flush()
        self._file.seek(0)
        while data := self._file.read(BATCH_ROWS * _ROW_BYTES):
            yield np.frombuffer(data, np.int64).reshape(-1, Field.FIELDS).copy()
        self._file.close()

    def edges(self) -> Array:
        """Return times that cut the events into batches of about equal size.

        An edge lies a little before an event. Two files can differ by a nanosecond or two about one task, and both of
        their rows must get into the same batch.
        """
        self.flush()
        times = np.sort(np.concatenate([np.zeros(0, np.int64), *self._sampled_times]))
        step = BATCH_ROWS // _SAMPLED_EVERY
        return np.asarray(times[step::step] - _EDGE_OFFSET_NS)


class Batches:
    """Sorts rows into the stretches of time between edges, in one file. Iterating gives the rows of each stretch."""

    def __init__(self, folder: Path, edges: Array) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this object
        self._edges = edges
        self._parts: list[list[tuple[int, int]]] = [[] for _ in range(len(edges) + 1)]
        """For each batch, the offset and the size of each part of the file that holds rows of it."""

    def add(self, rows: Array, times: Array) -> None:
        batch_of_row = np.searchsorted(self._edges, times)
        offset = self._file.tell()
        self._file.write(rows[np.argsort(batch_of_row, kind="stable")].tobytes())
        batches, counts = np.unique(batch_of_row, return_counts=True)
        for batch, count in zip(batches.tolist(), counts.tolist(), strict=True):
            self._parts[batch].append((offset, count * _ROW_BYTES))
            offset += count * _ROW_BYTES

    def __iter__(self) -> Iterator[Array]:
        for parts in filter(None, self._parts):
            data = bytearray()
            for offset, size_bytes in parts:
                self._file.seek(offset)
                data += self._file.read(size_bytes)
            yield np.frombuffer(data, np.int64).reshape(-1, Field.FIELDS)
        self._file.close()
