"""How a process of a run ends, whether it hosts the engine or is a client."""

import posix
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

plain_exit = posix._exit
_OUTERMOST = ("<module>", "_run_module_as_main")


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def exit_now(status: int) -> NoReturn:
    """End this process with what it has printed, and without running any more of the program."""
    flush()
    plain_exit(status)


def uncaught_exception() -> BaseException | None:
    """Return the exception that is ending the program. pytest leaves that of a failed test in the same place."""
    traceback_start = getattr(sys, "last_traceback", None)
    if traceback_start is None:
        return None
    frame = traceback_start.tb_frame
    return sys.last_value if frame.f_back is None and frame.f_code.co_name in _OUTERMOST else None


def frames_of(error: BaseException | None) -> list[tuple[str, int, str]]:
    """Return the stack at which an exception was raised, innermost first."""
    walked = traceback.walk_tb(error.__traceback__) if error else ()
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walked][::-1]


def summary_of(error: BaseException | None) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
