"""`acl.blas`, and the single operators that the vendor's samples use, against NumPy."""

import numpy as np
import pytest
from support import ACL_TYPES, ok

RANDOM = np.random.default_rng(0)


def matrix(shape, dtype):
    return RANDOM.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize(
    ("name", "given", "result"),
    [("gemm_ex", "float16", "float32"), ("hgemm", "float16", "float16"), ("s8gemm", "int8", "int32")],
)
def test_gemm(card, name, given, result, trans_a, trans_b):
    a, b, c = matrix((5, 7), given), matrix((7, 3), given), matrix((5, 3), result)
    alpha, beta = (card.upload(np.array(value, result)) for value in (2, 3))
    target = card.upload(c)
    types = [[ACL_TYPES[one]] if name == "gemm_ex" else [] for one in (given, given, result)]
    operands = card.upload(a.T if trans_a else a), -1, *types[0], card.upload(b.T if trans_b else b), -1, *types[1]
    ok(getattr(card.acl.blas, name)(trans_a, trans_b, 0, 5, 3, 7, alpha, *operands, beta, target, -1, *types[2], 0, 0))
    ok(card.rt.synchronize_stream(0))
    assert np.array_equal(card.download(target, (5, 3), result), 2 * a.astype(int) @ b.astype(int) + 3 * c)


@pytest.mark.parametrize("trans_a", [0, 1])
def test_gemv_with_factors_on_the_host(card, trans_a):
    a = matrix((5, 7), "float16")
    used = a.T if trans_a else a
    x = matrix(used.shape[1], "float16")
    alpha, beta = np.ones(1, np.float16), np.zeros(1, np.float16)
    y = card.upload(np.full(len(used), np.nan, np.float16))
    operands = alpha.ctypes.data, card.upload(a), -1, card.upload(x), -1, beta.ctypes.data, y, -1
    ok(card.acl.blas.hgemv(trans_a, 5, 7, *operands, 0, 0))
    ok(card.rt.synchronize_stream(0))
    assert np.array_equal(card.download(y, len(used), np.float16), used @ x)


def test_a_handle_runs_through_acl_op(card):
    arrays = [matrix(shape, "float16") for shape in ((4, 6), (6, 2), (4, 2), (), ())]
    buffers = [card.describe(card.upload(array), array)[1] for array in arrays]
    target = card.upload(arrays[2])
    handle = ok(card.acl.blas.create_handle_for_hgemm(0, 0, 0, 4, 2, 6, 0))
    ok(card.acl.op.execute_with_handle(handle, buffers, [card.describe(target, arrays[2])[1]], 0))
    ok(card.rt.synchronize_stream(0))
    a, b, c, alpha, beta = arrays
    assert np.array_equal(card.download(target, (4, 2), np.float16), alpha * (a @ b) + beta * c)


def test_reserved_arguments_are_refused(card):
    p = card.upload(np.zeros(64, np.float16))
    assert card.acl.blas.hgemm(0, 0, 0, 4, 4, 4, p, p, 4, p, -1, p, p, -1, 0, 0) == 100000
    assert card.acl.blas.hgemm(0, 0, 1, 4, 4, 4, p, p, -1, p, -1, p, p, -1, 0, 0) == 100000
    assert card.acl.blas.hgemm(0, 0, 0, 0, 4, 4, p, p, -1, p, -1, p, p, -1, 0, 0) == 100000


def test_argmax_takes_its_axis_as_a_constant_with_no_buffer(card):
    acl = card.acl
    scores = RANDOM.standard_normal(1000).astype(np.float16)
    axis = acl.create_tensor_desc(3, [1], 2)
    ok(acl.set_tensor_const(axis, acl.util.bytes_to_ptr(bytes(4)), 4))
    best = np.zeros(1, np.int32)
    target = card.upload(best)
    inputs = [card.describe(card.upload(scores), scores), (axis, acl.create_data_buffer(0, 0))]
    assert card.execute("ArgMaxV2", inputs, [card.describe(target, best)]) == 0
    ok(card.rt.synchronize_stream(0))
    assert card.download(target, 1, np.int32) == [scores.argmax()]
