"""Declares the two phases of each operator, in its header under `aclnnop/`."""

from functools import partial
from math import prod

from npudbg.diagnosis.codes import AclnnCode
from npudbg.errors import NpuError
from npudbg.frontends.native.aclnn.executors import first_phase, second_phase
from npudbg.frontends.native.aclnn.headers import ACLNN, header
from npudbg.frontends.native.aclnn.objects import IntArray, lookup
from npudbg.frontends.native.declarations import HEADERS, Header
from npudbg.kernels.aclnn import DEFINITIONS
from npudbg.kernels.aclnn.signatures import C_TYPES
from npudbg.kernels.tensors import TYPE_NUMBERS
from npudbg.runtime.state.process import HostThread

_LIBRARIES = (
    "opapi opapi_math opapi_nn opapi_cv opapi_transformer aclnn_ops_infer aclnn_ops_train aclnn_math aclnn_rand"
)
_SECOND_PHASE = "void *workspace, uint64_t workspaceSize, aclOpExecutor *executor, aclrtStream stream"
_RESULTS = "out uint64_t *workspaceSize, out aclOpExecutor **executor"
_WITHOUT_OPERATORS = ("ger", "grouped_matmul_v3", "recurrent_gated_delta_rule", "scatter")
"""The headers that llama.cpp includes, though it calls nothing in them."""
_TILE_ROWS = 16
_TILE_ROW_BYTES = 32


def _header(name: str) -> Header:
    path = f"aclnnop/aclnn_{name}.h"
    return HEADERS.get(path) or header(path, _LIBRARIES, ACLNN.path)


def _tiled_elements(me: HostThread, handle: int, dtype: int = TYPE_NUMBERS["float16"]) -> int:
    """Return the elements that a weight of this shape has once it is padded to whole tiles."""
    shape = lookup(me, handle, IntArray)
    if len(shape) < 2 or min(shape) < 1:
        raise NpuError(AclnnCode.PARAM_INVALID, f"{list(shape)} is not the shape of a matrix")
    steps = _TILE_ROWS, _TILE_ROW_BYTES if dtype == TYPE_NUMBERS["int8"] else _TILE_ROW_BYTES // 2
    return prod(shape[:-2]) * prod(-(-size // step) * step for size, step in zip(shape[-2:], steps, strict=True))


def _declare() -> None:
    for name, definition in DEFINITIONS.items():
        parameters = ", ".join(C_TYPES[one.kind] + one.name for one in definition.parameters)
        own = _header(definition.header_name)
        own.call(f"{name}GetWorkspaceSize({parameters}, {_RESULTS})", partial(first_phase, definition), "local")
        own.call(f"{name}({_SECOND_PHASE})", second_phase, "launch", is_launch=True)
    for name in _WITHOUT_OPERATORS:
        _header(name)
    shape = "const aclIntArray *tensorShape"
    size = "out uint64_t *weightTensorSize"
    weights = _header("trans_matmul_weight")
    weights.call(f"aclnnCalculateMatmulWeightSize({shape}, {size})", _tiled_elements, "local")
    weights.call(f"aclnnCalculateMatmulWeightSizeV2({shape}, aclDataType dataType, {size})", _tiled_elements, "local")


_declare()
