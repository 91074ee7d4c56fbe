import json

import numpy as np
import pytest
from support import batch, npudbg, sql

from npudbg.runtime import Affinity, AffinityContext, Context, Stream, Tensor


@pytest.mark.parametrize("mode", ["adaptive", "light", "off"])
def test_random_graphs_get_right_values_and_no_findings_wherever_they_run(boot, mode):
    card, rng = boot("910_9391", devices=4, seed=3), np.random.default_rng(0)
    with AffinityContext(Affinity(mode, chunk_bytes=100_000)) as context:
        values = [rng.standard_normal((256, 256), np.float32) for _ in range(5)]
        placed = [context.put(value, device) for value, device in zip(values, (0, 1, 3, None, None), strict=True)]
        for step in range(30):
            (a, b), op = rng.integers(len(values), size=2), rng.choice(["Add", "Maximum"])
            placed.append(context.launch(str(op), placed[a], placed[b], device=2 if step == 9 else None))
            values.append(getattr(np, op.lower())(values[a], values[b]))
        assert placed[14].devices[0] == 2 and len({one.devices[0] for one in placed[5:]}) > 1
        for one, value in zip(placed, values, strict=True):
            np.testing.assert_array_equal(one.numpy(), value)
            one.close()
    trace = card.finish()
    assert sql(trace, "SELECT message FROM findings") == []
    assert sql(trace, "SELECT count(*), sum(chosen) FROM decisions WHERE subject = 'placement'") == [(120, 30)]
    assert json.loads(npudbg("replay", "--json", trace).stdout)["identical"]


def test_placement_beats_taking_turns_and_says_why(demo):
    off, on = (json.loads(npudbg("report", "--json", demo(f"affinity-{name}")).stdout) for name in ("off", "on"))
    kinds = [{one["kind"] for one in report["advice"]} for report in (off, on)]
    assert on["span_ns"] < off["span_ns"] and "remote-die" in kinds[0] - kinds[1]
    why = str(batch(demo("affinity-on"), "break op Add", "continue", "why")[2])
    assert "why here? device 0: the lowest cost" in why and "device 1: data" in why


@pytest.mark.parametrize(("mode", "moves"), [("adaptive", True), ("light", False)])
def test_feedback_moves_work_off_a_degraded_link(boot, mode, moves):
    """Two inputs lie on dies 0 and 2. While those are busy, die 1 is best, until its slow link shows."""
    card = boot(devices=4, timing_only=True, inject=("slow@device=0,peer=1,factor=20",))
    with AffinityContext(Affinity(mode, devices=[0, 1, 2])) as context:
        big, chosen = context.put(np.zeros((8192, 8192), np.float16), 0), []
        for _ in range(6):
            x = context.put(np.zeros(4 << 20, np.float16), 0)
            context.launch("MatMul", big, big)
            chosen.append(context.launch("Relu", x).devices[0])
            context.synchronize()
    assert (chosen[0], chosen[-1]) == ((1, 2) if moves else (0, 0))
    assert bool(sql(card.finish(), "SELECT 1 FROM decisions WHERE subject = 'feedback'")) == moves


def test_prefetches_keep_their_distance_and_chunk_size_and_feedback_raises_both(boot):
    card = boot("910_9391", devices=2, timing_only=True)
    with AffinityContext(Affinity(prefetch_distance=0, chunk_bytes=1 << 20)) as context:
        own = context.put(np.zeros((4096, 4096), np.float16), 1)
        for _ in range(2):
            far = context.put(np.zeros(2 << 20, np.float16), 0)
            context.launch("MatMul", own, own, device=1)
            context.launch("Relu", far, device=1)
            context.synchronize()
    trace = card.finish()
    assert sql(trace, "SELECT size_bytes >> 20 FROM transfers") == [(1,)] * 4 + [(2,)] * 2
    overlaps = "SELECT count(*) FROM tasks m JOIN transfers x ON x.start_ns BETWEEN m.start_ns AND m.end_ns"
    assert [sql(trace, f"{overlaps} WHERE op_type = 'MatMul' AND x.size_bytes = {n} << 20") for n in (1, 2)] == [
        [(0,)],
        [(2,)],
    ]


@pytest.mark.parametrize("kind", [AffinityContext, Context])
def test_a_stream_that_reads_the_last_result_goes_first(boot, kind):
    card = boot(timing_only=True)
    with kind(), Stream() as one, Stream() as two:
        x = Tensor.empty((4096, 4096))
        one.memset(x)
        one.synchronize()
        y, z = Tensor.empty(x.shape), Tensor.empty(x.shape)
        one.launch("Relu", x, out=y)
        two.launch("Exp", x, out=z)
        one.launch("Tanh", y, out=y)
    order = [row[0] for row in sql(card.finish(), "SELECT op_type FROM tasks WHERE kind = 'kernel' ORDER BY start_ns")]
    assert order == (["Relu", "Tanh", "Exp"] if kind is AffinityContext else ["Relu", "Exp", "Tanh"])
