"""Memory, events and notifies that one process of a run exports and another imports.

An export gets a number, which the program passes on in whatever form its call has: a text, a word or a struct.
"""

import ctypes
import os
from dataclasses import dataclass, field
from typing import Any

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.native import program
from npudbg.frontends.native.accesses import learn_from_other_processes
from npudbg.frontends.native.headers import RT
from npudbg.frontends.native.structs import read_array
from npudbg.runtime.ops import devices, events, virtual_memory
from npudbg.runtime.ops.virtual_memory import Physical
from npudbg.runtime.services.loans import begin_sharing
from npudbg.runtime.state.objects import Event, Notify
from npudbg.runtime.state.process import HostThread, Process

_KEY = "npudbg-{:08}"
_KEY_BYTES = len(_KEY.format(0)) + 1
_MEMORY_FLAG, _NOTIFY_FLAG = 0x1, 0x2
"""In an export, the flag that lets any process import. In an import, the one that enables peer access."""
_FIRST_NUMBER = 0x5EA0


@dataclass
class _Export:
    noun: str
    target: int
    """A device address, the id of an event or a notify, or the number of physical memory."""
    process: Process
    allowed_pids: set[int] | None
    """None if any process may import it."""
    users: list[Process] = field(default_factory=list)


class _Exports(list[_Export]):
    """A cluster's exports."""


def _export(me: HostThread, noun: str, target: int, is_open: object) -> int:
    exports = me.cluster.part(_Exports)
    begin_sharing(me)
    exports.append(_Export(noun, target, me.process, None if is_open else set(), [me.process]))
    return _FIRST_NUMBER + len(exports) - 1


def _find(me: HostThread, noun: str, number: int) -> _Export:
    exports = me.cluster.part(_Exports)
    index = number - _FIRST_NUMBER
    if not (0 <= index < len(exports) and exports[index].noun == noun):
        why = f"no process of this run has exported such {noun}. Start all of them from one `npudbg run`"
        raise NpuError(Code.PARAM_INVALID, why)
    return exports[index]


def _import(me: HostThread, noun: str, number: int, pid: int) -> _Export:
    export = _find(me, noun, number)
    if export.process is not me.process and export.allowed_pids is not None and pid not in export.allowed_pids:
        raise NpuError(Code.DRV_INTERNAL_ERROR, f"the exporter of the {noun} has not allowed this process to import it")
    begin_sharing(me)
    export.users.append(me.process)
    learn_from_other_processes(me)
    return export


def _allow(me: HostThread, noun: str, number: int, pids: tuple[int, ...]) -> None:
    export = _find(me, noun, number)
    if export.allowed_pids is not None:
        export.allowed_pids.update(pids)


def _key(number: int, room: int) -> str:
    if room < _KEY_BYTES:
        raise NpuError(Code.INVALID_PARAM, f"the key needs room for {_KEY_BYTES} bytes, and has {room}")
    return _KEY.format(number)


def _number(key: str) -> int:
    digits = key.removeprefix("npudbg-")[:8]
    return int(digits) if digits.isascii() and digits.isdecimal() else 0


def _sharing(*arguments: object) -> tuple[object, ...]:
    """Have the library report from now on how this process hears from others, and return the arguments."""
    program.switches.shares_memory = True
    return arguments


def _with_pid(*arguments: object) -> tuple[object, ...]:
    return _sharing(*arguments, os.getpid())


def _export_memory(me: HostThread, pointer: int, size_bytes: int, room: int, flags: int) -> str:
    place = me.process.locate(pointer)
    share = me.process.share_at(place)
    allocation = share.device.allocation_at(place.address or 0) if share else None
    if (
        allocation is None
        or size_bytes == 0
        or (place.address or 0) + size_bytes > allocation.address + allocation.actual_bytes
    ):
        raise NpuError(Code.PARAM_INVALID if pointer else Code.INVALID_PARAM, "the range lies in no device allocation")
    return _key(_export(me, "memory", place.address or 0, flags & _MEMORY_FLAG), room)


def _import_memory(me: HostThread, key: str, flags: int, pid: int) -> int:
    """Return the exporter's own pointer, since all processes of a run have the same device addresses."""
    here = me.require_context().share
    address = _import(me, "memory", _number(key), pid).target
    there = me.process.share_at(me.process.locate(address))
    if flags & _MEMORY_FLAG and there and there is not here and there in me.process.visible:
        devices.set_peer_access(me, there.number, True)
    return address


def _close_memory(me: HostThread, key: str) -> None:
    export = _find(me, "memory", _number(key))
    if me.process not in export.users:
        raise NpuError(
            Code.PARAM_INVALID, "the process has neither exported nor imported that memory, or has closed it"
        )
    export.users.remove(me.process)


def _export_physical(me: HostThread, handle: int, flags: int) -> int:
    return _export(me, "physical memory", me.process.handles.get(handle, Physical).number, flags & _MEMORY_FLAG)


def _import_physical(me: HostThread, number: int, pid: int) -> int:
    return virtual_memory.open_physical(me, _import(me, "physical memory", number, pid).target)


def _word_at(address: int) -> int:
    """Return the number of an export, which begins a handle of either type."""
    return int(next(iter(read_array("uint64_t", address, 1)), 0))


