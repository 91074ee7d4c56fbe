"""What only C does with memory: further ways to allocate and free it, host memory for kernels, and tasks on words."""

from dataclasses import dataclass, field
from typing import Any

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import located
from npudbg.frontends.native.declarations import FUNCTIONS
from npudbg.frontends.native.headers import RT
from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES, TYPE_NAMES, Spec
from npudbg.runtime.ops import copies, devices, launches, memory, pools, streams, virtual_memory, words
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread

HOST, DEVICE, _UNREGISTERED, _MANAGED = range(4)
"""The types of a location."""
_HOST_PAGE_BYTES = 4096
_REDUCTIONS = {10: "Add", 11: "Maximum", 12: "Minimum"}
_OVERWRITE = 13


@dataclass
class _Memory:
    """What a process has told the runtime about its memory."""

    registered: dict[int, int] = field(default_factory=dict)
    """The size of each registered range of host memory, by its start."""
    managed: set[int] = field(default_factory=set)
    pool_of: dict[int, int] = field(default_factory=dict)
    """The stream-ordered pool of each of their buffers."""


def _allocate(me: HostThread, size_bytes: int, policy: int, padded: bool = True) -> int:
    """Allocate device memory. On a board the program follows the pointer itself."""
    address = memory.allocate(me, size_bytes, policy, padded)
    if me.cluster.options.run_mode == "device":
        memory.peek(me, Place("device", address), size_bytes, write=True)
    return address


@compound
def _allocate_managed(me: HostThread, size_bytes: int, _: int) -> int:
    """Allocate memory that both sides reach. It is pinned host memory, which the kernels are let at."""
    virtual_memory.show_host_memory(me)
    pointer = memory.allocate_pinned(me, size_bytes).pointer
    me.process.part(_Memory).managed.add(pointer)
    return pointer


def _free(me: HostThread, pointer: int) -> None:
    if pointer in me.process.part(_Memory).managed:
        me.process.part(_Memory).managed.remove(pointer)
        memory.free_pinned(me, me.process.locate(pointer))
    else:
        memory.free(me, me.process.locate(pointer), None, True)


@compound
def _free_after_sync(me: HostThread, pointer: int) -> None:
    devices.synchronize(me, -1)
    _free(me, pointer)


@compound
def _free_host_after_sync(me: HostThread, pointer: int) -> None:
    devices.synchronize(me, -1)
    memory.free_pinned(me, me.process.locate(pointer))


def _register(me: HostThread, pointer: int, size_bytes: int, _: int) -> int:
    """Let kernels reach a range of host memory, and return the pointer for them, which is the host's own."""
    registered = me.process.part(_Memory).registered
    if pointer == 0 or size_bytes == 0 or me.process.locate(pointer).space == "device":
        raise NpuError(Code.INVALID_PARAM, "the range is empty, or is not in host memory")
    if any(start < pointer + size_bytes and pointer < start + size for start, size in registered.items()):
        raise NpuError(Code.HOST_MEMORY_ALREADY_REGISTERED, "some of the range is registered already")
    virtual_memory.show_host_memory(me)
    registered[pointer] = size_bytes
    return pointer


def _is_registered(me: HostThread, pointer: int) -> bool:
    return any(start <= pointer < start + size for start, size in me.process.part(_Memory).registered.items())


def _device_pointer(me: HostThread, pointer: int, _: int) -> int:
    if not _is_registered(me, pointer):
        raise NpuError(Code.HOST_MEMORY_NOT_REGISTERED, "the host memory is not registered")
    return pointer


def _unregister(me: HostThread, pointer: int) -> None:
    if me.process.part(_Memory).registered.pop(pointer, None) is None:
        raise NpuError(Code.HOST_MEMORY_NOT_REGISTERED, "no registered range starts at the pointer")


def _attributes(me: HostThread, pointer: int) -> dict[str, Any]:
    if pointer == 0:
        raise NpuError(Code.INVALID_PARAM, "the pointer is null")
    place = me.process.locate(pointer)
    if share := me.process.share_at(place):
        return {"location": {"id": share.number, "type": DEVICE}, "pageSize": virtual_memory.GRANULARITY_BYTES}
    kind = HOST if place.space == "pinned" or _is_registered(me, pointer) else _UNREGISTERED
    if place.region and place.region.pointer in me.process.part(_Memory).managed:
        kind = _MANAGED
    return {"location": {"type": kind}, "pageSize": _HOST_PAGE_BYTES}


def _address_range(me: HostThread, pointer: int) -> tuple[int, int]:
    place = me.process.locate(pointer)
    share = me.process.share_at(place)
    if place.region and place.pinned_allocation:
        return place.region.pointer, place.region.size_bytes
    allocation = share.device.allocation_at(place.address or 0) if share else None
    if allocation is None:
        raise NpuError(Code.PARAM_INVALID, "the pointer lies in no allocation")
    if allocation.actual_bytes == 0:
        return virtual_memory.mapping_at(me, pointer)[:2]
    return allocation.address, allocation.size_bytes


