"""What a program can ask about its devices and their links."""

from typing import Any, NamedTuple

import msgspec

from npudbg.chips import topology
from npudbg.runtime.api.base import call
from npudbg.runtime.ops import devices
from npudbg.runtime.state.cluster import Cluster


class Route(NamedTuple):
    kind: str
    latency_ns: int
    gbps: float
    stops: list[str]


class Topology:
    """The simulated machine's servers, NUMA nodes, devices and links."""

    def __init__(self) -> None:
        self._cluster: Cluster = call("Topology", "local", lambda me: me.cluster)
        self._graph: topology.Topology = self._cluster.topology
        graph = self._graph
        self.name = graph.server.name
        self.devices = graph.devices
        self.servers = graph.servers
        self.numa_nodes = graph.numa_nodes

    def capabilities(self, device: int) -> dict[str, Any]:
        """Return the device's place, and the sections of its chip's description."""
        chip = self._cluster.chip
        graph = self._graph
        number = self._cluster.device(device).number
        place = {"server": graph.server_of(number), "numa_node": graph.numa_of(number)}
        place |= {"package": number // chip.dies, "die": number % chip.dies}
        described = {
            key: value for key, value in msgspec.to_builtins(chip).items() if key not in ("version", "families")
        }
        return described | place

    def route(self, source: int, target: int) -> Route:
        """Return how bytes get from one device to another."""
        found = self._graph.route(self._cluster.device(source).number, self._cluster.device(target).number)
        return Route(found.kind, found.latency_ns, found.gbps, [f"d{source}", *(link.target for link in found.links)])

    def numa_distance(self, node: int, device: int) -> int:
        """Return 0 for the device's own node, 1 for another of its server, and 2 for one of another server."""
        return self._graph.numa_distance(node, self._cluster.device(device).number)


def bind_numa(node: int | None) -> None:
    """Bind this thread to a NUMA node, or with None to none. Its copies to and from far devices are slower."""
    call("bind_numa", "local", devices.bind_numa, None if node is None else int(node))
