"""Making, asking about and destroying HCCL's communicators."""

import json
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npudbg.errors import NpuError
from npudbg.frontends.acl.table import lookup, state
from npudbg.frontends.native.hccl.headers import COMM, Result
from npudbg.runtime.ops import collectives, devices
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.communicators import Communicators
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import FaultLog, work_of

_ROOT_INFO = "npudbg communicator "
_MOST_RANKS = 1 << 20


@dataclass
class Comm:
    """One rank's side of a communicator."""

    noun = "communicator"
    group_id: int
    rank: int
    size: int
    side_streams: dict[tuple[int, str], int] = field(default_factory=dict)
    """The streams on which a batch's transfers run side by side, by peer and direction."""


@dataclass
class _Named:
    """The communicators that ranks find by something that they have in common, and not by a root's information."""

    groups: dict[tuple[Hashable, int], int] = field(default_factory=dict)
    uses: Counter[tuple[Hashable, int]] = field(default_factory=Counter)
    """How often each rank has made a communicator of each name."""


def comm_of(me: HostThread, handle: int) -> Comm:
    if handle == 0:
        raise NpuError(Result["PTR"], "the communicator is null")
    return lookup(me, handle, Comm)


def _join(me: HostThread, group_id: int, size: int, rank: int) -> int:
    """Join on the thread's device, wait for the other ranks, and return the handle."""
    if size > _MOST_RANKS:
        raise NpuError(Result["PARA"], f"a communicator cannot have {size:,} ranks")
    collectives.join(me, group_id, size, rank, devices.current_context(me).share.number)
    collectives.await_ranks(me, group_id)
    return state(me).handles.add(Comm(group_id, rank, size))


def _join_named(me: HostThread, name: Hashable, size: int, rank: int) -> int:
    named = me.cluster.part(_Named)
    named.uses[name, rank] += 1
    key = name, named.uses[name, rank]
    if key not in named.groups:
        named.groups[key] = collectives.create(me, None)
    return _join(me, named.groups[key], size, rank)


@compound
def _root_info(me: HostThread) -> dict[str, str]:
    devices.current_context(me)
    return {"internal": f"{_ROOT_INFO}{collectives.create(me, None)}"}


@compound
def _from_root_info(me: HostThread, size: int, info: dict[str, str], rank: int, *_: object) -> int:
    number = info["internal"].removeprefix(_ROOT_INFO)[:18]
    if not (number.isascii() and number.isdecimal() and int(number) in me.cluster.part(Communicators).by_id):
        why = "the root information is not from HcclGetRootInfo in this run. Start all ranks from one `npudbg run`"
        raise NpuError(Result["PARA"], why)
    return _join(me, int(number), size, rank)


@compound
def _on_devices(me: HostThread, numbers: tuple[int, ...]) -> list[int]:
    if not numbers:
        raise NpuError(Result["PARA"], "the list of devices is empty")
    group_id = collectives.create(me, None)
    for rank, number in enumerate(numbers):
        collectives.join(me, group_id, len(numbers), rank, number)
    return [state(me).handles.add(Comm(group_id, rank, len(numbers))) for rank in range(len(numbers))]


def _ranks_in(table: Any) -> list[str]:
    """Return the rank ids that a rank table names, at whatever depth its version has them."""
    if isinstance(table, dict):
        return [str(table["rank_id"])] if "rank_id" in table else _ranks_in(list(table.values()))
    return [rank for part in table for rank in _ranks_in(part)] if isinstance(table, list) else []


