"""Collective algorithms, as steps of transfers between devices."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import ceil
from typing import Literal, NamedTuple

from npudbg.chips.topology import Route, Topology

Algorithm = Literal["mesh", "ring", "halving-doubling"]
Devices = Sequence[int]


class Step(NamedTuple):
    """Transfers of (source, target, bytes) that run at the same time. Then each device reduces `reduced_bytes`."""

    transfers: list[tuple[int, int, float]]
    reduced_bytes: float = 0
    least_ns: int = 0
    """The time of the transfers that are left out of `transfers`."""


def _shifted(devices: Devices, shift: int, size_bytes: float) -> list[tuple[int, int, float]]:
    """Return the transfers in which each device sends to the one `shift` places after it."""
    return [(device, devices[(at + shift) % len(devices)], size_bytes) for at, device in enumerate(devices)]


def _backwards(steps: list[Step], reduces: bool = False) -> list[Step]:
    """Reverse the steps and their transfers. That turns a scatter into a gather, and a broadcast into a reduction."""
    turned = []
    for step in reversed(steps):
        transfers = [(target, source, size_bytes) for source, target, size_bytes in step.transfers]
        _, _, size_bytes = transfers[0]
        turned.append(Step(transfers, size_bytes if reduces else 0))
    return turned


def _powers_of_two_below(count: int) -> list[int]:
    return [1 << power for power in range((count - 1).bit_length())]


def _reduce_scatter(algorithm: Algorithm, devices: Devices, size_bytes: float) -> list[Step]:
    count = len(devices)
    part = size_bytes / count
    if algorithm == "mesh" and count > 1:
        transfers = [transfer for shift in range(1, count) for transfer in _shifted(devices, shift, part)]
        return [Step(transfers, size_bytes - part)]
    if algorithm == "ring":
        return [Step(_shifted(devices, 1, part), part)] * (count - 1)
    steps = []
    for shift in reversed(_powers_of_two_below(count)):
        sent_bytes = min(shift, count - shift) * part
        steps.append(Step(_shifted(devices, shift, sent_bytes), sent_bytes))
    return steps


def _broadcast(algorithm: Algorithm, devices: Devices, size_bytes: float) -> list[Step]:
    """Return the steps of a broadcast from the first device."""
    count = len(devices)
    if algorithm == "mesh" and count > 1:
        scatter = Step([(devices[0], device, size_bytes / count) for device in devices[1:]])
        return [scatter, *_backwards(_reduce_scatter(algorithm, devices, size_bytes))]
    if algorithm == "ring":
        return [Step([(devices[at], devices[at + 1], size_bytes)]) for at in range(count - 1)]
    return [
        Step([(devices[at], devices[at + shift], size_bytes) for at in range(min(shift, count - shift))])
        for shift in _powers_of_two_below(count)
    ]


def _reduce(algorithm: Algorithm, devices: Devices, size_bytes: float) -> list[Step]:
    spread = _broadcast(algorithm, devices, size_bytes)
    if algorithm == "mesh":
        return _reduce_scatter(algorithm, devices, size_bytes) + _backwards(spread[:1])
    return _backwards(spread, reduces=True)


def _side_by_side(runs: Sequence[list[Step]]) -> list[Step]:
    """Merge the steps of several groups that run at the same time."""
    merged = []
    for row in zip_longest(*runs):
        steps = [step for step in row if step]
        transfers = [transfer for step in steps for transfer in step.transfers]
        merged.append(Step(transfers, max(step.reduced_bytes for step in steps)))
    return merged


def _split(topology: Topology, devices: Devices) -> list[list[int]]:
    """Group the devices by server or, within one server, by domain. Return no groups if they would be uneven."""
    keys: tuple[Callable[[int], int], ...] = topology.server_of, topology.domain_of
    for key in keys:
        groups: dict[int, list[int]] = {}
        for device in devices:
            groups.setdefault(key(device), []).append(device)
        sizes = set(map(len, groups.values()))
        if len(groups) > 1:
            return list(groups.values()) if len(sizes) == 1 and sizes != {1} else []
    return []


def _is_direct(route: Route) -> bool:
    """Whether a route passes through no other device."""
    return len(route.links) == 1 or (len(route.links) == 2 and "switch" in route.links[0].target)


def _chosen(topology: Topology, devices: Devices) -> Algorithm:
    servers = set(map(topology.server_of, devices))
    if len(servers) > 1:
        return "halving-doubling" if len(servers) == len(devices) else "ring"
    routes = (topology.route(a, b) for a in devices for b in devices if a != b)
    return "mesh" if all(map(_is_direct, routes)) else "ring"


def steps_for(
    topology: Topology, op_type: str, devices: Devices, size_bytes: float, algorithm: Algorithm | None
) -> list[Step]:
    """Return the steps of a collective whose root is the first device.

    `size_bytes` is the size of the whole buffer. With no algorithm, the topology decides.
    """

    def steps_of(other: str, groups: Sequence[Devices] = (devices,), size: float = size_bytes) -> list[Step]:
        return _side_by_side([steps_for(topology, other, group, size, algorithm) for group in groups])

    if op_type in ("Send", "Recv"):
        return [Step([(devices[0], devices[1], size_bytes)])]
    if op_type == "AlltoAll":
        shifts = [_shifted(devices, shift, size_bytes / len(devices)) for shift in range(1, len(devices))]
        return [Step([transfer for transfers in shifts for transfer in transfers])]
    if op_type == "Scatter":
        return [Step([(devices[0], device, size_bytes / len(devices)) for device in devices[1:]])]
    if op_type == "Gather":
        return [Step([(device, devices[0], size_bytes / len(devices)) for device in devices[1:]])]
    if op_type == "AllGather":
        return _backwards(steps_of("ReduceScatter"))
    if op_type in ("AllReduce", "Barrier"):
        return steps_of("ReduceScatter") + steps_of("AllGather")
    groups = [] if algorithm else _split(topology, devices)
    if not groups:
        flat = {"ReduceScatter": _reduce_scatter, "Broadcast": _broadcast, "Reduce": _reduce}[op_type]
        return flat(algorithm or _chosen(topology, devices), devices, size_bytes)
    across = list(zip(*groups, strict=True))
    if op_type == "ReduceScatter":
        return steps_of(op_type, groups) + steps_of(op_type, across, size_bytes / len(across))
    between = steps_of(op_type, across[:1])
    within = steps_of(op_type, groups)
    return between + within if op_type == "Broadcast" else within + between


def uneven_exchange(devices: Devices, sent_bytes: Sequence[Sequence[int]]) -> list[Step]:
    """Return the steps of an AlltoAllV, given what each device sends to each."""
    count = len(devices)
    peers = [(at, (at + shift) % count) for shift in range(1, count) for at in range(count)]
    return [Step([(devices[at], devices[peer], sent_bytes[at][peer]) for at, peer in peers])]


def as_one_device_sees(topology: Topology, steps: list[Step], device: int) -> list[Step]:
    """Keep only the transfers from one device. The others take the time that they would on idle links."""
    kept = []
    for step in steps:
        others = [topology.route(source, target).time_ns(size) for source, target, size in step.transfers]
        own = [transfer for transfer in step.transfers if transfer[0] == device]
        kept.append(Step(own, step.reduced_bytes, ceil(max(others, default=step.least_ns))))
    return kept


def bus_factor(op_type: str, ranks: int) -> float:
    """Return the factor that turns bytes over time into bus bandwidth, which is comparable between collectives."""
    share = (ranks - 1) / ranks
    if op_type == "AllReduce":
        return 2 * share
    return share if op_type in ("AllGather", "ReduceScatter", "AlltoAll") else 1
