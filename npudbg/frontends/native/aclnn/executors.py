"""Executors: what the first phase of an operator makes, and the second phase runs."""

from functools import partial
from typing import Any

from npudbg.chips.workload import WORKSPACE
from npudbg.diagnosis.codes import AclnnCode
from npudbg.errors import NpuError
from npudbg.frontends.acl.table import forget_launches
from npudbg.frontends.native.aclnn import planning
from npudbg.frontends.native.aclnn.headers import META
from npudbg.frontends.native.aclnn.objects import Objects, Tensor, TensorList, lookup, objects_of
from npudbg.frontends.native.aclnn.planning import Prepared
from npudbg.kernels.aclnn.definition import Definition
from npudbg.kernels.effects import Operand
from npudbg.kernels.tensors import Spec
from npudbg.runtime.ops import launches, streams
from npudbg.runtime.state.host_memory import NOWHERE
from npudbg.runtime.state.process import HostThread, Process

_NOUN = "aclOpExecutor"
_MOST_CACHED = 20_000
_HANDLE_STEP = 0x10


class Executors:
    """The live executors of one process."""

    def __init__(self, process: Process) -> None:
        self.objects = process.part(Objects)
        self.last_handle = 0x7D00_0000_0000
        self.ordinary: dict[int, Prepared] = {}
        self.repeatable: dict[int, Prepared] = {}

    def get(self, me: HostThread, handle: int, is_destroying: bool = False) -> Prepared:
        if prepared := self.ordinary.get(handle) or self.repeatable.get(handle):
            return prepared
        if not handle:
            raise NpuError(AclnnCode.INNER_NULLPTR, "the executor is null")
        self.objects.refuse_if_dead(me, handle, _NOUN, is_destroying)
        raise NpuError(AclnnCode.PARAM_INVALID, "the value passed as the executor is no live executor")


def _executors(me: HostThread) -> Executors:
    return me.process.part(Executors, me.process)


def first_phase(definition: Definition, me: HostThread, *arguments: Any) -> tuple[int, int]:
    """Check an operator's arguments. Return the size of its workspace, and an executor."""
    executors = _executors(me)
    known = executors.objects.prepared
    prepared = known.get((definition, arguments))
    if prepared is None:
        if len(known) >= _MOST_CACHED:
            known.clear()
        prepared = known[definition, arguments] = planning.prepare(me, executors.objects, definition, arguments)
    executors.last_handle += _HANDLE_STEP
    executors.ordinary[executors.last_handle] = prepared
    return prepared.planned.workspace_bytes, executors.last_handle


def _overlapped(workspace: range, prepared: Prepared) -> str | None:
    """Return the name of a parameter whose bytes the workspace overlaps."""
    planned = prepared.planned
    for start, layout, source in zip(prepared.starts, planned.layouts, planned.sources, strict=True):
        if start and layout and source:
            address = start[0].address + start[1]
            size_bytes = Operand(layout.spec, "device", address, None, layout.strides).size_bytes
            if address < workspace.stop and workspace.start < address + size_bytes:
                return prepared.definition.parameters[source[0]].name
    return None


def _usable_bytes(me: HostThread, prepared: Prepared, workspace: int, size_bytes: int) -> int:
    """Judge the workspace that the program gives, and return how much of it the task writes."""
    needed = prepared.planned.workspace_bytes
    op_type = prepared.planned.request.op_type
    given = size_bytes if workspace else 0
    if given < needed:
        me.cluster.observer.workspace_too_small(me, op_type, given, needed)
        if not workspace and size_bytes:
            raise NpuError(AclnnCode.PARAM_NULLPTR, f"{op_type}: the workspace is null, but its size is {size_bytes}")
    usable = min(given, needed)
    if usable and (name := _overlapped(range(workspace, workspace + usable), prepared)):
        me.cluster.observer.workspace_overlaps(me, op_type, name)
        return 0
    return usable


def _launch(
    me: HostThread, prepared: Prepared, workspace: int, size_bytes: int, stream_handle: int
) -> launches.Repeat | None:
    request, layouts, _, needed_bytes = prepared.planned
    if not any(spec.elements for spec in request.outputs):
        streams.find(me, stream_handle)
        return None
    locate = me.process.locate
    places = [
        locate(start[0].address + start[1]) if start and start[0].address else NOWHERE for start in prepared.starts
    ]
    strides = [layout.strides if layout else None for layout in layouts]
    usable_bytes = _usable_bytes(me, prepared, workspace, size_bytes) if needed_bytes else 0
    if usable_bytes:
        request = request._replace(outputs=(*request.outputs, Spec("uint8", (usable_bytes,), WORKSPACE)))
        places.append(locate(workspace))
        strides.append(None)
    repeat = launches.launch(me, stream_handle, request, places, strides=strides)
    return repeat if usable_bytes == needed_bytes else None


