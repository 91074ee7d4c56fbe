"""How devices are wired: one server's description, and routes through as many such servers as a run needs."""

from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from npudbg.chips.catalog import check_version, explain, read_toml
from npudbg.chips.chip import Chip, Rate, Section
from npudbg.errors import NpudbgError
from npudbg.text import suggestion

_FOLDER = Path(__file__).with_name("servers")
Numbers = tuple[int, ...]


class Wire(Section, frozen=True):
    """The latency is from device to device."""

    kind: Annotated[str, Meta(min_length=1, max_length=16)]
    gbps: Rate
    latency_ns: Annotated[int, Meta(ge=0, le=10**10)]


class Group(Wire, frozen=True):
    """Each pair of these devices has a link of its own, or if it is `switched`, each device has one to a switch."""

    mesh: Numbers
    switched: bool = False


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
        for device in set(everyone) - reached:
            raise ValueError(f"no link leads from device 0 to device {device}")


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
    check_version(path, fields := read_toml(path, "topology"), "topology")
    try:
        return msgspec.convert(fields, Server)
    except msgspec.ValidationError as error:
        raise NpudbgError(f"{path} is not a valid topology: {explain(error)}. docs/devices.md shows one.") from None


def server_for(chip: Chip) -> Server:
    if chip.memory.kind != "HBM":
        return _preset("pcie")
    return _preset("a3" if chip.dies > 1 else "910b" if chip.split else "910a")


class Link(NamedTuple):
    """One direction, between devices such as `d3` and switches."""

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

    def time_ns(self, size_bytes: float) -> float:
        return self.latency_ns + size_bytes / self.gbps


class Topology:
    def __init__(self, server: Server, devices: int) -> None:
        self.server, self.devices = server, devices
        self.servers = -(-devices // server.devices)
        self.numa_nodes = self.servers * len(server.numa)
        self.route = cache(self._route)

    def server_of(self, device: int) -> int:
        return device // self.server.devices

    def _group_of(self, groups: tuple[Numbers, ...], device: int) -> int:
        index = next((at for at, group in enumerate(groups) if device % self.server.devices in group), 0)
        return self.server_of(device) * max(len(groups), 1) + index

    def numa_of(self, device: int) -> int:
        return self._group_of(self.server.numa, device)

    def domain_of(self, device: int) -> int:
        return self._group_of(self.server.domains, device)

    def numa_distance(self, node: int, device: int) -> int:
        """0 for the device's own node, 1 for another of its server, and 2 for one of another server."""
        return (node != self.numa_of(device)) + (node // len(self.server.numa) != self.server_of(device))

    def _hop(self, wire: Wire, source: int, target: int, switch: str | None) -> Route:
        stops = [f"d{source}", *filter(None, [switch]), f"d{target}"]
        links = tuple(Link(a, b, wire.kind, wire.gbps) for a, b in pairwise(stops))
        return Route(links, wire.latency_ns, wire.gbps)

    def _route(self, source: int, target: int) -> Route:
        """The fewest hops, and of two ways to hop the first in the file. Devices pass traffic on."""
        if self.server_of(source) != self.server_of(target):
            return self._hop(self.server.network, source, target, "network")
        base = source - source % self.server.devices
        found, frontier = {source: Route((), 0, float("inf"))}, [source]
        while target not in found:
            here = frontier.pop(0)
            for index, group in enumerate(self.server.links):
                switch = f"switch {self.server_of(source)}.{index}" if group.switched else None
                for there in [base + n for n in group.mesh if base + n not in found] * (here - base in group.mesh):
                    before, hop = found[here], self._hop(group, here, there, switch)
                    latency_ns, gbps = before.latency_ns + hop.latency_ns, min(before.gbps, hop.gbps)
                    found[there] = Route(before.links + hop.links, latency_ns, gbps)
                    frontier.append(there)
        return found[target]
