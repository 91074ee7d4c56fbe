import json
from statistics import median

import pytest
from corpus import file_of, imported, needs_corpus
from support import npudbg, refused, sql

from npudbg.analysis import predict
from npudbg.chips import fit
from npudbg.chips.catalog import load_chip
from npudbg.chips.chip import Family
from npudbg.chips.families import FAMILIES, kind_of
from npudbg.chips.workload import describe
from npudbg.demos import DEMOS
from npudbg.kernels.tensors import Spec
from npudbg.runtime import Context, Stream, Tensor, simulate


def half(*shape, format="ND"):
    return Spec("float16", shape, format)


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "macs"),
    [
        ("MatMulV3", [half(64, 32), half(128, 64)], half(32, 128), 32 * 64 * 128),
        ("BatchMatMulV2", [half(5, 32, 64), half(5, 64, 128)], half(5, 32, 128), 5 * 32 * 64 * 128),
        ("MatMul", [half(5, 32, 64), half(8, 4, 16, 16, format="FRACTAL_NZ")], half(5, 32, 128), 5 * 32 * 64 * 128),
        ("Conv2D", [half(2, 32, 9, 9), half(64, 32, 3, 3)], half(2, 64, 7, 7), 2 * 49 * 64 * 32 * 9),
        ("FlashAttentionScore", [half(2, 4, 256, 64)] * 3, half(2, 4, 256, 64), 2 * 2 * 4 * 256 * 256 * 64),
    ],
)
def test_work_follows_from_shapes(op_type, inputs, output, macs):
    assert describe(op_type, inputs, [output]).operations == macs


def test_unknown_types_fall_back_by_name():
    names = {
        "AddRmsNorm": "norm",
        "GemmaRmsNorm": "norm",
        "QuantBatchMatmulV3": "matmul",
        "RotaryPositionEmbedding": "elementwise",
        "Frob": "elementwise",
    }
    assert {name: kind_of(name).family for name in names} == names


@needs_corpus
@pytest.mark.parametrize(("run", "chip", "most"), [("qwen3-rank0", "910B4", 0.15), ("cnn-level1", "910B2", 0.25)])
def test_shapes_left_out_of_a_fit_from_scratch_meet_the_target(run, chip, most):
    samples = predict.samples_of(predict.measured_kernels(imported(file_of("kernel_details", run)))[0], load_chip(chip))
    assert fit.held_out_error(dict.fromkeys(FAMILIES, Family(2000, 100, 0.6, 0.7, 0.6)), samples) <= most


@needs_corpus
def test_a_fitted_chip_loads_and_does_better():
    profile = file_of("kernel_details", "qwen3-rank0")
    fitted = json.loads(npudbg("predict", profile, "--chip", "910B3", "--fit", "-o", "mine.toml", "--json").stdout)
    again = json.loads(npudbg("predict", profile, "--chip", "mine.toml", "--json").stdout)
    errors = [abs(row["predicted_ns"] / row["measured_ns"] - 1) for row in again["kernels"]]
    assert median(errors) == again["median_error"] == fitted["median_error"] < fitted["error_before_fit"] / 2
    assert "--chip" in refused("predict", profile)
    assert "level 1" in refused("predict", file_of("kernel_details", "cnn-level0"), "--chip", "910B2")


def test_it_is_the_model_that_times_runs(demo):
    assert json.loads(npudbg("predict", demo("nan"), "--json").stdout)["median_error"] == 0


def test_l2_follows_recent_use_and_running_kernels_share_the_bandwidth():
    with simulate("910B4", trace="t.db", timing_only=True), Context(), Stream() as one, Stream() as other:
        x, big, weights = (Tensor.empty(shape, "float16") for shape in ((1 << 23,), (1 << 29,), (32768, 32768)))
        for tensor in (x, x, big, x):
            one.launch("Relu", tensor, out=tensor)
        one.synchronize()
        other.launch("MatMul", Tensor.empty((16, 32768), "float16"), weights)
        one.launch("Relu", big, out=big)
    cold, warm, alone, evicted, _, shared = (ns for (ns,) in sql("t.db", "SELECT dur_ns FROM tasks"))
    assert warm < cold == evicted
    assert shared > 1.2 * alone
    metric = "SELECT value FROM pmc_samples WHERE metric = '{}' ORDER BY task_id"
    misses, latencies, times = (
        [v for (v,) in sql("t.db", metric.format(m))] for m in ("l2_miss_rate", "hbm_latency(ns)", "aiv_time(us)")
    )
    assert misses[1] < misses[0] == pytest.approx(1, abs=0.01)
    assert latencies[5] > latencies[2]
    assert times[0] - times[1] == pytest.approx((cold - warm) / 1000, abs=0.002)


def test_samples_add_up_to_the_bytes_moved():
    npudbg("run", "--sample-interval", "5us", "-o", "t.db", DEMOS["serve"].path, "--fixed")
    ((moved,),) = sql(
        "t.db",
        "SELECT sum(size_bytes) FROM operands o JOIN tasks t ON t.id = task_id AND t.name = 'D2H' AND o.name = 'in0'",
    )
    ((sampled, peak),) = sql("t.db", "SELECT sum(value) * 5000, max(value) FROM counters WHERE name = 'device to host'")
    assert sampled == pytest.approx(moved, rel=1e-3)
    assert peak <= 32
