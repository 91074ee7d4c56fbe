"""What the `processes` view says of a recorded program."""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress

from npudbg.text import storable


def command_line(meta: Mapping[str, object]) -> str | None:
    """Return the command of the process that these facts describe, quoted as for a shell, or None if it is unknown.

    The trace of a worker process repeats the `program` of the run that started it, which is not its own command.
    """
    if "program" in meta and "process" not in meta:
        with suppress(ValueError, TypeError, RecursionError):
            return storable(shlex.join([str(meta["program"]), *json.loads(str(meta.get("arguments", "[]")))]))
    return None
