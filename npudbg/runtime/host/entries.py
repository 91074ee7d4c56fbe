"""How a front end's functions find the simulation, and become recorded calls."""

import os
from importlib import import_module

from npudbg._core import calls
from npudbg._core.calls import Entry, Gate, LaunchEntry, Style
from npudbg.errors import NpudbgError
from npudbg.runtime.host.run_folder import RUN_FOLDER

__all__ = ["Entry", "LaunchEntry", "Style", "needed_gate"]


def needed_gate() -> Gate | None:
    """Return the active gate. In a process that a recorded program started, the first need starts a simulation."""
    if calls.active_gate() is None and RUN_FOLDER in os.environ:
        import_module("npudbg.runner.joining").join_the_run()
    if calls.active_gate() is None and "NPUDBG_TOOLKIT" in os.environ:  # The shell has sourced set_env.sh.
        import_module("npudbg.runtime.host.unrecorded").start()
    return calls.active_gate()


def _gate_for(name: str) -> Gate:
    gate = needed_gate()
    if gate is None:
        raise NpudbgError(
            f"{name} needs a simulated device. Start the program with `npudbg run`, "
            "or put the call inside `with npudbg.runtime.simulate():`."
        )
    return gate


calls.when_inactive(_gate_for)
