"""The headers under `acl/`, with their types and constants. The tables of calls add the functions."""

from npudbg.diagnosis.codes import Code
from npudbg.frontends.native.declarations import Header

_RUNTIME_RANGES = (107, 207, 507)
_GRAPH_ENGINE_RANGE = 145


def _code_name(code: Code) -> str:
    """Return the name that the vendor's headers have for the code."""
    if code // 1000 in _RUNTIME_RANGES:
        return f"ACL_ERROR_RT_{code.name.removeprefix('RT_')}"
    return f"ACL_ERROR_{code.name.removeprefix('ACL_')}"


def _code_macros(*ranges: int) -> str:
    codes = [code for code in Code if code // 1000 in ranges]
    return "\n".join(f"#define {_code_name(code)} {code.value} /* {code.meaning} */" for code in codes)


Header("acl/error_codes/rt_error_codes.h").text("#define ACL_RT_SUCCESS 0\n" + _code_macros(*_RUNTIME_RANGES))
Header("acl/error_codes/ge_error_codes.h").text(_code_macros(_GRAPH_ENGINE_RANGE))

BASE = Header(
    "acl/acl_base.h",
    "ascendcl acl_rt acl_rt_impl",
    "<stdbool.h> <stddef.h> <stdint.h> acl/error_codes/rt_error_codes.h acl/error_codes/ge_error_codes.h",
)
BASE.text("#define ACL_FUNC_VISIBILITY\n#define ACL_DEPRECATED\n#define ACL_DEPRECATED_MESSAGE(message)")
BASE.alias("aclError", "int")
BASE.alias("aclFloat16", "uint16_t")
BASE.alias("aclrtStream aclrtEvent aclrtContext aclrtNotify aclrtCntNotify aclrtLabel aclrtLabelList", "void *")
BASE.alias("aclrtTaskGrp aclrtDrvMemHandle aclrtBinHandle aclrtFuncHandle aclrtArgsHandle aclrtParamHandle", "void *")
BASE.alias("aclmdlRI aclrtMemPool aclrtBinary aclrtMbuf", "void *")
BASE.alias("aclrtAllocatorDesc aclrtAllocator aclrtAllocatorBlock aclrtAllocatorAddr", "void *")
BASE.opaque("aclDataBuffer aclTensorDesc")
BASE.text("static const int ACL_SUCCESS = 0;\nstatic const int ACL_ERROR_NONE = 0;")
BASE.text(
    "\n".join(
        f"static const int {_code_name(code)} = {code.value}; /* {code.meaning} */"
        for code in Code
        if code // 1000 not in (*_RUNTIME_RANGES, _GRAPH_ENGINE_RANGE)
    )
)
BASE.macros(
    "ACL_",
    "OP_DUMP_OP_AICORE_ARGS=0x1U TENSOR_SHAPE_RANGE_NUM=2 TENSOR_VALUE_RANGE_NUM=2 UNKNOWN_RANK=0xFFFFFFFFFFFFFFFE",
)
BASE.enum(
    "aclDataType",
    "ACL_",
    """DT_UNDEFINED=-1 FLOAT FLOAT16 INT8 INT32 UINT8 INT16=6 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING
    COMPLEX64=16 COMPLEX128 BF16=27 INT4=29 UINT1 COMPLEX32=33 HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0
    FLOAT6_E3M2 FLOAT6_E2M3 FLOAT4_E2M1 FLOAT4_E1M2""",
)
BASE.enum(
    "aclFormat",
    "ACL_",
    """FORMAT_UNDEFINED=-1 FORMAT_NCHW FORMAT_NHWC FORMAT_ND FORMAT_NC1HWC0 FORMAT_FRACTAL_Z FORMAT_NC1HWC0_C04=12
    FORMAT_HWCN=16 FORMAT_NDHWC=27 FORMAT_FRACTAL_NZ=29 FORMAT_NCDHW FORMAT_NDC1HWC0=32 FRACTAL_Z_3D FORMAT_NC=35
    FORMAT_NCL=47 FORMAT_FRACTAL_NZ_C0_16=50 FORMAT_FRACTAL_NZ_C0_32""",
)
BASE.enum("aclLogLevel", "ACL_", "DEBUG INFO WARNING ERROR")
BASE.enum("aclMemType", "ACL_MEMTYPE_", "DEVICE HOST HOST_COMPILE_INDEPENDENT")
BASE.enum("aclSysParamOpt", "ACL_OPT_", "DETERMINISTIC ENABLE_DEBUG_KERNEL STRONG_CONSISTENCY")
BASE.enum("aclCannAttr", "ACL_CANN_ATTR_", "UNDEFINED=-1 INF_NAN BF16 JIT_COMPILE")
BASE.enum("aclDeviceInfo", "ACL_DEVICE_INFO_", "UNDEFINED=-1 AI_CORE_NUM VECTOR_CORE_NUM L2_SIZE")
BASE.text("""
void aclAppLog(aclLogLevel logLevel, const char *func, const char *file, uint32_t line, const char *fmt, ...);
#define ACL_APP_LOG(level, fmt, ...) aclAppLog(level, __FUNCTION__, __FILE__, __LINE__, fmt, ##__VA_ARGS__)
""")
Header("acl/acl_base_rt.h", includes=BASE.path)
Header("acl/acl_base_mdl.h", includes=BASE.path)

RT = Header("acl/acl_rt.h", "ascendcl acl_rt", BASE.path)
RT.macros(
    "ACL_EVENT_",
    """SYNC=0x1U CAPTURE_STREAM_PROGRESS=0x2U TIME_LINE=0x8U DEVICE_USE_ONLY=0x10U EXTERNAL=0x20U IPC=0x40U
    RECORD_DEFAULT=0x0U RECORD_EXTERNAL=0x1U WAIT_DEFAULT=0x0U WAIT_EXTERNAL=0x1U""",
)
RT.macros(
    "ACL_STREAM_",
    """FAST_LAUNCH=0x1U FAST_SYNC=0x2U PERSISTENT=0x4U HUGE=0x8U CPU_SCHEDULE=0x10U DEVICE_USE_ONLY=0x20U
    WAIT_VALUE_GEQ=0x0U WAIT_VALUE_EQ=0x1U WAIT_VALUE_AND=0x2U WAIT_VALUE_NOR=0x3U""",
)
RT.macros(
    "ACL_",
    """CONTINUE_ON_FAILURE=0x0U STOP_ON_FAILURE=0x1U NOTIFY_DEFAULT=0x0U NOTIFY_DEVICE_USE_ONLY=0x1U
    MODEL_STREAM_FLAG_HEAD=0x0U MODEL_STREAM_FLAG_DEFAULT=0x7FFFFFFFU HOST_REG_MAPPED=0x2UL
    HOST_REG_PINNED=0x10000000UL RT_MEM_ATTACH_GLOBAL=0x1U RT_IPC_MEM_EXPORT_FLAG_DEFAULT=0x0UL
    RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION=0x1UL RT_IPC_MEM_IMPORT_FLAG_DEFAULT=0x0UL
    RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS=0x1UL RT_VMM_EXPORT_FLAG_DEFAULT=0x0UL
    RT_VMM_EXPORT_FLAG_DISABLE_PID_VALIDATION=0x1UL RT_NOTIFY_EXPORT_FLAG_DEFAULT=0x0UL
    RT_NOTIFY_EXPORT_FLAG_DISABLE_PID_VALIDATION=0x2UL RT_NOTIFY_IMPORT_FLAG_DEFAULT=0x0UL
    RT_NOTIFY_IMPORT_FLAG_ENABLE_PEER_ACCESS=0x2UL IPC_EVENT_HANDLE_SIZE=64U PKG_VERSION_MAX_SIZE=128""",
)
RT.enum("aclrtRunMode", "ACL_", "DEVICE HOST")
RT.enum("aclrtTsId", "ACL_TS_ID_", "AICORE AIVECTOR RESERVED")
RT.enum("aclrtEventStatus", "ACL_EVENT_STATUS_", "COMPLETE NOT_READY RESERVED")
RT.enum("aclrtEventRecordedStatus", "ACL_EVENT_RECORDED_STATUS_", "NOT_READY COMPLETE")
RT.enum("aclrtEventWaitStatus", "ACL_EVENT_WAIT_STATUS_", "COMPLETE NOT_READY RESERVED=0xFFFF")
RT.enum("aclrtStreamStatus", "ACL_STREAM_STATUS_", "COMPLETE NOT_READY RESERVED=0xFFFF")
RT.enum("aclrtCallbackBlockType", "ACL_CALLBACK_", "NO_BLOCK BLOCK")
RT.enum(
    "aclrtMemcpyKind",
    "ACL_MEMCPY_",
    """HOST_TO_HOST HOST_TO_DEVICE DEVICE_TO_HOST DEVICE_TO_DEVICE DEFAULT HOST_TO_BUF_TO_DEVICE
    INNER_DEVICE_TO_DEVICE INTER_DEVICE_TO_DEVICE""",
)
RT.enum(
    "aclrtMemMallocPolicy",
    "ACL_MEM_",
    """MALLOC_HUGE_FIRST MALLOC_HUGE_ONLY MALLOC_NORMAL_ONLY MALLOC_HUGE_FIRST_P2P MALLOC_HUGE_ONLY_P2P
    MALLOC_NORMAL_ONLY_P2P MALLOC_HUGE1G_ONLY MALLOC_HUGE1G_ONLY_P2P TYPE_LOW_BAND_WIDTH=0x100
    TYPE_HIGH_BAND_WIDTH=0x1000 ACCESS_USER_SPACE_READONLY=0x100000""",
)
RT.enum(
    "aclrtMemAttr",
    "ACL_",
    """DDR_MEM HBM_MEM DDR_MEM_HUGE DDR_MEM_NORMAL HBM_MEM_HUGE HBM_MEM_NORMAL DDR_MEM_P2P_HUGE DDR_MEM_P2P_NORMAL
    HBM_MEM_P2P_HUGE HBM_MEM_P2P_NORMAL HBM_MEM_HUGE1G HBM_MEM_P2P_HUGE1G MEM_NORMAL MEM_HUGE MEM_HUGE1G
    MEM_P2P_NORMAL MEM_P2P_HUGE MEM_P2P_HUGE1G""",
)
RT.enum("aclrtFloatOverflowMode", "ACL_RT_OVERFLOW_MODE_", "SATURATION INFNAN UNDEF")
RT.enum("aclrtStreamConfigAttr", "ACL_RT_STREAM_", "WORK_ADDR_PTR WORK_SIZE FLAG PRIORITY")
RT.enum("aclrtStreamAttr", "ACL_STREAM_ATTR_", "FAILURE_MODE=1 FLOAT_OVERFLOW_CHECK USER_CUSTOM_TAG CACHE_OP_INFO")
RT.enum("aclrtStreamState", "ACL_RT_STREAM_STATE_", "CREATE_POST=1 DESTROY_PRE")
RT.enum("aclrtDeviceState", "ACL_RT_DEVICE_STATE_", "SET_PRE SET_POST RESET_PRE RESET_POST")
RT.enum("aclrtLastErrLevel", "ACL_RT_", "THREAD_LEVEL")
RT.enum("aclrtDeviceStatus", "ACL_RT_DEVICE_STATUS_", "NORMAL ABNORMAL END=0xFFFF")
RT.enum(
    "aclrtDevAttr",
    "ACL_DEV_ATTR_",
    """AICPU_CORE_NUM=1 AICORE_CORE_NUM=101 CUBE_CORE_NUM VECTOR_CORE_NUM=201 WARP_SIZE MAX_THREAD_PER_VECTOR_CORE
    UBUF_PER_VECTOR_CORE LOCAL_MEM_PER_VECTOR_CORE=204 TOTAL_GLOBAL_MEM_SIZE=301 L2_CACHE_SIZE""",
)
RT.enum("aclrtDevResLimitType", "ACL_RT_DEV_RES_", "CUBE_CORE VECTOR_CORE")
RT.enum("aclrtDevFeatureType", "ACL_FEATURE_", "TSCPU_TASK_UPDATE_SUPPORT_AIC_AIV=1 SYSTEM_MEMQ_EVENT_CROSS_DEV=21")
RT.macros("ACL_DEV_FEATURE_", "NOT_SUPPORT=0 SUPPORT=1")
RT.enum("aclrtMemLocationType", "ACL_MEM_LOCATION_TYPE_", "HOST DEVICE UNREGISTERED MANAGED HOST_NUMA")
RT.enum("aclrtMemHandleType", "ACL_MEM_HANDLE_TYPE_", "NONE POSIX=2")
RT.enum("aclrtMemAllocationType", "ACL_MEM_ALLOCATION_TYPE_", "PINNED")
RT.enum("aclrtMemAccessFlags", "ACL_RT_MEM_ACCESS_FLAGS_", "NONE READ READWRITE=3")
RT.enum("aclrtMemGranularityOptions", "ACL_RT_MEM_ALLOC_GRANULARITY_", "MINIMUM RECOMMENDED UNDEF=0xFFFF")
RT.enum("aclrtMemSharedHandleType", "ACL_MEM_SHARE_HANDLE_TYPE_", "DEFAULT=1 FABRIC")
RT.enum("aclrtHostRegisterType", "ACL_HOST_REGISTER_", "MAPPED")
RT.enum("aclrtCmoType", "ACL_RT_CMO_TYPE_", "PREFETCH WRITEBACK INVALID FLUSH")
RT.enum(
    "aclrtErrorType",
    "ACL_RT_",
    "NO_ERROR ERROR_MEMORY ERROR_L2 ERROR_AICORE ERROR_LINK ERROR_L3_PORT ERROR_OTHERS=0xFFFF",
)
RT.enum("aclrtCondition", "ACL_RT_", "EQUAL NOT_EQUAL GREATER GREATER_OR_EQUAL LESS LESS_OR_EQUAL")
RT.enum("aclrtCompareDataType", "ACL_RT_SWITCH_", "INT32 INT64")
RT.enum("aclrtReduceKind", "ACL_RT_MEMCPY_SDMA_AUTOMATIC_", "SUM=10 MAX MIN EQUAL")
RT.enum("aclmdlRICaptureMode", "ACL_MODEL_RI_CAPTURE_MODE_", "GLOBAL THREAD_LOCAL RELAXED")
RT.enum("aclmdlRICaptureStatus", "ACL_MODEL_RI_CAPTURE_STATUS_", "NONE ACTIVE INVALIDATED")
RT.opaque("aclrtExceptionInfo aclrtUtilizationExtendInfo aclrtStreamConfigHandle aclrtGroupInfo")
RT.callback("aclrtCallback", "void *userData")
RT.callback("aclrtHostFunc", "void *args")
RT.callback("aclrtExceptionInfoCallback", "aclrtExceptionInfo *exceptionInfo")
RT.callback("aclrtStreamStateCallback", "aclrtStream stream, aclrtStreamState state, void *args")
RT.callback("aclrtDeviceStateCallback", "int32_t deviceId, aclrtDeviceState state, void *args")
RT.struct("aclrtMemLocation", "uint32_t id; aclrtMemLocationType type")
RT.struct(
    "aclrtPhysicalMemProp",
    "aclrtMemHandleType handleType; aclrtMemAllocationType allocationType; aclrtMemAttr memAttr; "
    "aclrtMemLocation location; uint64_t reserve",
)
RT.struct("aclrtMemAccessDesc", "aclrtMemAccessFlags flags; aclrtMemLocation location; uint8_t rsv[12]")
RT.struct("aclrtPtrAttributes", "aclrtMemLocation location; uint32_t pageSize; uint32_t rsv[4]")
RT.struct(
    "aclrtUtilizationInfo",
    "int32_t cubeUtilization; int32_t vectorUtilization; int32_t aicpuUtilization; int32_t memoryUtilization; "
    "aclrtUtilizationExtendInfo *utilizationExtend",
)
RT.struct("aclrtIpcEventHandle", "char reserved[64]")
RT.struct("aclrtMemFabricHandle", "uint8_t data[128]")
RT.struct("aclrtMemUceInfo", "void *addr; size_t len; size_t reserved[14]")
RT.struct("aclrtMemUceInfoArray", "size_t arraySize; aclrtMemUceInfo memUceInfoArray[20]")
RT.enum("aclrtAicoreErrorType", "ACL_RT_AICORE_ERROR_", "UNKNOWN SW HW_LOCAL")
RT.union("aclrtErrorInfoDetail", "aclrtMemUceInfoArray uceInfo; aclrtAicoreErrorType aicoreErrType")
RT.struct(
    "aclrtErrorInfo",
    "uint8_t tryRepair; uint8_t hasDetail; uint8_t reserved[2]; aclrtErrorType errorType; aclrtErrorInfoDetail detail",
)
RT.union(
    "aclrtStreamAttrValue",
    "uint64_t failureMode; uint32_t overflowSwitch; uint32_t userCustomTag; "
    "uint32_t cacheOpInfoSwitch; uint32_t rsv[4]",
)

OP = Header("acl/acl_op.h", "ascendcl acl_op_executor", RT.path)
OP.opaque("aclopHandle aclopAttr aclopKernelDesc")
OP.enum("aclopEngineType", "ACL_ENGINE_", "SYS AICORE VECTOR")
OP.text("static const int ACL_COMPILE_FLAG_BIN_SELECTOR = 1;")

COMPILER = Header("acl/acl_op_compiler.h", "acl_op_compiler", OP.path)
COMPILER.enum("aclopCompileType", "ACL_COMPILE_", "SYS UNREGISTERED")
COMPILER.enum("aclOpCompileFlag", "ACL_OP_COMPILE_", "DEFAULT FUZZ")
COMPILER.enum(
    "aclCompileOpt",
    "ACL_",
    """PRECISION_MODE AICORE_NUM AUTO_TUNE_MODE OP_SELECT_IMPL_MODE OPTYPELIST_FOR_IMPLMODE OP_DEBUG_LEVEL DEBUG_DIR
    OP_COMPILER_CACHE_MODE OP_COMPILER_CACHE_DIR OP_PERFORMANCE_MODE OP_JIT_COMPILE OP_DETERMINISTIC
    CUSTOMIZE_DTYPES OP_PRECISION_MODE ALLOW_HF32 PRECISION_MODE_V2 OP_DEBUG_OPTION""",
)

MDL = Header("acl/acl_mdl.h", "ascendcl acl_mdl", RT.path)
MDL.macros(
    "ACL_",
    """MAX_DIM_CNT=128 MAX_TENSOR_NAME_LEN=128 MAX_BATCH_NUM=128 MAX_HW_NUM=128 MAX_SHAPE_COUNT=128
    INVALID_NODE_INDEX=0xFFFFFFFF DYNAMIC_TENSOR_NAME="ascend_mbatch_shape_data"
    DYNAMIC_AIPP_NAME="ascend_dynamic_aipp_data" """,
)
MDL.opaque("aclmdlDataset aclmdlDesc aclmdlAIPP aclmdlConfigHandle aclmdlExecConfigHandle")
MDL.struct("aclmdlIODims", "char name[128]; size_t dimCount; int64_t dims[128]")
MDL.struct("aclmdlBatch", "size_t batchCount; uint64_t batch[128]")
MDL.struct("aclmdlHW", "size_t hwCount; uint64_t hw[128][2]")

ACL = Header("acl/acl.h", "ascendcl", f"{RT.path} {OP.path} {MDL.path}")
ACL.macros("ACL_", "MAJOR_VERSION=1 MINOR_VERSION=0 PATCH_VERSION=0")

PROF = Header("acl/acl_prof.h", "msprofiler profapi acl_prof", BASE.path)
PROF.macros(
    "ACL_PROF_",
    """ACL_API=0x1ULL TASK_TIME=0x2ULL AICORE_METRICS=0x4ULL AICPU=0x8ULL L2CACHE=0x10ULL HCCL_TRACE=0x20ULL
    TRAINING_TRACE=0x40ULL MSPROFTX=0x80ULL RUNTIME_API=0x100ULL TASK_TIME_L0=0x800ULL TASK_MEMORY=0x1000ULL
    OP_ATTR=0x4000ULL""",
)
PROF.opaque("aclprofConfig aclprofAicoreEvents aclprofSubscribeConfig aclprofStepInfo")
PROF.enum(
    "aclprofAicoreMetrics",
    "ACL_AICORE_",
    """ARITHMETIC_UTILIZATION PIPE_UTILIZATION MEMORY_BANDWIDTH L0B_AND_WIDTH RESOURCE_CONFLICT_RATIO MEMORY_UB
    L2_CACHE PIPE_EXECUTE_UTILIZATION MEMORY_ACCESS NONE=0xFF""",
)
PROF.enum("aclprofStepTag", "ACL_STEP_", "START END")
PROF.enum(
    "aclprofConfigType",
    "ACL_PROF_",
    """ARGS_MIN STORAGE_LIMIT SYS_HARDWARE_MEM_FREQ=3 LLC_MODE SYS_IO_FREQ SYS_INTERCONNECTION_FREQ DVPP_FREQ
    HOST_SYS HOST_SYS_USAGE HOST_SYS_USAGE_FREQ""",
)

DUMP = Header("acl/acl_dump.h", "ascend_dump", MDL.path)
