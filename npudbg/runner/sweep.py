"""Ends all that is left of a run. As a program, it does that for a run whose npudbg has been killed."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from npudbg.runtime.host.process_table import ProcessTable, status_of
from npudbg.runtime.host.run_folder import RUN_FOLDER

_KEEPER = 'read -r line || exec "$0" -P -m npudbg.runner.sweep "$1"'
_MOST_ROUNDS = 100


def kill_processes(folder: str) -> None:
    """Kill the processes that descend from the run's command, and those that they start meanwhile."""
    table = ProcessTable(folder)
    killed: set[int] = set()
    for _ in range(_MOST_ROUNDS):
        left = [pid for pid in table.members() if pid not in killed and (one := status_of(pid)) and not one.has_ended]
        if not left:
            return
        for pid in left:
            killed.add(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def outside_the_run(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name != RUN_FOLDER}


class Keeper:
    """A shell that sleeps until this process dismisses it. If this process dies instead, it sweeps."""

    def __init__(self, folder: str) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, sys.executable, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=outside_the_run(dict(os.environ)),
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._shell.communicate(b"\n")


if __name__ == "__main__":
    kill_processes(sys.argv[1])
    with suppress(OSError):
        os.unlink(os.path.join(sys.argv[1], "socket"))
        os.rmdir(sys.argv[1])
