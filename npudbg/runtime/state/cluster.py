"""The simulated hardware and what all its processes share."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, cast
from weakref import WeakSet

from npudbg._core.calls import Gate
from npudbg._core.engine import Engine, host_slowness
from npudbg._core.records import Recorder
from npudbg._core.stacks import Stacks
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.fabric import Fabric
from npudbg.runtime.state.findings import Findings
from npudbg.runtime.state.host_memory import PinnedMemory
from npudbg.runtime.state.observer import Observer
from npudbg.runtime.state.owner import Owner
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.settings.options import Options, topology_of
from npudbg.text import plain
from npudbg.trace.recording import Recording

if TYPE_CHECKING:
    from npudbg.runtime.state.objects import Stream
    from npudbg.runtime.state.process import HostThread, Process

_LOCAL_COST_NS = 50


class Cluster(Owner):
    """The devices and their links, the engine that runs them, the recording and the findings."""

    def __init__(self, options: Options, recorder: Recorder | None) -> None:
        super().__init__()
        self.options = options
        self.chip = options.chip
        self.recording = Recording(recorder, options.max_data_bytes)
        self.engine = Engine(recorder, options.seed)
        self.gate = Gate(self.engine, recorder, Stacks(self.recording.stack), NpuError)
        self.gate.describe = self.describe
        self.devices = [Device(number, options) for number in range(options.devices)]
        self.topology = topology_of(options)
        self.fabric = Fabric(self.topology, self.recording)
        self.pinned = PinnedMemory()
        self.processes: list[Process] = []
        self.ended_threads: WeakSet[threading.Thread] = WeakSet()
        """Python threads whose part is over, though they may live a moment longer."""
        self.streams: dict[int, Stream] = {}
        """The open streams of all processes, by id."""
        self.findings = Findings(self.recording, self.engine, self._acting_process)
        self.observer = Observer()
        self.on_pause_point: Callable[[str], object] = lambda reason: None
        """Hears of `oom`, a failed allocation, and of `stall`, when only held streams could go on."""
        self.on_client_thread: Callable[[HostThread], object] = lambda thread: None
        """Hears of each thread of a client before its first call."""
        self._told: set[str] = set()

    @property
    def threads(self) -> list[HostThread]:
        """The live threads of all processes, oldest first."""
        return cast("list[HostThread]", self.gate.threads)

    def _acting_process(self) -> int | None:
        """Return the id of the process whose task is ending, or else whose thread is running."""
        if task := self.engine.ending:
            return int(task.stream.context.share.process.id)
        holder = self.gate.holder
        return None if holder is None or self.gate.stepping else int(holder.process.id)

    def device(self, number: int) -> Device:
        if not 0 <= number < len(self.devices):
            raise NpuError(
                Code.INVALID_DEVICEID,
                f"there is no device {number}: this run has {len(self.devices)}. Pass --devices for more",
            )
        return self.devices[number]

    def device_at(self, address: int) -> Device | None:
        """Return the device in whose window the address lies."""
        number = (address - DEVICE_BASE) // DEVICE_WINDOW
        return self.devices[number] if 0 <= number < len(self.devices) else None

    def describe(self, name: str, cost: str) -> tuple[int, int]:
        """Return the id of a call's name, and what the call costs on this chip."""
        cost_ns = _LOCAL_COST_NS if cost == "local" else getattr(self.chip.costs, f"{cost}_ns")
        return self.recording.name(name, cost), cost_ns * host_slowness(self.options.seed)

    def tell(self, text: str) -> None:
        """Print a note for the person, once. An error code alone would not do, since programs ignore those."""
        if text not in self._told:
            self._told.add(text)
            print(f"npudbg: {plain(text)}", file=sys.stderr)
