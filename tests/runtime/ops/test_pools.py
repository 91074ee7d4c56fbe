from pathlib import Path

import numpy as np
import pytest
from support import ok, sql

from npudbg.analysis.memory.report import report
from npudbg.replay.replaying import replay
from npudbg.runtime import Buffer, Context, Event, MemoryPool, NpuError, Stream, SubAllocation, Tensor, label, simulate
from npudbg.trace.reader import Trace

MIB = 1 << 20


def replays_and_pools(path="t.db"):
    with Trace(Path(path)) as trace:
        assert replay(trace)["first_difference"] is None
        return {pool["name"]: pool for pool in report(trace)["pools"]}


@pytest.mark.parametrize("allocator", ["tiered", "best-fit", "caching", "expandable"])
def test_get_mem_info_agrees_with_the_pools(boot, allocator):
    card = boot(hbm_bytes=256 * MIB, allocator=allocator, external_bytes=16 * MIB)
    pointers = [ok(card.rt.malloc(size, 0)) for size in (100, 70_000, 3 * MIB, 30 * MIB, 100)]
    ok(card.acl.media.dvpp_malloc(MIB))
    assert card.acl.media.dvpp_free(pointers[0]) == 107000
    assert card.rt.free(pointers[2]) == 0
    free, total = ok(card.rt.get_mem_info(1))
    ok(card.rt.reset_device(0))
    pools = replays_and_pools(card.finish())
    taken = sum(
        pool["reserved_bytes" if name.startswith(("cach", "exp")) else "allocated_bytes"]
        for name, pool in pools.items()
    )
    assert total - free == 16 * MIB + taken and pools["dvpp"]["requested_bytes"] == MIB
    assert sum(pool["requested_bytes"] for pool in pools.values()) == 200 + 70_000 + 31 * MIB


def test_record_stream_keeps_a_block_until_the_other_stream_is_done():
    with simulate(allocator="caching", trace="t.db"), Context() as context, Stream() as one, Stream() as two:
        first = Buffer(MIB, stream=one)
        two.memset(Buffer(64 * MIB))
        first.record_stream(two)
        first.close()
        assert Buffer(MIB, stream=one).address != first.address
        two.synchronize()
        assert Buffer(MIB, stream=one).address == first.address
        context.empty_cache()
    replays_and_pools()
    assert sql("t.db", "SELECT action FROM memory_events WHERE allocation_id = 1") == [
        ("alloc",),
        ("defer",),
        ("free",),
    ]


def test_a_stream_ordered_pool_reuses_only_what_is_ordered():
    with simulate(trace="t.db"), Context(), Stream() as one, Stream() as two:
        pool, freed = MemoryPool(release_threshold=2 * MIB), Event()
        one.memset(Buffer(1 << 30))
        with Buffer(2 * MIB, pool=pool, stream=one) as first:
            one.memset(first)
        with Buffer(2 * MIB, pool=pool, stream=one) as same_stream:
            unordered = Buffer(2 * MIB, pool=pool, stream=two)
        early = Buffer(2 * MIB, pool=pool, stream=two)
        one.record(freed)
        two.wait(freed)
        ordered = Buffer(2 * MIB, pool=pool, stream=two)
        assert [b.address == first.address for b in (same_stream, unordered, early, ordered)] == [
            True,
            False,
            False,
            True,
        ]
        with pytest.raises(NpuError, match="still has buffers"):
            pool.close()
        for buffer in (unordered, early, ordered):
            buffer.close()
        two.synchronize()
        pool.trim()
    assert replays_and_pools()["stream-pool 1"]["peak_reserved_bytes"] == 6 * MIB
    releases = "SELECT count(*) FROM memory_events WHERE pool LIKE 'stream%' AND action = 'release' GROUP BY line"
    assert sql("t.db", releases) == [(2,), (1,)]


def test_managed_memory_moves_on_use():
    with simulate(trace="t.db"), Context(), Stream() as stream:
        tensor = Tensor(Buffer(16, managed=True), (4,), np.dtype(np.float32))
        for value in (1, 5):
            tensor.buffer.view(np.float32)[:] = value
            for _ in range(2):
                stream.launch("Add", tensor, tensor, out=tensor)
            stream.synchronize()
            assert tensor.buffer.view(np.float32).tolist() == [4 * value] * 4
    replays_and_pools()
    assert [name for (name,) in sql("t.db", "SELECT name FROM tasks")] == [
        "migrate H2D",
        "Add_float32",
        "Add_float32",
        "migrate D2H",
    ] * 2


def test_a_home_made_pool_is_visible():
    with simulate(trace="t.db"), Context():
        arena = Buffer(4096, name="kv cache")
        label(arena.address, purpose="weight")
        parts = [SubAllocation(arena.address + 1024 * at, 1024, f"page {at}") for at in range(3)]
        parts[1].close()
        for offset, complaint in ((512, "overlap"), (4000, "do not fit")):
            with pytest.raises(NpuError, match=complaint):
                SubAllocation(arena.address + offset, 1024)
    pool = replays_and_pools()["in kv cache #1"]
    assert (pool["reserved_bytes"], pool["allocated_bytes"], pool["fragmentation"], pool["nested"]) == (
        4096,
        2048,
        0.5,
        True,
    )
    assert sql("t.db", "SELECT name, purpose FROM allocations WHERE id < 3") == [
        ("kv cache", "weight"),
        ("page 0", "buffer"),
    ]
