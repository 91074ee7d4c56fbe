"""A framework's allocator: its private pools and its statistics."""

import random

import pytest
from support import ok

from npudbg.errors import NpuError
from npudbg.replay.replaying import replay
from npudbg.runtime.host.entries import Entry
from npudbg.runtime.ops import caches, devices, graphs, memory
from npudbg.runtime.state.host_memory import Place
from npudbg.trace.reader import Trace

MIB = 1 << 20
POOL = (0, 1)


def call(operation, *arguments):
    return Entry(operation.__name__, operation, "local")(*arguments)


def allocate(size_bytes, stream=0):
    return call(memory.allocate_cached, size_bytes, stream)


def free(address):
    call(memory.free, Place("device", address))


def pools_of_segments():
    return sorted(segment["segment_pool_id"] for segment in call(caches.snapshot)[0])


@pytest.fixture(params=["caching", "expandable"])
def card(boot, request):
    card = boot(hbm_bytes=512 * MIB)
    call(devices.attach_framework, request.param)
    return card


def test_a_private_pool_keeps_its_blocks_until_its_last_user_has_gone(card):
    call(caches.begin_pool, POOL, None)
    inside = allocate(3 * MIB)
    free(inside)
    assert allocate(3 * MIB) == inside
    free(inside)
    call(caches.end_pool, POOL)
    outside = allocate(3 * MIB)
    assert outside != inside
    free(outside)
    call(memory.empty_cache)
    assert pools_of_segments() == [POOL]
    call(caches.release_pool, POOL)
    call(memory.empty_cache)
    assert pools_of_segments() == []
    with Trace(card.finish()) as trace:
        assert replay(trace)["first_difference"] is None


def test_only_the_streams_of_a_capture_allocate_from_its_pool(card):
    captured, other = (ok(card.rt.create_stream()) for _ in range(2))
    call(caches.begin_pool, POOL, captured)
    call(graphs.begin, captured, 0)
    allocate(100, other)
    assert pools_of_segments() == [(0, 0)]
    allocate(100, captured)
    assert pools_of_segments() == [(0, 0), POOL]
    call(graphs.end, captured)


def test_a_pool_that_lends_serves_a_request_that_would_fail(card):
    call(caches.hold_pool, POOL, True)
    call(caches.begin_pool, POOL, None)
    inside = allocate(400 * MIB)
    free(inside)
    call(caches.end_pool, POOL)
    assert allocate(300 * MIB) == inside


def test_a_limit_holds_from_when_it_is_set(card):
    free(allocate(300 * MIB))
    call(memory.empty_cache)
    call(caches.limit, 0.5)
    with pytest.raises(NpuError, match="out of memory"):
        allocate(300 * MIB)
    assert call(caches.statistics)["num_ooms"] == 1
    assert call(caches.statistics)["num_alloc_retries"] == 1


def figures_from(segments, kind):
    """Count in a snapshot what the statistics keep as running totals."""
    segments = [segment for segment in segments if kind in ("all", f"{segment['segment_type']}_pool")]
    active = [block for segment in segments for block in segment["blocks"] if block["state"] != "inactive"]
    split = [
        block["size"]
        for segment in segments
        if segment["active_size"] and not segment["is_expandable"]
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    return {
        "allocation": sum(block["state"] == "active_allocated" for block in active),
        "allocated_bytes": sum(segment["allocated_size"] for segment in segments),
        "active": len(active),
        "active_bytes": sum(block["size"] for block in active),
        "requested_bytes": sum(block["requested_size"] for block in active),
        "segment": sum(not segment["is_expandable"] for segment in segments),
        "reserved_bytes": sum(segment["total_size"] for segment in segments),
        "inactive_split": len(split),
        "inactive_split_bytes": sum(split),
    }


def test_the_running_totals_agree_with_every_snapshot(card):
    chance = random.Random(1)
    side = ok(card.rt.create_stream())
    live = []
    for _ in range(200):
        if len(live) < chance.randrange(12):
            live.append(allocate(chance.randrange(1, chance.choice([MIB, 24 * MIB]))))
        elif live:
            address = live.pop(chance.randrange(len(live)))
            if chance.random() < 0.3:
                call(memory.record_stream, Place("device", address), side)
            free(address)
        else:
            call(memory.empty_cache)
        segments, _ = call(caches.snapshot)
        statistics = call(caches.statistics)
        for kind in ("all", "small_pool", "large_pool"):
            expected = figures_from(segments, kind)
            totals = {name: statistics[name][kind] for name in expected}
            assert {name: total["current"] for name, total in totals.items()} == expected
            assert {name: total["allocated"] - total["freed"] for name, total in totals.items()} == expected
