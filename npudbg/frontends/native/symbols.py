"""Turns native return addresses into files, lines and functions, inlined ones included."""

import _socket
import ctypes
import os
import re
import shutil
import subprocess
import tempfile
from _thread import RLock
from contextlib import suppress
from functools import cache
from itertools import dropwhile, takewhile
from typing import NamedTuple

from npudbg.trace.recording import FrameRow, is_own_frame

_RTLD_DL_LINKMAP = 2
_INTERPRETER = re.compile(r"/(libpython[\d.]+\w*\.so[\d.]*|python[\d.]*)$")
_FOREIGN_OBJECTS = re.compile(
    r"/(ld-[\w.-]+|lib(c|m|pthread|dl|stdc\+\+|c\+\+|c\+\+abi|gcc_s|gomp|omp|ffi|[a-z]{1,2}san|ascendcl)(-\w+)?)\.so[\d.]*$"
    r"|/lib-dynload/|-packages/(torch/lib|tensorflow|numpy|numpy\.libs)/|^linux-vdso"
)
_FOREIGN_SOURCES = re.compile(
    r"/include/(\w+-linux-gnu/)?(c\+\+|bits)/|/lib/gcc/|/include/(ascendc/|tikicpulib)|-packages/(torch|tensorflow)/include/"
)
_FOREIGN_FUNCTIONS = re.compile(r"(\S+ )?(std|__gnu_cxx|pybind11|c10)::|_start$|__libc_")
_PLACE = re.compile(r"(.*):(\d+)(?: \(discriminator \d+\))?")
_ECHO = re.compile(r"0x[0-9a-f]+\n")
_TEMPLATE_OR_PARAMETERS = re.compile(r"(?<!operator)(?<!operator<)<[^<>]*>|\([^()]*\)( const)?| \[clone [^]]*\]")
_ANONYMOUS = "(anonymous namespace)::"


class _Found(ctypes.Structure):
    """The C library's Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_size_t) for name in ("base", "symbol", "start")))


class _Object(NamedTuple):
    """An executable or a shared library. Its addresses are `bias` higher in this process than in its file."""

    path: str
    bias: int


def _object_at(address: int) -> _Object | None:
    found = _Found()
    link = ctypes.POINTER(ctypes.c_size_t * 2)()  # A link_map begins with the bias and the name.
    dladdr1 = ctypes.PyDLL(None).dladdr1
    if not dladdr1(ctypes.c_size_t(address), ctypes.byref(found), ctypes.byref(link), _RTLD_DL_LINKMAP):
        return None
    bias, name = link.contents
    return _Object(os.path.realpath(os.fsdecode(ctypes.string_at(name)) or "/proc/self/exe"), bias)


def short_name(signature: str) -> str:
    """Return a C++ function's name without its result, parameters and template arguments."""
    name = signature.replace(_ANONYMOUS, "").replace("operator()", "operator\0")
    name = re.sub(r"\{lambda.*?#\d+\}|'lambda\d*'|\$_\d+", "lambda", name)
    while (shorter := _TEMPLATE_OR_PARAMETERS.sub("", name)) != name:
        name = shorter
    name = name.replace("lambda::operator\0", "lambda").replace("\0", "()").strip()
    if name == "operator()":  # Only a lambda's has no class.
        return "lambda"
    return name if "operator " in name else name.rpartition(" ")[2]


class _Reader:
    """A process that answers questions about the debugging information of one file."""

    def __init__(self, command: list[str], path: str) -> None:
        # It is a socket because writing to a dead pipe would kill a native program, and a plain one so that no order
        # between threads is read into its use. The shell leaves the process an orphan, so that a program which waits
        # for all its children does not wait for it.
        self._socket, theirs = _socket.socketpair()
        subprocess.run(
            ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh", *command, "-a", "-i", "-f", "-C", "-e", path],
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
            check=False,
        )
        theirs.close()
        self._answers = open(self._socket.fileno(), errors="replace", closefd=False)  # noqa: SIM115

    def ask(self, offset: int) -> list[tuple[str, str]]:
        """Return the function and the `file:line` at an address, and then of each function that it is inlined in."""
        lines: list[str] = []
        with suppress(OSError):
            # The echo of the second address ends the answer, and what follows that echo is skipped the next time.
            self._socket.sendall(f"{offset:#x}\n0x0\n".encode(), _socket.MSG_NOSIGNAL)
            after_echo = dropwhile(lambda line: not _ECHO.fullmatch(line), self._answers)
            next(after_echo, None)
            lines = [line.rstrip("\n") for line in takewhile(lambda line: not _ECHO.fullmatch(line), after_echo)]
        return list(zip(lines[::2], lines[1::2], strict=False))


