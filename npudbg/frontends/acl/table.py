"""How the stand-in's functions are declared, and the state that they share."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError
from npudbg.frontends.native.declarations import Header, Parameter, letter_of
from npudbg.frontends.native.headers import ACL
from npudbg.runtime.host.entries import Entry, LaunchEntry, Style
from npudbg.runtime.state.handles import Handles
from npudbg.runtime.state.process import HostThread
from npudbg.text import suggestion

T = TypeVar("T")
Body = Callable[..., Any]

LAUNCH_ENTRIES: list[LaunchEntry] = []
_PYTHON_LETTERS = dict(zip("?bBhHiIqQPfdsFS", "iiiiKiIqKKffsOO", strict=True))
"""For each way in which C stores an argument, the letter by which `Entry` parses it."""


class UnsupportedCall(NpudbgError, AttributeError):
    """A name that npudbg lacks. It is an AttributeError too, so that `hasattr` is false for it."""


def launch_entry(name: str, body: Body, style: Style, signature: str | None) -> LaunchEntry:
    """Return an entry that queues a kernel. Its body returns what a repeat needs, or None."""

    def remembering(me: HostThread, *arguments: object) -> None:
        known = body(me, *arguments)
        if known:
            if len(entry.cache) >= 100_000:
                entry.cache.clear()
            entry.cache[me.context, arguments] = known

    entry = LaunchEntry(name, remembering, "launch", style, signature, None)
    entry.made_by = partial(launch_entry, name, body, style, signature)
    LAUNCH_ENTRIES.append(entry)
    return entry


def _python_letter(parameter: Parameter) -> str:
    letter = letter_of(parameter.c_type)
    if parameter.counted_by:
        return "Q" if letter == "q" else "L"
    return _PYTHON_LETTERS[letter]


class Table:
    """The functions of one module of pyACL, which are also those of a C header. A body takes the calling thread first.

    A signature is a C prototype, as `native.declarations` explains it, and then declares the C function too. For a
    function that only Python has, or that takes other arguments there, it is the letters of `Entry`. A cost is local,
    query, launch or create.
    """

    def __init__(self, name: str, header: Header = ACL) -> None:
        self.name = name
        self.header = header
        self.entries: dict[str, Entry] = {}

    def _letters(self, signature: str, body: Body, cost: str, **more: Any) -> str:
        """Declare the C function, if the signature is one, and return the letters of Python's arguments."""
        if "(" not in signature:
            return signature
        inputs = self.header.call(signature, body, cost, **more).inputs
        letters = "".join(map(_python_letter, inputs))
        return f"|{letters}" if len(inputs) == 1 and inputs[0].is_optional else letters

    def _add(self, name: str, signature: str, body: Body, cost: str, style: Style, fallback: object) -> None:
        letters = self._letters(signature, body, cost, fallback=fallback)
        self.entries[name] = Entry(f"{self.name}.{name}", body, cost, style, letters, fallback)

    def code(self, name: str, signature: str, body: Body, cost: str = "query") -> None:
        """Declare a function that returns `ret`."""
        self._add(name, signature, body, cost, Style.CODE, None)

    def values(self, name: str, signature: str, body: Body, cost: str = "query", fallback: object = 0) -> None:
        """Declare a function that returns its value or values, then `ret`."""
        self._add(name, signature, body, cost, Style.VALUES_AND_CODE, fallback)

    def value(self, name: str, signature: str, body: Body, fallback: object = 0) -> None:
        """Declare a function that has no `ret`, and returns the fallback when it fails."""
        self._add(name, signature, body, "local", Style.VALUE, fallback)

    def raising(self, name: str, signature: str, body: Body) -> None:
        """Declare a function that raises when it fails."""
        self._add(name, signature, body, "local", Style.RAISES, None)

    def launching(self, name: str, signature: str, body: Body) -> None:
        """Declare a function that queues a kernel. Its body returns what a repeat needs, or None."""
        letters = self._letters(signature, body, "launch", is_launch=True)
        self.entries[name] = launch_entry(f"{self.name}.{name}", body, Style.CODE, letters)

    def module(self) -> ModuleType:
        def missing(name: str) -> object:
            if name.startswith("__"):
                raise AttributeError(name)
            if name.isupper():
                raise UnsupportedCall(f"{self.name} has no constant {name}: pyACL programs define their own.")
            raise UnsupportedCall(
                f"{self.name}.{name} is not supported by npudbg.{suggestion(name, self.entries)} "
                "docs/acl.md lists the calls that are."
            )

        module = ModuleType(self.name, "npudbg's simulated stand-in for pyACL.")
        vars(module).update(self.entries, __getattr__=missing)
        return module


class State:
    """What the stand-in keeps for one process."""

    def __init__(self) -> None:
        self.handles = Handles(0x7B00_0000)
        self.threads: dict[int, Any] = {}
        self.thread_ids: dict[int, int] = {}
        self.profiler_ready = False
        forget_launches()


def state(me: HostThread) -> State:
    return me.process.part(State)


def lookup(me: HostThread, handle: int, kind: type[T]) -> T:
    return state(me).handles.get(handle, kind, Code.INVALID_PARAM)


def forget_launches() -> None:
    """Empty the caches of repeated launches, because a handle that one may have used has changed its meaning."""
    for entry in LAUNCH_ENTRIES:
        entry.cache.clear()


def changing(me: HostThread, handle: int, kind: type[T]) -> T:
    """Return the object behind a handle, which the caller is about to change."""
    thing = lookup(me, handle, kind)
    if getattr(thing, "launched", False):
        forget_launches()
    return thing


def creator(kind: Callable[..., object]) -> Body:
    return lambda me, *arguments: state(me).handles.add(kind(*arguments))


def destroyer(kind: type) -> Body:
    def destroy(me: HostThread, handle: int) -> None:
        changing(me, handle, kind)
        state(me).handles.remove(handle)

    return destroy
