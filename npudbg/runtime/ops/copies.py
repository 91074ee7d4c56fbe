"""Copies and memsets."""

from typing import cast

from npudbg._core.engine import Action, Task
from npudbg.chips.cost import copy_cost
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Problem
from npudbg.kernels.tensors import Array, Spec
from npudbg.runtime.device import faults
from npudbg.runtime.device.plans import Draft, Plans, control_work, plan_for, work_on
from npudbg.runtime.ops import graphs, pools, streams
from npudbg.runtime.ops.recorded import NO_OPERATION, operation
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.host_memory import BadPointer, Place
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import Plan, Work

HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, ANY_KIND, HOST_TO_DEVICE_BUFFER = range(6)
OVERFLOW_STATUS_BYTES = 64

Sides = tuple[bool, bool]
"""Whether the source, and whether the destination, is on a device."""
_KINDS: dict[int, Sides] = {
    HOST_TO_HOST: (False, False),
    HOST_TO_DEVICE: (False, True),
    DEVICE_TO_HOST: (True, False),
    DEVICE_TO_DEVICE: (True, True),
    HOST_TO_DEVICE_BUFFER: (False, True),
}
_NAMES_AND_ENGINES: dict[Sides, tuple[str, str]] = {
    (False, True): ("H2D", "to_device"),
    (True, False): ("D2H", "to_host"),
    (True, True): ("D2D", "on_device"),
    (False, False): ("H2H", "on_device"),
}
_HOST_BYTES_PER_NS = 10
_LARGEST = 1 << 48


def _check(dst: Place, dst_max: int, src: Place, count: int, kind: int) -> None:
    if dst.is_null or src.is_null:
        raise NpuError(Code.INVALID_PARAM, "the source or the destination is a null pointer")
    if kind != ANY_KIND and kind not in _KINDS:
        raise NpuError(Code.INVALID_PARAM, f"{kind} is no copy kind")
    if count > min(dst_max, _LARGEST):
        raise NpuError(Code.PARAM_INVALID, f"{count:,} bytes are more than the destination's {dst_max:,}")


def _sides(src: Place, dst: Place) -> Sides:
    return src.space == "device", dst.space == "device"


def _check_kind(kind: int, src: Place, dst: Place) -> None:
    if kind != ANY_KIND and _KINDS[kind] != _sides(src, dst):
        raise NpuError(Code.PARAM_INVALID, f"kind {kind} does not fit a copy from {src.space} to {dst.space} memory")


def _stream(me: HostThread, handle: int | None) -> Stream:
    return streams.own_stream(me) if handle is None else streams.find(me, handle)


def _check_place(me: HostThread, place: Place, size_bytes: int, write: bool) -> None:
    if place.space == "pinned":
        me.cluster.observer.host_range_given(me, place, size_bytes, write)
    elif place.space == "pageable" and not write:
        place.find_buffer()
        if missing := place.bytes_past_end(size_bytes):
            me.cluster.observer.host_overread(me, size_bytes - missing, size_bytes)
    try:
        place.check(size_bytes, write)
    except BadPointer as error:
        if place.space == "pageable":
            me.cluster.observer.bad_host_range(me, error.message, write)
        raise


def _run(me: HostThread, stream: Stream, work: Work, places: list[Place]) -> None:
    """Queue the task. With no stream, or with pageable memory, the call also waits for it."""
    is_synchronous = stream.number is None
    blocks = is_synchronous or any(place.space == "pageable" for place in places)
    if blocks and me.process.captures:
        graphs.refuse_blocking_copy(me, stream)
    if blocks and not is_synchronous:
        streams.wait_for(me, stream, stream.tail())
        faults.report(me, stream)
    pools.bring_to_device(me, stream, work.operands)
    on_host = {position: place for position, place in enumerate(places) if place.space != "device"}
    if not blocks:
        streams.submit_with(me, stream, work, on_host)
        return
    task = streams.submit(me, stream, work)
    task.payload = on_host
    try:
        streams.wait_for(me, stream, task)
    except BaseException:
        if is_synchronous:  # The program has left the call, and may drop its buffer.
            me.cluster.engine.drop(stream)
        raise
    faults.report(me, stream, up_to=task)