class _DebuggingInformation:
    """What one file says about its addresses, through LLVM's reader if that is installed, and else through GNU's."""

    def __init__(self, path: str) -> None:
        llvm = shutil.which("llvm-symbolizer")
        self._path = path
        self._is_gnu = llvm is None
        self._reader = _Reader([llvm, "--output-style=GNU"] if llvm else ["addr2line"], path)
        self._without_symbols: _Reader | None = None

    def at(self, offset: int) -> list[tuple[str, str]]:
        found = self._reader.ask(offset)
        if self._is_gnu and len(found) > 1:
            found[:1] = self._ask_without_symbols(offset)[:1] or found[:1]
        return found

    def _ask_without_symbols(self, offset: int) -> list[tuple[str, str]]:
        """GNU's reader names an inlined static function after the symbol around it, unless the file has no symbols."""
        if self._without_symbols:
            return self._without_symbols.ask(offset)
        with suppress(OSError), tempfile.TemporaryDirectory() as folder:
            copy = os.path.join(folder, "copy")
            subprocess.run(["objcopy", "-S", "--keep-section=.debug*", self._path, copy], capture_output=True)
            self._without_symbols = _Reader(["addr2line"], copy)
            return self._without_symbols.ask(offset)
        return []


@cache
def _function_starts(path: str) -> list[int]:
    """Return the addresses of a file's functions, if it has a table of symbols."""
    try:
        listing = subprocess.run(["nm", "--defined-only", path], capture_output=True, check=False).stdout
    except OSError:
        return []
    return [int(address, 16) for address in re.findall(rb"^([0-9a-f]+) [TtWw] ", listing, re.M)]


class Symbols:
    """The frames of one process. A frame with no line has its binary as its file, and an offset in its function."""

    def __init__(self, is_native: bool, is_wanted: bool) -> None:
        self._is_native = is_native
        self._is_wanted = is_wanted
        self._known: dict[int, list[FrameRow] | None] = {}
        """The frames at each return address. None stands for the interpreter."""
        self._readers: dict[str, _DebuggingInformation] = {}
        self._lock = RLock()  # A plain one, since looking up a symbol must not order the program's threads.
        os.register_at_fork(after_in_child=self._readers.clear)

    def frames(self, addresses: tuple[int, ...]) -> list[FrameRow]:
        """Return the program's frames among these, innermost first. In a Python program, those below its frames."""
        found: list[FrameRow] = []
        for address in addresses[:-1] if self._is_wanted else ():  # The last is where the system starts the thread.
            if address not in self._known:
                with self._lock:
                    self._known[address] = self._frames_at(address)
            frames = self._known[address]
            if frames is None and found and not self._is_native:
                break
            found += frames or ()
        return found

    def _frames_at(self, address: int) -> list[FrameRow] | None:
        owner = _object_at(address - 1)  # A return address is that of the instruction after the call.
        if owner is None or is_own_frame(owner.path) or _FOREIGN_OBJECTS.search(owner.path):
            return []
        if _INTERPRETER.search(owner.path):
            return None
        if owner.path not in self._readers:
            self._readers[owner.path] = _DebuggingInformation(owner.path)
        offset = address - owner.bias
        frames = []
        for signature, place in self._readers[owner.path].at(offset - 1) or [("??", "")]:
            name = short_name(signature)
            located = _PLACE.fullmatch(place)
            if located and int(located[2]) and located[1] != "??":
                file = os.path.normpath(located[1])
                if not _FOREIGN_SOURCES.search(file) and not is_own_frame(file):
                    frames.append((file, int(located[2]), name))
            elif not _FOREIGN_FUNCTIONS.match(name):
                frames.append((owner.path, 0, _with_offset(owner.path, name, offset)))
        return frames


def _with_offset(path: str, name: str, offset: int) -> str:
    start = max((start for start in _function_starts(path) if start < offset), default=None)
    if start is None or name == "??":
        return f"{os.path.basename(path)}+{offset:#x}"
    return f"{name}+{offset - start:#x}"
