"""What a chip can do. The fields, their types and their ranges are those of the TOML files."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from npudbg.chips.families import FAMILIES, VARIANTS

MAX_MEMORY_BYTES = 256 << 30

Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Bytes = Annotated[int, Meta(ge=1, le=MAX_MEMORY_BYTES)]
Rate = Annotated[float, Meta(ge=0.001, le=1e9)]
Nanoseconds = Annotated[int, Meta(ge=1, le=10**10)]
Share = Annotated[float, Meta(ge=0.001, le=1)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a TOML file. An unknown key in it is an error."""


class Cores(Section, frozen=True):
    cube: Count
    vector: Annotated[int, Meta(ge=0, le=1 << 24)]
    aicpu: Count
    clock_mhz: Count


class Buffers(Section, frozen=True):
    ub_bytes: Bytes
    l1_bytes: Bytes
    l0a_bytes: Bytes
    l0b_bytes: Bytes
    l0c_bytes: Bytes


class Memory(Section, frozen=True):
    kind: Literal["HBM", "DDR"]
    size_bytes: Bytes
    l2_bytes: Bytes
    bandwidth_gbps: Rate
    core_bytes_per_cycle: Count
    latency_ns: Nanoseconds


class Copies(Section, frozen=True):
    host_link_gbps: Rate
    to_device_engines: Count
    to_host_engines: Count
    on_device_engines: Count


class Features(Section, frozen=True):
    bf16: bool
    inf_nan: bool
    fixpipe: bool
    huge_1g_pages: bool
    default_stream_failure_mode: bool
    counter_suffix: Literal["", "_exe"]
    # Traces of format 1 lack the rest. The defaults are how they ran.
    capture: bool = True
    device_to_device_2d: bool = False
    free_timing_events: bool = False


class Limits(Section, frozen=True):
    streams: Count
    pending_tasks: Count
    events: Count
    notifies: Count
    kernel_timeout_s: Count
    longest_kernel_timeout_s: Annotated[int, Meta(ge=0, le=1 << 24)] = 0


class Costs(Section, frozen=True):
    query_ns: Nanoseconds
    launch_ns: Nanoseconds
    create_ns: Nanoseconds
    context_switch_ns: Nanoseconds
    submit_latency_ns: Nanoseconds
    control_task_ns: Nanoseconds
    copy_latency_ns: Nanoseconds
    aicpu_kernel_ns: Nanoseconds
    copy_efficiency: Share


class Family(Section, frozen=True):
    """What the cost model knows about a family of operators."""

    fixed_ns: Annotated[float, Meta(ge=1, le=1e10)]
    block_ns: Annotated[float, Meta(ge=0, le=1e10)]
    compute_efficiency: Share
    memory_efficiency: Share
    l2_hit: Annotated[float, Meta(ge=0, le=1)]


class Chip(Section, frozen=True):
    version: int
    name: Annotated[str, Meta(min_length=1, max_length=64)]
    dies: Count
    cores: Cores
    buffers: Buffers
    memory: Memory
    copies: Copies
    features: Features
    limits: Limits
    costs: Costs
    families: dict[str, Family]
    errors: dict[str, Annotated[float, Meta(ge=0)]] = {}
    """The median error of each family's times on runs that its fit had not seen, where that has been measured."""

    def __post_init__(self) -> None:
        if mismatched := set(FAMILIES) ^ (set(self.families) - set(VARIANTS)):
            name = min(mismatched)
            raise ValueError(f"{'missing' if name in FAMILIES else 'unknown'} family `{name}`")

    @property
    def split(self) -> bool:
        """Whether vector kernels have cores of their own."""
        return self.cores.vector > 0

    def units(self) -> dict[str, int]:
        """How many of each resource one device has."""
        return {
            "cube": self.cores.cube,
            "vector": self.cores.vector,
            "aicpu": self.cores.aicpu,
            "to_device": self.copies.to_device_engines,
            "to_host": self.copies.to_host_engines,
            "on_device": self.copies.on_device_engines,
        }
