import json
from math import ceil, log2

import numpy as np
import pytest
from support import D2D, batch, npudbg, ok, record, sql

from npudbg import hccl
from npudbg.chips.topology import load_server
from npudbg.errors import DeadlockError, NpudbgError
from npudbg.runtime import Context, Graph, NpuError, Stream, Tensor, Topology, bind_numa

MIB = 1 << 20
START_NS = 15_000
GAMMA = 3 / (1759.2 * 0.6)


def findings(trace):
    return dict(sql(trace, "SELECT kind, message FROM findings WHERE severity = 'error'"))


def advice(trace):
    return {one["kind"]: one for one in json.loads(npudbg("report", "--json", trace).stdout)["advice"]}


@pytest.mark.parametrize(("chip", "count", "seed"), [("910B3", 3, 0), ("910A", 16, 7), ("910_9391", 4, 2)])
def test_values_are_real_and_the_run_replays(boot, chip, count, seed):
    card = boot(chip, devices=count, seed=seed)
    given = np.random.default_rng(0).integers(1, 4, (count, count * 2)).astype(np.float32)

    def rank(comm):
        x, found = Tensor.from_numpy(given[comm.rank]), []
        size, whole, part, other = x.shape[0], Tensor.empty(given.shape), Tensor.empty([2]), Tensor.empty(x.shape)
        pair = hccl.create_sub_comm(comm, [2, 0])
        with Stream() as stream:
            for result, call in (
                (other, lambda: hccl.all_reduce(x, other, size, "float32", "prod", comm, stream)),
                (whole, lambda: hccl.all_gather(x, whole, size, "float32", comm, stream)),
                (part, lambda: hccl.reduce_scatter(x, part, 2, "float32", "max", comm, stream)),
                (other, lambda: hccl.all_to_all(x, other, 2, "float32", comm, stream)),
                (other, lambda: hccl.reduce(x, other, size, "float32", "min", 1, comm, stream)),
                (x, lambda: pair and hccl.all_reduce(x, x, size, "float32", "sum", pair, stream)),
                (x, lambda: hccl.broadcast(x, size, "float32", 2, comm, stream)),
                (
                    part,
                    lambda: (
                        comm.rank < 2 and (hccl.send, hccl.recv)[comm.rank](part, 2, "f", 1 - comm.rank, comm, stream)
                    ),
                ),
            ):
                call()
                hccl.barrier(comm, stream)
                stream.synchronize()
                found.append(result.numpy())
        return found

    for at, got in enumerate(hccl.launch(rank)):
        own, turned = slice(2 * at, 2 * at + 2), given[:, 2 * at : 2 * at + 2].ravel()
        wanted = [given.prod(0), given, given.max(0)[own], turned, given.min(0) if at == 1 else turned]
        wanted += [given[0] + given[2] if at in (0, 2) else given[at], given[0] + given[2]]
        for one, other in zip(got, [*wanted, given.max(0)[own if at != 1 else slice(2)]], strict=True):
            np.testing.assert_array_equal(one, other)
    trace = card.finish()
    assert sql(trace, "SELECT * FROM findings") == []
    assert json.loads(npudbg("replay", "--json", trace).stdout)["identical"]
    assert batch(trace, "break op AllGather", "continue", "print out0")[2]["values"] == given.ravel().tolist()


def _timed(boot, ranks, algorithm, call):
    card = boot(devices=ranks, timing_only=True)

    def rank(comm):
        with Stream() as stream:
            call(Tensor.empty([4 * MIB]), comm, stream)

    hccl.launch(rank, algorithm=algorithm)
    return sql(card.finish(), "SELECT max(transit_ns) FROM collectives")[0][0]


