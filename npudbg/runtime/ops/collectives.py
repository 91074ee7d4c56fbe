"""Communicators, and the collective calls that ranks queue on their streams."""

from typing import Any, get_args

from npudbg._core.engine import Action, Flag
from npudbg.chips.algorithms import Algorithm
from npudbg.chips.cost import Cost
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import KernelFault, Problem
from npudbg.kernels.tensors import EVERY_TYPE, Spec
from npudbg.runtime.device.collective_values import REDUCTIONS
from npudbg.runtime.device.collectives import RankSide, fail
from npudbg.runtime.device.plans import Draft, plan_for, work_on
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.communicators import OP_TYPES, UNEVEN, CollectiveCall, Communicator, Communicators, OtherRanks
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread

Pieces = tuple[tuple[int, int], ...]
"""The parts of a buffer, in order: the device address and the number of elements of each."""
_MOST_ELEMENTS = 1 << 48
_MOST_SIDES = 20_000
_MOST_RANKS_NAMED = 8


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
        why = f"{group.name} has rank {rank}, or a rank on device {device}, already"
        if group.title:
            why += ". Give each rank a device of its own, as with torch.npu.set_device(LOCAL_RANK)"
        raise NpuError(Code.INVALID_PARAM, why)
    group.size = size
    group.devices[rank] = device
    group.processes[rank] = me.process
    me.process.is_linked = True


@operation("communicators.await_ranks")
def await_ranks(me: HostThread, group_id: int) -> None:
    """Block until all ranks have joined. What each knew to be over by then, all do afterwards."""
    group = me.cluster.part(Communicators).by_id[group_id]
    arrivals = group.arrivals
    for thread, _ in arrivals:
        thread.wake_now()
    arrivals.append((me, me.seen))
    while len(arrivals) < group.size:
        missing = [str(rank) for rank in range(group.size) if rank not in group.devices][:_MOST_RANKS_NAMED]
        me.cluster.gate.wait(me, OtherRanks(f"the other ranks to join {group.name} (missing: {', '.join(missing)})"))
    for _, seen in arrivals:
        me.learn(seen)


@operation("communicators.describe")
def describe(me: HostThread, group_id: int, title: str, job_ranks: tuple[int, ...]) -> None:
    """Give a communicator a framework's name and ranks. Under --ranks, those that do not run are modelled."""
    group = me.cluster.part(Communicators).by_id[group_id]
    group.title = title
    group.job_ranks = job_ranks
    group.has_twins = bool(me.cluster.options.ranks)


@operation("communicators.limit_waits")
def limit_waits(me: HostThread, group_id: int, rank: int, limit_ns: int, wants_timeouts: bool) -> None:
    """Make a rank's tasks fail once they have waited this long for the others."""
    group = me.cluster.part(Communicators).joined(group_id, rank)
    group.limits_ns[rank] = limit_ns
    group.wants_timeouts |= wants_timeouts or bool(me.cluster.options.inject)


@operation("communicators.take_stream")
def take_stream(me: HostThread, stream_handle: int) -> None:
    """Note that a stream is a group's own, which the program knows only through its `Work`."""
    streams.find(me, stream_handle).serves_group = True


def _check(group: Communicator, rank: int, call: CollectiveCall) -> None:
    if call.op_type not in OP_TYPES:
        raise NpuError(Code.INVALID_PARAM, f"{call.op_type!r} is no collective")
    for elements in (call.elements, *call.counts):
        if call.dtype not in EVERY_TYPE or not 0 <= elements < _MOST_ELEMENTS:
            raise NpuError(Code.INVALID_PARAM, f"{call.op_type} cannot take {elements} elements of {call.dtype}")
    lists = 2 if call.op_type == "AlltoAllV" else int(call.op_type in UNEVEN)
    if len(call.counts) != lists * group.size:
        raise NpuError(Code.INVALID_PARAM, f"{call.op_type} of {group.size} ranks has {len(call.counts)} counts")
    if call.reduction not in (None, *REDUCTIONS):
        raise NpuError(Code.INVALID_PARAM, f"{call.reduction!r} is no reduction. Choose {', '.join(REDUCTIONS)}")
    if call.root is not None and (not 0 <= call.root < group.size or (call.is_pairwise and call.root == rank)):
        raise NpuError(Code.INVALID_PARAM, f"rank {rank} of {group.size} cannot call {call}")
    if call.is_pairwise and group.has_twins:
        why = f"--ranks models every rank as a twin of this one, and {call} makes them differ, as in a pipeline"
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{why}. Run all ranks under torchrun, with --timing-only alone")


