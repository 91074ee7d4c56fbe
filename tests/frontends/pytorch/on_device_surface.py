"""`torch.npu` and `torch_npu` beyond operators and streams. These run under the npudbg plugin, with two devices."""

import copy
import csv
import importlib.metadata
import json
import multiprocessing
import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch import nn
from torch_npu.profiler import ProfilerAction, ProfilerLevel
from torch_npu.testing.testcase import TestCase

MIB = 1 << 20


def test_the_package_has_metadata():
    assert importlib.metadata.version("torch_npu") == torch_npu.__version__


def test_the_device_is_initialised_by_its_first_use():
    assert torch.npu.memory_allocated() == 0
    assert not torch.npu.is_initialized()
    torch.ones(1).npu()
    assert torch.npu.is_initialized()


@pytest.mark.parametrize("number", [-1, 2])
@pytest.mark.parametrize("name", ["get_device_name", "get_device_properties", "mem_get_info", "utilization"])
def test_a_bad_index_fails_an_assertion(name, number):
    with pytest.raises(AssertionError, match="Invalid device id") as raised:
        getattr(torch.npu, name)(number)
    trailer = r"\[ERROR\] \d{4}-\d\d-\d\d-\d\d:\d\d:\d\d \(PID:\d+, Device:-1, RankID:-1\) ERR00003 PTA invalid value"
    assert re.fullmatch(trailer, str(raised.value).splitlines()[-1])


def test_devices_and_their_scopes(monkeypatch):
    assert torch.npu.can_device_access_peer(0, 1)
    assert not torch.npu.can_device_access_peer(0, 0)
    with torch.npu.device("npu:1"), torch.npu.device(-1):
        tensor = torch.ones(1, device="npu")
    assert torch.npu.current_device() == 0
    with torch.npu.device_of(tensor):
        assert torch.accelerator.current_device_index() == 1
    with pytest.raises(ValueError, match="Expected a npu device"):
        torch.npu.device("cpu")
    with pytest.warns(UserWarning, match="capability"):
        assert torch.npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    assert torch.npu.get_device_capability() == (8, 0)


def _use_the_device(answers):
    answers.put(torch.npu.device_count())
    try:
        torch.ones(1).npu()
    except RuntimeError as error:
        answers.put(str(error))
    answers.put("")


def test_libraries_can_tell_the_chips_generation():
    assert torch.npu.utils.get_soc_version() in range(220, 226)
    assert torch.npu.utils.is_support_inf_nan()


def test_a_hessian_equals_the_cpus():
    hessian = torch.func.hessian(lambda x: (x.flip(0) * x + 1).tanh().sum())
    x = torch.arange(3.0) / 4
    torch.testing.assert_close(hessian(x.npu()).cpu(), hessian(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*double dtype", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("traced_on", ["cpu", "npu"])
def test_a_traced_convolution_runs_on_other_inputs(traced_on):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.ConvTranspose2d(4, 2, 3))
    x = torch.randn(1, 3, 8, 8)
    truth = model(x)
    traced = torch.jit.trace(model.to(traced_on), torch.zeros_like(x, device=traced_on))
    torch.testing.assert_close(traced.to("npu")(x.npu()).cpu(), truth)


def test_what_cannot_be_computed_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="npudbg does not support sparse tensors on the npu"):
        torch.nn.Embedding(4, 2, sparse=True).npu()(torch.tensor([1]).npu()).sum().backward()
    with pytest.raises(NotImplementedError, match="npudbg does not support aten::_masked_scale"):
        torch._masked_scale(torch.ones(2).npu(), torch.ones(2).byte().npu(), 2)


@pytest.mark.parametrize("pad", [(1, 2, 3, 1), (-1, 2, 0, -1), (0, 0, 4, 4)])
def test_circular_padding_reads_nothing_unwritten(pad):
    x = torch.arange(20.0).view(1, 1, 4, 5)
    found = torch.nn.functional.pad(x.npu(), pad, mode="circular")
    torch.testing.assert_close(found.cpu(), torch.nn.functional.pad(x, pad, mode="circular"))