@pytest.mark.parametrize(
    ("algorithm", "p"), [("mesh", 8), ("ring", 8), ("halving-doubling", 8), ("halving-doubling", 6), ("ring", 3)]
)
def test_uncontended_times_follow_the_published_formulas(boot, algorithm, p):
    count = 4 * MIB // p
    n, q, alpha, beta = 4 * count * p, (p - 1) / p, 500, 1 / 19.5
    gather = {"mesh": alpha + n * beta / p, "ring": (p - 1) * alpha + q * n * beta}.get(
        algorithm, ceil(log2(p)) * alpha + q * n * beta
    )
    spread = {"mesh": 2 * gather, "ring": (p - 1) * (alpha + n * beta)}.get(
        algorithm, (alpha + n * beta) * ceil(log2(p))
    )
    for wanted, call in (
        (gather, lambda x, *rest: hccl.all_gather(x, x, count, "f", *rest)),
        (gather + q * n * GAMMA, lambda x, *rest: hccl.reduce_scatter(x, x, count, "f", "sum", *rest)),
        (2 * gather + q * n * GAMMA, lambda x, *rest: hccl.all_reduce(x, x, count * p, "f", "sum", *rest)),
        (spread, lambda x, *rest: hccl.broadcast(x, count * p, "f", 1, *rest)),
        (alpha + n / p * beta, lambda x, *rest: hccl.all_to_all(x, x, count, "f", *rest)),
    ):
        assert _timed(boot, p, algorithm, call) == pytest.approx(START_NS + wanted, rel=1e-3)


def test_between_servers_only_a_share_crosses_the_network(boot):
    n = 16 * MIB
    inside, across = 2 * (500 + n / 8 / 19.5) + 7 / 8 * n * GAMMA, 4 * 1500 + 3 / 4 * n / 8 * (2 / 25 + GAMMA)
    taken = _timed(boot, 32, None, lambda x, *rest: hccl.all_reduce(x, x, 4 * MIB, "f", "sum", *rest))
    assert taken == pytest.approx(START_NS + inside + across, rel=1e-3)


def test_copies_take_their_route_and_share_its_links(boot):
    card = boot("910A", devices=16, timing_only=True)
    topology, rt, pointers = Topology(), card.rt, {}
    assert [topology.route(0, other).kind for other in (1, 4, 8)] == ["HCCS", "PCIe", "RoCE"]
    assert (topology.capabilities(9)["server"], topology.capabilities(9)["cores"]["cube"]) == (1, 32)
    for device in (5, 4, 0):
        ok(rt.set_device(device))
        pointers[device] = ok(rt.malloc(20 * MIB, 0))
    for device in (4, 5):
        ok(rt.set_device(device))
        assert rt.memcpy_async(pointers[device], 20 * MIB, pointers[0], 20 * MIB, D2D, 0) == 107000
        ok(rt.device_enable_peer_access(0, 0))
        ok(rt.memcpy_async(pointers[device], 20 * MIB, pointers[0], 20 * MIB, D2D, 0))
    (first,), (second,) = sql(card.finish(), "SELECT dur_ns FROM tasks")
    assert first == 5000 + 2000 + MIB and second == pytest.approx(2 * MIB, rel=0.02)


def test_a_far_numa_node_costs_bandwidth_and_ranks_go_to_near_devices(boot):
    card = boot(devices=8, timing_only=True)

    def rank(comm):
        bind_numa(0)
        Tensor.from_numpy(np.zeros(32 * MIB, np.uint8))
        return comm.device

    assert hccl.launch(rank, numa_nodes=[1, 1, 1, 0, 0]) == [2, 3, 4, 0, 1]
    trace = card.finish()
    times = dict(sql(trace, "SELECT device, dur_ns - 5000 FROM tasks"))
    assert times[0] == MIB and times[2] == pytest.approx(MIB / 0.75, abs=1) and "far-numa" in advice(trace)
    assert sql(trace, "SELECT candidate, costs FROM decisions WHERE subject = 'rank 2' AND chosen") == [
        ("device 4", '{"numa_distance": 1}')
    ]


def test_a_topology_file_is_checked(tmp_path):
    text = """version = 1\nname = "line"\ndevices = 3\nnuma = [[0, 1, 2]]
    network = {kind = "RoCE", gbps = 1, latency_ns = 1}
    links = [{kind = "A", gbps = 10, latency_ns = 100, mesh = [0, 1]},
    {kind = "B", gbps = 5, latency_ns = 20, mesh = [1, 2]}]"""
    (tmp_path / "line.toml").write_text(text)
    source = "from npudbg.runtime import Topology\nprint(*Topology().route(0, 2))"
    assert (
        record(tmp_path, source, "--devices=3", "--topology=line.toml")[1].stdout == "A+B 120 5.0 ['d0', 'd1', 'd2']\n"
    )
    (tmp_path / "line.toml").write_text(text.replace("[1, 2]}", "[1, 0]}"))
    with pytest.raises(NpudbgError, match="no link leads from device 0 to device 2"):
        load_server("line.toml")


