import pytest

from npudbg.chips.catalog import as_toml, chip_names, load_chip
from npudbg.chips.cost import kernel_cost
from npudbg.chips.workload import describe
from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import Spec

PEAK_TFLOPS = {"910A": 262.1, "910B1": 363.7, "910B2": 353.9, "910B3": 294.9, "910B4": 270.3, "310P3": 69.5}
PEAK_TFLOPS |= {"910_9391": 363.7, "910_9382": 353.9, "910_9372": 294.9, "910_9362": 245.8, "310B1": 10.0, "310B4": 4.1}


def cost_of(chip, op_type, side):
    square = Spec("float16", (side, side))
    return kernel_cost(chip, describe(op_type, [square, square], [square]))


@pytest.mark.parametrize(("name", "tflops"), PEAK_TFLOPS.items())
def test_cores_and_clock_give_the_published_peak(name, tflops):
    chip = load_chip(name)
    assert round(chip.cores.cube * chip.cores.clock_mhz * 8192 / 1e6, 1) == tflops


@pytest.mark.parametrize("name", chip_names())
def test_a_printed_chip_loads_again_and_never_beats_its_roofline(name, tmp_path):
    chip, path = load_chip(name), tmp_path / "mine.toml"
    path.write_text(as_toml(chip))
    assert load_chip(str(path)) == chip
    macs, moved = 4096**3, 3 * 2 * 32768**2
    cost = cost_of(chip, "MatMul", 4096)
    assert cost.duration_ns > macs / (chip.cores.cube * chip.cores.clock_mhz * 4.096)
    assert cost_of(chip, "Add", 32768).duration_ns > moved / chip.memory.bandwidth_gbps
    ratios = [counter.value for metric, counter in cost.counters.items() if metric.endswith("ratio")]
    assert min(ratios) >= 0
    assert 0 < max(ratios) <= 1


def test_counters_follow_msprofs_names_and_formulas():
    chip = load_chip("910B3")
    cost = cost_of(chip, "MatMul", 2048)
    counters = {name: counter.value for name, counter in cost.counters.items()}
    cycles = counters["aic_total_cycles"]
    assert counters["aic_cube_fops"] == 2 * 2048**3
    assert counters["aic_l0c_to_gm_datas(KB)"] == 2 * 2048**2 / 1024
    assert counters["aicore_time(us)"] == pytest.approx(cycles / 1800 / cost.units, abs=1e-3)
    assert counters["cube_utilization(%)"] == pytest.approx(
        100 * cycles / (1800 * 20 * cost.duration_ns / 1000), abs=0.01
    )
    assert counters["aic_mac_time(us)"] == pytest.approx(
        counters["aic_mac_ratio"] * counters["aicore_time(us)"], rel=0.01
    )
    assert "mac_ratio" in cost_of(load_chip("910A"), "MatMul", 1).counters
    assert "vec_exe_ratio" in cost_of(load_chip("310B"), "Add", 1).counters


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "gbk"])
def test_a_file_overrides_only_what_it_names(tmp_path, encoding):
    path = tmp_path / "mine.toml"
    text = 'version = 1\r\nbase = "910b4"\r\n[limits]\r\nstreams = 3\r\n[memory]\r\nsize_bytes = "1GiB"'
    path.write_text("# 我们的测试卡\r\n" + text, encoding)
    chip = load_chip(str(path))
    assert (chip.limits.streams, chip.limits.events, chip.memory.size_bytes) == (3, 65536, 1 << 30)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('name = "x"', "no valid `version`"),
        ("version = 2", "version 2; this npudbg reads up to 1"),
        ("version = 1\nname = ", "not valid TOML"),
        ('version = 1\nname = "x"', "missing required field `dies`"),
        ('version = 1\nbase = "910B3"\n[cores]\ncubes = 3', "unknown field `cubes`"),
        ('version = 1\nbase = "910B3"\n[cores]\ncube = 0', "cores.cube"),
        ('version = 1\nbase = "910B3"\n[memory]\nsize_bytes = "lots"', "not a size"),
        ('version = 1\nbase = "911"', "Unknown chip"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, text, complaint):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(NpudbgError, match=complaint):
        load_chip("mine.toml")