def _copy_plan(me: HostThread, stream: Stream, name: str, engine: str, spec: Spec) -> Plan:
    """Return the plan of a copy. A thread on a far NUMA node loses some of the host link's bandwidth."""
    cluster = me.cluster
    far_node = me.numa_node if name in ("H2D", "D2H") else None
    if far_node is not None and cluster.topology.numa_distance(far_node, stream.context.device.number) == 0:
        far_node = None

    def draft() -> Draft:
        attrs = {} if far_node is None else {"far_numa_node": far_node}
        bandwidth_share = 1 if far_node is None else 1 - cluster.topology.server.far_numa_penalty
        cost = copy_cost(cluster.chip, engine, spec.size_bytes, bandwidth_share)
        return Draft(name, Recipe("copy", None, Problem((spec,), attrs, (spec,))), cost)

    return plan_for(cluster, (name, engine, spec.shape, far_node), draft)


def _copy_on_host(me: HostThread, dst: Place, src: Place, size_bytes: int) -> None:
    """Make a synchronous copy between two host buffers, which needs no task."""
    me.cluster.gate.spend(me, size_bytes // _HOST_BYTES_PER_NS)
    dst.view(size_bytes, True)[:] = src.source_bytes(size_bytes)
    me.cluster.observer.host_accessed(me, src, size_bytes, False)
    me.cluster.observer.host_accessed(me, dst, size_bytes, True)


def _route(me: HostThread, stream: Stream, dst: Place, src: Place) -> tuple[str, str]:
    """Return the name of the copy, and the engine that runs it."""
    sides = _sides(src, dst)
    if all(sides):
        giver = cast(Device, me.cluster.device_at(src.address or 0))
        taker = cast(Device, me.cluster.device_at(dst.address or 0))
        if giver is not taker:
            here = stream.context.share
            if any(end is not here.device and end.number not in here.peers for end in (giver, taker)):
                why = f"a copy from device {giver.number} to {taker.number} needs device_enable_peer_access"
                raise NpuError(Code.PARAM_INVALID, why)
            return "P2P", "to_device" if taker is here.device else "to_host"
    return _NAMES_AND_ENGINES[sides]


def _transfer(
    me: HostThread,
    stream_handle: int | None,
    dst: Place,
    src: Place,
    shape: tuple[int, ...],
    dst_pitch: int | None = None,
    src_pitch: int | None = None,
) -> None:
    stream = _stream(me, stream_handle)
    spec = Spec("uint8", shape)
    source = Operand(spec, src.space, src.address, src_pitch)
    target = Operand(spec, dst.space, dst.address, dst_pitch)
    _check_place(me, src, source.size_bytes, write=False)
    _check_place(me, dst, target.size_bytes, write=True)
    name, engine = _route(me, stream, dst, src)
    if name == "H2H" and stream_handle is None:
        _copy_on_host(me, dst, src, spec.size_bytes)
        return
    plan = _copy_plan(me, stream, name, engine, spec)
    _run(me, stream, work_on(stream.context.share, plan, (source,), (target,)), [src, dst])


@operation("copies.copy")
def copy(
    me: HostThread, dst: Place, dst_max: int, src: Place, count: int, kind: int, stream_handle: int | None
) -> None:
    """Copy bytes. With no stream the copy is synchronous, and goes by the addresses whatever its kind says."""
    if count == 0:
        return
    _check(dst, dst_max, src, count, kind)
    if stream_handle is None:
        if (dst.space, dst.address, dst.pointer) == (src.space, src.address, src.pointer):
            me.call.operation_id = NO_OPERATION  # A replay would take the two pageable places for different ones.
            return
    elif me.cluster.options.run_mode == "host":
        me.require_context()
        if "pageable" in (src.space, dst.space):
            _check_kind(kind, src, dst)
        if not any(_sides(src, dst)):
            raise NpuError(Code.FEATURE_NOT_SUPPORT, "an asynchronous copy cannot go from host to host")
    _transfer(me, stream_handle, dst, src, (count,))


@operation("copies.copy_2d")
def copy_2d(
    me: HostThread,
    dst: Place,
    dst_pitch: int,
    src: Place,
    src_pitch: int,
    width: int,
    height: int,
    kind: int,
    stream_handle: int | None,
) -> None:
    _check(dst, _LARGEST, src, max(dst_pitch, src_pitch) * height, kind)
    if width == 0 or height == 0:
        return
    if width > min(dst_pitch, src_pitch):
        raise NpuError(Code.INVALID_PARAM, f"the width of {width:,} bytes is more than a pitch")
    if kind in (HOST_TO_HOST, HOST_TO_DEVICE_BUFFER):
        raise NpuError(Code.INVALID_PARAM, f"{kind} is no kind of a 2-D copy")
    from_device, to_device = _sides(src, dst)
    may_stay_on_device = stream_handle is not None and me.cluster.chip.features.device_to_device_2d
    stays_on_device = kind == DEVICE_TO_DEVICE or (kind == ANY_KIND and from_device and to_device)
    if (stays_on_device and not may_stay_on_device) or (kind == ANY_KIND and not (from_device or to_device)):
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "this 2-D copy must go from host to device or from device to host")
    is_corrected = kind != DEVICE_TO_DEVICE and {src.space, dst.space} == {"pinned", "device"}
    if not is_corrected:  # The runtime knows pinned memory, so there it goes by the addresses.
        _check_kind(kind, src, dst)
    _transfer(me, stream_handle, dst, src, (height, width), dst_pitch, src_pitch)


