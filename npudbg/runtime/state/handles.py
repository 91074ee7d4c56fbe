"""The integers by which programs name the runtime's objects."""

from typing import TypeVar

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError

T = TypeVar("T")
_STEP = 0x10


class Handles:
    """A table of handles. A handle is never used twice, and depends only on the order of creation."""

    def __init__(self, base: int) -> None:
        self._base = base
        self._last = base
        self._objects: dict[int, object] = {}

    def add(self, thing: object) -> int:
        self._last += _STEP
        self._objects[self._last] = thing
        return self._last

    def skip(self) -> None:
        """Pass over a handle, as if something had been created."""
        self._last += _STEP

    def remove(self, handle: int) -> None:
        self._objects.pop(handle, None)

    def get(self, handle: int, kind: type[T], code: int = Code.INVALID_HANDLE) -> T:
        thing = self._objects.get(handle)
        if isinstance(thing, kind):
            return thing
        noun = getattr(kind, "noun", kind.__name__.lower())
        if handle == 0:
            raise NpuError(Code.INVALID_PARAM, f"the {noun} is null")
        if thing is None and self._base < handle <= self._last and handle % _STEP == 0:
            raise NpuError(code, f"the {noun} {handle:#x} has been destroyed")
        raise NpuError(code, f"the value passed as the {noun} is no {noun} handle")
