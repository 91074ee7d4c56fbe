"""`acl.blas`: products of matrices, and of a matrix and a vector. All are the operator GEMM."""

from typing import Any

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.descriptors import TensorDesc
from npudbg.frontends.acl.op import OpHandle, add_handle, launch_on
from npudbg.frontends.acl.table import Body, Table
from npudbg.frontends.native.declarations import Header
from npudbg.kernels.tensors import TYPE_NUMBERS
from npudbg.runtime.state.process import HostThread

_ND = 2
_RESERVED = -1
_FIXED_TYPES = {"h": ("float16", "float16", "float16"), "s8": ("int8", "int8", "int32")}
"""The types of A, B and C in the calls whose names start so."""

CBLAS = Header("acl/ops/acl_cblas.h", "acl_cblas", "acl/acl.h")
CBLAS.enum("aclTransType", "ACL_TRANS_", "N T NZ NZ_T")
CBLAS.enum("aclComputeType", "ACL_COMPUTE_", "HIGH_PRECISION LOW_PRECISION")
BLAS = Table("acl.blas", CBLAS)


def _operator(given: dict[str, int]) -> OpHandle:
    """Return the product that a call's arguments describe, by their names in C. A vector is a matrix of one column."""
    trans_a = given["transA"]
    trans_b = given.get("transB", 0)
    if given.get("transC", 0) or not {trans_a, trans_b} <= {0, 1}:
        raise NpuError(Code.INVALID_PARAM, "A and B must be plain (0) or transposed (1), and C must be plain")
    m, n = given["m"], given["n"]
    if "k" in given:
        k = given["k"]
    else:
        m, k, n = (n, m, 1) if trans_a else (m, n, 1)
    if min(m, n, k) < 1:
        raise NpuError(Code.INVALID_PARAM, "each size must be at least 1")
    a = TensorDesc(given["dataTypeA"], (k, m) if trans_a else (m, k), _ND)
    b = TensorDesc(given["dataTypeB"], (n, k) if trans_b else (k, n), _ND)
    c = TensorDesc(given["dataTypeC"], (m, n), _ND)
    factor = TensorDesc(given["dataTypeC"], (), _ND)
    attrs = ("transpose_a", bool(trans_a)), ("transpose_b", bool(trans_b))
    return OpHandle("GEMM", [a, b, c, factor, factor], [c], attrs)


def _multiply(me: HostThread, given: dict[str, int]) -> None:
    if any(given.get(name, _RESERVED) != _RESERVED for name in ("lda", "ldb", "ldc")):
        raise NpuError(Code.INVALID_PARAM, "the leading dimensions are reserved, and must be -1")
    pointers = [given[name] for name in ("a", "b", "c", "alpha", "beta")]
    if not all(pointers):
        raise NpuError(Code.INVALID_PARAM, "a matrix, alpha or beta is a null pointer")
    places = [me.process.locate(pointer) for pointer in pointers]
    op = _operator(given)
    # Alpha and beta may lie on the host, and are then read at the call.
    for slot in (3, 4):
        op.inputs[slot] = TensorDesc(given["dataTypeC"], (), _ND)
        op.inputs[slot].on_host = places[slot].space != "device"
    launch_on(me, op, places, [places[2]], given["stream"])


def _create_handle(me: HostThread, given: dict[str, int]) -> int:
    return add_handle(me, _operator(given))


def _with_names(body: Body, parameters: list[str], types: tuple[str, ...]) -> Body:
    """Return a body that takes a call's arguments in order, for one that takes them by name."""
    names = [parameter.rpartition(" ")[2].lstrip("*") for parameter in parameters]
    fixed = {f"dataType{letter}": TYPE_NUMBERS[name] for letter, name in zip("ABC", types, strict=False)}

    def named(me: HostThread, *arguments: int) -> Any:
        return body(me, fixed | dict(zip(names, arguments, strict=True)))

    return named


def _declare(name: str, c_name: str, sizes: str, operands: str, types: tuple[str, ...]) -> None:
    """Declare a product, and the call that makes a handle for it. With fixed `types`, neither takes any."""

    def listed(text: str) -> list[str]:
        return [one for one in text.split(", ") if not (types and one.startswith("aclDataType"))]

    parameters = listed(f"{sizes}, {operands}, aclComputeType type, aclrtStream stream")
    BLAS.code(name, f"aclblas{c_name}({', '.join(parameters)})", _with_names(_multiply, parameters, types), "launch")
    parameters = listed(f"{sizes}, {', '.join(f'aclDataType dataType{one}' for one in 'ABC')}, aclComputeType type")
    prototype = f"aclblasCreateHandleFor{c_name}({', '.join(parameters)}, out aclopHandle **handle)"
    BLAS.values(f"create_handle_for_{name}", prototype, _with_names(_create_handle, parameters, types), "create")


_SIZES = {
    "gemm": "aclTransType transA, aclTransType transB, aclTransType transC, int m, int n, int k",
    "gemv": "aclTransType transA, int m, int n",
}
_OPERANDS = (
    "const void *alpha, const void *a, int lda, aclDataType dataTypeA, const void *b, int {}, aclDataType dataTypeB, "
    "const void *beta, void *c, int {}, aclDataType dataTypeC"
)
for _product, _steps in (("gemm", ("ldb", "ldc")), ("gemv", ("incx", "incy"))):
    _operands = _OPERANDS.format(*_steps)
    _declare(f"{_product}_ex", f"{_product.title()}Ex", _SIZES[_product], _operands, ())
    for _prefix, _types in _FIXED_TYPES.items():
        _declare(_prefix + _product, _prefix.upper() + _product, _SIZES[_product], _operands, _types)
