"""Every call of Ascend C against NumPy. One program runs them all, each on the same inputs and on a zeroed target."""
# ruff: noqa: E501, SIM905 - a case keeps its C++ and its NumPy on one line

import math

import ml_dtypes
import numpy as np
import pytest
from kernel_programs import HOST, bisheng
from support import npudbg, sql

BYTES = 8192
RNG = np.random.default_rng(0)
TYPES = {"f": "float", "h": "half", "b": "bfloat16_t", "i": "int32_t", "s": "int16_t", "c": "int8_t", "u": "uint32_t"}
DTYPES = dict(zip(TYPES, ("f4", "f2", ml_dtypes.bfloat16, "i4", "i2", "i1", "u4"), strict=True))
HALVES = (np.arange(1024) % 41 - 20) / 4


def inputs(kind):
    count = BYTES // np.dtype(DTYPES[kind]).itemsize
    if kind in "fhb":
        return [RNG.uniform(0.1, 0.9, count).astype(DTYPES[kind]) for _ in "ab"]
    return [RNG.integers(0 if kind == "u" else -100, 100, count) for _ in "ab"]


GIVEN = {kind: [np.asarray(one).astype(DTYPES[kind]) for one in inputs(kind)] for kind in TYPES}
for kind in "fh":  # The second half of `a` has ties and negative values.
    GIVEN[kind][0][1024:2048] = HALVES


def placed(values, where, size=512):
    result = np.zeros(size, np.asarray(values).dtype)
    result[where] = values
    return result


def bits(flags):
    return np.packbits(flags, bitorder="little")


