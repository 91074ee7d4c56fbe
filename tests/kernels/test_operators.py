"""Each operator through `acl.op.execute_v2`, against plain NumPy in float64."""

import math

import numpy as np
import pytest
from support import BF16, ok

FLOATS = [np.dtype("float32"), np.dtype("float16"), BF16]
INTEGERS = [np.dtype(name) for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")]
TOLERANCE = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def sample(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.integers(1, 6, shape) if dtype in INTEGERS else rng.standard_normal(shape)).astype(dtype)


def check(card, op_type, inputs, truth, dtype=None, **attrs):
    dtype = np.dtype(dtype or inputs[0].dtype)
    wanted = truth(*(x.astype(np.float64) if x.dtype in FLOATS else x for x in inputs))
    wanted = [np.asarray(w) for w in (wanted if isinstance(wanted, tuple) else [wanted])]
    for got, expected in zip(
        card.compute(op_type, inputs, [w.astype(dtype) for w in wanted], **attrs), wanted, strict=True
    ):
        tolerance = TOLERANCE.get(dtype.name, 0)
        expected = expected if tolerance else expected.astype(dtype)
        np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), tolerance, tolerance)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_arithmetic_movement_and_products(card, dtype):
    a, b, axes = sample((2, 3, 4), dtype), sample((3, 1), dtype, 1), np.array([0, -1], np.int32)
    for op_type, truth in {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide}.items():
        check(card, op_type, [a, b], truth)
    check(card, "Relu", [a], lambda x: np.maximum(x, 0))
    check(card, "Select", [a > 1, a, b], np.where, dtype)
    check(card, "Select", [np.array([True, False]), a, a[::-1]], lambda _, x, y: np.stack([x[0], y[1]]), dtype)
    ids = np.array([[1, 0], [1, 1]], np.int64)
    check(card, "Gather", [a, ids], lambda x, i: x[i])
    check(card, "GatherV2", [a, ids, np.array([2], np.int32)], lambda x, i, _: x[:, :, i])
    check(
        card,
        "GatherV2",
        [a, ids, np.array(1, np.int32)],
        lambda x, i, _: np.stack([x[0][i[0]], x[1][i[1]]]),
        batch_dims=1,
    )
    check(card, "Slice", [a, np.array([0, 1, 1]), np.array([-1, 2, 2])], lambda x, *_: x[:, 1:3, 1:3])
    check(card, "Slice", [a], lambda x: x[1:, :1], offsets=[1, 0, 0], size=[1, 1, 4])
    check(card, "Transpose", [a, np.array([2, 0, 1], np.int32)], lambda x, _: x.transpose(2, 0, 1))
    check(card, "Transpose", [a], lambda x: x.transpose(1, 0, 2), perm=[1, 0, 2])
    check(card, "ConcatD", [a, a[:, :1]], lambda x, y: np.concatenate([x, y], 1), concat_dim=1)
    check(card, "Concat", [np.array(-1, np.int32), a, a], lambda _, x, y: np.concatenate([x, y], -1), dtype, N=2)
    check(card, "ReduceSum", [a, axes], lambda x, _: x.sum((0, 2)))
    check(card, "ReduceMean", [a], lambda x: x.mean(1, keepdims=True), axes=[1], keep_dims=True)
    check(card, "ReduceMax", [a], lambda x: x.max())
    check(card, "MatMul", [a[0], a[1].T], np.matmul)
    check(card, "MatMulV2", [a[0], a[1], b[:, 0]], lambda x, y, bias: x @ y.T + bias, transpose_x2=True)
    check(card, "BatchMatMul", [a, a[:1]], lambda x, y: x.transpose(0, 2, 1) @ y, adj_x1=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_and_normalisations(card, dtype):
    x, gamma, beta = sample((3, 5, 8), dtype), sample(8, dtype, 1), sample(8, dtype, 2)
    check(card, "Exp", [x], np.exp)
    check(card, "Exp", [x], lambda v: 2 ** (0.5 * v + 1), base=2.0, scale=0.5, shift=1.0)
    check(card, "Sqrt", [abs(x)], np.sqrt)
    check(card, "Tanh", [x], np.tanh)
    check(card, "Sigmoid", [x], lambda v: (1 + np.tanh(v / 2)) / 2)
    check(card, "Gelu", [x], np.vectorize(lambda v: v * math.erfc(-v / math.sqrt(2)) / 2))
    check(card, "Softmax", [x], lambda v: np.exp(v) / np.exp(v).sum(-1, keepdims=True))
    check(card, "SoftmaxV2", [x], lambda v: np.exp(v) / np.exp(v).sum(1, keepdims=True), axes=[1])

    def layer_norm(v, g, b):
        mean, variance = v.mean(-1, keepdims=True), v.var(-1, keepdims=True)
        return (v - mean) / np.sqrt(variance + 1e-7) * g + b, mean, variance

    check(card, "LayerNorm", [x, gamma, beta], layer_norm, begin_norm_axis=2, begin_params_axis=2)
    check(card, "LayerNorm", [x, gamma, beta], lambda *given: layer_norm(*given)[0])
    check(card, "RmsNorm", [x, gamma], lambda v, g: v * g / np.sqrt((v * v).mean(-1, keepdims=True) + 1e-6))


def slow_convolution(x, w, bias, stride=(1, 1), pad=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    x = np.pad(x, ((0, 0), (0, 0), pad[:2], pad[2:]))
    sizes = [(x.shape[2 + i] - dilation[i] * (w.shape[2 + i] - 1) - 1) // stride[i] + 1 for i in (0, 1)]
    y = np.zeros((len(x), len(w), *sizes)) + bias[:, None, None]
    for n, f, row, column in np.ndindex(y.shape):
        for c, i, j in np.ndindex(w.shape[1:]):
            channel = f // (len(w) // groups) * w.shape[1] + c
            y[n, f, row, column] += (
                w[f, c, i, j] * x[n, channel, row * stride[0] + i * dilation[0], column * stride[1] + j * dilation[1]]
            )
    return y


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_convolution(card, dtype):
    x, w, bias = sample((2, 4, 7, 6), dtype), sample((6, 2, 3, 2), dtype, 1), sample(6, dtype, 2)
    attrs = {"strides": [1, 1, 2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 1, 1, 2], "groups": 2}
    check(card, "Conv2D", [x, w, bias], lambda *v: slow_convolution(*v, (2, 1), (1, 0, 2, 1), (1, 2), 2), **attrs)

    def channels_last(image, kernel):
        return slow_convolution(image.transpose(0, 3, 1, 2), kernel.transpose(0, 3, 1, 2), np.zeros(6)).transpose(
            0, 2, 3, 1
        )

    check(card, "Conv2D", [x[:, :2].transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1)], channels_last, format=1)


def test_casts_are_defined_at_the_edges(card):
    x = np.array([1.9, -1.9, np.nan, 1e20, -1e20], np.float32)
    assert card.compute("Cast", [x], [np.zeros(5, np.int32)], dst_type=3)[0].tolist() == [1, -1, 0, 2**31 - 1, -(2**31)]
    x = np.array([1.0009, -1.0009], np.float32)
    assert card.compute("Cast", [x], [np.zeros(2, np.float16)], truncate=True)[0].tolist() == [1, -1]
    check(card, "Cast", [x], lambda v: v, BF16)
    check(card, "RealDiv", [np.array([-7, 7], np.int32), np.array([2, -2], np.int32)], lambda *_: np.array([-3, -3]))
    check(
        card,
        "MatMul",
        [np.full((2, 9), 100, np.int8), np.full((9, 2), 100, np.int8)],
        lambda *_: np.full((2, 2), 90000),
        "int32",
    )


@pytest.mark.parametrize(("chip", "expected"), [("910B3", [math.inf, math.nan]), ("910A", [65504, 0])])
def test_overflow_gives_inf_or_saturates_by_chip(boot, chip, expected):
    x = np.array([60000, 0], np.float16)
    (got,) = boot(chip).compute("RealDiv", [x, np.array([0.5, 0], np.float16)], [x])
    np.testing.assert_array_equal(got, expected)


def test_each_kind_of_misuse_has_its_code(boot):
    card = boot("910A")

    def operand(shape, dtype="float32"):
        return card.describe(card.upload(np.zeros(shape, dtype)), np.zeros(shape, dtype))

    a, b, wide = operand((2, 3)), operand((4,)), operand((2, 3), BF16)
    cases = [
        ("Nope", [a], [a], {}, 100024),
        ("Add", [a], [a], {}, 100021),
        ("Add", [a, b], [a], {}, 100021),
        ("Add", [a, operand((2, 3), "int32")], [a], {}, 100021),
        ("MatMul", [a, a], [a], {}, 100021),
        ("Add", [a, a], [b], {}, 100022),
        ("Softmax", [a], [a], {"axes": [5]}, 100023),
        ("Softmax", [a], [a], {"axes": 0.5}, 100023),
        ("Softmax", [a], [a], {"dim": 1}, 100023),
        ("Exp", [a], [a], {"scale": "big"}, 100023),
        ("Exp", [operand((2, 3), "int32")], [a], {}, 100026),
        ("Add", [wide, wide], [wide], {}, 100026),
    ]
    for op_type, inputs, outputs, attrs, code in cases:
        assert card.execute(op_type, inputs, outputs, **attrs) == code
        assert op_type in card.acl.get_recent_err_msg()


def test_handles_casts_constants_and_shape_inference(card):
    acl, x = card.acl, np.arange(6, dtype=np.float32).reshape(2, 3)
    (desc, buffer), out = card.describe(card.upload(x), x), card.upload(x)
    out_buffer, halves = card.describe(out, x)[1], card.describe(out, x.astype(np.float16))
    handle = ok(acl.op.create_handle("Mul", [desc, desc], [desc], 0))
    ok(acl.op.execute_with_handle(handle, [buffer, buffer], [out_buffer], 0))
    ok(card.rt.synchronize_stream(0))
    assert (card.download(out, x.shape, x.dtype) == x * x).all()
    assert acl.op.destroy_handle(handle) is None
    assert acl.op.execute_with_handle(handle, [buffer, buffer], [out_buffer], 0) == 100000
    ok(acl.op.cast(desc, buffer, *halves, 0, 0))
    ok(card.rt.synchronize_stream(0))
    assert (card.download(out, x.shape, np.float16) == x).all()

    axis, unknown = np.array([1], np.int64).tobytes(), acl.create_tensor_desc(0, [-1], 2)
    axes, nothing = acl.create_tensor_desc(9, [1], 2), acl.create_data_buffer(0, 0)
    ok(acl.set_tensor_const(axes, acl.util.bytes_to_ptr(axis), 8))
    ok(acl.op.infer_shape("ReduceSum", [desc, axes], [buffer, nothing], 1, [unknown], 0))
    assert (acl.get_tensor_desc_num_dims(unknown), acl.get_tensor_desc_dim(unknown, 0)) == (1, 2)
    ok(acl.op.execute_v2("ReduceSum", [desc, axes], [buffer, nothing], [unknown], [out_buffer], 0, 0))
    ok(card.rt.synchronize_stream(0))
    assert card.download(out, 2, np.float32).tolist() == [3, 12]


def test_a_repeated_launch_sees_changed_buffers_and_attributes(card):
    acl, x = card.acl, np.ones(4, np.float32)
    (desc, source), target = card.describe(card.upload(x), x), card.upload(x)
    arguments = "Exp", [desc], [source], [desc], [card.describe(target, x)[1]], card.attrs(base=2.0), 0
    results = []
    for change in (
        lambda: 0,
        lambda: acl.update_data_buffer(source, card.upload(3 * x), 16),
        lambda: acl.op.set_attr_float(arguments[5], "base", 10),
    ):
        ok(change())
        ok(acl.op.execute_v2(*arguments))
        ok(card.rt.synchronize_stream(0))
        results.append(round(float(card.download(target, 1, np.float32)[0])))
    assert results == [2, 8, 1000]