@compound
def _from_rank_table(me: HostThread, path: str, rank: int, *_: object) -> int:
    try:
        ranks = _ranks_in(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise NpuError(Result["PARA"], f"cannot read the rank table {path}: {error}") from None
    if str(rank) not in ranks:
        raise NpuError(Result["PARA"], f"the rank table {path} has no rank {rank}")
    return _join_named(me, tuple(sorted(ranks)), len(ranks), rank)


@compound
def _from_parent(me: HostThread, parent: int, ranks: tuple[int, ...], name: int, rank: int, _: int) -> int:
    comm = comm_of(me, parent)
    if rank >= len(ranks) or ranks[rank] != comm.rank:
        raise NpuError(Result["PARA"], f"rank {comm.rank} is not at place {rank} of {list(ranks)}")
    return _join_named(me, (comm.group_id, ranks, name), len(ranks), rank)


def _destroy(me: HostThread, handle: int) -> None:
    comm = comm_of(me, handle)
    collectives.destroy(me, comm.group_id, comm.rank)
    state(me).handles.remove(handle)


def _asynchronous_error(me: HostThread, handle: int) -> int:
    group_id = comm_of(me, handle).group_id
    failed = me.process.part(FaultLog).failed_tasks.values()
    has_failed = any(work_of(task).plan.recipe.problem.attrs.get("communicator") == group_id for task in failed)
    return Result["REMOTE"] if has_failed else 0


def _error_text(_: HostThread, code: int) -> str:
    if code == 0:
        return "no error"
    return f"HCCL_E_{Result(code).name}" if 0 < code <= max(Result) else "unknown error"


_CONFIG = "const HcclCommConfig *config"
COMM.call("HcclGetRootInfo(out HcclRootInfo *rootInfo)", _root_info, "create")
_BY_ROOT = "uint32_t nRanks, in const HcclRootInfo *rootInfo, uint32_t rank"
COMM.call(f"HcclCommInitRootInfo({_BY_ROOT}, out HcclComm *comm)", _from_root_info, "create")
COMM.call(f"HcclCommInitRootInfoConfig({_BY_ROOT}, {_CONFIG}, out HcclComm *comm)", _from_root_info, "create")
COMM.call("HcclCommInitAll(uint32_t ndev, in(ndev) int32_t *devices, out(ndev) HcclComm *comms)", _on_devices, "create")
_BY_TABLE = "const char *clusterInfo, uint32_t rank"
COMM.call(f"HcclCommInitClusterInfo({_BY_TABLE}, out HcclComm *comm)", _from_rank_table, "create")
COMM.call(f"HcclCommInitClusterInfoConfig({_BY_TABLE}, {_CONFIG}, out HcclComm *comm)", _from_rank_table, "create")
COMM.call(
    "HcclCreateSubCommConfig(in HcclComm *comm, uint32_t rankNum, in(rankNum) uint32_t *rankIds, uint64_t subCommId, "
    f"uint32_t subCommRankId, {_CONFIG}, out HcclComm *subComm)",
    _from_parent,
    "create",
)
COMM.call("HcclCommDestroy(HcclComm comm)", _destroy, "create")
COMM.call("HcclGetRankSize(HcclComm comm, out uint32_t *rankSize)", lambda me, comm: comm_of(me, comm).size, "local")
COMM.call("HcclGetRankId(HcclComm comm, out uint32_t *rank)", lambda me, comm: comm_of(me, comm).rank, "local")
COMM.call(
    "HcclGetCommName(HcclComm comm, out char *commName)",
    lambda me, comm: f"communicator {comm_of(me, comm).group_id}",
    "local",
)
COMM.call("HcclGetCommAsyncError(HcclComm comm, out HcclResult *asyncError)", _asynchronous_error)
COMM.call("const char *HcclGetErrorString(HcclResult code)", _error_text, "local")
# Simulated reductions are always deterministic, whatever is set.
COMM.call("HcclSetConfig(HcclConfig config, HcclConfigValue configValue)", lambda *_: None, "local")
COMM.call("HcclGetConfig(HcclConfig config, out HcclConfigValue *configValue)", lambda *_: {"value": 1}, "local")
COMM.unsimulated("HcclCommSuspend(HcclComm comm); HcclCommResume(HcclComm comm)")
