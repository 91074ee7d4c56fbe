"""How devices are wired: one server's description, and routes through as many such servers as a run needs."""

from functools import cache
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from npudbg.chips.catalog import check_version, explain, read_toml
from npudbg.chips.chip import Chip, Nanoseconds, Rate, Section, Share
from npudbg.errors import NpudbgError
from npudbg.text import suggestion

_FOLDER = Path(__file__).with_name("servers")
Numbers = tuple[int, ...]


class Wire(Section, frozen=True):
    """A kind of link. Its latency counts from device to device, through any switch."""

    kind: Annotated[str, Meta(min_length=1, max_length=16)]
    gbps: Rate
    latency_ns: Annotated[int, Meta(ge=0, le=10**10)]


class Group(Wire, frozen=True):
    """Each pair of these devices has a link of its own, or if it is `switched`, each device has one to a switch."""

    mesh: Numbers
    switched: bool = False


class Protocol(Section, frozen=True):
    """The measured time of one kind of collective. Small messages take a slow way, and large ones a fast way."""

    op_type: str
    start_ns: Nanoseconds
    growth: Annotated[float, Meta(ge=0, le=2)]
    """The power of the number of ranks by which `start_ns` grows."""
    slow_gbps: Rate
    fast_gbps: Rate
    fast_start_ns: Nanoseconds
    pair_share: Share = 1
    """The share of those rates that two ranks alone reach."""

    def time_ns(self, ranks: int, sent_bytes: float) -> int:
        """Return the time in which each rank sends so many bytes."""
        if ranks == 2:
            sent_bytes /= self.pair_share
        moving_ns = min(sent_bytes / self.slow_gbps, self.fast_start_ns + sent_bytes / self.fast_gbps)
        return ceil(self.start_ns * float(ranks**self.growth) + moving_ns)


class Server(Section, frozen=True):
    version: int
    name: Annotated[str, Meta(min_length=1, max_length=64)]
    devices: Annotated[int, Meta(ge=1, le=128)]
    numa: tuple[Numbers, ...]
    """The devices on the PCIe of each NUMA node."""
    links: tuple[Group, ...]
    network: Wire
    """Each device's link to the other servers."""
    domains: tuple[Numbers, ...] = ()
    """Groups that a collective works within first."""
    far_numa_penalty: Annotated[float, Meta(ge=0, le=0.99)] = 0.25
    collective_start_ns: Annotated[int, Meta(ge=0, le=10**10)] = 0
    """The time from the arrival of a collective's last rank to its first transfer."""
    protocols: tuple[Protocol, ...] = ()
    """A collective whose algorithm the program leaves open takes at least its protocol's time."""

    def __post_init__(self) -> None:
        everyone = list(range(self.devices))
        for name, groups in (("numa", self.numa), ("domains", self.domains or [everyone])):
            if sorted(device for group in groups for device in group) != everyone:
                raise ValueError(f"`{name}` must list each device from 0 to {self.devices - 1} once")
        for group in self.links:
            if not set(group.mesh) <= set(everyone) or not 2 <= len(set(group.mesh)) == len(group.mesh):
                raise ValueError(f"the mesh {list(group.mesh)} must list two or more of the devices, once each")
        reached = {0}
        for _ in self.links:
            reached.update(*(group.mesh for group in self.links if reached.intersection(group.mesh)))
        if unreached := set(everyone) - reached:
            raise ValueError(f"no link leads from device 0 to device {min(unreached)}")


def server_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


@cache
def _preset(name: str) -> Server:
    return msgspec.convert(read_toml(_FOLDER / f"{name}.toml"), Server)


def load_server(name_or_path: str) -> Server:
    if name_or_path.lower() in server_names():
        return _preset(name_or_path.lower())
    path = Path(name_or_path)
    if path.suffix.lower() != ".toml" and not path.exists():
        known = f"{suggestion(name_or_path, server_names())} Pass {', '.join(server_names())}, or a TOML file."
        raise NpudbgError(f"Unknown topology {name_or_path!r}.{known}")
    fields = read_toml(path, "topology")
    check_version(path, fields, "topology")
    try:
        return msgspec.convert(fields, Server)
    except msgspec.ValidationError as error:
        raise NpudbgError(f"{path} is not a valid topology: {explain(error)}. docs/devices.md shows one.") from None


def server_for(chip: Chip) -> Server:
    """Return the server that such a chip is usually in."""
    if chip.memory.kind != "HBM":
        return _preset("pcie")
    if chip.dies > 1:
        return _preset("a3")
    return _preset("910b" if chip.split else "910a")


class Link(NamedTuple):
    """One direction of a link. Each end is a device, such as `d3`, or a switch."""

    source: str
    target: str
    kind: str
    gbps: float


class Route(NamedTuple):
    links: tuple[Link, ...]
    latency_ns: int
    gbps: float

    @property
    def kind(self) -> str:
        return "+".join(dict.fromkeys(link.kind for link in self.links))

    def followed_by(self, other: "Route") -> "Route":
        return Route(self.links + other.links, self.latency_ns + other.latency_ns, min(self.gbps, other.gbps))

    def time_ns(self, size_bytes: float) -> float:
        return self.latency_ns + size_bytes / self.gbps


class Topology:
    def __init__(self, server: Server, devices: int) -> None:
        self.server = server
        self.devices = devices
        self.servers = ceil(devices / server.devices)
        self.numa_nodes = self.servers * len(server.numa)
        self.route = cache(self._route)

    def server_of(self, device: int) -> int:
        return device // self.server.devices

    def _group_of(self, groups: tuple[Numbers, ...], device: int) -> int:
        """Return the number of the device's group, counted across all servers."""
        index = next((at for at, group in enumerate(groups) if device % self.server.devices in group), 0)
        return self.server_of(device) * max(len(groups), 1) + index

    def numa_of(self, device: int) -> int:
        return self._group_of(self.server.numa, device)

    def domain_of(self, device: int) -> int:
        return self._group_of(self.server.domains, device)

    def numa_distance(self, node: int, device: int) -> int:
        """Return 0 for the device's own node, 1 for another of its server, and 2 for one of another server."""
        if node == self.numa_of(device):
            return 0
        return 1 if node // len(self.server.numa) == self.server_of(device) else 2

    def _hop(self, wire: Wire, source: int, target: int, switch: str | None) -> Route:
        stops = [f"d{source}", switch, f"d{target}"] if switch else [f"d{source}", f"d{target}"]
        links = tuple(Link(a, b, wire.kind, wire.gbps) for a, b in pairwise(stops))
        return Route(links, wire.latency_ns, wire.gbps)

    def _route(self, source: int, target: int) -> Route:
        """Find the route with the fewest hops. Devices pass traffic on, and of two links the first in the file wins."""
        if self.server_of(source) != self.server_of(target):
            return self._hop(self.server.network, source, target, "network")
        base = source - source % self.server.devices
        found = {source: Route((), 0, float("inf"))}
        frontier = [source]
        while target not in found:
            here = frontier.pop(0)
            for index, group in enumerate(self.server.links):
                members = [base + number for number in group.mesh]
                if here not in members:
                    continue
                switch = f"switch {self.server_of(source)}.{index}" if group.switched else None
                for there in members:
                    if there not in found:
                        found[there] = found[here].followed_by(self._hop(group, here, there, switch))
                        frontier.append(there)
        return found[target]
