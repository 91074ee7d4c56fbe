"""Communicators, and the collective calls that ranks queue on their streams."""

from typing import get_args

from npudbg._core.engine import Action, Flag
from npudbg.chips.algorithms import Algorithm
from npudbg.chips.cost import Cost
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import KernelFault, Problem
from npudbg.kernels.tensors import EVERY_TYPE, Spec
from npudbg.runtime.device.collectives import REDUCTIONS, RankSide, fail
from npudbg.runtime.device.plans import Draft, plan_for, work_on
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.communicators import CollectiveCall, Communicator, Communicators
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread

_MOST_ELEMENTS = 1 << 48


class _RankSides(dict[tuple[Communicator, int, CollectiveCall], RankSide]):
    """A cluster's sides, by communicator, rank and call, so that a repeated call finds its plan again."""


@operation("communicators.create")
def create(me: HostThread, algorithm: Algorithm | None) -> int:
    """Return the id of a new communicator, which no rank has joined yet."""
    if algorithm not in (None, *get_args(Algorithm)):
        raise NpuError(Code.INVALID_PARAM, f"{algorithm!r} is no algorithm. Choose {', '.join(get_args(Algorithm))}")
    group_id = me.cluster.recording.new_id("communicator")
    me.cluster.part(Communicators).by_id[group_id] = Communicator(group_id, 0, algorithm)
    return group_id


@operation("communicators.join")
def join(me: HostThread, group_id: int, size: int, rank: int, device: int) -> None:
    group = me.cluster.part(Communicators).by_id[group_id]
    device = me.process.share(device).device.number
    if not 0 <= rank < size or group.size not in (0, size):
        raise NpuError(Code.INVALID_PARAM, f"rank {rank} of {size} does not fit into a group of {group.size or size}")
    if rank in group.devices or device in group.devices.values():
        raise NpuError(Code.INVALID_PARAM, f"{group.name} has rank {rank}, or a rank on device {device}, already")
    group.size = size
    group.devices[rank] = device


def _check(group: Communicator, rank: int, call: CollectiveCall) -> None:
    if call.dtype not in EVERY_TYPE or not 0 <= call.elements < _MOST_ELEMENTS:
        raise NpuError(Code.INVALID_PARAM, f"{call.op_type} cannot take {call.elements} elements of {call.dtype}")
    if call.reduction not in (None, *REDUCTIONS):
        raise NpuError(Code.INVALID_PARAM, f"{call.reduction!r} is no reduction. Choose {', '.join(REDUCTIONS)}")
    if call.root is not None and (not 0 <= call.root < group.size or (call.is_pairwise and call.root == rank)):
        raise NpuError(Code.INVALID_PARAM, f"rank {rank} of {group.size} cannot call {call}")


def _operands(call: CollectiveCall, place: Place, elements: int | None) -> tuple[Operand, ...]:
    if not elements:
        return ()
    if place.space != "device":
        raise NpuError(Code.INVALID_PARAM, f"{call.op_type} needs device memory, not {place.space} host memory")
    return (Operand(Spec(call.dtype, (elements,)), "device", place.address),)


@operation("collectives.submit")
def submit(
    me: HostThread, group_id: int, rank: int, stream_handle: int, source: Place, target: Place, *arguments: object
) -> None:
    """Queue one rank's task of a collective. The `arguments` are the fields of a CollectiveCall."""
    cluster = me.cluster
    group = cluster.part(Communicators).joined(group_id, rank)
    call = CollectiveCall._make(arguments)
    stream = streams.find(me, stream_handle)
    _check(group, rank, call)
    if stream.context.device.number != group.devices[rank]:
        why = f"rank {rank} is on device {group.devices[rank]}, but {stream.full_name} is not"
        raise NpuError(Code.STREAM_CONTEXT, why)
    gives, gets = call.sizes(rank, group.size)
    inputs = _operands(call, source, gives)
    outputs = _operands(call, target, gets)
    side = cluster.part(_RankSides).setdefault((group, rank, call), RankSide(cluster, group, rank, call))

    def draft() -> Draft:
        named = {"communicator": group_id, "rank": rank, "reduction": call.reduction, "root": call.root}
        attrs = {name: value for name, value in named.items() if value is not None}
        problem = Problem([one.spec for one in inputs], attrs, [one.spec for one in outputs])
        return Draft(call.op_type, Recipe("collective", call.op_type, problem, foreign=side.kernel), Cost(None, 0, 1))

    work = work_on(stream.context.share, plan_for(cluster, side, draft), inputs, outputs, action=Action.WAIT)
    work.on_submit = side.submitted
    work.on_start = side.arrived
    work.on_end = side.ended
    work.is_work = True
    streams.submit(me, stream, work, Flag())


@operation("collectives.destroy")
def destroy(me: HostThread, group_id: int, rank: int) -> None:
    group = me.cluster.part(Communicators).joined(group_id, rank)
    group.left[rank] = me.call.stack_id
    for instance in list(group.instances.values()):
        me.cluster.observer.collective_changed(instance)


@operation("collectives.abort")
def abort(me: HostThread, group_id: int, why: str) -> None:
    """Make the collectives of this communicator, and of all made after it, fail in place of waiting."""
    for group in list(me.cluster.part(Communicators).by_id.values()):
        if group.id >= group_id:
            group.aborted_by = why
            for instance in list(group.instances.values()):
                fail(me.cluster, instance, Code.SUSPECT_REMOTE_ERROR, KernelFault(why))
