"""What torch_npu refuses, ignores or does in its own way. These run under the npudbg plugin, as on_device.py does."""

import copy
import pickle

import pytest
import torch
import torch_npu

LAST = {"memory_format": torch.channels_last}
FAULT = pytest.mark.npudbg(suppress=["out-of-bounds", "uninitialized-read"])


def fault():
    torch.ones(2, device="npu")[torch.tensor([5]).npu()]
    with pytest.raises(RuntimeError, match="507035"):
        torch.npu.synchronize()


LATER_CALLS = {
    "launch": lambda side, event: torch.ones(1, device="npu"),
    "upload": lambda side, event: torch.ones(1).npu(),
    "synchronize": lambda side, event: torch.npu.synchronize(),
    "other stream": lambda side, event: side.synchronize(),
    "record": lambda side, event: event.record(side),
    "stream query": lambda side, event: side.query(),
    "event query": lambda side, event: event.query(),
}


@FAULT
@pytest.mark.parametrize("call", LATER_CALLS)
@pytest.mark.parametrize("faults_on_side", [False, True])
def test_after_a_fault_every_later_call_fails(call, faults_on_side):
    side = torch.npu.Stream()
    event = side.record_event()
    with torch.npu.stream(side if faults_on_side else None):
        fault()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="507035"):
            LATER_CALLS[call](side, event)


@FAULT
def test_a_fault_leaves_other_devices_alone():
    fault()
    assert torch.ones(2, device="npu:1").sum().item() == 2


@FAULT
def test_some_compiler_backends_go_on_after_a_fault(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", "mlir")
    fault()
    assert torch.ones(2, device="npu").sum().item() == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.empty(x.shape, device="npu", **LAST),
        lambda x: x.to(**LAST),
        lambda x: x.contiguous(**LAST),
        lambda x: x.permute(0, 3, 1, 2).to(torch.float16, **LAST),
        lambda x: x.resize_as_(x, **LAST),
        lambda x: x[None].contiguous(memory_format=torch.channels_last_3d),
        lambda x: torch.nn.Conv2d(3, 3, 3).npu().to(**LAST),
    ],
)
def test_channels_last_is_refused(call):
    with pytest.raises(RuntimeError, match="ERR01007"):
        call(torch.ones(2, 3, 4, 5, device="npu"))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.clone(**LAST),
        lambda x: torch.clone(x, **LAST),
        lambda x: torch.empty_like(x, **LAST),
        lambda x: x.resize_(2, 3, 4, 6, **LAST),
    ],
)
def test_channels_last_is_ignored_on_the_npu_and_kept_on_the_cpu(call):
    assert call(torch.ones(2, 3, 4, 5, device="npu")).is_contiguous()
    assert call(torch.ones(2, 3, 4, 5)).is_contiguous(**LAST)


def test_channels_last_passes_where_there_is_nothing_to_do():
    x = torch.ones(2, 4, 5, 3, device="npu").permute(0, 3, 1, 2)
    assert x.contiguous(**LAST) is x
    assert x.to(**LAST) is x
    assert torch.ones(2, 3, 4, 5).to("npu", **LAST).is_npu


def test_wrapped_methods_are_still_known_to_subclasses_scripts_and_pickle():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return {torch.Tensor.clone: "clone", torch.Tensor.contiguous: "contiguous"}[function]

    spy = torch.ones(1).as_subclass(Spy)
    assert (spy.clone(), spy.contiguous()) == ("clone", "contiguous")
    assert pickle.loads(pickle.dumps(torch.Tensor.clone)) is torch.Tensor.clone
    assert copy.deepcopy(torch.Tensor.contiguous) is torch.Tensor.contiguous


def test_a_priority_only_picks_a_pool_and_cannot_be_read():
    x = torch.ones(2048, 2048, device="npu")
    torch.npu.synchronize()
    ends = [torch.npu.Event(enable_timing=True) for _ in range(3)]
    pool = [torch.npu.Stream(), torch.npu.Stream(), torch.npu.Stream(priority=-1)]
    for stream, end in zip(pool, ends, strict=True):
        with stream:
            x @ x
            end.record()
    assert ends[1].elapsed_time(ends[2]) > 0  # The urgent stream has not overtaken.
    assert pool[2] not in [torch.npu.Stream() for _ in range(32)]
    with pytest.raises(RuntimeError, match="ERR00007"):
        pool[2].priority  # noqa: B018


def test_an_event_belongs_to_the_device_of_its_first_record():
    event = torch.npu.Stream(0).record_event()
    torch.npu.Stream(1).wait_event(event)
    with pytest.raises(RuntimeError, match="ERR00001"):
        event.record(torch.npu.Stream(1))


@pytest.mark.parametrize("make", [torch.Stream, lambda: torch.Stream(device="npu"), lambda: torch.Stream(0)])
def test_a_generic_stream_is_a_stream_of_its_own(make):
    side = make()
    start = torch.Event(enable_timing=True)
    end = torch.Event("npu", enable_timing=True)
    assert isinstance(side, torch.Stream)
    assert isinstance(start, torch.Event)
    assert side != torch.npu.default_stream()
    assert torch.Stream(side.stream_id, side.device_index, side.device_type) == side
    with side:
        assert torch.accelerator.current_stream() == side
        start.record()
        x = torch.ones(8, device="npu")
        end.record()
    torch.accelerator.current_stream().wait_event(end)
    assert x.sum().item() == 8
    assert start.elapsed_time(end) > 0


def test_a_generic_stream_of_the_cpu_is_pytorchs_own():
    assert torch.Stream("cpu").device.type == "cpu"
    assert not isinstance(object(), torch.Stream)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (torch_npu, "npu_no_such_operator"),
        (torch_npu, "npu_mla_prolog"),
        (torch_npu, "install"),
        (torch_npu.profiler, "nothing"),
        (torch.npu, "npugraph_ex"),
        (torch.npu.memory, "nothing"),
        (torch.npu.amp, "nothing"),
    ],
)
def test_hasattr_is_false_for_what_is_missing_and_its_use_is_refused_by_name(module, name):
    assert not hasattr(module, name)
    with pytest.raises(NotImplementedError, match=f"does not support .*{name}"):
        getattr(module, name)


def test_an_import_of_a_missing_operator_fails_only_where_it_has_a_fallback():
    from torch_npu import npu_ffn

    with pytest.raises(NotImplementedError, match="npu_ffn"):
        npu_ffn()
    with pytest.raises(ImportError, match="npu_mla_prolog"):
        from torch_npu import npu_mla_prolog  # noqa: F401
    assert not hasattr(torch_npu, "npu_ffn")


@pytest.mark.npudbg(suppress=["out-of-memory"])
def test_the_fraction_of_a_process_caps_its_memory_and_shows_in_the_message(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.25")
    with pytest.raises(torch.OutOfMemoryError, match=r"allocate 17\.00 GiB .* 16\.00 GiB allowed; "):
        torch.empty(17 << 30, dtype=torch.uint8, device="npu")
