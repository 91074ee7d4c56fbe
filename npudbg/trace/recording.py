"""The producing side of a trace: turns values into rows, and stores whatever repeats once."""

import json
import linecache
import sysconfig
import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise, takewhile
from pathlib import Path

import msgspec
import xxhash

from npudbg._core.records import Recorder
from npudbg.text import encoding_of, storable
from npudbg.trace.records import DELETION, MANY, TABLES
from npudbg.trace.rows import Frame, is_native_source, site_text, telling_depth

PIECE_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 13
_GLANCE_BYTES = 64
_MOST_VALUES_WORTH_TRYING = 40
_LONGEST_SOURCE = 4 << 20
_MOST_REMEMBERED = 200_000
_PACKAGE = str(Path(__file__).parent.parent) + "/"
_DEMOS = _PACKAGE + "demos/"
_TEST_RUNNER = "/_pytest/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"

FrameRow = tuple[str, int, str]


def is_own_frame(file: str) -> bool:
    """Return whether the frame belongs to npudbg or to the machinery that starts a program."""
    return (file.startswith(_PACKAGE) and not file.startswith(_DEMOS)) or file == "<frozen runpy>"


def is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file


def native_text(file: str) -> str:
    """Return the text of a C or C++ file, which unlike Python's does not name its encoding."""
    try:
        with open(file, "rb") as opened:
            data = opened.read(_LONGEST_SOURCE + 1)
    except OSError:
        return ""
    return data.decode("ascii" if data.isascii() else encoding_of(data), "replace").replace("\r\n", "\n")


