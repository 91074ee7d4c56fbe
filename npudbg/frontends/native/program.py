"""The native program in whose process this Python runs: its start, its own functions, and its end."""

import _thread
import atexit
import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from npudbg._core import guard, stacks
from npudbg._core.calls import Gate, active_gate, when_inactive
from npudbg.errors import NpudbgError
from npudbg.frontends.native.symbols import Symbols
from npudbg.runtime.host import unrecorded
from npudbg.runtime.host.entries import needed_gate
from npudbg.text import plain_lines

_WORD = ctypes.c_uint64
_RUN_FUNCTION = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD, _WORD)


class Switches(ctypes.Structure):
    """The `switches` of c/library.h."""

    _fields_ = (("has_threads", ctypes.c_bool), ("shares_memory", ctypes.c_bool), ("guard_count", ctypes.c_void_p))


switches = Switches()
_run_function: Callable[..., int]


def say(text: str) -> None:
    os.write(2, f"npudbg: {plain_lines(text)}\n".encode())


def interrupt_again() -> None:
    """Pass on a Ctrl-C that came during a call, for Python to raise once the native code has returned to it."""
    _thread.interrupt_main()


def _gate(_: str = "") -> Gate:
    """Return the gate of the run that this process is part of. With no run, it gets a simulation of its own."""
    return needed_gate() or unrecorded.start()


def connected(is_native: bool, switches_address: int, run_function: int, set_in_runtime: int) -> None:
    """Begin to serve the toolkit's library. `is_native` is false if the process is a Python program."""
    global switches, _run_function
    switches = Switches.from_address(switches_address)
    switches.guard_count = guard.count_address()
    _run_function = _RUN_FUNCTION(run_function)
    if is_native:
        sys.argv = [os.fsdecode(word) for word in Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1]]
        when_inactive(_gate)
    try:
        gate = _gate()
    except NpudbgError as error:
        say(str(error))
        os._exit(2)
    cluster = gate.process.cluster
    stacks.show_native_frames(Symbols(is_native, cluster.recording.keeps_data).frames, is_native, set_in_runtime)
    if cluster.options.run_mode == "device":  # On a board, the program follows device pointers itself.
        for device in cluster.devices:
            device.memory.prefers_own_addresses = True
            device.memory.pointer_to(device.memory.base, 1)


class ProgramFunction:
    """A function of the program, which takes up to three integers or pointers."""

    def __init__(self, address: int) -> None:
        self.address = address

    def __call__(self, first: int = 0, second: int = 0, third: int = 0) -> int:
        return _run_function(self.address, first, second, third)


def exits() -> None:
    """Do what Python does when it ends, short of taking itself apart."""
    if active_gate():
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
