"""`torch.npu.mstx`: marks and ranges on the host and, if they name a stream, on the device too."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from npudbg.frontends.pytorch.session import current, plain_entry
from npudbg.frontends.pytorch.switches import on_stream
from npudbg.runtime.ops import cores, spans

start_range = plain_entry("torch.npu.mstx.range_start", spans.start, "local")
stop_range = plain_entry("torch.npu.mstx.range_end", spans.stop, "local")
_mark = plain_entry("torch.npu.mstx.mark", spans.mark, "local")
_mark_stream = plain_entry("torch.npu.mstx.mark_stream", cores.mark, "launch")
_open: dict[int, tuple[str, Any]] = {}
"""The name and the stream of each open range."""


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.ranges: list[int] = []


_pushed = _Pushed()


def _takes_msg(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let the first argument also be given as `msg`, its name in some versions of torch_npu."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "msg" in keywords:
            keywords["message"] = keywords.pop("msg")
        return function(*arguments, **keywords)

    return call


def _is_usable(message: Any, stream: Any, domain: Any) -> bool:
    """As in torch_npu, a bad argument only brings a warning, since a mark must not end a job."""
    if message in ("", None) or not isinstance(domain, str) or not isinstance(stream, torch.Stream | None):
        warnings.warn("mstx needs a message, a torch.npu.Stream or None, and a domain's name.", stacklevel=4)
        return False
    return True


def _name(message: Any, domain: str) -> str:
    return str(message) if domain == "default" else f"{domain}: {message}"


@contextmanager
def _range(message: str, stream: Any, domain: str) -> Iterator[None]:
    number = mstx.range_start(message, stream, domain)
    try:
        yield
    finally:
        mstx.range_end(number)


class mstx:
    @staticmethod
    @_takes_msg
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        if _is_usable(message, stream, domain):
            _mark(current(), "mark", _name(message, domain))
            if stream is not None:
                _mark_stream(*on_stream(stream), f"mark {_name(message, domain)}")

    @staticmethod
    @_takes_msg
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        """Return the range's id, or 0 if an argument is bad."""
        if not _is_usable(message, stream, domain):
            return 0
        name = _name(message, domain)
        number = int(start_range(current(), "range", name))
        _open[number] = name, stream
        if stream is not None:
            _mark_stream(*on_stream(stream), f"start of {name}")
        return number

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if range_id not in _open:
            if range_id != 0:
                warnings.warn(f"No mstx range with the id {range_id!r} is open.", stacklevel=2)
            return
        name, stream = _open.pop(range_id)
        if stream is not None:
            _mark_stream(*on_stream(stream), f"end of {name}")
        stop_range(current(), range_id)

    @staticmethod
    @_takes_msg
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Open a range within this thread's others, and return its depth, which counts from 0."""
        _pushed.ranges.append(mstx.range_start(message, stream, domain))
        return len(_pushed.ranges) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """End this thread's innermost range and return its depth, or -1 if there is none."""
        if not _pushed.ranges:
            return -1
        mstx.range_end(_pushed.ranges.pop())
        return len(_pushed.ranges)

    @staticmethod
    @_takes_msg
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Any:
        """Return a range that serves as a decorator and in a `with`."""
        return _range(message, stream, domain)
