"""The runtime's error codes and what they mean."""

from enum import IntEnum

from npudbg.chips.engines import ENGINES


class Code(IntEnum):
    """A code under the vendor's name for it, without `ACL_ERROR_` and, where that is unambiguous, `RT_`."""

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
    WRITE_FILE = 100004, "a file cannot be written"
    INVALID_FILE_SIZE = 100005, "the file's size is invalid"
    PARSE_FILE = 100006, "file cannot be parsed"
    FILE_MISSING_ATTR = 100007, "the file lacks a field"
    FILE_ATTR_INVALID = 100008, "a field of the file is invalid"
    INVALID_DUMP_CONFIG = 100009, "the dump configuration is invalid"
    INVALID_PROFILING_CONFIG = 100010, "the profiling configuration is invalid"
    INVALID_MODEL_ID = 100011, "no such model"
    DESERIALIZE_MODEL = 100012, "the model cannot be deserialised"
    PARSE_MODEL = 100013, "the model cannot be parsed"
    READ_MODEL_FAILURE = 100014, "the model cannot be read"
    MODEL_SIZE_INVALID = 100015, "the model's size is invalid"
    MODEL_MISSING_ATTR = 100016, "the model lacks an attribute"
    MODEL_INPUT_NOT_MATCH = 100017, "model inputs do not match"
    MODEL_OUTPUT_NOT_MATCH = 100018, "model outputs do not match"
    MODEL_NOT_DYNAMIC = 100019, "the model is not dynamic"
    OP_TYPE_NOT_MATCH = 100020, "the operator's type does not match"
    OP_INPUT_NOT_MATCH = 100021, "operator inputs do not match"
    OP_OUTPUT_NOT_MATCH = 100022, "operator outputs do not match"
    OP_ATTR_NOT_MATCH = 100023, "operator attributes do not match"
    OP_NOT_FOUND = 100024, "operator not found"
    OP_LOAD_FAILED = 100025, "the operator could not be loaded"
    UNSUPPORTED_DATA_TYPE = 100026, "unsupported data type"
    FORMAT_NOT_MATCH = 100027, "a tensor's format does not match"
    BIN_SELECTOR_NOT_REGISTERED = 100028, "the operator has no kernel selector"
    KERNEL_NOT_FOUND = 100029, "the operator's kernel is not registered"
    BIN_SELECTOR_ALREADY_REGISTERED = 100030, "the operator has a kernel selector already"
    KERNEL_ALREADY_REGISTERED = 100031, "the kernel is registered already"
    INVALID_QUEUE_ID = 100032, "no such queue"
    REPEAT_SUBSCRIBE = 100033, "subscribed twice"
    STREAM_NOT_SUBSCRIBE = 100034, "the stream is not subscribed"
    THREAD_NOT_SUBSCRIBE = 100035, "the thread is not subscribed"
    WAIT_CALLBACK_TIMEOUT = 100036, "waiting for a callback timed out"
    REPEAT_FINALIZE = 100037, "finalised twice"
    NOT_STATIC_AIPP = 100038, "the model has no static AIPP settings"
    COMPILING_STUB_MODE = 100039, "the program is linked with the stub library that is only for compiling"
    GROUP_NOT_SET = 100040, "no compute group has been chosen"
    GROUP_NOT_CREATE = 100041, "the compute group has not been created"
    PROF_ALREADY_RUN = 100042, "profiler already running"
    PROF_NOT_RUN = 100043, "profiler not running"
    DUMP_ALREADY_RUN = 100044, "dumping is already on"
    DUMP_NOT_RUN = 100045, "dumping is not on"
    PARAM_INVALID = 107000, "invalid value"
    INVALID_DEVICEID = 107001, "no such device"
    CONTEXT_NULL = 107002, "no context"
    STREAM_CONTEXT = 107003, "stream of another context"
    MODEL_CONTEXT = 107004, "model of another context"
    STREAM_MODEL = 107005, "the stream does not belong to the model"
    EVENT_TIMESTAMP_INVALID = 107006, "no timestamp yet"
    EVENT_TIMESTAMP_REVERSAL = 107007, "the events' timestamps are in the wrong order"
    ADDR_UNALIGNED = 107008, "the address is not aligned"
    FILE_OPEN = 107009, "a file cannot be opened"
    FILE_WRITE = 107010, "a file cannot be written"
    STREAM_SUBSCRIBE = 107011, "stream not subscribed, or subscribed twice"
    THREAD_SUBSCRIBE = 107012, "thread not subscribed, or subscribed twice"
    RT_GROUP_NOT_SET = 107013, "no compute group has been chosen"
    RT_GROUP_NOT_CREATE = 107014, "the compute group has not been created"
    STREAM_NO_CB_REG = 107015, "callback on a stream with no report thread"
    INVALID_MEMORY_TYPE = 107016, "invalid type of memory"
    INVALID_HANDLE = 107017, "invalid handle"
    INVALID_MALLOC_TYPE = 107018, "invalid type of allocation"
    WAIT_TIMEOUT = 107019, "wait timed out"
    TASK_TIMEOUT = 107020, "task timed out"
    SYSPARAMOPT_NOT_SET = 107021, "the system parameter has not been set"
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
    STREAM_CAPTURE_CONFLICT = 107032, "the call conflicts with another capture"
    STREAM_TASK_GROUP_STATUS = 107033, "the stream's task group is in the wrong state"
    STREAM_TASK_GROUP_INTR = 107034, "the stream's task group was interrupted"
    TASK_ABORT_STOP = 107035, "the task was stopped by an abort"
    STREAM_CAPTURE_UNMATCHED = 107036, "the capture began on another stream"
    MODEL_RUNNING = 107037, "the model or graph is still running"
    STREAM_CAPTURE_WRONG_THREAD = 107038, "the capture began on another thread"
    INSUFFICIENT_INPUT_ARRAY = 107039, "the array that was passed is too small"
    MODEL_UPDATE_FAILED = 107040, "the model or graph could not be updated"
    CAPTURE_MODE_BLOCK_ASYNC = 107041, "the capture mode bars a copy of unpinned memory"
    SYMBOL_NOT_FOUND = 107042, "no such symbol"
    INVALID_SYMBOL = 107043, "invalid symbol"
    INVALID_DEVICE_FUNCTION = 107044, "invalid device function"
    SUB_ACLGRAPH_IS_CAPTURING = 107045, "a subgraph is still being captured"
    GE_PARAM_INVALID = 145000, "invalid parameter for a model"
    GE_EXEC_MODEL_PATH_INVALID = 145002, "the model's path is invalid"
    GE_EXEC_MODEL_ID_INVALID = 145003, "the model's id is invalid"
    GE_DYNAMIC_BATCH_SIZE_INVALID = 145013, "the model has no such batch size"
    GE_AIPP_BATCH_EMPTY = 145014, "the AIPP settings are for no picture"
    GE_AIPP_NOT_EXIST = 145015, "the model's input has no AIPP"
    GE_AIPP_MODE_INVALID = 145016, "the input's AIPP is not of the mode that the call needs"
    PROF_REPEAT_SUBSCRIBE = 148046, "the model is subscribed to the profiler already"
    PROF_API_CONFLICT = 148047, "two ways of profiling are in use at once"
    INVALID_MAX_OPQUEUE_NUM_CONFIG = 148048, "the limit of the operator cache is invalid"
    INVALID_OPP_PATH = 148049, "the path of the operator package is not set, or is wrong"
    OP_UNSUPPORTED_DYNAMIC = 148050, "the operator does not support dynamic shapes"
    RELATIVE_RESOURCE_NOT_CLEARED = 148051, "resources that depend on it have not been released"
    UNSUPPORTED_JPEG = 148052, "this kind of JPEG is not supported"
    INVALID_BUNDLE_MODEL_ID = 148053, "no such bundle of models"
    BAD_ALLOC = 200000, "out of host memory"
    API_NOT_SUPPORT = 200001, "call not supported"
    INVALID_DEVICE = 200002, "invalid device"
    MEMORY_ADDRESS_UNALIGNED = 200003, "the address is not aligned"
    RESOURCE_NOT_MATCH = 200004, "the resources do not belong together"
    INVALID_RESOURCE_HANDLE = 200005, "invalid handle"
    FEATURE_UNSUPPORTED = 200006, "feature not supported"
    PROF_MODULES_UNSUPPORTED = 200007, "the profiler does not support these modules"
    FEATURE_NOT_SUPPORT = 207000, "feature not supported"
    MEMORY_ALLOCATION = 207001, "out of device memory"
    MEMORY_FREE = 207002, "a free failed"
    AICORE_OVER_FLOW = 207003, "float overflow on an AI Core"
    NO_DEVICE = 207004, "no device is available"
    RESOURCE_ALLOC_FAIL = 207005, "a resource could not be allocated"
    NO_PERMISSION = 207006, "no permission"
    NO_EVENT_RESOURCE = 207007, "no events left"
    NO_STREAM_RESOURCE = 207008, "no streams left"
    NO_NOTIFY_RESOURCE = 207009, "no notifies left"
    NO_MODEL_RESOURCE = 207010, "no room for another model or graph"
    NO_CDQ_RESOURCE = 207011, "no CDQ queues left"
    OVER_LIMIT = 207012, "a limit was exceeded"
    QUEUE_EMPTY = 207013, "the queue is empty"
    QUEUE_FULL = 207014, "the queue is full"
    REPEATED_INIT = 207015, "initialised twice"
    AIVEC_OVER_FLOW = 207016, "float overflow on a vector core"
    OVER_FLOW = 207017, "float overflow"
    DEVICE_OOM = 207018, "the device is out of memory"
    FEATURE_NOT_SUPPORT_UPDATE_OP = 207019, "updating this operator is not supported"
    TIMEOUT = 207020, "timed out"
    LINK_TYPE_NOT_SUPPORTED = 207021, "this type of link is not supported"
    STORAGE_OVER_LIMIT = 300000, "the storage limit was exceeded"
    ACL_INTERNAL_ERROR = 500000, "internal error of the ACL layer"
    FAILURE = 500001, "general failure"
    GE_FAILURE = 500002, "the graph engine failed"
    RT_FAILURE = 500003, "the runtime failed"
    DRV_FAILURE = 500004, "the driver failed"
    PROFILING_FAILURE = 500005, "the profiler failed"
    INTERNAL_ERROR = 507000, "internal error"
    TS_ERROR = 507001, "the task scheduler failed"
    STREAM_TASK_FULL = 507002, "persistent stream full"
    STREAM_TASK_EMPTY = 507003, "the stream has no tasks"
    STREAM_NOT_COMPLETE = 507004, "the stream's tasks have not ended"
    END_OF_SEQUENCE = 507005, "the input sequence has ended"
    EVENT_NOT_COMPLETE = 507006, "the event has not been reached"
    CONTEXT_RELEASE_ERROR = 507007, "device reset once too often"
    SOC_VERSION = 507008, "the chip's version is unknown or does not match"
    TASK_TYPE_NOT_SUPPORT = 507009, "this type of task is not supported"
    LOST_HEARTBEAT = 507010, "device heartbeat lost"
    MODEL_EXECUTE = 507011, "a task inside a model or graph failed"
    REPORT_TIMEOUT = 507012, "no callback to run"
    SYS_DMA = 507013, "copy engine fault"
    AICORE_TIMEOUT = 507014, "AI Core timeout"
    AICORE_EXCEPTION = 507015, "AI Core exception"
    AICORE_TRAP_EXCEPTION = 507016, "a kernel on an AI Core ran into a trap"
    AICPU_TIMEOUT = 507017, "AI CPU timeout"
    AICPU_EXCEPTION = 507018, "AI CPU exception"
    AICPU_DATADUMP_RSP_ERR = 507019, "the AI CPU gave a bad answer to a request for a dump"
    AICPU_MODEL_RSP_ERR = 507020, "the AI CPU gave a bad answer to an operation on a model"
    PROFILING_ERROR = 507021, "profiling failed"
    IPC_ERROR = 507022, "communication between processes failed"
    MODEL_ABORT_NORMAL = 507023, "the model was aborted on request"
    KERNEL_UNREGISTERING = 507024, "the kernel is being unregistered"
    RINGBUFFER_NOT_INIT = 507025, "the device's ring buffer is not initialised"
    RINGBUFFER_NO_DATA = 507026, "the device's ring buffer is empty"
    KERNEL_LOOKUP = 507027, "the kernel was not found"
    KERNEL_DUPLICATE = 507028, "the kernel is registered twice"
    DEBUG_REGISTER_FAIL = 507029, "registering for debugging failed"
    DEBUG_UNREGISTER_FAIL = 507030, "unregistering from debugging failed"
    LABEL_CONTEXT = 507031, "label of another context"
    PROGRAM_USE_OUT = 507032, "no room to register another kernel binary"
    DEV_SETUP_ERROR = 507033, "the device could not be started"
    VECTOR_CORE_TIMEOUT = 507034, "vector core timeout"
    VECTOR_CORE_EXCEPTION = 507035, "vector core exception"
    VECTOR_CORE_TRAP_EXCEPTION = 507036, "a kernel on a vector core ran into a trap"
    CDQ_BATCH_ABNORMAL = 507037, "a batch of a CDQ queue is in a bad state"
    DIE_MODE_CHANGE_ERROR = 507038, "the die mode cannot be changed"
    DIE_SET_ERROR = 507039, "the die cannot be chosen"
    INVALID_DIEID = 507040, "no such die"
    DIE_MODE_NOT_SET = 507041, "the die mode has not been set"
    AICORE_TRAP_READ_OVERFLOW = 507042, "a kernel on an AI Core was trapped reading out of bounds"
    AICORE_TRAP_WRITE_OVERFLOW = 507043, "a kernel on an AI Core was trapped writing out of bounds"
    VECTOR_CORE_TRAP_READ_OVERFLOW = 507044, "a kernel on a vector core was trapped reading out of bounds"
    VECTOR_CORE_TRAP_WRITE_OVERFLOW = 507045, "a kernel on a vector core was trapped writing out of bounds"
    STREAM_SYNC_TIMEOUT = 507046, "synchronise timed out"
    EVENT_SYNC_TIMEOUT = 507047, "event synchronise timed out"
    FFTS_PLUS_TIMEOUT = 507048, "a task of the FFTS+ scheduler timed out"
    FFTS_PLUS_EXCEPTION = 507049, "a task of the FFTS+ scheduler failed"
    FFTS_PLUS_TRAP_EXCEPTION = 507050, "a task of the FFTS+ scheduler ran into a trap"
    SEND_MSG = 507051, "a message could not be sent"
    COPY_DATA = 507052, "data could not be copied"
    DEVICE_MEM_ERROR = 507053, "device memory error"
    HBM_MULTI_BIT_ECC_ERROR = 507054, "uncorrectable HBM error"
    SUSPECT_DEVICE_MEM_ERROR = 507055, "suspected device memory error"
    LINK_ERROR = 507056, "a link between devices failed"
    SUSPECT_REMOTE_ERROR = 507057, "suspected fault on a peer"
    DRV_INTERNAL_ERROR = 507899, "driver error"
    AICPU_INTERNAL_ERROR = 507900, "internal error of the AI CPU"
    SOCKET_CLOSE = 507901, "the connection to the device was closed"
    AICPU_INFO_LOAD_RSP_ERR = 507902, "the AI CPU gave a bad answer to loading information"
    STREAM_CAPTURE_INVALIDATED = 507903, "the capture has been spoiled"
    COMM_OP_RETRY_FAIL = 507904, "a collective failed, and so did its retry"
    SNAPSHOT_LOCK_TIMEOUT = 507905, "locking the process for a snapshot timed out"
    SNAPSHOT_LOCK_FAILED = 507906, "the process could not be locked for a snapshot"
    SNAPSHOT_UNLOCK_FAILED = 507907, "the process could not be unlocked after a snapshot"
    SNAPSHOT_BACKUP_FAILED = 507908, "the snapshot could not be saved"
    SNAPSHOT_RESTORE_FAILED = 507909, "the snapshot could not be restored"
    HOST_MEMORY_ALREADY_REGISTERED = 507910, "the host memory is registered already"
    HOST_MEMORY_NOT_REGISTERED = 507911, "the host memory is not registered"
    SNAPSHOT_CALLBACK_FAILED = 507912, "a snapshot's callback failed"
    SNAPSHOT_REGISTER_CALLBACK_FAILED = 507913, "a snapshot's callback could not be registered"
    L3_PORT_ERROR = 507914, "a port of the L3 cache failed"
    CCU_TIMEOUT = 507915, "a task on the CCU timed out"
    CCU_EXCEPTION = 507916, "a task on the CCU failed"


