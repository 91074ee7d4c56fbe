"""The runtime's error codes and what they mean."""

from enum import IntEnum


class Code(IntEnum):
    meaning: str

    def __new__(cls, value: int, meaning: str = "") -> "Code":
        code = int.__new__(cls, value)
        code._value_ = value
        code.meaning = meaning
        return code

    INVALID_PARAM = 100000, "invalid parameter"
    UNINITIALIZE = 100001, "used before its init"
    REPEAT_INITIALIZE = 100002, "initialised twice"
    INVALID_FILE = 100003, "file not found"
    PARSE_FILE = 100006, "file cannot be parsed"
    INVALID_MODEL_ID = 100011, "no such model"
    PARSE_MODEL = 100013, "the model cannot be parsed"
    MODEL_INPUT_NOT_MATCH = 100017, "model inputs do not match"
    MODEL_OUTPUT_NOT_MATCH = 100018, "model outputs do not match"
    MODEL_NOT_DYNAMIC = 100019, "the model is not dynamic"
    OP_INPUT_NOT_MATCH = 100021, "operator inputs do not match"
    OP_OUTPUT_NOT_MATCH = 100022, "operator outputs do not match"
    OP_ATTR_NOT_MATCH = 100023, "operator attributes do not match"
    OP_NOT_FOUND = 100024, "operator not found"
    UNSUPPORTED_DATA_TYPE = 100026, "unsupported data type"
    REPEAT_FINALIZE = 100037, "finalised twice"
    PROF_ALREADY_RUN = 100042, "profiler already running"
    PROF_NOT_RUN = 100043, "profiler not running"
    PARAM_INVALID = 107000, "invalid value"
    INVALID_DEVICEID = 107001, "no such device"
    CONTEXT_NULL = 107002, "no context"
    STREAM_CONTEXT = 107003, "stream of another context"
    EVENT_TIMESTAMP_INVALID = 107006, "no timestamp yet"
    STREAM_SUBSCRIBE = 107011, "stream not subscribed, or subscribed twice"
    THREAD_SUBSCRIBE = 107012, "thread not subscribed, or subscribed twice"
    STREAM_NO_CB_REG = 107015, "callback on a stream with no report thread"
    INVALID_HANDLE = 107017, "invalid handle"
    WAIT_TIMEOUT = 107019, "wait timed out"
    TASK_TIMEOUT = 107020, "task timed out"
    DEVICE_TASK_ABORT = 107022, "the device's tasks were aborted"
    STREAM_ABORT = 107023, "stream aborted"
    CAPTURE_DEPENDENCY = 107024, "a captured wait has no captured record"
    STREAM_UNJOINED = 107025, "a side stream has not rejoined the capture"
    MODEL_CAPTURED = 107026, "the graph is still being captured"
    STREAM_CAPTURED = 107027, "the stream is being captured"
    EVENT_CAPTURED = 107028, "the event is part of a capture"
    STREAM_NOT_CAPTURED = 107029, "the stream is not being captured"
    CAPTURE_MODE_NOT_SUPPORT = 107030, "the capture mode bars a synchronous copy"
    STREAM_CAPTURE_IMPLICIT = 107031, "the default stream cannot be captured"
    STREAM_CAPTURE_UNMATCHED = 107036, "the capture began on another stream"
    STREAM_CAPTURE_WRONG_THREAD = 107038, "the capture began on another thread"
    CAPTURE_MODE_BLOCK_ASYNC = 107041, "the capture mode bars a copy of unpinned memory"
    GE_PARAM_INVALID = 145000, "invalid parameter for a model"
    GE_EXEC_MODEL_PATH_INVALID = 145002, "the model's path is invalid"
    GE_EXEC_MODEL_ID_INVALID = 145003, "the model's id is invalid"
    GE_DYNAMIC_BATCH_SIZE_INVALID = 145013, "the model has no such batch size"
    BAD_ALLOC = 200000, "out of host memory"
    API_NOT_SUPPORT = 200001, "call not supported"
    FEATURE_NOT_SUPPORT = 207000, "feature not supported"
    MEMORY_ALLOCATION = 207001, "out of device memory"
    MEMORY_FREE = 207002, "a free failed"
    AICORE_OVER_FLOW = 207003, "float overflow on an AI Core"
    NO_EVENT_RESOURCE = 207007, "no events left"
    NO_STREAM_RESOURCE = 207008, "no streams left"
    NO_NOTIFY_RESOURCE = 207009, "no notifies left"
    AIVEC_OVER_FLOW = 207016, "float overflow on a vector core"
    DEVICE_OOM = 207018, "the device is out of memory"
    ACL_INTERNAL_ERROR = 500000, "internal error of the ACL layer"
    FAILURE = 500001, "general failure"
    GE_FAILURE = 500002, "the graph engine failed"
    INTERNAL_ERROR = 507000, "internal error"
    TS_ERROR = 507001, "the task scheduler failed"
    STREAM_TASK_FULL = 507002, "persistent stream full"
    CONTEXT_RELEASE_ERROR = 507007, "device reset once too often"
    LOST_HEARTBEAT = 507010, "device heartbeat lost"
    MODEL_EXECUTE = 507011, "a task inside a model or graph failed"
    REPORT_TIMEOUT = 507012, "no callback to run"
    SYS_DMA = 507013, "copy engine fault"
    AICORE_TIMEOUT = 507014, "AI Core timeout"
    AICORE_EXCEPTION = 507015, "AI Core exception"
    AICPU_TIMEOUT = 507017, "AI CPU timeout"
    AICPU_EXCEPTION = 507018, "AI CPU exception"
    VECTOR_CORE_TIMEOUT = 507034, "vector core timeout"
    VECTOR_CORE_EXCEPTION = 507035, "vector core exception"
    STREAM_SYNC_TIMEOUT = 507046, "synchronise timed out"
    EVENT_SYNC_TIMEOUT = 507047, "event synchronise timed out"
    DEVICE_MEM_ERROR = 507053, "device memory error"
    HBM_MULTI_BIT_ECC_ERROR = 507054, "uncorrectable HBM error"
    LINK_ERROR = 507056, "a link between devices failed"
    SUSPECT_REMOTE_ERROR = 507057, "suspected fault on a peer"
    DRV_INTERNAL_ERROR = 507899, "driver error"
    STREAM_CAPTURE_INVALIDATED = 507903, "the capture has been spoiled"