def fill_work(me: HostThread, stream: Stream, kind: str, name: str, place: Place, count: int, value: int) -> Work:
    spec = Spec("uint8", (count,))

    def draft() -> Draft:
        recipe = Recipe(kind, None, Problem((), {"value": value}, (spec,)))
        return Draft(name, recipe, copy_cost(me.cluster.chip, "on_device", count // 2))  # It writes, but reads nothing.

    plan = plan_for(me.cluster, (name, count, value), draft)
    return work_on(stream.context.share, plan, (), (Operand(spec, place.space, place.address),))


@operation("copies.memset")
def memset(me: HostThread, place: Place, max_count: int, value: int, count: int, stream_handle: int | None) -> None:
    if count == 0:
        return
    _check(place, max_count, place, count, ANY_KIND)
    stream = _stream(me, stream_handle)
    _check_place(me, place, count, write=True)
    _run(me, stream, fill_work(me, stream, "memset", "memset", place, count, value & 0xFF), [place])


@operation("copies.read_overflow_status")
def read_overflow_status(me: HostThread, place: Place, count: int, stream_handle: int) -> None:
    """Queue a task that writes 64 bytes: the first is 1 if a kernel of the stream overflowed, and the rest are 0."""
    if place.space != "device" or count < OVERFLOW_STATUS_BYTES:
        raise NpuError(Code.INVALID_PARAM, f"the overflow status needs {OVERFLOW_STATUS_BYTES} bytes on the device")
    stream = streams.find(me, stream_handle)
    work = fill_work(me, stream, "control", "overflow status", place, OVERFLOW_STATUS_BYTES, 0)
    work.change_outputs = _write_overflow_status
    streams.submit(me, stream, work)


def _write_overflow_status(task: Task, outputs: list[Array]) -> None:
    outputs[0][0] = cast(Stream, task.stream).overflowed


def _clear_overflow_status(task: Task) -> None:
    cast(Stream, task.stream).overflowed = False


@operation("copies.reset_overflow_status")
def reset_overflow_status(me: HostThread, stream_handle: int) -> None:
    stream = streams.find(me, stream_handle)
    name = "reset overflow status"
    launches = me.cluster.part(Plans).launches
    if name not in launches:
        launches[name] = control_work(stream.context.share, "control", name, Action.RUN)
        launches[name].on_end = _clear_overflow_status
    streams.submit(me, stream, launches[name])
