"""`acl.*`: initialisation, versions, messages and number formats."""

import hashlib
import json
from pathlib import Path

import numpy as np

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.descriptors import item_bytes
from npudbg.frontends.acl.table import Table
from npudbg.frontends.native import headers
from npudbg.runtime.ops import devices, spans
from npudbg.runtime.state.process import HostThread

_INTERFACE_VERSION = (1, 0, 0)
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")


def _init(me: HostThread, path: str | None = None) -> None:
    if not path or devices.is_initialized(me):
        return devices.initialize(me, "", None)
    try:
        raw = Path(path).read_bytes()
    except (OSError, ValueError):
        raise NpuError(Code.INVALID_FILE, f"cannot read the configuration file {path}") from None
    try:
        config = json.loads(raw) if raw.strip() else {}
        named = config.get("defaultDevice", {}).get("default_device")
        default_device = None if named is None else int(named)
    except (ValueError, AttributeError, TypeError, RecursionError, OverflowError) as error:
        raise NpuError(Code.PARSE_FILE, f"{path} is no valid configuration: {error}") from None
    return devices.initialize(me, hashlib.sha256(raw).hexdigest()[:16], default_device)


def _recent_error_text(me: HostThread) -> str | None:
    text = me.error_text
    me.error_text = None
    return text


def log(me: HostThread, level: int, message: str) -> None:
    spans.mark(me, "log", f"{_LOG_LEVELS[level] if 0 <= level < 4 else level}: {message}")


def _to_half(_: HostThread, value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).astype(np.float16).view(np.uint16))


TOP = Table("acl", headers.BASE)
TOP.code("init", "aclInit(optional const char *configPath)", _init, "create")
TOP.code("finalize", "aclFinalize()", lambda me: devices.finalize(me, False), "create")
TOP.values(
    "finalize_reference",
    "aclFinalizeReference(optional out uint64_t *refCount)",
    lambda me: devices.finalize(me, True),
    "create",
)
TOP.value("get_soc_name", "const char *aclrtGetSocName()", lambda me: me.cluster.chip.name)
TOP.value("get_recent_err_msg", "const char *aclGetRecentErrMsg()", _recent_error_text)
TOP.values(
    "get_version",
    "aclrtGetVersion(out int32_t *majorVersion, out int32_t *minorVersion, out int32_t *patchVersion)",
    lambda *_: _INTERFACE_VERSION,
    "local",
)
TOP.value("app_log", "is", log, None)
TOP.value("data_type_size", "size_t aclDataTypeSize(aclDataType dataType)", lambda _, dtype: item_bytes(dtype))
TOP.value("float_to_float16", "aclFloat16 aclFloatToFloat16(float value)", _to_half)
TOP.value(
    "float16_to_float",
    "float aclFloat16ToFloat(aclFloat16 value)",
    lambda _, bits: float(np.uint16(bits & 0xFFFF).view(np.float16)),
)
