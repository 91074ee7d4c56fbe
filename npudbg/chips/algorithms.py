"""Collective algorithms, as steps of transfers between devices."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from npudbg.chips.topology import Topology

Algorithm = Literal["mesh", "ring", "halving-doubling"]
Devices = Sequence[int]


class Step(NamedTuple):
    """Transfers of (source, target, bytes) that run side by side. After them each device reduces so many bytes."""

    transfers: list[tuple[int, int, float]]
    reduced_bytes: float = 0


def _shifted(devices: Devices, shift: int, size_bytes: float) -> list[tuple[int, int, float]]:
    return [(device, devices[(at + shift) % len(devices)], size_bytes) for at, device in enumerate(devices)]


def _backwards(steps: list[Step], reduces: bool = False) -> list[Step]:
    """A gather undoes a scatter, and a reduction a broadcast."""
    turned = [[(target, source, size) for source, target, size in step.transfers] for step in reversed(steps)]
    return [Step(transfers, transfers[0][2] * reduces) for transfers in turned]


def _reduce_scatter(algorithm: Algorithm, devices: Devices, size_bytes: float) -> list[Step]:
    count, part = len(devices), size_bytes / len(devices)
    if algorithm == "mesh" and count > 1:
        return [Step([one for shift in range(1, count) for one in _shifted(devices, shift, part)], size_bytes - part)]
    if algorithm == "ring":
        return [Step(_shifted(devices, 1, part), part)] * (count - 1)
    shifts = [1 << power for power in reversed(range((count - 1).bit_length()))]
    return [Step(_shifted(devices, n, size := min(n, count - n) * part), size) for n in shifts]


def _broadcast(algorithm: Algorithm, devices: Devices, size_bytes: float) -> list[Step]:
    """From the first device."""
    count = len(devices)
    if algorithm == "mesh" and count > 1:
        scatter = Step([(devices[0], device, size_bytes / count) for device in devices[1:]])
        return [scatter, *_backwards(_reduce_scatter(algorithm, devices, size_bytes))]
    if algorithm == "ring":
        return [Step([(devices[at], devices[at + 1], size_bytes)]) for at in range(count - 1)]
    shifts = [1 << power for power in range((count - 1).bit_length())]
    return [Step([(devices[at], devices[at + n], size_bytes) for at in range(min(n, count - n))]) for n in shifts]


def _reduce(algorithm: Algorithm, devices: Devices, size_bytes: float) -> list[Step]:
    spread = _broadcast(algorithm, devices, size_bytes)
    if algorithm == "mesh":
        return _reduce_scatter(algorithm, devices, size_bytes) + _backwards(spread[:1])
    return _backwards(spread, reduces=True)


def _side_by_side(runs: Sequence[list[Step]]) -> list[Step]:
    rows = [list(filter(None, row)) for row in zip_longest(*runs)]
    return [Step([one for step in row for one in step.transfers], max(s.reduced_bytes for s in row)) for row in rows]


def _split(topology: Topology, devices: Devices) -> list[list[int]]:
    """By server, or within one by domain. Uneven groups stay together."""
    keys: tuple[Callable[[int], int], ...] = topology.server_of, topology.domain_of
    for key in keys:
        groups: dict[int, list[int]] = {}
        for device in devices:
            groups.setdefault(key(device), []).append(device)
        sizes = set(map(len, groups.values()))
        if len(groups) > 1:
            return list(groups.values()) if len(sizes) == 1 and sizes != {1} else []
    return []


def _chosen(topology: Topology, devices: Devices) -> Algorithm:
    servers = set(map(topology.server_of, devices))
    if len(servers) > 1:
        return "halving-doubling" if len(servers) == len(devices) else "ring"
    hops = (topology.route(a, b).links for a in devices for b in devices if a != b)
    return (
        "mesh"
        if all(len(links) == 1 or (len(links) == 2 and "switch" in links[0].target) for links in hops)
        else "ring"
    )


def steps_for(
    topology: Topology, op_type: str, devices: Devices, size_bytes: float, algorithm: Algorithm | None
) -> list[Step]:
    """The root comes first. `size_bytes` is of the whole buffer. With no algorithm, the topology decides."""

    def of(other: str, groups: Sequence[Devices] = (devices,), size: float = size_bytes) -> list[Step]:
        return _side_by_side([steps_for(topology, other, group, size, algorithm) for group in groups])

    if op_type in ("Send", "Recv"):
        return [Step([(devices[0], devices[1], size_bytes)])]
    if op_type == "AlltoAll":
        return [Step(_shifted(devices, shift, size_bytes / len(devices))) for shift in range(1, len(devices))]
    if op_type == "AllGather":
        return _backwards(of("ReduceScatter"))
    if op_type in ("AllReduce", "Barrier"):
        return of("ReduceScatter") + of("AllGather")
    groups = [] if algorithm else _split(topology, devices)
    if not groups:
        flat = {"ReduceScatter": _reduce_scatter, "Broadcast": _broadcast, "Reduce": _reduce}[op_type]
        return flat(algorithm or _chosen(topology, devices), devices, size_bytes)
    across = list(zip(*groups, strict=True))
    if op_type == "ReduceScatter":
        return of(op_type, groups) + of(op_type, across, size_bytes / len(across))
    between, within = of(op_type, across[:1]), of(op_type, groups)
    return between + within if op_type == "Broadcast" else within + between


def bus_factor(op_type: str, ranks: int) -> float:
    """What turns bytes over time into the bus bandwidth that is comparable between collectives."""
    share = (ranks - 1) / ranks
    return (
        2 * share if op_type == "AllReduce" else share if op_type in ("AllGather", "ReduceScatter", "AlltoAll") else 1
    )
