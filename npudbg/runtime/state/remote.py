"""Objects that live in another process of the run, and functions that always run in the engine's.

A client process has no state of the runtime. Where an operation would get its thread, it gets a `Remote` for it.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from operator import contains, getitem, setitem
from typing import Any, Protocol, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Home(Protocol):
    """The process in which a remote object lives."""

    released: list[tuple[int, int]]
    """The number of each object whose proxy has died, with how often it had been received."""

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Run the function there, and return its result."""


class Remote:
    """Stands for an object of another process. Each use of it is a round trip."""

    __slots__ = ("__weakref__", "_home", "_kind", "_number", "_received")
    _home: Home
    _kind: type
    _number: int
    _received: int

    def __init__(self, home: Home, number: int, kind: type | None) -> None:
        for name, value in (("_home", home), ("_number", number), ("_kind", kind or Remote), ("_received", 0)):
            object.__setattr__(self, name, value)

    def __del__(self) -> None:
        self._home.released.append((self._number, self._received))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The object's own class if that is one of npudbg's, so that `isinstance` sees through the proxy."""
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._home.call(_attribute, self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._home.call(setattr, self, name, value)

    def __repr__(self) -> str:
        return f"<{self._kind.__name__} of another process>"

    def __str__(self) -> str:
        return str(self._home.call(str, self))


class RemoteCallable(Remote):
    __slots__ = ()

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        if keywords:
            return self._home.call(_call_with, self, arguments, keywords)
        return self._home.call(self, *arguments)


class RemoteContainer(Remote):
    __slots__ = ()

    def __len__(self) -> int:
        return int(self._home.call(len, self))

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = self._home.call(list, self)
        return iter(items)

    def __contains__(self, item: object) -> bool:
        return bool(self._home.call(contains, self, item))

    def __getitem__(self, key: object) -> Any:
        return self._home.call(getitem, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._home.call(setitem, self, key, value)


class Kept:
    """Makes a value travel as a proxy, although it could be copied."""

    def __init__(self, value: object) -> None:
        self.value = value


def _attribute(owner: object, name: str) -> object:
    value = getattr(owner, name)
    return Kept(value) if type(value) in (list, dict, set) else value  # So that a change reaches the original.


def _call_with(function: Callable[..., Any], arguments: tuple[object, ...], keywords: dict[str, object]) -> Any:
    return function(*arguments, **keywords)


def is_remote(thing: object) -> bool:
    return issubclass(type(thing), Remote)


def at_home_of(thing: object, function: Callable[..., Any], *arguments: object) -> Any:
    """Run the function in the process in which the thing lives, which may be this one."""
    if is_remote(thing):
        return cast(Remote, thing)._home.call(function, *arguments)
    return function(*arguments)


def in_engine(function: F) -> F:
    """Mark a module-level function of (thread, ...) that runs in the engine's process, wherever it is called."""

    @wraps(function)
    def anywhere(me: Any, *arguments: object) -> Any:
        if type(me) is Remote:
            return me._home.call(anywhere, me, *arguments)
        return function(me, *arguments)

    return cast(F, anywhere)


class stays_here:
    """Wraps a function of npudbg so that it runs in this process, even when another one is given it and calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._function(*arguments, **keywords)