MTE_BAD_ADDRESS = 1 << 23
FATAL = (Code.HBM_MULTI_BIT_ECC_ERROR, Code.LOST_HEARTBEAT)


ERROR_BITS = {
    3: ("CCU_DIV0", "the scalar unit divided by zero"),
    4: ("CCU_ILLEGAL_INSTR", "an illegal instruction, often from a misaligned address in the unified buffer"),
    9: ("CUBE_INVLD_INPUT", "the cube unit was given Inf or NaN"),
    12: ("CUBE_L0A_WRAP_AROUND", "an access ran past the end of L0A"),
    15: ("CUBE_L0B_WRAP_AROUND", "an access ran past the end of L0B"),
    19: ("CUBE_L0C_WRAP_AROUND", "an access ran past the end of L0C"),
    20: ("IFU_BUS_ERR", "an instruction could not be fetched"),
    23: ("MTE_BIU_RDWR_RESP", "the transfer engine was given a global address that is out of range"),
    30: ("MTE_GDMA_ILLEGAL_BURST_LEN", "a transfer has an illegal length"),
    32: ("MTE_GDMA_READ_OVERFLOW", "a transfer read past the end of an on-chip buffer"),
    33: ("MTE_GDMA_WRITE_OVERFLOW", "a transfer wrote past the end of an on-chip buffer"),
    52: ("VEC_DIV0", "the vector unit divided by zero"),
    54: ("VEC_INF_NAN", "the vector unit was given Inf or NaN"),
    62: ("VEC_UB_WRAP_AROUND", "a vector access ran past the end of the unified buffer"),
    75: ("VEC_INSTR_ADDR_MISALIGN", "a vector operand is not aligned to 32 bytes"),
    79: ("CCU_BUS_ERR", "the scalar unit was given a bad global address"),
    80: ("MTE_ERR_ADDR_MISALIGN", "a transfer's on-chip address is not aligned"),
}


def bit_named(name: str) -> int:
    return 1 << next(at for at, (known, _) in ERROR_BITS.items() if known == name)


def error_bits_meaning(bits: int) -> str:
    found = [
        ERROR_BITS.get(at, (f"bit {at}", "npudbg does not know it"))
        for at in range(bits.bit_length())
        if bits >> at & 1
    ]
    nothing = "no bit is set, which means a timeout or a trap, such as a kernel's own range check"
    return "; ".join(f"{name}: {text}" for name, text in found) or nothing


def meaning(code: int | None) -> str:
    try:
        return "no code given" if code is None else Code(code).meaning
    except ValueError:
        return "unknown error"


def fault_code(resource: str | None, timed_out: bool) -> Code:
    """The code of a task that failed on this resource. Only waits fail with none."""
    exception, timeout = {
        "cube": (Code.AICORE_EXCEPTION, Code.AICORE_TIMEOUT),
        "vector": (Code.VECTOR_CORE_EXCEPTION, Code.VECTOR_CORE_TIMEOUT),
        "aicpu": (Code.AICPU_EXCEPTION, Code.AICPU_TIMEOUT),
        None: (Code.INTERNAL_ERROR, Code.WAIT_TIMEOUT),
    }.get(resource, (Code.SYS_DMA, Code.TASK_TIMEOUT))
    return timeout if timed_out else exception