def test_a_forked_child_is_told_to_spawn():
    torch.ones(1).npu()
    forking = multiprocessing.get_context("fork")
    answers = forking.SimpleQueue()
    child = forking.Process(target=_use_the_device, args=(answers,))
    child.start()
    child.join()
    assert answers.get() == 2
    assert "'spawn' start method" in answers.get()


def test_a_cast_to_float64_gives_float32_but_a_copy_keeps_it():
    half = torch.ones(2, dtype=torch.float16).npu()
    with warnings.catch_warnings(action="ignore"):
        casts = half.double(), half.to(torch.float64), half.to(dtype=torch.double), half.type(torch.float64)
    assert {one.dtype for one in casts} == {torch.float32}
    assert half.to("cpu", torch.float64).dtype == torch.float64
    assert torch.ones(2).double().npu().dtype == torch.float64


def test_legacy_types():
    made = torch.npu.HalfTensor([[1, 2]])
    assert made.tolist() == [[1, 2]]
    assert made.type() == "torch.npu.HalfTensor"
    assert isinstance(made, torch.npu.HalfTensor)
    assert not isinstance(made, torch.npu.FloatTensor)
    assert not isinstance(made.cpu(), torch.npu.HalfTensor)
    assert torch.npu.LongTensor(2, 3).shape == (2, 3)
    assert isinstance(torch.ones(2).type(torch.npu.IntTensor), torch.npu.IntTensor)
    assert torch.npu.FloatStorage(4).device == torch.device("npu", 0)


def test_a_format_is_kept_with_the_values():
    weight = torch.arange(6.0).reshape(2, 3).npu()
    cast = torch_npu.npu_format_cast(weight, 29)
    assert torch_npu.get_npu_format(weight) == torch_npu.Format.ND
    assert torch_npu.get_npu_format(cast.t()) == torch_npu.Format.FRACTAL_NZ
    assert cast.tolist() == weight.tolist()
    torch_npu.npu_format_cast_(weight, 29)
    assert torch_npu.get_npu_format(weight) == 29
    assert torch_npu.get_npu_format(torch_npu.empty_with_format((2, 2), acl_format=3)) == 3


def test_statistics_have_sums_and_peaks_for_each_pool():
    torch.empty(3 * MIB, dtype=torch.uint8, device="npu")
    kept = torch.empty(100, dtype=torch.uint8, device="npu")
    stats = torch.npu.memory_stats()
    assert stats["allocated_bytes.large_pool.freed"] == stats["allocated_bytes.large_pool.peak"] == 3 * MIB + 512
    assert stats["requested_bytes.all.current"] == kept.nbytes
    assert stats["inactive_split_bytes.small_pool.current"] == 2 * MIB - 512
    assert stats["segment.all.allocated"] == 2
    torch.npu.reset_accumulated_memory_stats()
    assert torch.npu.memory_stats_as_nested_dict()["segment"]["all"] == {
        "current": 2,
        "peak": 2,
        "allocated": 0,
        "freed": 0,
    }
    assert torch.accelerator.memory_allocated() == 512
    assert re.search(r"NPU reserved memory +\| +22", torch.npu.memory_summary())


def test_raw_blocks_count_as_allocated():
    address = torch.npu.caching_allocator_alloc(1000)
    assert torch.npu.memory_allocated() == 1536
    torch.npu.caching_allocator_delete(address)
    assert torch.npu.memory_allocated() == 0


@pytest.mark.npudbg(suppress=["out-of-memory"])
def test_a_fraction_that_is_set_by_a_call():
    with pytest.raises(TypeError, match="Invalid type"):
        torch.npu.set_per_process_memory_fraction(1)
    with pytest.raises(ValueError, match="Invalid fraction value"):
        torch.npu.set_per_process_memory_fraction(2.0)
    torch.npu.set_per_process_memory_fraction(0.25)
    assert torch.npu.get_per_process_memory_fraction() == 0.25
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(17 << 30, dtype=torch.uint8, device="npu")


