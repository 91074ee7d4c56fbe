"""What only C asks of the toolkit, devices and contexts."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

from npudbg.chips.catalog import chip_names, load_chip
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import with_last
from npudbg.frontends.native.declarations import Body
from npudbg.frontends.native.headers import BASE, RT
from npudbg.runtime.ops import cores, devices, streams
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import FaultLog

_RELEASE = (9, 1, 0)
"""The release of CANN whose behaviour npudbg models."""
_PACKAGES = ("runtime", "compiler", "ge-compiler", "ge-executor", "hccl", "hcomm", "opbase", "opp", "toolkit", "cann")
_CANN_ATTRIBUTES = (ctypes.c_int * 3)(0, 1, 2)
_CUBE, _VECTOR = range(2)
_NO_ERROR, _MEMORY_ERROR, _, _CORE_ERROR, _LINK_ERROR = range(5)
_OTHER_ERROR = 0xFFFF
_ERROR_TYPES = {
    Code.HBM_MULTI_BIT_ECC_ERROR: _MEMORY_ERROR,
    Code.DEVICE_MEM_ERROR: _MEMORY_ERROR,
    Code.AICORE_EXCEPTION: _CORE_ERROR,
    Code.VECTOR_CORE_EXCEPTION: _CORE_ERROR,
    Code.LINK_ERROR: _LINK_ERROR,
}
_TASK_UPDATE, _CROSS_DEVICE_EVENTS = 1, 21
_OPTIONS = range(3)


@dataclass
class _Settings:
    """What a process has set that changes nothing in the simulation, and that it may ask for again."""

    limiting_streams: dict[HostThread, int] = field(default_factory=dict)
    options: dict[tuple[object, int], int] = field(default_factory=dict)
    """By context, or None for the process, and option."""


def _release_of(package: str) -> tuple[int, int, int]:
    if package.lower() not in _PACKAGES and not package.startswith("ops"):
        raise NpuError(Code.INVALID_FILE, f"the toolkit has no package {package!r}")
    return _RELEASE


def _version_number(_: HostThread, package: str) -> int:
    major, minor, patch = _release_of(package)
    return major * 10**7 + minor * 10**5 + patch * 10**3


def _cann_attribute(me: HostThread, attribute: int) -> int:
    if attribute not in _CANN_ATTRIBUTES:
        raise NpuError(Code.INVALID_PARAM, f"{attribute} is no attribute of the toolkit")
    chip = me.cluster.chip
    return int((chip.features.inf_nan, chip.features.bf16, not chip.features.inf_nan)[attribute])


def _is_compatible(me: HostThread, name: str) -> int:
    """Return whether kernels for that chip run on this one, which holds between chips with the same kind of cores."""
    if name not in chip_names():
        return int(name == me.cluster.chip.name)
    other = load_chip(name)
    return int(
        (other.buffers, bool(other.cores.vector)) == (me.cluster.chip.buffers, bool(me.cluster.chip.cores.vector))
    )


def _verbose_error(me: HostThread, number: int) -> dict[str, Any]:
    device = me.process.share(number).device
    failed = [task for key, task in me.process.part(FaultLog).failed_tasks.items() if key[0] == device.number]
    latest = device.broken_by or max(failed, key=lambda task: task.id, default=None)
    return {"errorType": _ERROR_TYPES.get(Code(latest.code), _OTHER_ERROR) if latest else _NO_ERROR}


def _capability(me: HostThread, number: int, feature: int) -> int:
    me.process.share(number)
    if feature not in (_TASK_UPDATE, _CROSS_DEVICE_EVENTS):
        raise NpuError(Code.PARAM_INVALID, f"{feature} is no feature of a device")
    return int(feature == _TASK_UPDATE and me.cluster.chip.features.capture)


def _device_fact(me: HostThread, number: int, fact: int) -> int:
    me.process.share(number)
    chip = me.cluster.chip
    if not 0 <= fact <= 2:
        raise NpuError(Code.INVALID_PARAM, f"{fact} is no fact about a device")
    return (chip.cores.cube, chip.cores.vector, chip.memory.l2_bytes)[fact]


def _check_kind(kind: int) -> int:
    if kind not in (_CUBE, _VECTOR):
        raise NpuError(Code.PARAM_INVALID, f"{kind} is no kind of core")
    return kind


def _set_stream_limit(me: HostThread, stream: int | None, kind: int, count: int) -> None:
    wanted = (count, -1) if _check_kind(kind) == _CUBE else (-1, count)
    cores.limit(me, stream, *wanted)


def _stream_limit(me: HostThread, stream: int | None, kind: int) -> int:
    return cores.limits(me, stream)[_check_kind(kind)]


def _of_device(body: Body) -> Body:
    """Return the call for a device's limit, given that for a stream's. The device must be the thread's."""

    def call(me: HostThread, number: int, *rest: int) -> object:
        if me.process.share(number) is not me.require_context().share:
            raise NpuError(Code.INVALID_DEVICEID, f"device {number} is not the thread's. Set it first")
        return body(me, None, *rest)

    return call


def _thread_limit(me: HostThread, kind: int) -> int:
    return _stream_limit(me, me.process.part(_Settings).limiting_streams.get(me), kind)


def _use_stream_limits(me: HostThread, handle: int, is_used: bool) -> None:
    streams.find(me, handle)
    if is_used:
        me.process.part(_Settings).limiting_streams[me] = handle
    else:
        me.process.part(_Settings).limiting_streams.pop(me, None)


def _set_option(me: HostThread, option: int, value: int, of_context: bool) -> None:
    if option not in _OPTIONS:
        raise NpuError(Code.INVALID_PARAM, f"{option} is no system parameter")
    me.process.part(_Settings).options[me.require_context() if of_context else None, option] = value


