"""The simulation of a program that uses the toolkit, but that npudbg did not start. It is not recorded or checked."""

import os

from npudbg._core.calls import Gate
from npudbg.chips.catalog import DEFAULT_CHIP
from npudbg.errors import NpudbgError
from npudbg.runtime.host.lifetime import LifelongSimulation
from npudbg.settings.options import Options, chip_with


def start() -> Gate:
    devices = os.environ.get("NPUDBG_DEVICES") or "1"
    if not (devices.isascii() and devices.isdecimal() and len(devices) < 10):
        raise NpudbgError(f"NPUDBG_DEVICES is {devices!r}. Set it to a number of devices.")
    options = Options(chip_with(os.environ.get("NPUDBG_CHIP") or DEFAULT_CHIP), int(devices), checks=False)
    return LifelongSimulation(options, None).simulation.cluster.gate
