"""Lets a trace of format 1 replay as it was recorded, though some of the runtime's rules have been corrected since.

Where a rule changed only what a call returns, the replay repeats the recorded result.
"""

from typing import Any

from npudbg.diagnosis.codes import Code
from npudbg.runtime.ops.streams import STOP_ON_OWN_FAILURE
from npudbg.trace.reader import Trace

_WAITS = ("streams.synchronize", "devices.synchronize", "events.synchronize", "events.is_complete", "compound")
_QUERIES = ("streams.is_idle", "events.is_complete", "events.waits_are_over")
_ONCE_REFUSED = {
    "copies.copy": (Code.PARAM_INVALID,),
    "copies.copy_2d": (Code.PARAM_INVALID, Code.FEATURE_NOT_SUPPORT),
    "devices.finalize": (Code.REPEAT_FINALIZE,),
    "events.create": (Code.PARAM_INVALID, Code.FEATURE_NOT_SUPPORT),
    "streams.configure": (Code.PARAM_INVALID,),
}
"""The codes with which these operations refused arguments that they now accept, or refuse with another code."""


def has_older_rules(trace: Trace) -> bool:
    return trace.meta.get("rules", "1") == "1"


def with_older_meaning(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return arguments that make the operation do today what the recorded ones did then."""
    if name == "streams.configure" and arguments[1:] == ("stop_on_failure", 1):
        return arguments[0], STOP_ON_OWN_FAILURE, 1
    return arguments


def was_refused(name: str, result: int | None) -> bool:
    """Return whether the recorded call did nothing but fail, where today it might do something."""
    return result in _ONCE_REFUSED.get(name, ())


def keeps_recorded_result(name: str, recorded: int | None, now: int) -> bool:
    """Return whether a corrected rule explains why the call returns something else now."""
    if recorded == Code.STREAM_ABORT:  # Every sync after an abort used to fail, until the stream got new work.
        return name in _WAITS and now == 0
    if name in _QUERIES:  # Queries used to succeed in a stopped context.
        return recorded == 0
    return name == "devices.reset_device" and (recorded, now) == (0, Code.CONTEXT_RELEASE_ERROR)
