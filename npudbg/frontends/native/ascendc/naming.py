"""Gives a listed kernel's sites their lines, and its buffers the names that they have in the source."""

import ctypes
import os
import re
from functools import cache, lru_cache
from typing import NamedTuple

from npudbg.frontends.native.symbols import Symbols
from npudbg.trace.recording import native_text

Site = tuple[str, int, str]
_OWN_HEADERS = "/include/ascendc/"
_BUFFER_NAME = re.compile(r"Init(?:Buffer|BufPool)\s*\(\s*(?:this->)?([\w.\[\]]+)|(\w+)\s*=[^=]|>\s*(\w+)\s*[({]\s*\w")


class KernelFacts(NamedTuple):
    """What the build has noted of a kernel."""

    name: str
    site: Site
    parameters: list[tuple[str, int, int, int]]
    """The name, offset and size of each parameter, and the number of the type that it points to, or -1."""


@cache
def _symbols() -> Symbols:
    return Symbols(True, True)


def text_at(pointer: int) -> str:
    return os.fsdecode(ctypes.string_at(pointer)) if pointer else ""


def site_of(words: list[int], kernel: KernelFacts) -> tuple[Site | None, str]:
    """Return the line and the call of a site that the library has interned. Only the user's code has lines."""
    file, line, function, call, place = words
    found = [(text_at(file), line, text_at(function))] if file else _symbols().frames((place, 0)) if place else []
    for path, number, name in found:
        if number and _OWN_HEADERS not in path:
            is_body = name in ("operator()", "_FUN") or "lambda" in name  # The build makes a lambda of a kernel's body.
            return (os.path.normpath(path), number, kernel.name if is_body else name), text_at(call)
    return None, text_at(call)


@lru_cache(256)
def _lines(file: str) -> list[str]:
    return native_text(file).split("\n")


def name_at(site: Site) -> str:
    """Return the variable that a line makes a buffer for, or nothing."""
    file, line, _ = site
    lines = _lines(file)
    for text in (lines[at] for at in (line - 1, line - 2) if 0 <= at < len(lines)):
        if found := _BUFFER_NAME.search(text):
            return re.sub(r"\W+", "_", found[found.lastindex or 0]).strip("_")
    return ""