FATAL = (Code.HBM_MULTI_BIT_ECC_ERROR, Code.LOST_HEARTBEAT)
"""The faults after which the whole device stops."""


class AclnnCode(IntEnum):
    """A code of aclnn's functions, without `ACLNN_ERR_`."""

    PARAM_NULLPTR = 161001
    PARAM_INVALID = 161002
    RUNTIME_ERROR = 361001
    INNER = 561000
    INNER_INFERSHAPE_ERROR = 561001
    INNER_TILING_ERROR = 561002
    INNER_FIND_KERNEL_ERROR = 561003
    INNER_CREATE_EXECUTOR = 561101
    INNER_NULLPTR = 561103
    INNER_OPP_PATH_NOT_FOUND = 561107
    INNER_OPP_KERNEL_PKG_NOT_FOUND = 561112


_ACLNN_MEANINGS = {
    AclnnCode.PARAM_NULLPTR: "an argument of an operator is null",
    AclnnCode.PARAM_INVALID: "an argument of an operator is invalid",
    AclnnCode.RUNTIME_ERROR: "a runtime call inside an operator failed",
    AclnnCode.INNER: "internal error of an operator",
    AclnnCode.INNER_INFERSHAPE_ERROR: "the shapes of an operator's outputs could not be inferred",
    AclnnCode.INNER_TILING_ERROR: "an operator's tiling failed",
    AclnnCode.INNER_FIND_KERNEL_ERROR: "no kernel was found for an operator",
    AclnnCode.INNER_CREATE_EXECUTOR: "an operator's executor could not be made",
    AclnnCode.INNER_NULLPTR: "a null pointer inside an operator",
    AclnnCode.INNER_OPP_PATH_NOT_FOUND: "the path of the operator package is not set",
    AclnnCode.INNER_OPP_KERNEL_PKG_NOT_FOUND: "the package of kernels is not installed",
}
_MEANINGS: dict[int, str] = {code.value: code.meaning for code in Code}
_MEANINGS |= {code.value: text for code, text in _ACLNN_MEANINGS.items()}


def is_known(code: int) -> bool:
    return code in _MEANINGS


def meaning(code: int | None) -> str:
    return "no code given" if code is None else _MEANINGS.get(code, "a code that npudbg has no words for")


def fault_code(resource: str | None, timed_out: bool) -> Code:
    """Return the code of a task that failed on this resource. A task that fails with no resource is a wait."""
    if resource in ENGINES:  # A task of the AI CPU drives each of DVPP's engines.
        resource = "aicpu"
    exception, timeout = {
        "cube": (Code.AICORE_EXCEPTION, Code.AICORE_TIMEOUT),
        "vector": (Code.VECTOR_CORE_EXCEPTION, Code.VECTOR_CORE_TIMEOUT),
        "aicpu": (Code.AICPU_EXCEPTION, Code.AICPU_TIMEOUT),
        None: (Code.INTERNAL_ERROR, Code.WAIT_TIMEOUT),
    }.get(resource, (Code.SYS_DMA, Code.TASK_TIMEOUT))
    return timeout if timed_out else exception
