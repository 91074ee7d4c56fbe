"""Lets a module keep state of its own on a cluster or a process."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Owner:
    """Something whose life bounds that of the state which modules keep on it."""

    def __init__(self) -> None:
        self._parts: dict[object, Any] = {}

    def part(self, kind: Callable[..., T], *arguments: object) -> T:
        """Return this owner's one object of that class. The first call makes it, from the arguments."""
        found: T | None = self._parts.get(kind)
        if found is None:
            found = self._parts[kind] = kind(*arguments)
        return found
