"""`acl.rt`: devices and contexts."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import RT, with_last
from npudbg.runtime.ops import devices, streams
from npudbg.runtime.state.process import HostThread
from npudbg.settings.visible_devices import VARIABLE


def _device_count(me: HostThread) -> int:
    if not me.process.visible:
        raise NpuError(Code.NO_DEVICE, f"{VARIABLE} leaves no device")
    return len(me.process.visible)


def _device_info(me: HostThread, number: int, attribute: int) -> int:
    me.process.share(number)
    chip = me.cluster.chip
    values = {1: chip.cores.aicpu, 101: chip.cores.cube, 102: chip.cores.cube, 201: chip.cores.vector}
    values |= {204: chip.buffers.ub_bytes, 301: chip.memory.size_bytes, 302: chip.memory.l2_bytes}
    if attribute not in values:
        raise NpuError(Code.INVALID_PARAM, f"npudbg does not support the device attribute {attribute}")
    return values[attribute]


def _utilization(me: HostThread, number: int) -> dict[str, int]:
    """Return the percentage of each kind of core that is busy now; -1 where the chip has none, and for memory."""
    device = me.process.share(number).device
    rates = {}
    for name in ("cube", "vector", "aicpu"):
        cores = device.resources.get(name)
        rates[f"{name}_utilization"] = 100 * (cores.capacity - cores.free) // cores.capacity if cores else -1
    return rates | {"memory_utilization": -1, "utilization_extend": 0}


def _utilization_in_c(me: HostThread, number: int) -> dict[str, int]:
    rates = _utilization(me, number)
    return {f"{name}Utilization": rates[f"{name}_utilization"] for name in ("cube", "vector", "aicpu", "memory")}


def _set_saturation(me: HostThread, mode: int) -> None:
    if mode not in (0, 1):
        raise NpuError(Code.INVALID_PARAM, f"{mode} is no overflow mode")
    devices.set_saturation(me, mode == 0)


RT.code("set_device", "aclrtSetDevice(int32_t deviceId)", devices.set_device, "create")
RT.code("reset_device", "aclrtResetDevice(int32_t deviceId)", with_last(devices.reset_device, False), "create")
RT.code(
    "reset_device_force", "aclrtResetDeviceForce(int32_t deviceId)", with_last(devices.reset_device, True), "create"
)
RT.values("get_device", "aclrtGetDevice(out int32_t *deviceId)", lambda me: devices.current_context(me).share.number)
RT.values("get_device_count", "aclrtGetDeviceCount(out uint32_t *count)", _device_count, "local")
RT.values(
    "get_run_mode",
    "aclrtGetRunMode(out aclrtRunMode *runMode)",
    lambda me: int(me.cluster.options.run_mode == "host"),
    "local",
)
RT.code("synchronize_device", "aclrtSynchronizeDevice()", with_last(devices.synchronize, -1))
RT.code("synchronize_device_with_timeout", "aclrtSynchronizeDeviceWithTimeout(int32_t timeout)", devices.synchronize)
RT.values(
    "query_device_status",
    "aclrtQueryDeviceStatus(int32_t deviceId, out aclrtDeviceStatus *status)",
    lambda me, number: int(me.process.share(number).device.broken_by is not None),
)
RT.values(
    "get_device_info", "aclrtGetDeviceInfo(uint32_t deviceId, aclrtDevAttr attr, out int64_t *value)", _device_info
)
RT.values("get_device_utilization_rate", "i", _utilization, fallback={})
RT.header.call("aclrtGetDeviceUtilizationRate(int32_t deviceId, out aclrtUtilizationInfo *info)", _utilization_in_c)
RT.values(
    "device_get_stream_priority_range",
    "aclrtDeviceGetStreamPriorityRange(optional out int32_t *least, optional out int32_t *greatest)",
    lambda *_: (streams.LOWEST_PRIORITY, 0),
    "local",
)
RT.code("set_device_sat_mode", "aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode)", _set_saturation)
RT.values(
    "get_device_sat_mode",
    "aclrtGetDeviceSatMode(out aclrtFloatOverflowMode *mode)",
    lambda me: int(not devices.current_context(me).share.saturates),
)
RT.values(
    "create_context",
    "aclrtCreateContext(out aclrtContext *context, int32_t deviceId)",
    devices.create_context,
    "create",
)
RT.code("destroy_context", "aclrtDestroyContext(aclrtContext context)", devices.destroy_context, "create")
RT.code("set_context", "aclrtSetCurrentContext(aclrtContext context)", devices.set_context)
RT.values(
    "get_context", "aclrtGetCurrentContext(out aclrtContext *context)", lambda me: devices.current_context(me).handle
)
