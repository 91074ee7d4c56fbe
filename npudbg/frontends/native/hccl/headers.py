"""The headers under `hccl/`, with their types and result codes."""

from enum import IntEnum

from npudbg.diagnosis.codes import Code
from npudbg.frontends.native.declarations import Header
from npudbg.frontends.native.headers import ACL

Result = IntEnum(
    "Result",
    "PARA PTR MEMORY INTERNAL NOT_SUPPORT NOT_FOUND UNAVAIL SYSCALL TIMEOUT OPEN_FILE_FAILURE TCP_CONNECT ROCE_CONNECT "
    "TCP_TRANSFER ROCE_TRANSFER RUNTIME DRV PROFILING CCE NETWORK AGAIN REMOTE SUSPENDING OPRETRY_FAIL OOM",
)
DTYPES = (
    "int8",
    "int16",
    "int32",
    "float16",
    "float32",
    "int64",
    "uint64",
    "uint8",
    "uint16",
    "uint32",
    "float64",
    "bfloat16",
)
"""The element types, in the order of their numbers, which are not AscendCL's."""
REDUCTIONS = ("sum", "prod", "max", "min")
_RESULTS = {
    Code.INVALID_PARAM: Result["PARA"],
    Code.PARAM_INVALID: Result["PARA"],
    Code.INVALID_HANDLE: Result["PARA"],
    Code.INVALID_DEVICEID: Result["PARA"],
    Code.API_NOT_SUPPORT: Result["NOT_SUPPORT"],
    Code.FEATURE_NOT_SUPPORT: Result["NOT_SUPPORT"],
    Code.MEMORY_ALLOCATION: Result["OOM"],
}


def _result_of(code: int) -> int:
    return code if code <= max(Result) else _RESULTS.get(code, Result["RUNTIME"])  # type: ignore[call-overload]


def _header(name: str, includes: str) -> Header:
    return Header(f"hccl/{name}.h", "hccl hcomm", includes, "HcclResult", Result["PTR"], _result_of)


TYPES = _header("hccl_types", "<stdint.h> <string.h>")
TYPES.enum("HcclResult", "HCCL_", " ".join(["SUCCESS", *(f"E_{result.name}" for result in Result), "E_RESERVED"]))
TYPES.alias("HcclComm HcclConn", "void *")
TYPES.enum("HcclReduceOp", "HCCL_REDUCE_", "SUM PROD MAX MIN RESERVED=255")
TYPES.enum(
    "HcclDataType",
    "HCCL_DATA_TYPE_",
    "INT8 INT16 INT32 FP16 FP32 INT64 UINT64 UINT8 UINT16 UINT32 FP64 BFP16 INT128 RESERVED=255",
)
TYPES.enum("HcclSendRecvType", "HCCL_", "SEND RECV SEND_RECV_RESERVED")
TYPES.enum("HcclConfig", "HCCL_", "DETERMINISTIC CONFIG_RESERVED")
TYPES.macros(
    "",
    """HCCL_ROOT_INFO_BYTES=4108U COMM_NAME_MAX_LENGTH=128U UDI_MAX_LENGTH=128U HCCL_COMM_DEFAULT_BUFFSIZE=200U
    HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET=0xFFFFFFFFU HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET=0xFFFFFFFFU""",
)
TYPES.struct("HcclRootInfo", "char internal[4108]")
TYPES.union("HcclConfigValue", "int32_t value")
TYPES.struct(
    "HcclSendRecvItem",
    "HcclSendRecvType sendRecvType; void *buf; uint64_t count; HcclDataType dataType; uint32_t remoteRank",
)
TYPES.struct(
    "HcclCommConfig",
    "char reserved[24]; uint32_t hcclBufferSize; uint32_t hcclDeterministic; char hcclCommName[128]; "
    "char hcclUdi[128]; uint32_t hcclOpExpansionMode; uint32_t hcclRdmaTrafficClass; uint32_t hcclRdmaServiceLevel; "
    "uint32_t hcclWorldRankID; uint64_t hcclJobID; uint8_t aclGraphZeroCopyEnable; int32_t hcclExecTimeOut; "
    "char hcclAlgo[1600]; char hcclRetryEnable[50]; char hcclRetryParams[128]; char hcclBufferName[128]",
)

COMM = _header("hccl_comm", f"{TYPES.path} {ACL.path}")
COMM.text("""
static inline void HcclCommConfigInit(HcclCommConfig *config) {
    if (!config) return;
    memset(config, 0, sizeof *config);
    config->hcclBufferSize = config->hcclDeterministic = 0xFFFFFFFFU;
    config->hcclRdmaTrafficClass = config->hcclRdmaServiceLevel = 0xFFFFFFFFU;
    config->hcclExecTimeOut = -1;
}
""")
HCCL = _header("hccl", COMM.path)
