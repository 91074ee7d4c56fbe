import re

import ml_dtypes
import numpy as np
import pytest
from support import sql

from npudbg import tile
from npudbg.kernels import registry
from npudbg.kernels.tensors import Spec
from npudbg.kernels.tile import builtin, hazards, timing
from npudbg.kernels.tile.interpreter import Run, TiledKernel
from npudbg.runtime import Context, NpuError, Stream, Tensor, simulate
from npudbg.settings.options import chip_with

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(registry.OPERATORS)
    yield
    registry.OPERATORS.clear()
    registry.OPERATORS.update(before)


def values(*shape, dtype=np.float32):
    return (RNG.standard_normal(shape) * (1 if np.dtype(dtype).kind != "i" else 20)).astype(dtype)


CASES = [
    ("Add", [values(100_003), values(100_003)], {}),
    ("Add", [values(3, 50, 70, dtype=ml_dtypes.bfloat16), values(70, dtype=ml_dtypes.bfloat16)], {}),
    ("Add", [values(33, 1, dtype=np.int32), values(33, 9000, dtype=np.int32)], {}),
    ("Add", [values(), values()], {}),
    ("MatMul", [values(300, 520, dtype=np.float16), values(520, 270, dtype=np.float16)], {}),
    ("MatMul", [values(70, 33), values(45, 70), values(45)], {"transpose_x1": True, "transpose_x2": True}),
    ("BatchMatMul", [values(3, 20, 600, dtype=np.int8), values(600, 130, dtype=np.int8)], {}),
    ("Softmax", [values(3, 67, 1001, dtype=np.float16)], {}),
    ("LayerNorm", [values(130, 3, 77), values(3, 77), values(3, 77)], {"epsilon": 1e-5}),
    ("LayerNorm", [values(9, 4096, dtype=np.float16)], {}),
    ("Gather", [values(211, 5, 3, dtype=np.float16), RNG.integers(0, 211, (7, 40))], {}),
]


@pytest.mark.parametrize("chip_name", ["910B3", "310P3"])
@pytest.mark.parametrize(("op_type", "arrays", "attrs"), CASES)
def test_tiled_built_ins_equal_the_fast_ones_and_have_no_hazard(op_type, arrays, attrs, chip_name):
    specs, chip = [Spec(array.dtype.name, array.shape) for array in arrays], chip_with(chip_name)
    outputs = registry.infer(op_type, registry.problem_for(op_type, specs, attrs))
    problem = registry.problem_for(op_type, specs, attrs, outputs)
    program = builtin.program_for(chip, op_type, problem)
    timing.price(chip, op_type, program)
    kernel, wanted = TiledKernel.decode(TiledKernel(program).encode()), registry.compute(op_type, problem, arrays)
    run = Run(kernel, arrays, [np.full_like(array, 7) for array in wanted])
    for got, want in zip(run.finish(), wanted, strict=True):
        tolerance = 0
        if "MatMul" in op_type and want.dtype.kind == "f":  # Tiles sum their products in another order.
            tolerance = 2e-3 if want.itemsize == 2 else 1e-5
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), tolerance, tolerance)
    assert hazards.find(kernel, run).hazards == []


def launched(op_type, *arrays, trace="t.db", fidelity="fast", timing_only=False, **attrs):
    with simulate(trace=trace, fidelity=fidelity, timing_only=timing_only), Context(), Stream() as stream:
        out = stream.launch(op_type, *map(Tensor.from_numpy, arrays), **attrs)
        stream.synchronize()
        return out.numpy()


def test_counters_come_from_counting_instructions():
    a, b = values(256, 512, dtype=np.float16), values(512, 128, dtype=np.float16)
    np.testing.assert_allclose(
        launched("MatMul", a, b, fidelity="pipeline"), a.astype("f4") @ b.astype("f4"), 1e-2, 1e-2
    )
    counters = dict(sql("t.db", "SELECT metric, value FROM pmc_samples"))
    assert counters["aic_cube_fops"] == 2 * 256 * 512 * 128
    assert counters["aic_l0c_to_gm_datas(KB)"] == 256 * 128 * 2 / 1024
    assert counters["aic_mac_ratio"] == pytest.approx(256 * 512 * 128 / 4096 / counters["aic_total_cycles"], abs=1e-3)
    assert sql("t.db", "SELECT name FROM tasks WHERE kind = 'kernel'") == [("MatMul_float16_tiled",)]