def _reduce(
    me: HostThread, dst: Place, src: Place, size_bytes: int, kind: int, dtype: int, stream: int, _: int
) -> None:
    name = TYPE_NAMES.get(dtype, "")
    if dst.is_null or src.is_null or name not in EVERY_TYPE or kind not in (*_REDUCTIONS, _OVERWRITE):
        raise NpuError(Code.INVALID_PARAM, "a pointer is null, or the data type or the kind is unknown")
    elements, rest = divmod(size_bytes, NUMPY_TYPES[name].itemsize)
    if rest or not elements:
        raise NpuError(Code.PARAM_INVALID, f"{size_bytes:,} bytes are no whole number of {name} elements")
    if kind == _OVERWRITE:
        copies.copy(me, dst, size_bytes, src, size_bytes, copies.DEVICE_TO_DEVICE, stream)
    else:
        spec = Spec(name, (elements,))
        launches.launch(me, stream, launches.Request(_REDUCTIONS[kind], (spec, spec), (spec,), ()), [dst, src, dst])


def _maintain_cache(me: HostThread, place: Place, size_bytes: int, _: int, stream: int) -> None:
    streams.find(me, stream)
    memory.maintain_cache(me, place, size_bytes)


def _allocate_from_pool(me: HostThread, size_bytes: int, pool: int, stream: int) -> int:
    address = pools.allocate(me, pool, size_bytes, stream)
    me.process.part(_Memory).pool_of[address] = pool
    return address


def _free_to_pool(me: HostThread, pointer: int, stream: int) -> None:
    pool = me.process.part(_Memory).pool_of.get(pointer)
    if pool is None:
        raise NpuError(Code.PARAM_INVALID if pointer else Code.INVALID_PARAM, "the buffer is from no memory pool")
    pools.free(me, pool, me.process.locate(pointer), stream)


# A native program follows pointers itself, so these shared calls do a little more for it.
FUNCTIONS["aclrtMalloc"].body = FUNCTIONS["aclrtMallocCached"].body = _allocate
FUNCTIONS["aclrtFree"].body = _free
RT.enum("aclrtMallocAttrType", "ACL_RT_MEM_ATTR_", "RSV MODULE_ID DEVICE_ID VA_FLAG")
RT.union("aclrtMallocAttrValue", "uint16_t moduleId; uint32_t deviceId; uint32_t vaFlag; uint8_t rsv[8]")
RT.struct("aclrtMallocAttribute", "aclrtMallocAttrType attr; aclrtMallocAttrValue value")
RT.struct("aclrtMallocConfig", "aclrtMallocAttribute *attrs; size_t numAttrs")
RT.call(
    "aclrtMallocWithCfg(out void **devPtr, size_t size, aclrtMemMallocPolicy policy, aclrtMallocConfig *cfg)",
    lambda me, size, policy, _: _allocate(me, size, policy),
    "create",
)
RT.call(
    "aclrtMallocHostWithCfg(out void **ptr, uint64_t size, aclrtMallocConfig *cfg)",
    lambda me, size, _: memory.allocate_pinned(me, size).pointer,
    "create",
)
RT.call("aclrtMemAllocManaged(out void **ptr, uint64_t size, uint32_t flag)", _allocate_managed, "create")
RT.call("aclrtFreeWithDevSync(void *devPtr)", _free_after_sync, "launch")
RT.call("aclrtFreeHostWithDevSync(void *hostPtr)", _free_host_after_sync, "launch")
RT.call(
    "aclrtHostRegister(void *ptr, uint64_t size, aclrtHostRegisterType type, out void **devPtr)", _register, "create"
)
RT.call("aclrtHostRegisterV2(void *ptr, uint64_t size, uint32_t flag)", _register, "create")
RT.call("aclrtHostGetDevicePointer(void *pHost, out void **pDevice, uint32_t flag)", _device_pointer)
RT.call("aclrtHostUnregister(void *ptr)", _unregister, "create")
RT.call("aclrtPointerGetAttributes(const void *ptr, out aclrtPtrAttributes *attributes)", _attributes)
RT.call("aclrtMemGetAddressRange(void *ptr, optional out void **base, optional out size_t *size)", _address_range)

RT.call(
    "aclrtValueWrite(void *devAddr, uint64_t value, uint32_t flag, aclrtStream stream)",
    located(lambda me, place, value, _, stream: words.write(me, place, value, stream), 0),
    "launch",
)
RT.call(
    "aclrtValueWait(void *devAddr, uint64_t value, uint32_t flag, aclrtStream stream)", located(words.wait, 0), "launch"
)
RT.call(
    "aclrtReduceAsync(void *dst, const void *src, uint64_t count, aclrtReduceKind kind, aclDataType type, "
    "aclrtStream stream, void *reserve)",
    located(_reduce, 0, 1),
    "launch",
)
RT.call(
    "aclrtCmoAsync(void *src, size_t size, aclrtCmoType cmoType, aclrtStream stream)",
    located(_maintain_cache, 0),
    "launch",
)

RT.struct(
    "aclrtMemPoolProps",
    "aclrtMemAllocationType allocType; aclrtMemHandleType handleType; aclrtMemLocation location; size_t maxSize; "
    "uint8_t reserved[32]",
)
RT.call(
    "aclrtMemPoolCreate(out aclrtMemPool *memPool, in const aclrtMemPoolProps *poolProps)",
    lambda me, _: pools.create(me, 0, True),
    "create",
)
RT.call("aclrtMemPoolDestroy(aclrtMemPool memPool)", pools.destroy, "create")
RT.call(
    "aclrtMemPoolMallocAsync(out void **ptr, size_t size, aclrtMemPool memPool, aclrtStream stream)",
    _allocate_from_pool,
    "launch",
)
RT.call("aclrtMemPoolFreeAsync(void *ptr, aclrtStream stream)", _free_to_pool, "launch")
RT.call("aclrtMemPoolTrimTo(aclrtMemPool memPool, size_t minBytesToKeep)", pools.trim)