class Recording:
    """The rows of one run. With no recorder it still hands out ids. Data beyond `max_data_bytes` is left out."""

    def __init__(self, recorder: Recorder | None, max_data_bytes: int) -> None:
        self.recorder = recorder
        self.data_left = max_data_bytes
        self.has_left_data_out = False
        self._encode = msgspec.msgpack.Encoder().encode
        self._ids: defaultdict[str, int] = defaultdict(int)
        self._known: dict[Hashable, int] = {}
        self._blobs: dict[bytes, int] = {}
        self._stacks: dict[tuple[FrameRow, ...], int] = {}
        self._sites: dict[int, tuple[FrameRow, ...]] = {}
        self._callers: dict[FrameRow, FrameRow | None] = {}
        """The one caller of each line, or None if it has several."""
        self._sources: set[str] = set()
        self.reads_sources = recorder is not None
        self.hidden: tuple[str, ...] = (_STANDARD_LIBRARY + "contextlib.py", _STANDARD_LIBRARY + "threading.py")
        """Files and folders, such as a framework's, whose frames say nothing about the program."""

    @property
    def keeps_data(self) -> bool:
        return self.recorder is not None

    def new_id(self, table: str) -> int:
        row_id = self._ids[table] = self._ids[table] + 1
        return row_id

    def last_id(self, table: str) -> int:
        return self._ids[table]

    def row(self, table: str, *values: object) -> None:
        """Add a row, or replace the one with the same key."""
        self._put(table, values)

    def _put(self, table: str, values: Sequence[object]) -> None:
        if self.recorder is None:
            return
        try:
            packed = self._encode((table, values))
        except UnicodeEncodeError:
            packed = self._encode((table, [storable(v) if isinstance(v, str) else v for v in values]))
        self.recorder.put_packed(packed)

    def add(self, table: str, *values: object) -> int:
        """Add a row under the table's next id."""
        row_id = self.new_id(table)
        self.row(table, row_id, *values)
        return row_id

    def next_id(self, kind: type) -> int:
        """Return the id for a new row of this type from records.py."""
        table = TABLES[kind]
        row_id = self._ids[table] = self._ids[table] + 1
        return row_id

    def latest_id(self, kind: type) -> int:
        """Return the id that `next_id` last gave for this type, or 0."""
        return self._ids[TABLES[kind]]

    def write(self, record: tuple[object, ...]) -> None:
        """Add a row of a type from records.py, or replace the one with the same key."""
        self._put(TABLES[type(record)], record)

    def write_many(self, kind: type, values: list[object]) -> None:
        """Add new rows of a type from records.py, whose values lie end to end."""
        self._put(MANY + TABLES[kind], values)

    def delete(self, kind: type, key: tuple[object, ...]) -> None:
        """Delete the row of a type from records.py that has this primary key. No later row may have the same."""
        self._put(DELETION + TABLES[kind], key)

    def meta(self, key: str, value: object) -> None:
        self.row("_meta", key, str(value))

    def _remember(self, key: Hashable, row_id: int) -> int:
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = row_id
        return row_id

    def name(self, text: str, cost: str | None = None) -> int:
        key = text, cost
        return self._known.get(key) or self._remember(key, self.add("_name", text, cost))

    def operation(self, name: str, arguments: tuple[Hashable, ...]) -> int:
        key = (name, arguments)
        return self._known.get(key) or self._remember(key, self.add("_operation", name, json.dumps(arguments)))

    def stack(self, frames: Sequence[FrameRow]) -> int:
        below_runner = takewhile(lambda frame: _TEST_RUNNER not in frame[0], frames)
        own = tuple(frame for frame in below_runner if not (is_own_frame(frame[0]) or frame[0].startswith(self.hidden)))
        if own not in self._stacks:
            file, line, _ = own[0] if own else (None, None, None)
            stack_id = self._stacks[own] = self.add("_stack", file, line or None)
            self._sites[stack_id] = own
            for frame, caller in pairwise(own):
                if self._callers.setdefault(frame, caller) != caller:
                    self._callers[frame] = None
            for depth, frame in enumerate(own):
                self.row("_frame", stack_id, depth, *frame)
                self.keep_source(frame[0])
        return self._stacks[own]

    def frames(self, stack_id: int | None) -> list[Frame]:
        """Return the stack's frames that the user can change."""
        return [Frame(*frame) for frame in self._sites.get(stack_id or 0, ()) if not is_standard_library(frame[0])]

    def site(self, stack_id: int | None) -> str:
        """Return the stack's line for a message, with its caller's, since programs use helpers."""
        return site_text(self.frames(stack_id), 0, with_caller=True)

    def telling_site(self, stack_id: int | None) -> str:
        """Return the line as `site` does, but past the helpers that are known so far."""
        frames = self.frames(stack_id)
        return site_text(frames, telling_depth(frames, lambda f: self._callers.get(f, f) is None), with_caller=True)

    def keep_source(self, file: str) -> None:
        if self.reads_sources and file not in self._sources:
            self._sources.add(file)
            text = native_text(file) if is_native_source(file) else "".join(linecache.getlines(file))
            if 0 < len(text) <= _LONGEST_SOURCE:
                self.source(file, text)

    def source(self, file: str, text: str) -> None:
        self._sources.add(file)
        self.row("_source", file, self.blob(storable(text).encode(), budgeted=False))

    def blob(self, data: bytes | memoryview, budgeted: bool = True) -> int | None:
        """Return the id of these bytes, or None if the data budget has no room for them."""
        key = xxhash.xxh3_128_digest(data)
        if key in self._blobs:
            return self._blobs[key]
        if budgeted and self.data_left <= 0:
            return None
        stored = _compressed(data)
        if budgeted:
            if len(stored) > self.data_left:
                return None
            self.data_left -= len(stored)
        if len(self._blobs) >= _MOST_REMEMBERED:
            self._blobs.clear()
        blob_id = self._blobs[key] = self.add("_blob", len(data), stored)
        return blob_id

    def own_blob(self, data: memoryview) -> tuple[int, int]:
        """Store bytes that nothing else will share, so that they can be deleted. Return the id and the stored size."""
        stored = _compressed(data)
        return self.add("_blob", len(data), stored), len(stored)

    def pieces(self, data: memoryview, budgeted: bool = True) -> list[int] | None:
        """Return the ids of blobs that hold the bytes in order, or None if they were not recorded."""
        if not self.keeps_data:
            return None
        found = []
        for start in range(0, len(data), PIECE_BYTES):
            blob_id = self.blob(data[start : start + PIECE_BYTES], budgeted)
            if blob_id is None:
                if not self.has_left_data_out:
                    self.meta("data_budget", "exceeded")
                self.has_left_data_out = True
                return None
            found.append(blob_id)
        return found

    def numbers(self, task_id: int, numbers: tuple[int | float, ...]) -> None:
        self._put("_task_numbers", (task_id, self._encode(numbers)))


def _compressed(data: bytes | memoryview) -> bytes | memoryview:
    # Random floats barely shrink and take long to try, so a sample decides.
    if len(data) > 4 * _SAMPLE_BYTES:
        middle = len(data) // 2
        if len(zlib.compress(data[middle : middle + _SAMPLE_BYTES], 1)) > 0.85 * _SAMPLE_BYTES:
            return data
    elif len(data) < 2 * _GLANCE_BYTES or len(set(bytes(data[-_GLANCE_BYTES:]))) > _MOST_VALUES_WORTH_TRYING:
        return data
    packed = zlib.compress(data, 1)
    return packed if len(packed) < len(data) else data