def _option(me: HostThread, option: int, of_context: bool) -> int:
    if option not in _OPTIONS:
        raise NpuError(Code.INVALID_PARAM, f"{option} is no system parameter")
    value = me.process.part(_Settings).options.get((me.require_context() if of_context else None, option))
    if value is None and of_context:
        raise NpuError(Code.SYSPARAMOPT_NOT_SET, f"the system parameter {option} has not been set in this context")
    return value or 0


def _default_stream(me: HostThread) -> int:
    """Return null, which is how every call names the current context's default stream."""
    return devices.current_context(me).default_stream.handle


def _visible_number(me: HostThread, number: int) -> int:
    for share in me.process.visible:
        if share.device.number == number:
            return share.number
    raise NpuError(Code.INVALID_DEVICEID, f"the process cannot see a device {number}")


def _has_peer_access(me: HostThread, number: int, peer: int) -> int:
    return int(me.process.share(peer).device.number in me.process.share(number).peers)


def _dump_arguments(me: HostThread, *_: object) -> None:
    me.cluster.tell("aclopStartDumpArgs writes no files here. The trace has every task's operands: see `npudbg open`.")


RT.call(
    "aclsysGetVersionStr(const char *pkgName, out char *versionStr)",
    lambda _, package: ".".join(map(str, _release_of(package))),
    "local",
)
RT.call("aclsysGetVersionNum(const char *pkgName, out int32_t *versionNum)", _version_number, "local")
BASE.call("aclGetCannAttribute(aclCannAttr cannAttr, out int32_t *value)", _cann_attribute, "local")
BASE.call(
    "aclGetCannAttributeList(out const aclCannAttr **cannAttrList, out size_t *num)",
    lambda _, address: (address, len(_CANN_ATTRIBUTES)),
    "local",
    before=lambda: (ctypes.addressof(_CANN_ATTRIBUTES),),
)
BASE.call("aclGetDeviceCapability(uint32_t deviceId, aclDeviceInfo deviceInfo, out int64_t *value)", _device_fact)
RT.call("aclrtCheckArchCompatibility(const char *socVersion, out int32_t *canCompatible)", _is_compatible, "local")
RT.call("aclrtGetErrorVerbose(int32_t deviceId, out aclrtErrorInfo *errorInfo)", _verbose_error)
RT.call("aclrtGetDeviceCapability(int32_t deviceId, aclrtDevFeatureType feature, out int32_t *value)", _capability)
RT.call("aclrtDevicePeerAccessStatus(int32_t deviceId, int32_t peerDeviceId, out int32_t *status)", _has_peer_access)
RT.call("aclrtCtxGetCurrentDefaultStream(out aclrtStream *stream)", _default_stream)
RT.call(
    "aclrtGetPrimaryCtxState(int32_t deviceId, optional out uint32_t *flags, out int32_t *active)",
    lambda me, number: (0, int(me.process.share(number).default_context is not None)),
)
RT.call(
    "aclrtGetLogicDevIdByUserDevId(int32_t userDevid, out int32_t *logicDevId)",
    lambda me, number: me.process.share(number).device.number,
    "local",
)
RT.call("aclrtGetUserDevIdByLogicDevId(int32_t logicDevId, out int32_t *userDevid)", _visible_number, "local")
for _name in ("LogicDevIdByPhyDevId", "PhyDevIdByLogicDevId"):
    RT.call(f"aclrtGet{_name}(int32_t id, out int32_t *otherId)", lambda me, id: me.cluster.device(id).number, "local")

_LIMIT = "aclrtDevResLimitType type"
RT.call(f"aclrtSetDeviceResLimit(int32_t deviceId, {_LIMIT}, uint32_t value)", _of_device(_set_stream_limit))
RT.call(f"aclrtGetDeviceResLimit(int32_t deviceId, {_LIMIT}, out uint32_t *value)", _of_device(_stream_limit))
RT.call("aclrtResetDeviceResLimit(int32_t deviceId)", _of_device(cores.reset_limit))
RT.call(f"aclrtSetStreamResLimit(aclrtStream stream, {_LIMIT}, uint32_t value)", _set_stream_limit)
RT.call(f"aclrtGetStreamResLimit(aclrtStream stream, {_LIMIT}, out uint32_t *value)", _stream_limit)
RT.call("aclrtResetStreamResLimit(aclrtStream stream)", cores.reset_limit)
RT.call("aclrtUseStreamResInCurrentThread(aclrtStream stream)", with_last(_use_stream_limits, True))
RT.call("aclrtUnuseStreamResInCurrentThread(aclrtStream stream)", with_last(_use_stream_limits, False))
RT.call("aclrtGetResInCurrentThread(aclrtDevResLimitType type, out uint32_t *value)", _thread_limit)

RT.call("aclrtSetSysParamOpt(aclSysParamOpt opt, int64_t value)", with_last(_set_option, False), "local")
RT.call("aclrtGetSysParamOpt(aclSysParamOpt opt, out int64_t *value)", with_last(_option, False), "local")
RT.call("aclrtCtxSetSysParamOpt(aclSysParamOpt opt, int64_t value)", with_last(_set_option, True), "local")
RT.call("aclrtCtxGetSysParamOpt(aclSysParamOpt opt, out int64_t *value)", with_last(_option, True), "local")

BASE.call("aclopStartDumpArgs(uint32_t dumpType, const char *path)", _dump_arguments, "local")
BASE.call("aclopStopDumpArgs(uint32_t dumpType)", _dump_arguments, "local")