def test_a_kernel_is_specialised_once_for_each_shape_and_takes_attributes():
    shapes = []

    @tile.kernel("Scale", blocks=1)
    def scale(x, out, *, factor=2.0):
        shapes.append(x.shape)
        here = tile.alloc("ub", x.shape, x.dtype)
        tile.copy(here, x)
        tile.barrier()
        tile.mul(here, here, x.get(0) * factor)
        tile.barrier()
        tile.copy(out, here)

    with simulate(), Context(), Stream() as stream:
        for x in (values(8), values(8), values(24)):
            out = stream.launch("Scale", Tensor.from_numpy(x), factor=3.0)
            stream.synchronize()
            np.testing.assert_allclose(out.numpy(), x * x[0] * 3, 1e-6)
    assert shapes == [(8,), (24,)]
    with pytest.raises(NpuError, match="built-in"):
        tile.kernel("Add")(scale)


def ub(count=64):
    return tile.alloc("ub", count, "float32", "t")


@pytest.mark.parametrize("timing_only", [False, True])
@pytest.mark.parametrize(
    ("body", "code", "bit", "words"),
    [
        (lambda x, out: (ub(40_000), ub(10_000)), 507035, 62, "ub has 192 KiB"),
        (lambda x, out: tile.copy(ub()[32:96], x), 507035, 33, "writes elements 32 to 95 of t"),
        (lambda x, out: tile.fill(ub()[1:9], 0), 507035, 75, "starts 4 bytes into t"),
        (lambda x, out: tile.copy(ub()[2:10], x[:8]), 507035, 80, "starts 8 bytes into t"),
        (lambda x, out: tile.copy(ub(), x[1:65]), 507035, 23, "reads elements 1 to 64 of in0"),
        (lambda x, out: tile.wait_flag("mte2", "vector"), 507034, None, "which nothing sets"),
    ],
)
def test_faults_carry_their_bits(body, code, bit, words, timing_only):
    tile.kernel("Bad", blocks=1)(body)
    with pytest.raises(NpuError, match=words) as caught:
        launched("Bad", values(64), timing_only=timing_only)
    assert caught.value.code == code
    assert f'"error_bits": {0 if bit is None else 1 << bit}' in sql("t.db", "SELECT details FROM _error")[0][0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x, out: tile.add(out, x, x), "works in ub"),
        (lambda x, out: tile.copy(x, ub()), "in0 is an input"),
        (lambda x, out: tile.copy(ub(8), x), "differ in shape"),
        (lambda x, out: x.get(0) and None, "Python cannot test"),
        (lambda x, out: tile.Queue("vec_in", 8, "float32").pop(), "nothing has been pushed"),
        (lambda x, out: tile.set_flag("mte1", "cube"), 'core="cube"'),
    ],
)
def test_misuse_is_refused_with_its_line(body, words):
    tile.kernel("Bad")(body)
    with pytest.raises(NpuError, match=rf"Bad: test_tiles.py:{body.__code__.co_firstlineno}: .*{re.escape(words)}"):
        launched("Bad", values(64))


def reuse(x, out, *, frees):
    here = ub(8)
    for start in (0, 8):
        tile.copy(here, x[start : start + 8])
        tile.set_flag("mte2", "mte3")
        tile.wait_flag("mte2", "mte3")
        tile.copy(out[start : start + 8], here)
        if frees:
            tile.set_flag("mte3", "mte2")
            tile.wait_flag("mte3", "mte2")


def columns(x, out, *, width):
    here = tile.alloc("ub", (4, 32), "float32")
    tile.copy(here[:, :16], x.reshape(4, 16))
    tile.fill(here[:, 32 - width :], 0)


def scatter(x, out, *, stride):
    out.set(x.get(0) * 0 + tile.block_index() * stride, 1.0)


@pytest.mark.parametrize(
    ("body", "blocks", "buggy", "fixed", "words"),
    [
        (reuse, 1, {"frees": False}, {"frees": True}, 'set_flag("mte3", "mte2")'),
        (columns, 1, {"width": 24}, {"width": 16}, 'set_flag("mte2", "vector")'),
        (scatter, 2, {"stride": 0}, {"stride": 1}, "blocks run in no order"),
    ],
)
def test_hazards_and_their_twins(body, blocks, buggy, fixed, words):
    tile.kernel("Mine", blocks=blocks)(body)
    launched("Mine", values(64), **buggy)
    launched("Mine", values(64), trace="fixed.db", **fixed)
    errors = "SELECT kind, message FROM findings WHERE severity = 'error'"
    assert {(kind, words in message) for kind, message in sql("t.db", errors)} == {("pipe-hazard", True)}
    assert sql("fixed.db", errors) == []
