"""How a front end's functions find the simulation, and become recorded calls."""

import os
from importlib import import_module
from typing import cast

from npudbg._core import calls
from npudbg._core.calls import Entry, Gate, LaunchEntry, Style
from npudbg.errors import NpudbgError
from npudbg.runtime.host.run_folder import RUN_FOLDER
from npudbg.runtime.state.host_memory import HostMemory, Place
from npudbg.runtime.state.process import HostThread, Process
from npudbg.runtime.state.remote import at_home_of

__all__ = [
    "Entry",
    "LaunchEntry",
    "Style",
    "current_context",
    "needed_gate",
    "pinned_place",
    "shown_memory",
    "stack_here",
]


def needed_gate() -> Gate | None:
    """Return the active gate. In a process that a recorded program started, the first need joins the run."""
    if calls.active_gate() is None and RUN_FOLDER in os.environ:
        import_module("npudbg.runner.joining").join_the_run()
    if calls.active_gate() is None and "NPUDBG_TOOLKIT" in os.environ:  # The shell has sourced set_env.sh.
        import_module("npudbg.runtime.host.unrecorded").start()
    return calls.active_gate()


def shown_memory(me: HostThread) -> HostMemory:
    """Return what keeps the buffers whose addresses the program has asked for. Call it in the program's process."""
    link = calls.active_link()
    return cast(HostMemory, link.memory.shown) if link else me.process.host_memory


def stack_here() -> int:
    """Return the id of the program's stack. A thread's own gate would give, in a client, the engine's."""
    return cast(Gate, calls.active_gate()).stacks.capture()


def current_context(gate: Gate) -> object:
    """Return the calling thread's context, or in a client its proxy, without a round trip."""
    link = calls.active_link()
    return link.current_context() if link else gate.current().context


def _locate(process: Process, pointer: int) -> Place:
    return process.host_memory.locate(pointer)


def pinned_place(process: Process, pointer: int) -> Place | None:
    """Return the place of a pointer into pinned memory. Of any other, a client does not ask the engine."""
    link = calls.active_link()
    place = None if link and not link.memory.is_pinned(pointer) else at_home_of(process, _locate, process, pointer)
    return place if place and place.space == "pinned" else None


def _gate_for(name: str) -> Gate:
    gate = needed_gate()
    if gate is None:
        raise NpudbgError(
            f"{name} needs a simulated device. Start the program with `npudbg run`, "
            "or put the call inside `with npudbg.runtime.simulate():`."
        )
    return gate


calls.when_inactive(_gate_for)
