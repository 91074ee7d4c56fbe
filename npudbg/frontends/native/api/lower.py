"""The `rt*` layer below AscendCL, as far as it needs no binary for the AI Core."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import located, with_last
from npudbg.frontends.native.declarations import Header
from npudbg.runtime.ops import copies, devices, events, memory, streams
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread

_ANY_KIND = 8
_OWN_CODES: dict[int, int] = {Code.INVALID_PARAM: Code.PARAM_INVALID, Code.API_NOT_SUPPORT: Code.FEATURE_NOT_SUPPORT}


def _own_code(code: int) -> int:
    """Return the code of this layer for one of the layer above, which checks its arguments first."""
    return _OWN_CODES.get(code, code)


def _copy(me: HostThread, dst: Place, room: int, src: Place, count: int, kind: int, stream: int | None = None) -> None:
    if not (copies.HOST_TO_HOST <= kind <= copies.DEVICE_TO_DEVICE or kind == _ANY_KIND):
        raise NpuError(Code.PARAM_INVALID, f"{kind} is no copy kind")
    copies.copy(me, dst, room, src, count, copies.ANY_KIND if kind == _ANY_KIND else kind, stream)


def _soc_version(me: HostThread, room: int) -> str:
    if room <= len(me.cluster.chip.name):
        raise NpuError(Code.PARAM_INVALID, f"{room} bytes are too few for the chip's name")
    return me.cluster.chip.name


LOWER = table = Header(
    "runtime/rt.h",
    "runtime",
    "<stdbool.h> <stddef.h> <stdint.h> acl/error_codes/rt_error_codes.h",
    status="rtError_t",
    status_of=_own_code,
)
for _name in ("base", "config", "context", "dev", "event", "kernel", "mem", "stream"):
    Header(f"runtime/{_name}.h", includes=table.path)
table.alias("rtError_t", "int32_t")
table.alias("rtMemType_t", "uint32_t")
table.alias("rtStream_t rtEvent_t rtContext_t", "void *")
table.text("static const int32_t RT_ERROR_NONE = 0;")
table.macros("RT_", "MEMORY_DEFAULT=0x0U MEMORY_HBM=0x2U MEMORY_DDR=0x4U STREAM_PRIORITY_DEFAULT=0")
table.macros("RT_DEV_BINARY_MAGIC_", "ELF=0x43554245U ELF_AIVEC=0x41415246U ELF_AICUBE=0x41494343U")
table.enum("rtMemcpyKind_t", "RT_MEMCPY_", "HOST_TO_HOST HOST_TO_DEVICE DEVICE_TO_HOST DEVICE_TO_DEVICE DEFAULT=8")
table.opaque("rtSmDesc_t rtTaskCfgInfo_t")
table.struct("rtDevBinary_t", "uint32_t magic; uint32_t version; const void *data; uint64_t length")
table.struct("rtHostInputInfo_t", "uint32_t addrOffset; uint32_t dataOffset")
table.struct(
    "rtArgsEx_t",
    "void *args; rtHostInputInfo_t *hostInputInfoPtr; uint32_t argsSize; uint32_t tilingAddrOffset; "
    "uint32_t tilingDataOffset; uint16_t hostInputInfoNum; uint8_t hasTiling; uint8_t isNoNeedH2DCopy; "
    "uint8_t reserved[4]",
)

table.call("rtSetDevice(int32_t devId)", devices.set_device, "create")
table.call("rtDeviceReset(int32_t devId)", with_last(devices.reset_device, False), "create")
table.call("rtGetDevice(out int32_t *devId)", lambda me: devices.current_context(me).share.number)
table.call("rtGetDeviceCount(out int32_t *count)", lambda me: len(me.process.visible), "local")
table.call("rtDeviceSynchronize()", with_last(devices.synchronize, -1))
table.call("rtGetSocVersion(out(maxLen) char *version, uint32_t maxLen)", _soc_version, "local")
table.call("rtStreamCreate(out rtStream_t *stream, int32_t priority)", with_last(streams.create, 0), "create")
table.call("rtStreamDestroy(rtStream_t stream)", with_last(streams.destroy, False), "create")
table.call("rtStreamSynchronize(rtStream_t stream)", with_last(streams.synchronize, -1))
table.call(
    "rtEventCreate(out rtEvent_t *event)", with_last(events.create, "plain", events.SYNC | events.TIME_LINE), "create"
)
table.call("rtEventDestroy(rtEvent_t event)", events.destroy)
table.call("rtEventRecord(rtEvent_t event, rtStream_t stream)", events.record, "launch")
table.call("rtEventSynchronize(rtEvent_t event)", with_last(events.synchronize, -1))
table.call("rtStreamWaitEvent(rtStream_t stream, rtEvent_t event)", events.wait, "launch")
table.call(
    "rtMalloc(out void **devPtr, uint64_t size, rtMemType_t type, uint16_t moduleId)",
    lambda me, size, *_: memory.allocate(me, size, 0, False),
    "create",
)
table.call("rtFree(void *devPtr)", located(memory.free, 0), "launch")
table.call(
    "rtMallocHost(out void **hostPtr, uint64_t size, uint16_t moduleId)",
    lambda me, size, _: memory.allocate_pinned(me, size).pointer,
    "create",
)
table.call("rtFreeHost(void *hostPtr)", located(memory.free_pinned, 0), "launch")
_COPY = "void *dst, uint64_t destMax, const void *src, uint64_t count, rtMemcpyKind_t kind"
table.call(f"rtMemcpy({_COPY})", located(_copy, 0, 2))
table.call(f"rtMemcpyAsync({_COPY}, rtStream_t stream)", located(_copy, 0, 2), "launch")
_MEMSET = "void *devPtr, uint64_t destMax, uint32_t value, uint64_t count"
table.call(f"rtMemset({_MEMSET})", located(with_last(copies.memset, None), 0))
table.call(f"rtMemsetAsync({_MEMSET}, rtStream_t stream)", located(copies.memset, 0), "launch")
table.unsimulated("""
rtDevBinaryRegister(const rtDevBinary_t *binary, void **handle);
rtRegisterAllKernel(const rtDevBinary_t *binary, void **handle);
rtDevBinaryUnRegister(void *handle);
rtFunctionRegister(void *binary, const void *stub, const char *stubName, const void *kernelInfo, uint32_t mode);
rtKernelLaunch(const void *stub, uint32_t blocks, void *args, uint32_t argsSize, rtSmDesc_t *desc, rtStream_t stream);
rtKernelLaunchWithFlagV2(const void *stub, uint32_t blocks, rtArgsEx_t *args, rtSmDesc_t *desc, rtStream_t stream,
    uint32_t flags, const rtTaskCfgInfo_t *config);
rtKernelLaunchWithHandleV2(void *handle, uint64_t tilingKey, uint32_t blocks, rtArgsEx_t *args, rtSmDesc_t *desc,
    rtStream_t stream, const rtTaskCfgInfo_t *config);
""")
