"""The line with which torch_npu ends an error: when and where it arose, and its `ERRnnnnn` code."""

import os
from collections.abc import Callable
from time import strftime

_MODULES = {"00": "PTA", "01": "OPS", "02": "DIST", "03": "GRAPH", "04": "PROF"}
_MEANINGS = {
    "001": "invalid parameter",
    "002": "invalid type",
    "003": "invalid value",
    "004": "invalid pointer",
    "005": "internal error",
    "006": "memory error",
    "007": "feature not supported",
    "008": "resource not found",
    "009": "resource unavailable",
    "011": "timeout error",
    "100": "call acl api failed",
    "200": "call hccl api failed",
    "300": "call ge api failed",
}


def _unknown() -> int:
    return -1


current_device: Callable[[], int] = _unknown
"""Gives the calling thread's device. The PyTorch front end sets it."""


def with_trailer(message: str, code: str) -> str:
    """Return the message with the last line for a code such as ERR01001.

    That line holds the time of day, so the result is for the program's exception and never for a trace.
    """
    rank = os.environ.get("RANK", "")
    where = f"PID:{os.getpid()}, Device:{current_device()}, RankID:{rank if rank.isdecimal() else -1}"
    meaning = f"{_MODULES[code[3:5]]} {_MEANINGS[code[5:]]}"
    return f"{message}\n[ERROR] {strftime('%Y-%m-%d-%H:%M:%S')} ({where}) {code} {meaning}"
