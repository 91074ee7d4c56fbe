"""The headers that all of aclnn shares, and its codes."""

from functools import partial

from npudbg.diagnosis.codes import AclnnCode, Code
from npudbg.frontends.native.declarations import Header
from npudbg.frontends.native.headers import BASE, RT

_RUNTIME_CODES = range(107000, 1_000_000)


def _status_of(code: int) -> int:
    """Return aclnn's code for one of its own, of an operator's checks, or of the runtime."""
    if code in AclnnCode._value2member_map_:
        return code
    return AclnnCode.RUNTIME_ERROR if code in _RUNTIME_CODES or code == Code.UNINITIALIZE else AclnnCode.PARAM_INVALID


header = partial(Header, status="aclnnStatus", null_code=AclnnCode.PARAM_NULLPTR, status_of=_status_of)

META = header("aclnn/acl_meta.h", "nnopbase", f"<stdint.h> <stdlib.h> {BASE.path}")
META.alias("aclnnStatus", "int32_t")
META.opaque("aclOpExecutor aclTensor aclScalar aclIntArray aclFloatArray aclBoolArray aclTensorList aclScalarList")
META.text("""
#ifdef __cplusplus
extern "C++" {
#include <cstdint>
#include <cstdlib>
}
const aclnnStatus OK = 0;
#endif
#define ACLNN_API
""")

CODES = Header("aclnn/opdev/op_errno.h")
CODES.macros("ACLNN_", "SUCCESS=0")
CODES.macros("ACLNN_ERR_", " ".join(f"{code.name}={code.value}" for code in AclnnCode))

ACLNN = header("aclnn/aclnn_base.h", "nnopbase", f"{META.path} {RT.path} {CODES.path}")
ACLNN.call("aclnnInit(optional const char *configPath)", lambda me, _: None, "local")
ACLNN.call("aclnnFinalize()", lambda me: None, "local")
