"""Copies and memsets."""

from typing import cast

from npudbg._core.engine import Action, Task
from npudbg.chips.cost import Cost, copy_cost
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Problem
from npudbg.kernels.tensors import Array, Spec
from npudbg.runtime.checks import calls, lifetimes
from npudbg.runtime.device import faults
from npudbg.runtime.ops import pools, streams
from npudbg.runtime.state import capture
from npudbg.runtime.state.host_memory import BadPointer, Place
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import Device, HostThread, Stream
from npudbg.runtime.state.work import Plan, Work, control_work, plan_for, work_on

ANY_KIND = 4
OVERFLOW_STATUS_BYTES = 64
# Whether the source and the destination are on the device, by the kind that says so.
_KINDS = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True), 5: (False, True)}
_ROUTES = {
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


def _sides(src: Place, dst: Place) -> tuple[bool, bool]:
    return src.space == "device", dst.space == "device"


def _stream(machine: Machine, me: HostThread, handle: int | None) -> Stream:
    return streams.own_stream(machine, me) if handle is None else streams.find(machine, me, handle)


def _check_place(machine: Machine, me: HostThread, place: Place, size_bytes: int, write: bool) -> None:
    if place.space == "pinned" and machine.memory_checks:
        lifetimes.check_host_range(machine.memory_checks, me, place, size_bytes, write)
    try:
        place.check(size_bytes, write)
    except BadPointer as error:
        if place.space == "pageable":
            calls.bad_host_range(machine, me, error.message, write)
        raise


def _run(machine: Machine, me: HostThread, stream: Stream, work: Work, places: list[Place]) -> None:
    """Queue the task. With no stream, or with pageable memory, the call also waits for it."""
    blocks = stream.number is None or any(place.space == "pageable" for place in places)
    if blocks and machine.captures:
        capture.refuse_blocking_copy(machine, me, stream)
    if blocks and stream.number is not None:
        streams.wait_for(machine, me, stream, stream.tail(), -1)
        if stream.aborted_at != stream.submitted:
            faults.report(machine, me, stream)
    pools.bring_to_device(machine, me, stream, (*work.inputs, *work.outputs))
    on_host = {position: place for position, place in enumerate(places) if place.space != "device"}
    if not blocks:
        streams.submit_with(machine, me, stream, work, on_host)
        return
    task = streams.submit(machine, me, stream, work)
    task.payload = on_host
    try:
        streams.wait_for(machine, me, stream, task, -1)
    except BaseException:
        if stream.number is None:  # The program has left the call, and may drop its buffer.
            machine.engine.drop(stream)
        raise
    faults.report(machine, me, stream, up_to=task)


def copy_plan(machine: Machine, me: HostThread, stream: Stream, name: str, engine: str, spec: Spec) -> Plan:
    """A thread on a far NUMA node loses some of the host link's bandwidth."""
    node = me.numa_node if name in ("H2D", "D2H") else None
    is_far = node is not None and machine.topology.numa_distance(node, stream.context.device.number) > 0
    share = 1 - machine.topology.server.far_numa_penalty * is_far

    def make() -> tuple[str, Recipe, Cost, int]:
        recipe = Recipe("copy", None, Problem((spec,), {"far_numa_node": node} if is_far else {}, (spec,)))
        return name, recipe, copy_cost(machine.chip, engine, spec.size_bytes, share), 0

    return plan_for(machine, (name, engine, spec.shape, node if is_far else None), make)


def _transfer(
    machine: Machine, me: HostThread, stream_handle: int | None, dst: Place, src: Place, shape: tuple[int, ...],
    pitches: tuple[int | None, int | None] = (None, None),
) -> None:  # fmt: skip
    stream, spec = _stream(machine, me, stream_handle), Spec("uint8", shape)
    target, source = (Operand(spec, p.space, p.address, pitch) for p, pitch in zip((dst, src), pitches, strict=True))
    _check_place(machine, me, src, source.size_bytes, write=False)
    _check_place(machine, me, dst, target.size_bytes, write=True)
    name, engine = _ROUTES[_sides(src, dst)]
    if name == "H2H" and stream_handle is None:
        machine.gate.spend(me, spec.size_bytes // _HOST_BYTES_PER_NS)
        dst.view(spec.size_bytes, True)[:] = src.view(spec.size_bytes, False)
        for place in (src, dst):
            if machine.memory_checks:
                machine.memory_checks.host_uses(me, place, spec.size_bytes, place is dst)
        return
    if name == "D2D":
        giver, taker = (cast(Device, machine.device_at(place.address or 0)) for place in (src, dst))
        if giver is not taker:
            here = stream.context.device
            if any(end is not here and end.number not in here.peers for end in (giver, taker)):
                raise NpuError(
                    Code.PARAM_INVALID,
                    f"a copy from device {giver.number} to {taker.number} needs device_enable_peer_access",
                )
            name, engine = "P2P", "to_device" if taker is here else "to_host"
    plan = copy_plan(machine, me, stream, name, engine, spec)
    _run(machine, me, stream, work_on(machine, stream.context.device, plan, (source,), (target,)), [src, dst])


@operation("copies.copy")
def copy(
    machine: Machine, me: HostThread, dst: Place, dst_max: int, src: Place, count: int, kind: int,
    stream_handle: int | None,
) -> None:  # fmt: skip
    """With no stream the copy is synchronous, and goes by the addresses whatever its kind says."""
    if count == 0:
        return
    _check(dst, dst_max, src, count, kind)
    if stream_handle is None:
        if (dst.space, dst.address, dst.pointer) == (src.space, src.address, src.pointer):
            me.call.operation_id = -1  # A row cannot tell two pageable places apart.
            return
    elif machine.options.run_mode == "host":
        machine.context_of(me)
        sides = _sides(src, dst)
        if "pageable" in (src.space, dst.space) and _KINDS.get(kind, sides) != sides:
            raise NpuError(
                Code.PARAM_INVALID, f"kind {kind} does not fit a copy from {src.space} to {dst.space} memory"
            )
        if not any(sides):
            raise NpuError(Code.FEATURE_NOT_SUPPORT, "an asynchronous copy cannot go from host to host")
    _transfer(machine, me, stream_handle, dst, src, (count,))


@operation("copies.copy_2d")
def copy_2d(
    machine: Machine, me: HostThread, dst: Place, dst_pitch: int, src: Place, src_pitch: int, width: int,
    height: int, kind: int, stream_handle: int | None,
) -> None:  # fmt: skip
    _check(dst, _LARGEST, src, max(dst_pitch, src_pitch) * height, kind)
    if width == 0 or height == 0:
        return
    if width > min(dst_pitch, src_pitch):
        raise NpuError(Code.INVALID_PARAM, f"the width of {width:,} bytes is more than a pitch")
    sides = _sides(src, dst)
    if kind not in (1, 2, ANY_KIND) or (kind == ANY_KIND and sides[0] == sides[1]):
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "a 2-D copy goes from host to device or from device to host")
    if _KINDS.get(kind, sides) != sides:
        raise NpuError(Code.PARAM_INVALID, f"kind {kind} does not fit a copy from {src.space} to {dst.space} memory")
    _transfer(machine, me, stream_handle, dst, src, (height, width), (dst_pitch, src_pitch))


def _fill_work(machine: Machine, stream: Stream, kind: str, name: str, place: Place, count: int, value: int) -> Work:
    spec = Spec("uint8", (count,))
    recipe = Recipe(kind, None, Problem((), {"value": value}, (spec,)))
    cost = copy_cost(machine.chip, "on_device", count // 2)
    plan = plan_for(machine, (name, count, value), lambda: (name, recipe, cost, 0))
    return work_on(machine, stream.context.device, plan, (), (Operand(spec, place.space, place.address),))


@operation("copies.memset")
def memset(
    machine: Machine, me: HostThread, place: Place, max_count: int, value: int, count: int,
    stream_handle: int | None,
) -> None:  # fmt: skip
    if count == 0:
        return
    _check(place, max_count, place, count, ANY_KIND)
    stream = _stream(machine, me, stream_handle)
    _check_place(machine, me, place, count, write=True)
    _run(
        machine,
        me,
        stream,
        _fill_work(machine, stream, "memset", "memset", place, count, value & 0xFF),
        [place],
    )


@operation("copies.read_overflow_status")
def read_overflow_status(machine: Machine, me: HostThread, place: Place, count: int, stream_handle: int) -> None:
    """Queue a task that writes 1 into the first of 64 zero bytes if a kernel of the stream overflowed."""
    if place.space != "device" or count < OVERFLOW_STATUS_BYTES:
        raise NpuError(Code.INVALID_PARAM, f"the overflow status needs {OVERFLOW_STATUS_BYTES} bytes on the device")
    stream = streams.find(machine, me, stream_handle)
    work = _fill_work(machine, stream, "control", "overflow status", place, OVERFLOW_STATUS_BYTES, 0)
    work.change_outputs = _write_overflow_status
    streams.submit(machine, me, stream, work)


def _write_overflow_status(task: Task, outputs: list[Array]) -> None:
    outputs[0][0] = cast(Stream, task.stream).overflowed


@operation("copies.reset_overflow_status")
def reset_overflow_status(machine: Machine, me: HostThread, stream_handle: int) -> None:
    stream, name = streams.find(machine, me, stream_handle), "reset overflow status"
    if name not in machine.launches:
        machine.launches[name] = control_work(machine, stream.context.device, "control", name, Action.RUN)
        machine.launches[name].on_end = lambda task: setattr(task.stream, "overflowed", False)
    streams.submit(machine, me, stream, machine.launches[name])
