"""Virtual memory in C."""

from typing import Any

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.native.api.memory import DEVICE
from npudbg.frontends.native.headers import RT
from npudbg.runtime.ops import virtual_memory
from npudbg.runtime.state.process import HostThread

_READ_AND_WRITE = 3


def _device_of(properties: dict[str, Any]) -> int:
    if properties["location"]["type"] != DEVICE:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "npudbg simulates physical memory only on a device")
    return int(properties["location"]["id"])


def _granularity(me: HostThread, properties: dict[str, Any], option: int) -> int:
    me.process.share(_device_of(properties))
    if option not in (0, 1):
        raise NpuError(Code.INVALID_PARAM, f"{option} is no kind of granularity")
    return virtual_memory.GRANULARITY_BYTES


def _map(me: HostThread, address: int, size_bytes: int, offset: int, handle: int, flags: int) -> None:
    if address == 0 or offset or flags:
        raise NpuError(Code.INVALID_PARAM, "the address must not be null, and the offset and the flags must be 0")
    virtual_memory.map_physical(me, address, size_bytes, handle)


def _set_access(me: HostThread, address: int, size_bytes: int, rights: tuple[dict[str, Any], ...]) -> None:
    """Check the range. A mapping can be read and written from the start, whatever rights it is given."""
    if not rights or size_bytes == 0:
        raise NpuError(Code.INVALID_PARAM, "the range or the list of rights is empty")
    virtual_memory.mapping_at(me, address)
    virtual_memory.mapping_at(me, address + size_bytes - 1)


def _access(me: HostThread, address: int, _: object) -> int:
    virtual_memory.mapping_at(me, address)
    return _READ_AND_WRITE


RT.call(
    "aclrtMemGetAllocationGranularity(in aclrtPhysicalMemProp *prop, aclrtMemGranularityOptions option, "
    "out size_t *granularity)",
    _granularity,
)
RT.call(
    "aclrtReserveMemAddress(out void **virPtr, size_t size, size_t alignment, void *expectPtr, uint64_t flags)",
    lambda me, size, *_: virtual_memory.reserve(me, size),
    "create",
)
RT.call("aclrtReleaseMemAddress(void *virPtr)", virtual_memory.release, "create")
RT.call(
    "aclrtMallocPhysical(out aclrtDrvMemHandle *handle, size_t size, in const aclrtPhysicalMemProp *prop, "
    "uint64_t flags)",
    lambda me, size, properties, _: virtual_memory.create_physical(me, size, _device_of(properties)),
    "create",
)
RT.call("aclrtFreePhysical(aclrtDrvMemHandle handle)", virtual_memory.free_physical, "create")
RT.call(
    "aclrtMapMem(void *virPtr, size_t size, size_t offset, aclrtDrvMemHandle handle, uint64_t flags)", _map, "create"
)
RT.call("aclrtUnmapMem(void *virPtr)", virtual_memory.unmap, "create")
RT.call("aclrtMemSetAccess(void *virPtr, size_t size, in(count) aclrtMemAccessDesc *desc, size_t count)", _set_access)
RT.call("aclrtMemGetAccess(void *virPtr, in aclrtMemLocation *location, out uint64_t *flag)", _access)
RT.call(
    "aclrtMemRetainAllocationHandle(void *virPtr, out aclrtDrvMemHandle *handle)",
    lambda me, address: virtual_memory.open_physical(me, virtual_memory.mapping_at(me, address)[2].number),
)
