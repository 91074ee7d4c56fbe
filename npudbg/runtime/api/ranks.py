"""Communicators, and ranks as threads."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from npudbg.chips.algorithms import Algorithm
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.api.base import Closing, Context, call
from npudbg.runtime.api.topology import bind_numa
from npudbg.runtime.ops import affinity, collectives, devices
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.communicators import Communicators
from npudbg.runtime.state.process import HostThread

R = TypeVar("R")


class Comm(Closing):
    """One rank's side of a communicator."""

    def __init__(self, group: int, size: int, rank: int, device: int) -> None:
        self.size = size
        self.rank = rank
        self.device = device
        self._group = group
        self._splits: Counter[tuple[int, ...]] = Counter()

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size} in communicator {self._group}, on device {self.device}>"

    def _release(self) -> None:
        call("hccl.CommDestroy", "create", collectives.destroy, self._group, self.rank)


class _SubCommunicators(dict[object, int]):
    """The id of each split, by its parent, its ranks, and how often those have been split off."""


@compound
def _join(me: HostThread, group: int, size: int, rank: int, device: int | None) -> Comm:
    device = devices.current_context(me).share.number if device is None else device
    if group not in me.cluster.part(Communicators).by_id:
        raise NpuError(Code.INVALID_PARAM, f"{group!r} is nothing that get_root_info has returned in this process")
    collectives.join(me, group, size, rank, device)
    return Comm(group, size, rank, device)


@compound
def _init_all(me: HostThread, numbers: Sequence[int] | None, algorithm: Algorithm | None) -> list[Comm]:
    if numbers is None:
        numbers = range(len(me.process.visible))
    group = collectives.create(me, algorithm)
    return [_join(me, group, len(numbers), rank, int(device)) for rank, device in enumerate(numbers)]


@compound
def _split(me: HostThread, comm: Comm, ranks: tuple[int, ...]) -> Comm | None:
    parent = me.cluster.part(Communicators).joined(comm._group, comm.rank)
    if len(set(ranks)) != len(ranks) or not all(0 <= rank < comm.size for rank in ranks):
        raise NpuError(Code.INVALID_PARAM, f"{list(ranks)} must be ranks from 0 to {comm.size - 1}, each once")
    if comm.rank not in ranks:
        return None
    comm._splits[ranks] += 1
    key = parent, ranks, comm._splits[ranks]
    if key not in me.cluster.part(_SubCommunicators):
        me.cluster.part(_SubCommunicators)[key] = collectives.create(me, parent.algorithm)
    return _join(me, me.cluster.part(_SubCommunicators)[key], len(ranks), ranks.index(comm.rank), comm.device)


def comm_init_all(devices: Sequence[int] | None = None, *, algorithm: Algorithm | None = None) -> list[Comm]:
    """Return one rank's side for each of these devices, or of all. With no algorithm, the topology decides."""
    return list(call("hccl.CommInitAll", "create", _init_all, devices, algorithm))


def get_root_info(*, algorithm: Algorithm | None = None) -> int:
    """Return what the ranks of one communicator pass to `comm_init_root_info`."""
    return int(call("hccl.GetRootInfo", "create", collectives.create, algorithm))


def comm_init_root_info(size: int, root_info: int, rank: int) -> Comm:
    """Join the communicator as this rank, on the current device."""
    comm: Comm = call("hccl.CommInitRootInfo", "create", _join, root_info, int(size), int(rank), None)
    return comm


def create_sub_comm(comm: Comm, ranks: Sequence[int]) -> Comm | None:
    """Return a communicator of these ranks, numbered in this order. Each makes the call; any other gets None."""
    sub: Comm | None = call("hccl.CreateSubComm", "create", _split, comm, tuple(map(int, ranks)))
    return sub


def comm_destroy(comm: Comm) -> None:
    """Leave the communicator. The calls that the rank has queued still run."""
    comm.close()


def launch(
    function: Callable[[Comm], R],
    devices: Sequence[int] | None = None,
    *,
    numa_nodes: Sequence[int] | None = None,
    algorithm: Algorithm | None = None,
) -> list[R]:
    """Run `function(comm)` as one thread for each rank, each in a context on its device, and return the results.

    With `numa_nodes`, each rank is bound to its node, and without `devices` it gets the nearest free device.
    If a rank raises, the others' collectives fail, and the first exception is raised here.
    """
    if numa_nodes is not None and devices is None:
        devices = call("hccl.launch", "query", affinity.devices_for, list(numa_nodes))
    if numa_nodes is not None and devices is not None and len(numa_nodes) != len(devices):
        raise NpuError(Code.INVALID_PARAM, f"{len(devices)} devices need as many NUMA nodes, not {len(numa_nodes)}")
    comms = comm_init_all(devices, algorithm=algorithm)
    failures = []
    results: dict[int, R] = {}

    def rank(comm: Comm) -> None:
        context = None
        try:
            context = Context(comm.device)
            if numa_nodes is not None:
                bind_numa(numa_nodes[comm.rank])
            results[comm.rank] = function(comm)
            comm.close()
            context.synchronize()
        except Exception as error:
            failures.append(error)
            why = f"rank {comm.rank} raised {type(error).__name__}"
            call("hccl.CommAbort", "query", collectives.abort, comm._group, why)
        if context:
            context.close()

    threads = [threading.Thread(target=rank, args=(comm,), name=f"rank {comm.rank}", daemon=True) for comm in comms]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [results[comm.rank] for comm in comms]
