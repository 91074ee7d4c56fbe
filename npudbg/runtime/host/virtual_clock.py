"""Makes the clocks of Python's `time` module show simulated time to the program, for --virtual-clock."""

import sys
import threading
import time
from collections.abc import Callable, Iterator

from npudbg.runtime.host.replacing import Replacement

_CLOCKS = ("perf_counter", "monotonic", "time")
_LEAST_STEP_NS = 1000
"""Each reading is at least so much later than the thread's last, so that a loop which only watches the clock ends."""
_TIMERS_OF_THE_LIBRARY = {"timeit", "logging", "unittest"}
_ON_THE_WALL_CLOCK = {"npudbg", *sys.stdlib_module_names} - _TIMERS_OF_THE_LIBRARY
"""Packages that wait in the operating system, whose timeouts would never pass in simulated time."""


def _is_on_the_wall_clock(module_name: str) -> bool:
    return module_name.partition(".")[0] in _ON_THE_WALL_CLOCK


class _Clock(threading.local):
    """One clock, as one thread reads it."""

    def __init__(self, name: str, origin_ns: int, simulated_ns: Callable[[], int | None]) -> None:
        self._real_ns: Callable[[], int] = _PLAIN[f"{name}_ns"]
        self._origin_ns = origin_ns
        self._simulated_ns = simulated_ns
        self._last_ns = 0

    def read_ns(self) -> int:
        reader = sys._getframe(2).f_globals.get("__name__", "")
        elapsed_ns = None if _is_on_the_wall_clock(reader) else self._simulated_ns()
        if elapsed_ns is None:
            return self._real_ns()
        self._last_ns = max(self._origin_ns + elapsed_ns, self._last_ns + _LEAST_STEP_NS)
        return self._last_ns


_PLAIN = {name + unit: getattr(time, name + unit) for name in _CLOCKS for unit in ("", "_ns")}


def _functions_of(clock: _Clock) -> tuple[Callable[[], float], Callable[[], int]]:
    return (lambda: clock.read_ns() / 1e9), (lambda: clock.read_ns())


def replacements(simulated_ns: Callable[[], int | None]) -> Iterator[Replacement]:
    """Yield the clocks, and the names under which modules have already imported them.

    `simulated_ns` gives the calling thread's time, or None if it takes no part.
    """
    by_id: dict[int, object] = {}
    for name in _CLOCKS:
        in_seconds, in_ns = _functions_of(_Clock(name, _PLAIN[f"{name}_ns"](), simulated_ns))
        by_id[id(_PLAIN[name])] = in_seconds
        by_id[id(_PLAIN[f"{name}_ns"])] = in_ns
    for module_name, module in list(sys.modules.items()):
        if module is time or not _is_on_the_wall_clock(module_name):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in by_id:
                    yield module, name, by_id[id(value)]