def second_phase(
    me: HostThread, workspace: int, size_bytes: int, handle: int, stream_handle: int
) -> launches.Repeat | None:
    """Queue an executor's work. Only for a repeatable one may the core do that again by itself."""
    executors = _executors(me)
    prepared = executors.ordinary.pop(handle, None)
    if prepared is None:
        if not handle:
            raise NpuError(AclnnCode.PARAM_NULLPTR, "the executor is null")
        return _launch(me, executors.get(me, handle), workspace, size_bytes, stream_handle)
    executors.objects.end(me, handle, "freed by its launch")
    key = me.context, stream_handle, workspace, size_bytes, executors.objects.changes
    if repeat := prepared.repeats.get(key):
        stream, work, me.call.operation_id = repeat
        me.cluster.gate.submit(me, stream, work)
    else:
        if len(prepared.repeats) >= _MOST_CACHED:
            prepared.repeats.clear()
        prepared.repeats[key] = _launch(me, prepared, workspace, size_bytes, stream_handle)
    return None


def _make_repeatable(me: HostThread, handle: int) -> None:
    executors = _executors(me)
    executors.repeatable[handle] = executors.get(me, handle)
    executors.ordinary.pop(handle, None)


def _destroy(me: HostThread, handle: int) -> None:
    executors = _executors(me)
    executors.get(me, handle, is_destroying=True)
    executors.ordinary.pop(handle, None)
    executors.repeatable.pop(handle, None)
    executors.objects.end(me, handle, "destroyed")
    forget_launches()


def _operands(prepared: Prepared, side: str) -> list[list[Tensor]]:
    """Return the tensors of each parameter that is an `Input` or an `Output`. With no side, those of both in turn."""
    if not side:
        return _operands(prepared, "Input") + _operands(prepared, "Output")
    parameters = prepared.definition.parameters
    wanted = [at for at, one in enumerate(parameters) if (one.is_read if side == "Input" else one.is_written)]
    return [prepared.members.get(at, []) for at in wanted]


def _move(me: HostThread, tensors: list[Any], index: int, address: int) -> None:
    if index >= len(tensors) or tensors[index] is None:
        raise NpuError(AclnnCode.PARAM_INVALID, f"the index is {index}, but there are {len(tensors)} such tensors")
    if tensors[index].address != address:
        tensors[index].address = address
        objects_of(me).changed()


def _require_pointers(*pointers: int) -> None:
    if not all(pointers):
        raise NpuError(AclnnCode.INNER_NULLPTR, "the executor, the tensor or the address is null")


def _rebind(side: str, me: HostThread, handle: int, index: int, tensor_handle: int, address: int) -> None:
    _require_pointers(handle, tensor_handle, address)
    lookup(me, tensor_handle, Tensor)
    operands = _operands(_executors(me).get(me, handle), side)
    absent: list[Any] = [None]  # An operand that the call has left out still has an index.
    _move(me, [tensor for members in operands for tensor in members or absent], index, address)


def _rebind_member(side: str, me: HostThread, handle: int, index: int, place: int, of_list: int, address: int) -> None:
    _require_pointers(handle, of_list, address)
    lookup(me, of_list, TensorList)
    operands = _operands(_executors(me).get(me, handle), side)
    _move(me, operands[index] if index < len(operands) else [], place, address)


def _declare() -> None:
    executor = "aclOpExecutor *executor"
    META.call(f"aclSetAclOpExecutorRepeatable({executor})", _make_repeatable, "local")
    META.call(f"aclDestroyAclOpExecutor({executor})", _destroy, "local")
    of_tensor = f"{executor}, size_t index, aclTensor *tensor, void *addr"
    of_member = f"{executor}, size_t irIndex, size_t relativeIndex, aclTensorList *tensors, void *addr"
    for prefix in ("acl", "Acl"):
        for side in ("Input", "Output", ""):
            META.call(f"{prefix}Set{side}TensorAddr({of_tensor})", partial(_rebind, side), "local")
            META.call(f"{prefix}SetDynamic{side}TensorAddr({of_member})", partial(_rebind_member, side), "local")


_declare()
