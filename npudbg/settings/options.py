"""The settings of a simulated run."""

from typing import Literal, get_args

from msgspec import Struct, structs

from npudbg.chips.catalog import DEFAULT_CHIP, load_chip
from npudbg.chips.chip import MAX_MEMORY_BYTES, Chip
from npudbg.chips.topology import Server, Topology, server_for
from npudbg.errors import NpudbgError
from npudbg.settings.fault_specs import parse_spec
from npudbg.settings.policies import parse_policy
from npudbg.text import size

MAX_DEVICES = 128
MAX_RANKS = 4096
DEFAULT_MAX_DATA_BYTES = 1 << 30

RunMode = Literal["host", "device"]
Fidelity = Literal["fast", "pipeline"]


class Options(Struct, frozen=True):
    """A trace stores these whole, so that a replay needs no chip file."""

    chip: Chip
    devices: int = 1
    run_mode: RunMode = "host"
    timing_only: bool = False
    seed: int = 0
    max_data_bytes: int = DEFAULT_MAX_DATA_BYTES
    inject: tuple[str, ...] = ()
    allocator: str = "tiered"
    external_bytes: int = 0
    checks: bool = True
    fidelity: Fidelity = "fast"
    sample_interval_ns: int = 0
    models: tuple[tuple[str, str], ...] = ()
    """Each model file that the program loads, with the one that takes its place."""
    server: Server | None = None
    """None stands for the chip's usual one."""
    ranks: int = 0
    """The size of a job of which only rank 0 runs, while the others are modelled as its twins. 0 is for no such job."""
    virtual_clock: bool = False
    """Whether the program's own clocks show simulated time."""

    def __post_init__(self) -> None:
        if not 0 <= self.ranks <= MAX_RANKS:
            raise NpudbgError(f"Cannot model {self.ranks} ranks. Choose from 1 to {MAX_RANKS}.")
        if self.ranks and not self.timing_only:
            raise NpudbgError("--ranks models the other ranks, which then have no values. Add --timing-only.")
        parse_policy(self.allocator)
        if not 0 <= self.external_bytes <= self.chip.memory.size_bytes:
            total = size(self.chip.memory.size_bytes)
            raise NpudbgError(f"Others cannot hold {size(self.external_bytes)} of a {total} device. Give less.")
        for spec in map(parse_spec, self.inject):
            if max(spec.numbers.get("device", 0), spec.numbers.get("peer", 0)) >= self.devices > 0:
                raise NpudbgError(f"--inject {spec.text} names a device that this run lacks. Pass more --devices.")
            if self.timing_only and spec.kind in ("nan", "inf"):
                raise NpudbgError(f"--inject {spec.text} changes a value, so it cannot go with --timing-only.")
        if self.fidelity not in get_args(Fidelity):
            raise NpudbgError(f"{self.fidelity!r} is no fidelity. Choose fast or pipeline.")
        if self.sample_interval_ns and not 1000 <= self.sample_interval_ns <= 10**12:
            raise NpudbgError("Cannot sample at that interval. Choose from 1us to 1000s.")
        if not 1 <= self.devices <= MAX_DEVICES:
            raise NpudbgError(f"Cannot simulate {self.devices} devices. Choose from 1 to {MAX_DEVICES}.")
        if not 0 <= self.seed < 1 << 63:
            raise NpudbgError(f"{self.seed} is no seed. Choose a whole number from 0 up.")


def chip_with(name_or_path: str = DEFAULT_CHIP, hbm_bytes: int | None = None) -> Chip:
    chip = load_chip(name_or_path)
    if hbm_bytes is None:
        return chip
    if not 1 <= hbm_bytes <= MAX_MEMORY_BYTES:
        raise NpudbgError(f"A device cannot have {size(hbm_bytes)} of memory. Choose up to {size(MAX_MEMORY_BYTES)}.")
    return structs.replace(chip, memory=structs.replace(chip.memory, size_bytes=hbm_bytes))


def with_host_cost(chip: Chip, cost_ns: int) -> Chip:
    if not 1 <= cost_ns <= 10**9:
        raise NpudbgError("An operator cannot cost the host that time. Choose from 1ns to 1s, such as 150us.")
    return structs.replace(chip, costs=structs.replace(chip.costs, launch_ns=cost_ns))


def topology_of(options: Options) -> Topology:
    return Topology(options.server or server_for(options.chip), max(options.devices, options.ranks))
