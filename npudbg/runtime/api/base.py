"""What the typed API stands on: a simulation, calls into it, and contexts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

from npudbg.chips.catalog import DEFAULT_CHIP
from npudbg.chips.topology import load_server
from npudbg.runtime.host.entries import Entry, needed_gate
from npudbg.runtime.host.simulation import in_this_process
from npudbg.runtime.ops import devices, memory, spans
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state import objects
from npudbg.runtime.state.process import HostThread
from npudbg.settings.options import Fidelity, Options, chip_with


@contextmanager
def simulate(
    chip: str = DEFAULT_CHIP,
    *,
    devices: int = 1,
    topology: str | os.PathLike[str] | None = None,
    hbm_bytes: int | None = None,
    allocator: str = "tiered",
    external_bytes: int = 0,
    timing_only: bool = False,
    seed: int = 0,
    fidelity: Fidelity = "fast",
    trace: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Simulate a machine inside the block, and record into `trace` if it is given.

    Under `npudbg run` the block joins that run, whose options and trace then hold.
    """
    if needed_gate() is not None:
        yield
        return
    options = Options(
        chip_with(chip, hbm_bytes),
        devices,
        timing_only=timing_only,
        seed=seed,
        allocator=allocator,
        external_bytes=external_bytes,
        fidelity=fidelity,
        server=None if topology is None else load_server(os.fspath(topology)),
    )
    with in_this_process(options, None if trace is None else Path(trace)):
        yield


@cache
def _entry(name: str, cost: str) -> Entry:
    return Entry(name if "hccl." in name else f"runtime.{name}", lambda me, body, *rest: body(me, *rest), cost)


def call(name: str, cost: str, body: Callable[..., Any], *arguments: object) -> Any:
    """Run `body(calling thread, *arguments)` as one recorded call, which pays the chip's cost of that class."""
    return _entry(name, cost)(body, *arguments)


def milliseconds(seconds: float | None) -> int:
    return -1 if seconds is None else max(0, round(seconds * 1000))


@contextmanager
def span(name: str) -> Iterator[None]:
    """Name a stretch of this thread in the trace."""
    call("span", "local", spans.push, name)
    try:
        yield
    finally:
        call("span_end", "local", spans.pop)


class Closing:
    _closed = False

    def _release(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Give the resource back. Closing twice does nothing."""
        if not self._closed:
            self._release()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(me: HostThread, device: int) -> tuple[objects.Context | None, int]:
    return me.context, devices.create_context(me, device)


@compound
def _close(me: HostThread, handle: int, outer: objects.Context | None) -> None:
    devices.destroy_context(me, handle, True)
    if me.context is None and outer and outer.alive:
        devices.set_context(me, outer.handle)


class Context(Closing):
    """A context on a device, current on this thread.

    Closing it releases its streams, events and memory, and the one that was current before it is so again.
    """

    def __init__(self, device: int = 0) -> None:
        self.device = device
        self._outer, self._handle = call("Context", "create", _open, device)

    def make_current(self) -> None:
        """Make the context this thread's. Each thread has one current one, and a new thread has none."""
        call("Context.make_current", "query", devices.set_context, self._handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Make the context current, and wait for all its streams, for at most `timeout` seconds."""
        self.make_current()
        call("Context.synchronize", "query", devices.synchronize, milliseconds(timeout))

    def empty_cache(self) -> None:
        """Make the context current, and give what a caching allocator holds idle back to the device."""
        self.make_current()
        call("Context.empty_cache", "create", memory.empty_cache)

    def _release(self) -> None:
        call("Context.close", "create", _close, self._handle, self._outer)
