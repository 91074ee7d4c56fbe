"""Gives the trace's ids for the threads, names, stacks, launches and streams that staged events refer to."""

import re
from collections.abc import Iterable
from typing import Any

from npudbg.formats import descriptions
from npudbg.formats.builder import Builder
from npudbg.formats.staging import NOT_GIVEN, UNKNOWN, Staging
from npudbg.text import storable

KINDS_BY_CATEGORY = {
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "gpu_memset": "memset",
    "memset": "memset",
}
"""The categories that Kineto gives to work on a device."""
_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)


def frames_in(texts: Iterable[str]) -> list[tuple[str, int, str]]:
    """Return the frames among texts such as `model.py(4): forward`."""
    return [(found[1], int(found[2]), found[3]) for text in texts if (found := _FRAME.fullmatch(text.strip()))]


class Lookup:
    """The weaver in core/weave.pyx calls these methods, once for each new thing that it meets."""

    def __init__(self, builder: Builder, staging: Staging) -> None:
        self._builder = builder
        self._staging = staging
        self._threads: dict[object, tuple[int, list[Any], list[Any], list[Any]]] = {}

    def thread(self, track_id: int) -> tuple[Any, ...]:
        """Return the thread's id, its lists of open calls, operators and frames, and whether the track has calls.

        One thread has two tracks, the runtime's and the framework's. They share the id and the lists.
        """
        track = self._staging.tracks[track_id]
        key = track.run, track.thread
        if key not in self._threads:
            name = track.name or f"thread {track.thread}"
            self._threads[key] = self._builder.add_thread_of(track.run, name), [], [], []
        return *self._threads[key], track.role != "framework"

    def name(self, text_id: int) -> int:
        return self._builder.name(self._staging.text(text_id))

    def span(self, name_id: int, category_id: int) -> tuple[str, str]:
        """Return a span's kind and name."""
        kind = self._staging.text(category_id).lower() or "range"
        return storable(kind), storable(self._staging.text(name_id))

    def stack(self, key: int | tuple[int, ...]) -> int:
        """Return the id of a stack, or -1 if it has no frame. The key is one text with all frames, or one for each."""
        text_of = self._staging.text
        texts = re.split(r";\s*", text_of(key)) if isinstance(key, int) else map(text_of, key)
        frames = frames_in(texts)
        return self._builder.stack(frames) if frames else -1

    def launch(self, name_id: int, category_id: int, about_id: int) -> tuple[int, bool, bool]:
        """Return the launch's id, whether it keeps its stream busy, and whether it is a collective."""
        about = self._staging.about(about_id)
        category = self._staging.text(category_id).lower()
        if category in KINDS_BY_CATEGORY:
            about.setdefault("Kind", KINDS_BY_CATEGORY[category])
        work = descriptions.work_of(descriptions.known(self._staging.text(name_id)), about)
        is_busy = work.kind in ("kernel", "copy", "memset", "collective")
        return self._builder.add_launch(work), is_busy, work.kind == "collective"

    def stream(self, track_id: int, device: int, number: int, is_collective: bool) -> int:
        """Return the id of a task's stream. The track tells the device and the number where the task does not."""
        track = self._staging.tracks[track_id]
        if number == NOT_GIVEN:
            found = re.fullmatch(r"\D*([0-9]{1,18})", track.thread)
            number = int(found[1]) if found else UNKNOWN
        device = self._builder.device(track.run, device if device >= 0 else track.device)
        return self._builder.stream(track.run.process_id, device, None if number == UNKNOWN else number, is_collective)