def _whole(call: CollectiveCall, place: Place, elements: int) -> Pieces:
    if not elements:
        return ()
    if place.space != "device":
        raise NpuError(Code.INVALID_PARAM, f"{call.op_type} needs device memory, not {place.space} host memory")
    return ((place.address or 0, elements),)


def _operands(call: CollectiveCall, pieces: Pieces, elements: int) -> tuple[Operand, ...]:
    lengths = [length for _, length in pieces]
    if sum(lengths) != elements or min(lengths, default=0) < 0:
        raise NpuError(Code.INVALID_PARAM, f"{call} needs {elements:,} elements, and is given {sum(lengths):,}")
    return tuple(Operand(Spec(call.dtype, (length,)), "device", address) for address, length in pieces if length)


@operation("collectives.submit")
def submit(
    me: HostThread, group_id: int, rank: int, stream_handle: int, source: Place, target: Place, *arguments: Any
) -> None:
    """Queue one rank's task of a collective. The `arguments` are the fields of a CollectiveCall."""
    group = me.cluster.part(Communicators).joined(group_id, rank)
    call = CollectiveCall(*arguments)
    _check(group, rank, call)
    gives, gets = call.sizes(rank, group.size)
    submit_pieces(me, group_id, rank, stream_handle, _whole(call, source, gives), _whole(call, target, gets), *call)


@operation("collectives.submit_pieces")
def submit_pieces(
    me: HostThread, group_id: int, rank: int, stream_handle: int, sources: Pieces, targets: Pieces, *arguments: Any
) -> None:
    """Do as `submit` does, with buffers that lie in pieces."""
    cluster = me.cluster
    group = cluster.part(Communicators).joined(group_id, rank)
    call = CollectiveCall(*arguments)
    stream = streams.find(me, stream_handle)
    _check(group, rank, call)
    if stream.context.device.number != group.devices[rank]:
        why = f"rank {rank} is on device {group.devices[rank]}, but {stream.full_name} is not"
        raise NpuError(Code.STREAM_CONTEXT, why)
    gives, gets = call.sizes(rank, group.size)
    inputs = _operands(call, sources, gives)
    outputs = _operands(call, targets, gets)
    sides = cluster.part(_RankSides)
    if len(sides) >= _MOST_SIDES:
        sides.clear()
    side = sides.setdefault((group, rank, call), RankSide(cluster, group, rank, call))
    specs = tuple(one.spec for one in inputs), tuple(one.spec for one in outputs)

    def draft() -> Draft:
        named = {"communicator": group_id, "rank": rank, "reduction": call.reduction, "root": call.root}
        attrs = {name: value for name, value in named.items() if value is not None}
        problem = Problem(specs[0], attrs, specs[1])
        return Draft(call.op_type, Recipe("collective", call.op_type, problem, foreign=side.kernel), Cost(None, 0, 1))

    work = work_on(stream.context.share, plan_for(cluster, (side, specs), draft), inputs, outputs, action=Action.WAIT)
    work.on_submit = side.submitted
    work.on_start = side.arrived
    work.on_end = side.ended
    work.is_work = True
    cluster.part(Communicators).latest_stacks[me.process] = me.call.stack_id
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
            abort_one(me, group.id, why)


@operation("collectives.abort_one")
def abort_one(me: HostThread, group_id: int, why: str) -> None:
    group = me.cluster.part(Communicators).by_id[group_id]
    group.aborted_by = why
    for instance in list(group.instances.values()):
        fail(me.cluster, instance, Code.SUSPECT_REMOTE_ERROR, KernelFault(why))