def test_a_pool_holds_its_segments_while_it_lives():
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        assert pool.use_count() == 2
        torch.empty(8, device="npu")
    torch.npu.empty_cache()
    assert [segment["total_size"] for segment in pool.snapshot()] == [2 * MIB]
    del pool
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


def test_the_accelerators_host_cache_can_be_emptied():
    pinned = torch.ones(4).pin_memory()
    torch.accelerator.empty_host_cache()
    torch.accelerator.memory.empty_host_cache()
    assert pinned.tolist() == [1] * 4


def test_the_sync_debug_mode_shows_the_calls_that_wait():
    x = torch.ones(2).npu()
    torch.npu.set_sync_debug_mode("error")
    try:
        x.to("cpu", non_blocking=True)
        for call in (x.cpu, x.nonzero, x[0].item, torch.npu.current_stream().synchronize):
            with pytest.raises(RuntimeError, match="synchronizing"):
                call()
    finally:
        torch.npu.set_sync_debug_mode(0)
    torch.npu.synchronize()


def elapsed_ms(work):
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    return start.elapsed_time(end)


def test_a_sleep_keeps_the_stream_busy_for_its_cycles():
    assert elapsed_ms(lambda: torch.npu._sleep(18_000_000)) == pytest.approx(10, rel=0.01)  # At 1,800 MHz.


def test_a_limit_on_the_cores_slows_a_product():
    stream = torch.npu.current_stream()
    x = torch.ones(1024, 1024, device="npu")
    with_all = elapsed_ms(lambda: x @ x)
    torch.npu.set_device_limit(0, vector_num=8)
    torch.npu.set_stream_limit(stream, cube_num=2)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 2, "vector_core_num": 8}
    assert elapsed_ms(lambda: x @ x) > 4 * with_all
    torch.npu.reset_stream_limit(stream)
    assert elapsed_ms(lambda: x @ x) < 2 * with_all
    with pytest.raises(RuntimeError, match="20 cube cores, not 21"):
        torch.npu.set_stream_limit(stream, 21)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda x: x @ x, torch.float16),
        (lambda x: x.half().exp(), torch.float32),
        (lambda x: x.half().softmax(0), torch.float32),
        (lambda x: x.half().softmax(0, torch.bfloat16), torch.bfloat16),
        (lambda x: x.half().sum(dtype=torch.float16), torch.float16),
        (lambda x: x.half().norm(), torch.float32),
        (lambda x: x.long().sum(), torch.int64),
        (lambda x: torch.addcmul(x.half(), x, x.half()), torch.float32),
        (lambda x: F.rms_norm(x.half(), (4,)), torch.float16),
        (lambda x: F.interpolate(x.half()[None], scale_factor=2), torch.float16),
        (lambda x: torch.linalg.vecdot(x, x), torch.float32),
    ],
)
def test_autocast_follows_the_cards_lists(call, dtype):
    x = torch.rand(4, 4).npu()
    with torch.npu.amp.autocast():
        assert torch.npu.is_autocast_enabled()
        assert call(x).dtype == dtype


def test_autocast_refuses_binary_cross_entropy():
    x = torch.rand(4).npu()
    with torch.autocast("npu"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        nn.BCELoss()(x, x)


@pytest.mark.npudbg(suppress=["overflow"])
@pytest.mark.parametrize("fused", [False, True])
def test_one_overflow_skips_every_later_step(fused, capsys):
    weights = [torch.ones(2, device="npu", requires_grad=True) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], 1.0, fused=fused) for weight in weights]
    scaler = torch.npu.amp.GradScaler(8.0)
    for poison, expected in ((float("inf"), 1), (1, 0)):
        scaler.scale(sum(weights).sum()).backward()
        weights[0].grad *= poison
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        assert [weight[0].item() for weight in weights] == [expected, expected]
    assert capsys.readouterr().out.splitlines() == [
        *["Gradient overflow. Skipping step"] * 2,
        "Loss scaler reducing loss scale to 4.0",
    ]
    assert pickle.loads(pickle.dumps(scaler)).get_scale() == 4


