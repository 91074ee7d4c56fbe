"""As on a card, a process that was forked after the device's first use cannot use it."""

import os
from collections.abc import Callable

from npudbg._core.calls import activate
from npudbg.diagnosis.trailers import with_trailer

_MESSAGE = (
    "Cannot re-initialize NPU in forked subprocess. To use NPU with multiprocessing, you must use the 'spawn' start "
    "method"
)
parents_device_count = 0
"""How many devices the parent had, if this process is such a fork. Otherwise it is 0."""


def refuse_bad_fork() -> None:
    if parents_device_count:
        raise RuntimeError(with_trailer(_MESSAGE, "ERR00007"))


def watch(devices_in_use: Callable[[], int]) -> None:
    """Look at each fork. The function gives the number of devices once any is in use, and until then 0."""
    at_fork = [0]

    def before() -> None:
        at_fork[0] = parents_device_count or devices_in_use()

    def in_child() -> None:
        global parents_device_count
        parents_device_count = at_fork[0]
        if parents_device_count:
            activate(None)

    os.register_at_fork(before=before, after_in_child=in_child)