def lanes(repeats, picked, block, repeat, per_block=8):
    picked = np.array(picked)
    return (np.arange(repeats)[:, None] * repeat + picked // per_block * block) * per_block + picked % per_block


def with_index(values, find):
    return np.stack(
        [np.take_along_axis(values, find(values, -1)[..., None], -1)[..., 0], find(values, -1).astype("u4").view("f4")],
        -1,
    )


def regions(scores, indices):
    order = np.argsort(-scores, kind="stable")
    return np.stack([scores[order], indices[order].view("f4")], -1)


ODD = [1, 3, 8, 63]
ODD_MASK = "uint64_t m[] = {1 << 1 | 1 << 3 | 1 << 8 | 1ULL << 63, 0};"
UNARY = {
    "Abs": abs,
    "Exp": np.exp,
    "Ln": np.log,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: x**-0.5,
    "Reciprocal": np.reciprocal,
}
UNARY |= {
    name: getattr(np, name.lower()) for name in "Log Log2 Log10 Tanh Sin Cos Tan Asin Acos Atan Sinh Cosh".split()
}
UNARY |= {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Silu": lambda x: x / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf),
}
SIGNED = {
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Trunc": np.trunc,
    "Round": np.rint,
    "Sign": np.sign,
    "Relu": lambda x: x * (x > 0),
}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
ROUNDINGS = {"RINT": np.rint, "FLOOR": np.floor, "CEIL": np.ceil, "TRUNC": np.trunc}
ROUNDINGS["ROUND"] = lambda x: np.sign(x) * np.floor(abs(x) + 0.5)
MODES = {
    "LT": np.less,
    "GT": np.greater,
    "EQ": np.equal,
    "LE": np.less_equal,
    "GE": np.greater_equal,
    "NE": np.not_equal,
}


def down_to_half(x):
    near = x.astype("f2")
    return np.where(near > x, np.nextafter(near, np.float16(-9)), near)


def matrix(values, rows, columns):
    return values[: rows * columns].reshape(rows, columns).astype("f4")


# The type of a and b, the type of d, the code, and what d then begins with.
CASES = [
    *((k, k, f"{name}(d, a, 70);", lambda a, b, f=f: f(a[:70].astype("f4"))) for name, f in UNARY.items() for k in "f"),
    *(("h", "h", f"{name}(d, a[1024], 70);", lambda a, b, f=f: f(HALVES[:70])) for name, f in SIGNED.items()),
    *((k, k, f"{name}(d, a, b, 70);", lambda a, b, f=f: f(a, b)[:70]) for name, f in BINARY.items() for k in "hi"),
    *(("f", "f", f"{name}s(d, a, 0.5f, 70);", lambda a, b, f=f: f(a, 0.5)[:70]) for name, f in BINARY.items() if name != "Sub"),
    *(("f", "i", f"Cast(d, a[1024], RoundMode::CAST_{n}, 70);", lambda a, b, f=f: f(HALVES[:70])) for n, f in ROUNDINGS.items()),
    *(
        ("h", "c", f"Compares(d, a[1024], half(1), CMPMODE::{n}, 128);", lambda a, b, f=f: bits(f(HALVES[:128], 1)))
        for n, f in MODES.items()
    ),
    ("h", "h", "Div<half>(d, a, b, 70);", lambda a, b: (a / b)[:70]),
    ("f", "f", "Tanh(d, a, t.ReinterpretCast<uint8_t>(), 9);", lambda a, b: np.tanh(a[:9])),
    ("f", "f", "Power(d, a, b, 9);", lambda a, b: a[:9] ** b[:9]),
    ("f", "f", "Adds(d, b, 0, 70); MulAddDst(d, a, a, 70);", lambda a, b: (a * a + b)[:70]),
    ("f", "f", "Adds(d, b, 0, 70); Axpy(d, a, 3.0f, 70);", lambda a, b: (a * 3 + b)[:70]),
    ("f", "f", "Adds(d, b, 0, 70); FusedMulAdd(d, a, a, 70);", lambda a, b: (a * b + a)[:70]),
    ("f", "f", "SubRelu(d, a, b, 70);", lambda a, b: np.maximum(a - b, 0)[:70]),
    ("f", "f", "LeakyRelu(d, a[1024], 0.25f, 70);", lambda a, b: np.maximum(HALVES, HALVES / 4)[:70]),
    ("s", "s", "And(d, a, b, 70);", lambda a, b: (a & b)[:70]),
    ("s", "s", "Or(d, a, b, 70);", lambda a, b: (a | b)[:70]),
    ("s", "s", "Not(d, a, 70);", lambda a, b: ~a[:70]),
    ("i", "i", "ShiftLeft(d, a, 3, 70);", lambda a, b: a[:70] << 3),
    ("i", "i", "ShiftRight(d, a, 3, 70);", lambda a, b: a[:70] >> 3),
    ("b", "b", "Duplicate(d, bfloat16_t(1.5f), 70);", lambda a, b: [1.5] * 70),
    ("i", "i", "CreateVecIndex(d, 5, 70);", lambda a, b: np.arange(5, 75)),
    ("f", "f", "ArithProgression<float>(d, 1, 0.5, 9);", lambda a, b: 1 + np.arange(9) / 2),
    ("b", "f", "Cast(d, a, RoundMode::CAST_NONE, 70);", lambda a, b: a[:70].astype("f4")),
    ("f", "b", "Cast(d, a, RoundMode::CAST_RINT, 70);", lambda a, b: a[:70].astype(ml_dtypes.bfloat16)),
    ("f", "h", "Cast(d, a, RoundMode::CAST_FLOOR, 70);", lambda a, b: down_to_half(a[:70])),
    ("f", "h", "Cast(d, a, RoundMode::CAST_CEIL, 70);", lambda a, b: -down_to_half(-a[:70])),
    ("f", "h", "Cast(d, a, RoundMode::CAST_ODD, 70);", lambda a, b: (down_to_half(a[:70]).view("u2") | 1).view("f2")),
    ("h", "c", "Muls(a, a[1024], 50, 70); Cast(d, a, RoundMode::CAST_NONE, 70);", lambda a, b: np.rint(HALVES[:70] * 50).clip(-128, 127)),
    ("c", "h", "Cast(d, a, RoundMode::CAST_NONE, 70);", lambda a, b: a[:70]),
    ("h", "f", "Cast(d, a, RoundMode::CAST_NONE, 64, 2, {1, 1, 8, 4});", lambda a, b: a[:128]),
    ("f", "c", "Compare(d, a, b, CMPMODE::LT, 128);", lambda a, b: bits(a[:128] < b[:128])),
    ("f", "c", "Compare(d, a, b, CMPMODE::GE, 64, 2, {});", lambda a, b: bits(a[:128] >= b[:128])),
    *(
        ("f", "f", f"CompareScalar(t, a, 0.5f, CMPMODE::LT, 128); Select(d, t, a, {call});", expected)
        for call, expected in {
            "b, SELMODE::VSEL_TENSOR_TENSOR_MODE, 100": lambda a, b: np.where(a < 0.5, a, b)[:100],
            "2.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 100": lambda a, b: np.where(a < 0.5, a, 2)[:100],
            "b, SELMODE::VSEL_CMPMASK_SPR, 128": lambda a, b: np.where(np.tile(a[:64] < 0.5, 2), a[:128], b[:128]),
            "b, SELMODE::VSEL_TENSOR_TENSOR_MODE, 64, 2, {}": lambda a, b: np.where(a < 0.5, a, b)[:128],
        }.items()
    ),
    (
        "f", "f",
        "for (int i = 0; i < 9; i++) t.SetValue(i, 4 * i * i); Gather(d, a, t, 8, 9);",
        lambda a, b: a[np.arange(9) ** 2 + 2],
    ),
    ("f", "f", "uint64_t n; GatherMask(d, a, 2, false, 0, {1, 2, 8, 0}, n); d.SetValue(64, n);", lambda a, b: [*a[1:128:2], 64]),
    (
        "f", "f",
        "uint64_t n; t.SetValue(0, 6); t.SetValue(1, 1); GatherMask(d, a, t, false, 0, {1, 1, 8, 0}, n);",
        lambda a, b: a[[1, 2, 32]],
    ),
    ("h", "c", "Compare(a, b, CMPMODE::GT, 128, {}); GetCmpMask(d);", lambda a, b: bits(a[:128] > b[:128])),
    ("i", "i", "d.SetValue(0, min(a.GetValue(0), 7u + 0L)); d.SetValue(1, sqrt(16.0f));", lambda a, b: [min(a[0], 7), 4]),
    ("f", "f", "Brcb(d, a, 2, {1, 8});", lambda a, b: np.repeat(a[:16], 8)),
    ("h", "h", "Transpose(d, a);", lambda a, b: a[:256].reshape(16, 16).T),
    ("f", "f", "uint32_t to[] = {3, 8}, from[] = {3, 1}; Broadcast<float, 2, 1>(d, a, to, from);", lambda a, b: np.repeat(a[:3], 8)),
    ("f", "f", "ReduceSum(d, a, b, 300);", lambda a, b: [a[:300].sum()]),
    ("f", "f", "ReduceSum(d[1], a, b, 10, 3, 8);", lambda a, b: [0, a[lanes(3, range(10), 1, 8)].sum()]),
    ("f", "f", "ReduceMax(d, a, b, 300, true);", lambda a, b: with_index(a[None, :300], np.argmax)),
    ("f", "f", "ReduceMin(d, a, b, 300);", lambda a, b: [a[:300].min()]),
    ("f", "f", "WholeReduceSum(d, a, 20, 3, 1, 1, 4);", lambda a, b: a[lanes(3, range(20), 1, 4)].sum(1)),
    ("f", "f", "WholeReduceMax(d, a, 64, 3, 1, 1, 8);", lambda a, b: with_index(a[:192].reshape(3, 64), np.argmax)),
    (
        "f", "f",
        "ReduceRepeat<ReduceType::MIN>(d, a, 64, 3, 1, 1, 8, ReduceOrder::ORDER_ONLY_VALUE);",
        lambda a, b: a[:192].reshape(3, 64).min(1),
    ),
    ("f", "f", "BlockReduceSum(d, a, 2, 64, 1, 1, 8);", lambda a, b: a[:128].reshape(16, 8).sum(1)),
    ("f", "f", "ReduceDataBlock<ReduceType::MAX>(d, a, 11, 1, 1, 1, 8);", lambda a, b: [a[:8].max(), a[8:11].max()]),
    ("f", "f", "PairReduceSum(d, a, 2, 64, 1, 1, 8);", lambda a, b: a[:128].reshape(64, 2).sum(1)),
    (
        "f", "f",
        "CreateVecIndex(t, 0, 64); Sort32(b, a, t, 2); uint16_t n[4] = {32, 32};"
        "MrgSort(d, MrgSortSrcList<float>(b, b[64], b, b), MrgSort4Info(n, false, 3, 1));",
        lambda a, b: regions(a[:64], np.arange(64, dtype="u4")),
    ),
    (
        "f", "f",
        "Add(d, a, b, 20, 2, {2, 1, 3, 16, 8, 0});",
        lambda a, b: placed(a[lanes(2, range(20), 1, 8)] + b[lanes(2, range(20), 3, 0)], lanes(2, range(20), 2, 16)),
    ),
    ("f", "f", ODD_MASK + "Exp(d, a, m, 2, {1, 1, 8, 8});", lambda a, b: placed(np.exp(a[lanes(2, ODD, 1, 8)]), lanes(2, ODD, 1, 8))),
    ("f", "f", ODD_MASK + "Duplicate(d, 2, m, 2, 1, 8);", lambda a, b: placed(2.0, lanes(2, ODD, 1, 8))),
    ("f", "f", "Copy(d, a, 64, 2, {1, 2, 8, 16});", lambda a, b: a[lanes(2, range(64), 2, 16)]),
    (
        "h", "h",
        "SetMaskCount(); SetVectorMask<half, MaskMode::COUNTER>(300); Muls<half, false>(d, a, 2, MASK_PLACEHOLDER, 1, {});",
        lambda a, b: a[:300] * 2,
    ),
    ("f", "f", "DataCopy(d, ga, 21);", lambda a, b: a[:16]),
    ("f", "f", "DataCopy(d, ga[1], {2, 1, 2, 1});", lambda a, b: placed(a[np.r_[1:9, 25:33]], np.r_[0:8, 16:24])),
    ("f", "f", "DataCopy(d, a[8], 16);", lambda a, b: a[8:24]),
    ("f", "f", "DataCopyPad(d, ga, {2, 12, 4, 0, 0}, {true, 1, 2, 7});", lambda a, b: [7, *a[:3], 7, 7, 7, 7, 7, *a[4:7], 7, 7, 7, 7]),
    ("f", "f", "DataCopyPad(d, ga, DataCopyParams(1, 12, 0, 0), DataCopyPadParams());", lambda a, b: [*a[:3], *[a[0]] * 5]),
    (
        "f", "f",
        "DataCopyPad(gd, a, {2, 12, 1, 4, 0}); PipeBarrier<PIPE_ALL>(); DataCopy(d, gd, 8);",
        lambda a, b: [*a[:3], 0, *a[16:19]],
    ),
    *(
        (
            "f", "f",
            f"SetAtomic{name}<float>(); DataCopy(gd, a, 8); DataCopy(gd, b, 8); SetAtomicNone();"
            "PipeBarrier<PIPE_ALL>(); DataCopy(d, gd, 8);",
            lambda a, b, f=BINARY[name]: f(f(a, b), 0)[:8],
        )
        for name in ("Add", "Max", "Min")
    ),
    ("h", "h", "d(1) = a(2) * ga(3); d.SetValue(0, ga.GetValue(5));", lambda a, b: [a[5], a[2] * a[3]]),
    ("i", "i", "d.SetValue(0, LocalTensor<int32_t>(TPosition::VECCALC, 65536, 8).GetValue(0) != 0);", lambda a, b: [1]),
    ("h", "f", "product<half, float>(ga, gb, gd, 24, 40, 20, false);", lambda a, b: matrix(a, 24, 40) @ matrix(b, 40, 20)),
    ("f", "f", "product<float, float>(ga, gb, gd, 20, 24, 32, true);", lambda a, b: matrix(a, 20, 24) @ matrix(b, 32, 24).T),
    ("c", "i", "product<int8_t, int32_t>(ga, gb, gd, 16, 64, 32, true);", lambda a, b: matrix(a, 16, 64) @ matrix(b, 32, 64).T),
    ("b", "b", "product<bfloat16_t, float>(ga, gb, gd, 16, 32, 16, false);", lambda a, b: matrix(a, 16, 32) @ matrix(b, 32, 16)),
]  # fmt: skip

SOURCE = """
template <typename T, typename S, typename R>
__aicore__ inline void product(GlobalTensor<T> a, GlobalTensor<T> b, GlobalTensor<R> c, int m, int k, int n, bool isFlipped) {
    constexpr int C0 = 32 / sizeof(T), FRACTAL = 16 * C0;
    int down = Ceil(m, 16), deep = Ceil(k, C0), across = Ceil(n, 16);
    LocalTensor<T> a1(TPosition::A1, 0, 4096), b1(TPosition::B1, 16384, 4096);
    LocalTensor<T> a2(TPosition::A2, 0, 4096), b2(TPosition::B2, 0, 4096);
    LocalTensor<S> sums(TPosition::CO1, 0, 4096);
    DataCopy(a1, a, Nd2NzParams(1, m, k, 0, k, down * 16, 1, 0));
    DataCopy(b1, b, isFlipped ? Nd2NzParams(1, n, k, 0, k, across * 16, 1, 0) : Nd2NzParams(1, k, n, 0, n, deep * 16, 1, 0));
    SetFlag<HardEvent::MTE2_MTE1>(0), WaitFlag<HardEvent::MTE2_MTE1>(0);
    for (int i = 0; i < down; i++) LoadData(a2[i * deep * FRACTAL], a1[i * FRACTAL], {0, deep, down, 0, 0, false, 0});
    if (isFlipped) LoadData(b2, b1, {0, deep * across, 1, 0, 0, false, 0});
    else for (int i = 0; i < deep; i++) LoadData(b2[i * across * FRACTAL], b1, {i, across, deep, 0, 0, true, 0});
    SetFlag<HardEvent::MTE1_M>(0), WaitFlag<HardEvent::MTE1_M>(0);
    Mmad(sums, a2, b2, MmadParams(m, n, k, 0, false, true));
    SetFlag<HardEvent::M_FIX>(0), WaitFlag<HardEvent::M_FIX>(0);
    Fixpipe(c, sums, FixpipeParamsV220(n, m, down * 16, n, false));
}

template <typename T, typename R>
struct Bench {
    GlobalTensor<T> ga, gb;
    GlobalTensor<R> gd;
    LocalTensor<T> a{TPosition::VECIN, 0, 8192 / sizeof(T)}, b{TPosition::VECIN, 8192, 8192 / sizeof(T)};
    LocalTensor<R> d{TPosition::VECOUT, 16384, 8192 / sizeof(R)};
    LocalTensor<uint32_t> t{TPosition::VECCALC, 24576, 2048};
    __aicore__ Bench(GM_ADDR in, GM_ADDR out, bool loads) {
        ga.SetGlobalBuffer((__gm__ T *)in), gb.SetGlobalBuffer((__gm__ T *)(in + 8192)), gd.SetGlobalBuffer((__gm__ R *)out);
        if (!loads) return;
        DataCopy(a, ga, a.GetSize()), DataCopy(b, gb, b.GetSize());
        Duplicate(d.template ReinterpretCast<int32_t>(), 0, 2048);
        PipeBarrier<PIPE_ALL>();
    }
    __aicore__ void Store() { PipeBarrier<PIPE_ALL>(), DataCopy(gd, d, d.GetSize()); }
};
#define CASE(number, T, R, loads, ...) \\
    __global__ __aicore__ void case##number(GM_ADDR in, GM_ADDR out) { \\
        Bench<T, R> bench(in, out, loads); \\
        auto &[ga, gb, gd, a, b, d, t] = bench; \\
        __VA_ARGS__ \\
        if (loads) bench.Store(); \\
    }
"""


@pytest.fixture(scope="module")
def results(toolkit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    kernels = [
        f"CASE({number}, {TYPES[given]}, {TYPES[made]}, {int('product' not in code)}, {code})"
        for number, (given, made, code, _) in enumerate(CASES)
    ]
    launches = [
        f"case{number}<<<1, nullptr, stream>>>(in + {list(TYPES).index(case[0]) * 2 * BYTES}, out + {number * BYTES});"
        for number, case in enumerate(CASES)
    ]
    (folder / "in.bin").write_bytes(b"".join(one.tobytes() for pair in GIVEN.values() for one in pair))
    main = f"""int main() {{
        Host host; aclrtStream stream = host.stream;
        uint8_t *in = host.load("{folder}/in.bin"), *out = host.zeros({len(CASES) * BYTES});
        {chr(10).join(launches)}
        return host.save("{folder}/out.bin", out, {len(CASES) * BYTES});
    }}"""
    program = bisheng(toolkit, folder / "calls.asc", "\n".join([HOST, SOURCE, *kernels, main]))
    npudbg("run", "-o", folder / "calls.db", program)
    return folder


@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{case[0]}{case[1]} {case[2]}"[:70] for case in CASES])
def test_a_call_gives_what_numpy_does_and_writes_no_more(results, number):
    given, made, code, compute = CASES[number]
    got = np.fromfile(results / "out.bin", np.uint8, BYTES, offset=number * BYTES).view(DTYPES[made])
    values = np.ravel(compute(*GIVEN[given])).astype(DTYPES[made])
    expected = placed(values, slice(len(values)), len(got))
    tolerance = 1e-5 if made == "f" else 1e-2 if made == "b" and "product" in code else 0
    np.testing.assert_allclose(got.astype("f8"), expected.astype("f8"), tolerance)


def test_only_the_calls_that_show_a_quirk_have_findings(results):
    assert sorted(sql(results / "calls.db", "SELECT kind FROM findings")) == [("uninitialized-read",)]
    assert npudbg("replay", results / "calls.db").returncode == 0
