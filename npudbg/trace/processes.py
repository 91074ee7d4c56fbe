"""What the `processes` view says of a recorded program."""

import json
import shlex
import signal
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress

from npudbg.text import ranks_text, storable
from npudbg.trace.rows import Process

FIRST_SIGNAL_STATUS = 128
_LONGEST_EXCEPTION = 160
WITH_THE_RUN = "was still running when the run ended, and was killed"
IN_DEADLOCK = "was ended in its deadlock"


def signal_name(number: int) -> str:
    return f"signal {number}" + (f" ({signal.Signals(number).name})" if number in set(signal.Signals) else "")


def ending_text(returncode: int | None, exception: str | None = None) -> str:
    """Say how a process ended. As for `subprocess`, the code is negative if a signal ended it."""
    if returncode is None:
        return "ended without an exit status, as when it is killed or calls exec"
    if returncode < 0:
        return f"was killed by {signal_name(-returncode)}"
    if returncode == 0:
        return "exited with status 0"
    cause = textwrap.shorten((exception or "").partition("\n")[0], _LONGEST_EXCEPTION, placeholder=" […]").rstrip(".")
    return f"failed with status {returncode}" + (f": it died of {cause}" if cause else "")


def processes_text(processes: Sequence[Process]) -> str:
    """Name processes in few words, such as `ranks 0–7` or `process 2`."""
    ranks = sorted({process.rank for process in processes if process.rank is not None})
    others = [process.id for process in processes if process.rank is None]
    parts = [ranks_text(ranks)] if ranks else []
    if others:
        parts.append(ranks_text(others).replace("ranks", "processes").replace("rank", "process"))
    return " and ".join(parts)


def shell_status(returncode: int) -> int:
    return FIRST_SIGNAL_STATUS - returncode if returncode < 0 else returncode


def command_line(meta: Mapping[str, object]) -> str | None:
    """Return the command of the process that these facts describe, quoted as for a shell, or None if it is unknown.

    The trace of a worker process repeats the `program` of the run that started it, which is not its own command.
    """
    if "program" in meta and "process" not in meta:
        with suppress(ValueError, TypeError, RecursionError):
            return storable(shlex.join([str(meta["program"]), *json.loads(str(meta.get("arguments", "[]")))]))
    return None