def test_a_scaler_that_is_not_dynamic_keeps_its_scale():
    weight = torch.ones(2, device="npu", requires_grad=True)
    scaler = torch.npu.amp.GradScaler(128.0, 2.0, 0.5, 1, False)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight], 0.5))
    scaler.update()
    assert scaler.get_scale() == 128
    assert weight.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("backend", [None, "npu", "npugraph_ex", "npugraphs"])
def test_a_compiled_model_runs(backend):
    model = nn.Linear(4, 2)
    compiled = torch.compile(copy.deepcopy(model).npu(), backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(torch.ones(4).npu()).cpu(), model(torch.ones(4)))
    assert list(compiled.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]


def test_compile_refuses_an_unknown_backend():
    with pytest.raises(RuntimeError, match="Invalid backend"):
        torch.compile(abs, backend="nothing")


def test_a_schedule_takes_active_before_warmup():
    actions = map(torch_npu.profiler.schedule(1, 2, 1, repeat=1, skip_first=1), range(7))
    assert [ProfilerAction(action).value for action in actions] == [0, 0, 1, 2, 3, 0, 0]


def table(folder, name):
    with (folder / "ASCEND_PROFILER_OUTPUT" / name).open() as file:
        return list(csv.DictReader(file))


def test_the_profiler_writes_a_folder_for_each_cycle(tmp_path):
    x = torch.ones(64, 64, device="npu")
    with torch_npu.profiler.profile(
        schedule=torch_npu.profiler.schedule(wait=1, active=2),
        on_trace_ready=torch_npu.profiler.tensorboard_trace_handler(tmp_path, "worker", analyse_flag=False),
        record_shapes=True,
        profile_memory=True,
        experimental_config=torch_npu.profiler._ExperimentalConfig(ProfilerLevel.Level1),
    ) as profiler:
        for _ in range(6):
            x @ x
            profiler.step()
    torch_npu.profiler.profiler.analyse(tmp_path)
    first, second = sorted(tmp_path.glob("worker_*_ascend_pt"))
    kernels = table(second, "kernel_details.csv")
    assert [(row["Step Id"], row["Type"]) for row in kernels] == [("4", "MatMulV2"), ("5", "MatMulV2")]
    assert float(kernels[0]["aic_mac_ratio"]) > 0
    assert [row["Computing"] for row in table(second, "step_trace_time.csv")] == [
        row["Duration(us)"] for row in kernels
    ]
    products = [row for row in table(first, "operator_details.csv") if row["Name"] == "aten::mm"]
    assert [row["Input Shapes"] for row in products] == ["64,64;64,64"] * 2
    assert {row["Total Reserved(MB)"] for row in table(first, "memory_record.csv")} == {"2.0"}
    assert {row["Size(KB)"] for row in table(first, "operator_memory.csv")} == {"16.5"}
    profiler.export_chrome_trace(tmp_path / "timeline.json")
    names = [event["name"] for event in json.loads((tmp_path / "timeline.json").read_text())]
    assert names.count(kernels[0]["Name"]) == 2
    profiler.export_stacks(tmp_path / "stacks.log", "self_npu_time_total")
    assert "aten::mm " in (tmp_path / "stacks.log").read_text()


class TestWithTheVendorsHelpers(TestCase):
    def test_its_assertions_tell_tensors_apart(self):
        x = torch.ones(2).npu()
        self.assertEqual([x, 1], [torch.ones(2), 1.0])
        self.assertRtolEqual(x.cpu().numpy(), x + 1e-5)
        self.assertNotEqual(x, x + 1e-3)
        with self.assertRaises(AssertionError):
            self.assertRtolEqual(x, x + 1e-2)
