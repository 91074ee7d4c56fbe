"""`acl.rt`: memory, copies and peer access."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import RT, located, with_last
from npudbg.runtime.ops import copies, devices, memory
from npudbg.runtime.state.process import HostThread

_DDR_ATTRIBUTES = (0, 2, 3, 6, 7)
_HBM_ATTRIBUTES = (1, 4, 5, 8, 9)


def _memory_info(me: HostThread, attribute: int) -> tuple[int, int]:
    if attribute not in _DDR_ATTRIBUTES + _HBM_ATTRIBUTES:
        raise NpuError(Code.INVALID_PARAM, f"{attribute} is no memory attribute")
    found = memory.usage(me)
    return (0, 0) if attribute in _DDR_ATTRIBUTES and me.cluster.chip.memory.kind == "HBM" else found


def _enable_peer(me: HostThread, peer: int, flags: int) -> None:
    if flags:
        raise NpuError(Code.INVALID_PARAM, "the flags of peer access must be 0")
    devices.set_peer_access(me, peer, True)


RT.values(
    "malloc",
    "aclrtMalloc(out void **devPtr, size_t size, aclrtMemMallocPolicy policy)",
    with_last(memory.allocate, True),
    "create",
)
RT.values(
    "malloc_cached",
    "aclrtMallocCached(out void **devPtr, size_t size, aclrtMemMallocPolicy policy)",
    with_last(memory.allocate, True),
    "create",
)
RT.values(
    "malloc_align32",
    "aclrtMallocAlign32(out void **devPtr, size_t size, aclrtMemMallocPolicy policy)",
    with_last(memory.allocate, False),
    "create",
)
RT.values(
    "malloc_host",
    "aclrtMallocHost(out void **hostPtr, size_t size)",
    lambda me, size: memory.allocate_pinned(me, size).pointer,
    "create",
)
RT.code("free", "aclrtFree(void *devPtr)", located(with_last(memory.free, None, True), 0), "launch")
RT.code("free_host", "aclrtFreeHost(void *hostPtr)", located(memory.free_pinned, 0), "launch")
RT.code(
    "memcpy",
    "aclrtMemcpy(void *dst, size_t destMax, const void *src, size_t count, aclrtMemcpyKind kind)",
    located(with_last(copies.copy, None), 0, 2),
)
RT.code(
    "memcpy_async",
    "aclrtMemcpyAsync(void *dst, size_t destMax, const void *src, size_t count, aclrtMemcpyKind kind, "
    "aclrtStream stream)",
    located(copies.copy, 0, 2),
    "launch",
)
RT.code(
    "memcpy2d",
    "aclrtMemcpy2d(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height, "
    "aclrtMemcpyKind kind)",
    located(with_last(copies.copy_2d, None), 0, 2),
)
RT.code(
    "memcpy2d_async",
    "aclrtMemcpy2dAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height, "
    "aclrtMemcpyKind kind, aclrtStream stream)",
    located(copies.copy_2d, 0, 2),
    "launch",
)
_memset = located(with_last(copies.memset, None), 0)
_memset_async = located(copies.memset, 0)
RT.code("memset", "KKqK", _memset)  # Python's value may have more than 31 bits.
RT.code("memset_async", "KKqKK", _memset_async, "launch")
RT.header.call("aclrtMemset(void *devPtr, size_t maxCount, int32_t value, size_t count)", _memset)
RT.header.call(
    "aclrtMemsetAsync(void *devPtr, size_t maxCount, int32_t value, size_t count, aclrtStream stream)",
    _memset_async,
    "launch",
)
RT.code("mem_flush", "aclrtMemFlush(void *devPtr, size_t size)", located(memory.maintain_cache, 0))
RT.code("mem_invalidate", "aclrtMemInvalidate(void *devPtr, size_t size)", located(memory.maintain_cache, 0))
RT.values(
    "get_mem_info",
    "aclrtGetMemInfo(aclrtMemAttr attr, out size_t *free, out size_t *total)",
    _memory_info,
    fallback=(0, 0),
)
RT.values(
    "device_can_access_peer",
    "aclrtDeviceCanAccessPeer(out int32_t *canAccessPeer, int32_t deviceId, int32_t peerDeviceId)",
    lambda me, one, other: int(me.process.share(one) is not me.process.share(other)),
)
RT.code("device_enable_peer_access", "aclrtDeviceEnablePeerAccess(int32_t peerDeviceId, uint32_t flags)", _enable_peer)
RT.code(
    "device_disable_peer_access",
    "aclrtDeviceDisablePeerAccess(int32_t peerDeviceId)",
    with_last(devices.set_peer_access, False),
)