def _two_ranks(odd, even):
    def rank(comm):
        x, again = Tensor.from_numpy(np.ones(8, np.float32)), hccl.create_sub_comm(comm, [0, 1])
        with Stream() as stream:
            for step in (even, odd)[comm.rank]:
                {
                    "sum": lambda: hccl.all_reduce(x, x, 4, "f", "sum", comm, stream),
                    "longer": lambda: hccl.all_reduce(x, x, 8, "f", "sum", comm, stream),
                    "ints": lambda: hccl.all_reduce(x, x, 4, "i", "sum", comm, stream),
                    "gather": lambda: hccl.all_gather(x, x, 4, "f", comm, stream),
                    "other": lambda: hccl.barrier(again, stream),
                    "send": lambda: hccl.send(x, 4, "f", 1 - comm.rank, comm, stream),
                    "recv": lambda: hccl.recv(x, 4, "f", 1 - comm.rank, comm, stream),
                }[step]()
            stream.synchronize(timeout=60)

    hccl.launch(rank)


@pytest.mark.parametrize(
    ("even", "odd", "words"),
    [
        ("sum sum", "sum gather", "collective 2 of communicator 1, the ranks differ in operation"),
        ("sum", "longer", "differ in count"),
        ("sum", "ints", "differ in dtype"),
        ("sum sum", "sum", "rank 1 never calls"),
        ("sum other", "other sum", "differ in order"),
        ("send recv", "send recv", "differ in order"),
        ("send recv other sum", "recv send other sum", None),
    ],
)
def test_a_mismatch_is_named_with_both_ranks(boot, even, odd, words):
    card = boot(devices=2)
    if words:
        with pytest.raises((NpuError, DeadlockError)):
            _two_ranks(odd.split(), even.split())
    else:
        _two_ranks(odd.split(), even.split())
    found = findings(card.finish())
    assert list(found) == ["collective-mismatch"] * bool(words)
    assert all(part in found["collective-mismatch"] for part in (words, "  rank 0", "  rank 1") if words)


def test_a_missing_rank_ends_the_run_at_once(tmp_path):
    source = """
    from npudbg import hccl
    comms, x = hccl.comm_init_all(), upload(np.ones(4, np.float32))
    hccl.all_reduce(x.ptr, x.ptr, 4, np.float32, "sum", comms[0], s1)
    acl.rt.synchronize_stream(s1)
    """
    trace, done = record(tmp_path, source, "--devices=3", status=1)
    assert "ranks 1, 2 never call" in done.stderr and "collective-mismatch" in findings(trace)


def test_a_collective_races_like_any_task_and_can_be_captured(boot):
    card, contexts, work = boot(devices=2), [Context(0), Context(1)], []
    for context, comm in zip(contexts, hccl.comm_init_all(), strict=True):
        context.make_current()
        x, stream, graph = Tensor.from_numpy(np.ones(4, np.float32)), Stream(), Graph()
        with graph.capture(stream):
            hccl.all_reduce(x, x, 4, "f", "sum", comm, stream)
        graph.replay(stream)
        graph.replay(stream)
        work.append((x, stream))
    x, stream = work[1]
    Stream().launch("Relu", x)
    stream.synchronize()
    assert x.numpy().tolist() == [4] * 4 and list(findings(card.finish())) == ["stream-race"]


def _train(comm):
    x = Tensor.from_numpy(np.ones((1024, 1024), np.float16))
    with Stream() as stream:
        for _ in range(6):
            y = stream.launch("MatMul", x, x)
            hccl.all_reduce(y, y, 1024, np.float16, "sum", comm, stream)


def test_an_injected_link_error_fails_every_rank_with_one_cause(boot):
    card = boot(devices=4, timing_only=True, inject=("link@device=1,peer=3,nth=5",))
    with pytest.raises(NpuError, match="507056"):
        hccl.launch(_train)
    dumps = json.loads(npudbg("dump", "--json", card.finish(), status=None).stdout)["dumps"]
    assert [(one["code"], one["caused_by"]) for one in dumps] == [(507056, None)] + [(507056, 1)] * 3


@pytest.mark.parametrize("slow", [False, True])
def test_advice_names_a_slow_rank_only_if_there_is_one(boot, slow):
    card = boot(devices=4, timing_only=True, inject=("slow@device=2",) * slow)
    hccl.launch(_train)
    found = advice(card.finish()).get("slow-rank")
    assert "Device 2 comes last to 6 of 6" in found["message"] if slow else found is None
