"""Values that wait for their tasks, generators and graphs. These run under the npudbg plugin, as on_device.py does."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401
from torch import nn

RACES = pytest.mark.npudbg(suppress=["stream-race", "use-after-free", "host-race", "uninitialized-read"])
SYNCS = pytest.mark.npudbg(suppress=["sync-in-capture"])


def busy():
    """Keep the current stream at work for far longer than a few launches take."""
    square = torch.zeros(1024, 1024, device="npu")
    return square @ square @ square


def read_from_side_stream(waits):
    x = torch.zeros(64, device="npu")
    side = torch.npu.Stream()
    torch.npu.synchronize()
    kept = busy()
    x.fill_(7)
    if waits:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        found = x.sum().item()
    torch.npu.synchronize()
    del kept
    return found


@RACES
def test_a_read_without_its_wait_gets_stale_values():
    assert read_from_side_stream(waits=False) == 0


def test_a_read_with_its_wait_gets_fresh_values():
    assert read_from_side_stream(waits=True) == 7 * 64


def free_while_a_side_stream_reads(records):
    x = torch.ones(64, device="npu")
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        kept = busy()
        total = x.sum()
    if records:
        x.record_stream(side)
    del x
    other = torch.full((64,), 3.0, device="npu")
    torch.npu.synchronize()
    del kept, other
    return total.item()


@RACES
def test_a_tensor_freed_without_record_stream_gets_the_bytes_of_another():
    assert free_while_a_side_stream_reads(records=False) == 3 * 64


def test_record_stream_keeps_a_freed_tensors_bytes():
    assert free_while_a_side_stream_reads(records=True) == 64


def test_a_pinned_temporary_outlives_its_tensor_until_it_is_copied():
    kept = busy()
    uploads = [torch.full((4,), float(n)).pin_memory().npu(non_blocking=True) for n in range(20)]
    assert torch.stack(uploads)[:, 0].tolist() == list(range(20))
    del kept


def test_a_task_ends_outside_the_modes_that_the_program_is_in():
    x = torch.randn(64, 64)
    kept = busy()
    product = x.npu(non_blocking=False) @ x.npu()
    ratio = torch.ones(2, dtype=torch.long, device="npu") / 3
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            torch.npu.synchronize()
    finally:
        torch.set_default_dtype(torch.float32)
    assert product.cpu().equal(x @ x)
    assert ratio.cpu().equal(torch.ones(2) / 3)
    del kept


@pytest.mark.parametrize("size", [4, 1200])
@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("same dtype", lambda x: x @ x.half()),
        ("without overflow", lambda x: x.half().masked_fill(x > 0, -1e9)),
        ("must match the size|broadcast", lambda x: x + x[:, 1:]),
    ],
)
def test_a_bad_argument_is_refused_at_the_launch_whatever_the_size(message, call, size):
    x = torch.ones(size, size, device="npu")
    x.half().masked_fill(x > 0, -1.0)
    with pytest.raises(RuntimeError, match=message):
        call(x)
    torch.npu.synchronize()


def test_large_operands_of_changing_shapes_get_the_cpus_results():
    for rows in (1100, 1101):
        x = torch.randn(rows, 1024, dtype=torch.bfloat16, requires_grad=True)
        moved = x.detach().npu().requires_grad_()
        for one in (x, moved):
            F.layer_norm(one * 2, (1024,)).square().sum().backward()
        assert moved.grad.cpu().equal(x.grad)


LIBRARY = torch.library.Library("mine", "DEF")
LIBRARY.define("counted(Tensor x) -> Tensor")
LIBRARY.define("planned(Tensor x) -> Tensor")
RUNS = []
for name in ("counted", "planned"):
    LIBRARY.impl(name, lambda x: RUNS.append(1) or x * len(RUNS), "CPU")
LIBRARY.impl("planned", torch.empty_like, "Meta")


@pytest.mark.parametrize("name", ["counted", "planned"])
def test_a_users_kernel_runs_once_for_each_call_with_or_without_a_meta_kernel(name):
    RUNS.clear()
    x = torch.ones(2, device="npu")
    results = [getattr(torch.ops.mine, name)(x) for _ in range(3)]
    assert [result.tolist() for result in results] == [[1, 1], [2, 2], [3, 3]]


def test_each_device_draws_apart_from_the_cpu_and_from_the_others():
    torch.manual_seed(3)
    truth = torch.rand(5)
    after = torch.rand(5)
    torch.manual_seed(3)
    first = torch.rand(5, device="npu:0")
    second = torch.rand(5, device="npu:0")
    assert first.cpu().equal(truth)
    assert not second.cpu().equal(truth)
    assert torch.rand(5, device="npu:1").cpu().equal(truth)
    assert torch.rand(5).equal(truth)
    assert torch.rand(5).equal(after)


def test_a_generators_state_brings_back_its_numbers():
    x = torch.ones(1000, device="npu")
    states = torch.npu.get_rng_state_all()
    first = F.dropout(x, 0.25), torch.randperm(9, device="npu"), torch.multinomial(x, 3)
    torch.npu.set_rng_state_all(states)
    second = F.dropout(x, 0.25), torch.randperm(9, device="npu"), torch.multinomial(x, 3)
    assert [one.tolist() for one in first] == [one.tolist() for one in second]
    assert first[0].unique().tolist() == pytest.approx([0, 4 / 3])
    assert first[0].mean().item() == pytest.approx(1, abs=0.1)


def test_a_generator_of_the_npu_is_a_seed_and_an_offset():
    generator = torch.Generator("npu:1").manual_seed(5)
    assert generator.device == torch.device("npu:1")
    first = torch.rand(3, device="npu:1", generator=generator)
    assert (generator.initial_seed(), generator.get_offset()) == (5, 4)
    generator.set_offset(0)
    assert torch.rand(3, device="npu:1", generator=generator).equal(first)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(3, device="npu", generator=torch.Generator())


def test_a_graph_runs_nothing_until_its_replay_and_then_reads_the_captured_tensors():
    x = torch.ones(4, device="npu")
    count = torch.zeros((), device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        y = (x * 2).cumsum(0)
        count += 1
    assert count.item() == 0
    x.fill_(3)
    graph.replay()
    graph.replay()
    assert y.tolist() == [6, 12, 18, 24]
    assert count.item() == 2


def test_each_replay_draws_what_eager_calls_would():
    x = torch.ones(50, device="npu")
    torch.npu.manual_seed(1)
    truth = [(F.dropout(x) + torch.rand_like(x)).tolist() for _ in range(3)]
    torch.npu.manual_seed(1)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = F.dropout(x) + torch.rand_like(x)
    for expected in truth:
        graph.replay()
        assert y.tolist() == expected


def test_a_whole_training_step_with_a_side_stream_can_be_a_graph():
    def weights(captures):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).npu()
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        x = torch.randn(6, 4).npu()
        side = torch.npu.Stream()

        def step():
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                target = x.sum(1, keepdim=True)
            torch.npu.current_stream().wait_stream(side)
            optimiser.zero_grad()
            F.mse_loss(model(x), target).backward()
            optimiser.step()

        graph = torch.npu.NPUGraph()
        if captures:
            with torch.npu.graph(graph):
                step()
        for _ in range(3):
            graph.replay() if captures else step()
        return model[0].weight.tolist()

    assert weights(captures=True) == weights(captures=False)


def test_graphed_callables_train_as_their_originals():
    def weights(graphs):
        torch.manual_seed(0)
        parts = nn.Linear(4, 8).npu(), nn.Sequential(nn.Tanh(), nn.Linear(8, 2)).npu()
        optimiser = torch.optim.SGD([*parts[0].parameters(), *parts[1].parameters()], 0.1)
        if graphs:
            samples = (torch.zeros(3, 4, device="npu"),), (torch.zeros(3, 8, device="npu", requires_grad=True),)
            parts = torch.npu.make_graphed_callables(parts, samples)
        for _ in range(3):
            optimiser.zero_grad()
            parts[1](parts[0](torch.randn(3, 4).npu())).square().sum().backward()
            optimiser.step()
        return parts[0].weight.tolist()

    assert weights(graphs=True) == weights(graphs=False)


def test_graphs_that_share_a_pool_share_its_memory_until_the_last_is_gone():
    x = torch.ones(1 << 20, device="npu")
    graphs = [torch.npu.NPUGraph() for _ in range(3)]
    reserved = []
    for graph in graphs:
        with torch.npu.graph(graph, pool=graphs[0].pool() if reserved else None):
            x.add_((x * 2).mean())
        reserved.append(torch.npu.memory_reserved())
    assert reserved[0] == reserved[2]
    for graph in graphs:
        graph.replay()
    assert x[0].item() == 27
    del graph, graphs
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() < reserved[0]


@pytest.mark.parametrize("replays_first", [False, True])
def test_an_update_changes_a_captured_operator_and_the_replay_waits_for_it(replays_first):
    x = torch.ones(4, device="npu")
    y = torch.zeros(4, device="npu")
    graph = torch.npu.NPUGraph()
    event = torch.npu.ExternalEvent()
    updates = torch.npu.Stream()
    with torch.npu.graph(graph):
        stream = torch.npu.current_stream()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.add(x, 0, out=y)
        handle = torch.npu.graph_task_group_end(stream)
    for addend in (1, 5):
        if replays_first:
            graph.replay()
        with torch.npu.stream(updates):
            torch.npu.graph_task_update_begin(updates, handle)
            torch.add(x, addend, out=y)
            torch.npu.graph_task_update_end(updates)
            event.record(updates)
        if not replays_first:
            graph.replay()
        assert y.tolist() == [1 + addend] * 4


@SYNCS
@pytest.mark.parametrize(
    "call", [lambda x: x.sum().item(), lambda x: x.nonzero(), lambda x: x.cpu(), lambda x: torch.npu.synchronize()]
)
def test_a_sync_inside_a_capture_fails_and_the_device_goes_on(call):
    x = torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match="captur"), torch.npu.graph(torch.npu.NPUGraph()):
        call(x)
    assert not torch.npu.is_current_stream_capturing()
    assert (x + 1).tolist() == [2] * 4


def test_misuses_of_a_graph_are_refused():
    graph = torch.npu.NPUGraph()
    for message, call in {
        "without a preceding": graph.replay,
        "preceding successful capture": graph.pool,
        "non-default stream": graph.capture_begin,
        "auto_dispatch_capture": lambda: graph.update([{}]),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="during the capture"):
            torch.npu.manual_seed(12345)
        with torch.npu.stream(torch.npu.Stream()), pytest.raises(RuntimeError, match="same stream"):
            graph.capture_end()
        graph.capture_end()
        with pytest.raises(RuntimeError, match="already owns"):
            graph.capture_begin()