def _export_physical_v2(me: HostThread, handle: int, flags: int, _: int, address: int) -> int:
    if address == 0:
        raise NpuError(Code.INVALID_PARAM, "shareableHandle is a null pointer")
    return _export_physical(me, handle, flags)


def _write_word(number: int, *arguments: int) -> None:
    ctypes.c_uint64.from_address(arguments[-1]).value = number


def _export_event(me: HostThread, handle: int) -> dict[str, Any]:
    event = me.process.handles.get(handle, Event)
    if not event.is_exportable:
        raise NpuError(Code.PARAM_INVALID, f"the event {event.name} was not created with ACL_EVENT_IPC")
    return {"reserved": _KEY.format(_export(me, "event", event.id, is_open=True))}


def _import_event(me: HostThread, handle: dict[str, Any]) -> int:
    return events.open_shared(me, _import(me, "event", _number(handle["reserved"]), 0).target)


def _export_notify(me: HostThread, handle: int, room: int, flags: int) -> str:
    return _key(_export(me, "notify", me.process.handles.get(handle, Notify).id, flags & _NOTIFY_FLAG), room)


def _allow_notify(me: HostThread, handle: int, pids: tuple[int, ...]) -> None:
    notify = me.process.handles.get(handle, Notify)
    exports = enumerate(me.cluster.part(_Exports), _FIRST_NUMBER)
    numbers = [number for number, export in exports if (export.noun, export.target) == ("notify", notify.id)]
    if not numbers:
        raise NpuError(Code.PARAM_INVALID, f"the notify {notify.name} has not been exported")
    for number in numbers:
        _allow(me, "notify", number, pids)


RT.call("aclrtDeviceGetBareTgid(out int32_t *pid)", lambda _, pid: pid, before=_with_pid)
RT.call(
    "aclrtIpcMemGetExportKey(void *devPtr, size_t size, out(len) char *key, size_t len, uint64_t flags)",
    _export_memory,
    "create",
    before=_sharing,
)
RT.call(
    "aclrtIpcMemSetImportPid(const char *key, in(num) int32_t *pid, size_t num)",
    lambda me, key, pids: _allow(me, "memory", _number(key), pids),
)
RT.call(
    "aclrtIpcMemImportByKey(out void **devPtr, const char *key, uint64_t flags)",
    _import_memory,
    "create",
    before=_with_pid,
)
RT.call("aclrtIpcMemClose(const char *key)", _close_memory, "create")

RT.call(
    "aclrtMemExportToShareableHandle(aclrtDrvMemHandle handle, aclrtMemHandleType handleType, uint64_t flags, "
    "out uint64_t *shareableHandle)",
    lambda me, handle, _, flags: _export_physical(me, handle, flags),
    "create",
    before=_sharing,
)
RT.call(
    "aclrtMemSetPidToShareableHandle(uint64_t shareableHandle, in(pidNum) int32_t *pid, size_t pidNum)",
    lambda me, number, pids: _allow(me, "physical memory", number, pids),
)
RT.call(
    "aclrtMemImportFromShareableHandle(uint64_t shareableHandle, int32_t deviceId, out aclrtDrvMemHandle *handle)",
    lambda me, number, _, pid: _import_physical(me, number, pid),
    "create",
    before=_with_pid,
)
RT.call(
    "aclrtMemExportToShareableHandleV2(aclrtDrvMemHandle handle, uint64_t flags, aclrtMemSharedHandleType shareType, "
    "void *shareableHandle)",
    _export_physical_v2,
    "create",
    before=_sharing,
    after=_write_word,
)
RT.call(
    "aclrtMemSetPidToShareableHandleV2(void *shareableHandle, aclrtMemSharedHandleType shareType, "
    "in(pidNum) int32_t *pid, size_t pidNum)",
    lambda me, number, pids: _allow(me, "physical memory", number, pids),
    before=lambda address, _, pids: (_word_at(address), pids),
)
RT.call(
    "aclrtMemImportFromShareableHandleV2(void *shareableHandle, aclrtMemSharedHandleType shareType, uint64_t flags, "
    "out aclrtDrvMemHandle *handle)",
    _import_physical,
    "create",
    before=lambda address, *_: _with_pid(_word_at(address)),
)

RT.call("aclrtIpcGetEventHandle(aclrtEvent event, out aclrtIpcEventHandle *handle)", _export_event, "create")
RT.call("aclrtIpcOpenEventHandle(aclrtIpcEventHandle handle, out aclrtEvent *event)", _import_event, "create")
RT.call(
    "aclrtNotifyGetExportKey(aclrtNotify notify, out(len) char *key, size_t len, uint64_t flags)",
    _export_notify,
    "create",
)
RT.call("aclrtNotifySetImportPid(aclrtNotify notify, in(num) int32_t *pid, size_t num)", _allow_notify)
RT.call(
    "aclrtNotifyImportByKey(out aclrtNotify *notify, const char *key, uint64_t flags)",
    lambda me, key, _, pid: events.open_shared(me, _import(me, "notify", _number(key), pid).target),
    "create",
    before=_with_pid,
)
