import json
import random

import numpy as np
import pytest
from support import H2D, npudbg, ok, refused

from npudbg.analysis.memory import picture
from npudbg.analysis.memory.history import history_of
from npudbg.analysis.memory.report import report
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace

MIB = 1 << 20
POLICIES = ["tiered", "best-fit", "caching", "expandable"]


def churn(boot, allocator, hbm_bytes=512 * MIB):
    card = boot(allocator=allocator, hbm_bytes=hbm_bytes)
    rng = random.Random(0)
    live = []
    codes = []
    for _ in range(250):
        if live and rng.random() < 0.45:
            card.rt.free(live.pop(rng.randrange(len(live))))
        else:
            pointer, code = card.rt.malloc(int(2 ** rng.uniform(5, 25)), 0)
            live.append(pointer)
            codes.append(code)
    return Trace(card.finish()), any(codes)


@pytest.mark.parametrize("allocator", POLICIES)
def test_the_layout_at_every_moment_agrees_with_a_plain_walk(boot, allocator):
    trace, _ = churn(boot, allocator)
    history = history_of(trace)
    free = {}
    blocks = {}
    sql = """SELECT e.pool, action, e.address, coalesce(actual_bytes, e.size_bytes) FROM memory_events e
             LEFT JOIN allocations a ON a.id = allocation_id ORDER BY e.id"""
    axis = picture.Axis(history, [pool.id for pool in history.pools])
    edges = axis.addresses(np.arange(51) * axis.length // 50)
    for count, (name, action, address, size) in enumerate(trace.rows(sql), 1):
        holes = free.setdefault(name, Ranges())
        (holes.add if action in ("free", "reserve") else holes.remove)([(address, address + size)])
        blocks.update({address: size * (action == "alloc")} if action in ("alloc", "free") else {})
        layouts = history.layouts(0, count)
        for layout in layouts:
            found = Ranges(zip(*(edge.tolist() for edge in layout.holes), strict=True))
            assert list(found) == list(free.get(layout.pool.name, ()))
        assert (
            picture.cells(history, layouts, edges).taken.sum()
            == sum(blocks.values())
            == history.device_totals(0)[0][count]
        )


@pytest.mark.parametrize("allocator", POLICIES)
def test_what_if_predicts_a_real_run_and_the_smallest_device(boot, allocator):
    with churn(boot, "best-fit" if allocator == "tiered" else "tiered")[0] as other:
        predicted = report(other, allocator)
    with churn(boot, allocator)[0] as real:
        actual = report(real)
    assert sorted(predicted["pools"], key=lambda pool: pool["name"]) == actual["pools"]
    smallest = predicted["policies"][0]["smallest_device_bytes"]
    assert predicted["lower_bound_bytes"] <= smallest
    assert not churn(boot, allocator, smallest)[1]
    assert churn(boot, allocator, predicted["lower_bound_bytes"] - 1)[1]


def until_full(card, between=lambda pointer: None):
    while (found := card.rt.malloc(3 * MIB, 0))[1] == 0:
        between(found[0])


def load_weights(card):
    data = np.zeros(8, np.uint8)
    until_full(card, lambda weights: card.rt.memcpy(weights, 8, data.ctypes.data, 8, H2D))


def alternate(card):
    pointers = [ok(card.rt.malloc(3 * MIB, 0)) for _ in range(16)]
    for pointer in pointers[::2]:
        ok(card.rt.free(pointer))
    card.rt.malloc(10 * MIB, 0)


@pytest.mark.parametrize(
    ("program", "external", "verdict"),
    [
        (lambda card: card.rt.malloc(65 * MIB, 0), 0, "capacity"),
        (lambda card: card.rt.malloc(65 * MIB, 0), 40 * MIB, "capacity"),
        (lambda card: card.rt.malloc(30 * MIB, 0), 40 * MIB, "external"),
        (load_weights, 0, "capacity"),
        (lambda card: until_full(card, lambda output: card.rt.memset(output, 8, 0, 8)), 0, "leak"),
        (until_full, 20 * MIB, "leak"),
        (until_full, 40 * MIB, "external"),
        (until_full, 0, "leak"),
        (alternate, 0, "fragmentation"),
    ],
)
def test_each_failure_gets_one_verdict(boot, program, external, verdict):
    card = boot(hbm_bytes=64 * MIB, external_bytes=external)
    program(card)
    with Trace(card.finish()) as trace:
        (oom,) = report(trace)["ooms"]
    assert oom["verdict"] == verdict
    assert oom["stack"][0]["file"] == __file__
    assert oom["free_bytes"] == 64 * MIB - external - oom["allocated_bytes"]


def test_the_command_names_the_setting_that_saves_the_run(demo):
    trace = demo("fragmentation")
    (oom,) = json.loads(npudbg("memory", trace, "--json").stdout)["ooms"]
    assert oom["requested_bytes"] == 96 * MIB
    assert oom["saved_by"] == ["caching"]
    assert oom["lines"][0]["site"] == "fragmentation.py:19"
    assert "fits with --allocator caching" in npudbg("memory", trace, "--what-if", "all").stdout
    for options, count in ((("--what-if", "caching"), 0), (("--what-if", "best-fit"), 1), (("--hbm", "1GiB"), 0)):
        assert len(json.loads(npudbg("memory", trace, "--json", *options).stdout)["ooms"]) == count
    (dump,) = json.loads(npudbg("dump", trace, "--json").stdout)["dumps"]
    assert dump["code"] == 207001
    assert dump["task"] is None
    assert dump["out_of_memory"] == oom
    assert "Did you mean caching?" in refused("memory", trace, "--what-if", "cacheing")
    assert "must be a number" in refused("memory", trace, "--what-if", "caching,max_split_size_mb=1")
