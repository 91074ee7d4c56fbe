import threading

import numpy as np
import pytest
from support import D2D, D2H, H2D, ok, sql


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def limited(tmp_path, **limits):
    path = tmp_path / "small.toml"
    path.write_text('version = 1\nbase = "910B3"\n[limits]\n' + "".join(f"{k} = {v}\n" for k, v in limits.items()))
    return str(path)


def test_a_device_lives_until_its_last_reset(card):
    rt, default = card.rt, ok(card.rt.get_context())
    ok(rt.set_device(0))
    stream = card.stream()
    assert (rt.reset_device(0), rt.get_context(), rt.synchronize_stream(stream)) == (0, (default, 0), 0)
    assert rt.destroy_context(default) == 107002
    assert (rt.reset_device(0), rt.get_context(), rt.reset_device(0)) == (0, (0, 107002), 507007)


def test_the_context_is_one_slot_per_thread(card):
    rt, context = card.rt, ok(card.rt.create_context(0))
    assert in_a_thread(lambda: rt.malloc(8, 0)) == (0, 107002)
    assert in_a_thread(lambda: (rt.set_context(context), rt.malloc(8, 0)[1])) == (0, 0)
    assert (rt.destroy_context(context), rt.create_stream(), rt.set_context(context)) == (0, (0, 107002), 107002)


def test_a_context_owns_its_streams_events_and_memory(card):
    rt, first, free = card.rt, ok(card.rt.get_context()), card.rt.get_mem_info(1)
    second = ok(rt.create_context(0))
    stream, event, pointer = card.stream(), ok(rt.create_event()), ok(rt.malloc(1 << 20, 0))
    ok(rt.set_context(first))
    assert [rt.record_event(event, stream), rt.destroy_stream(stream), rt.synchronize_stream(stream)] == [
        107003,
        107003,
        0,
    ]
    ok(rt.destroy_context(second))
    assert (rt.synchronize_stream(stream), rt.destroy_event(event), rt.get_mem_info(1)) == (107017, 107017, free)
    assert rt.free(pointer) == 0


def test_a_context_switch_has_a_recorded_cost(card):
    first, second = ok(card.rt.get_context()), ok(card.rt.create_context(0))
    for context in (second, first):
        ok(card.rt.set_context(context))
    trace = card.finish()
    assert sql(trace, "SELECT end_ns - start_ns FROM api_calls WHERE name LIKE '%set_context'") == [(1000,), (9000,)]
    assert sql(trace, "SELECT count(*) FROM spans WHERE kind = 'context-switch'") == [(2,)]


def test_a_device_sync_covers_only_the_current_context(card):
    stream = card.stream()
    card.slow(stream, 1 << 30)
    ok(card.rt.create_context(0))
    assert (card.rt.synchronize_device(), card.rt.stream_query(stream)) == (0, (1, 0))


def test_limits_come_from_the_chip_file(boot, tmp_path):
    card = boot(limited(tmp_path, streams=2, events=1, notifies=1))
    rt, stream = card.rt, card.stream()
    assert rt.create_stream() == (0, 207008)
    assert [rt.create_event_with_flag(1)[1] for _ in "ab"] == [0, 207007]
    assert [rt.create_notify(0)[1] for _ in "ab"] == [0, 207009]
    assert (rt.destroy_stream(stream), rt.create_stream()[1]) == (0, 0)


def test_a_full_stream_blocks_its_submitter(boot, tmp_path):
    card = boot(limited(tmp_path, pending_tasks=2))
    pointer = ok(card.rt.malloc(1 << 28, 0))
    for _ in range(4):
        ok(card.rt.memset_async(pointer, 1 << 28, 0, 1 << 28, 0))
    tasks = sql(card.finish(), "SELECT submit_ns, end_ns FROM tasks")
    assert tasks[1][0] < tasks[0][1] and [task[0] for task in tasks[2:]] == [task[1] for task in tasks[:2]]


def test_resources_overlap_and_contend(boot):
    card, x = boot(timing_only=True), np.zeros((2048, 2048), np.float16)
    pointer, pinned = ok(card.rt.malloc(x.nbytes, 0)), ok(card.rt.malloc_host(x.nbytes))
    operand, streams = card.describe(pointer, x), [card.stream() for _ in range(4)]
    for op_type, stream in zip(("MatMul", "MatMul", "Add"), streams, strict=False):
        ok(card.execute(op_type, [operand] * 2, [operand], stream))
    ok(card.rt.memcpy_async(pointer, x.nbytes, pinned, x.nbytes, H2D, streams[3]))
    first, second, add, copy = sql(card.finish(), "SELECT start_ns, end_ns, contention_ns FROM tasks")
    assert second[0] == first[1] and second[2] > 0
    assert max(add[0], copy[0]) < first[1] and add[2] == copy[2] == 0


def test_a_read_without_a_sync_is_stale_and_the_default_stream_orders_nothing(card):
    stream, pointer = card.stream(), card.upload(np.zeros(4, np.uint8))
    card.slow(stream)
    ok(card.rt.memset_async(pointer, 4, 9, 4, stream))
    ok(card.rt.synchronize_stream(0))
    assert card.download(pointer, 4, np.uint8).tolist() == [0] * 4
    ok(card.rt.synchronize_stream(stream))
    assert card.download(pointer, 4, np.uint8).tolist() == [9] * 4


def test_pinned_memory_is_read_late_and_pageable_memory_at_once(card):
    rt, pinned, pageable = card.rt, ok(card.rt.malloc_host(1)), np.ones(1, np.uint8)
    one, other = card.upload(np.uint8(0)), card.upload(np.uint8(0))
    card.slow(0)
    ok(rt.memcpy_async(one, 1, pageable.ctypes.data, 1, H2D, 0))
    assert rt.stream_query(0) == (0, 0)
    ok(rt.memcpy_async(other, 1, pinned, 1, H2D, 0))
    pageable[0] = 2
    ok(rt.memcpy(pinned, 1, pageable.ctypes.data, 1, 0))
    ok(rt.synchronize_stream(0))
    assert [card.download(pointer, (), np.uint8) for pointer in (one, other)] == [1, 2]


def test_copy_checks_come_in_the_runtimes_order(card):
    rt, device, pinned, array = card.rt, card.upload(np.zeros(8)), ok(card.rt.malloc_host(8)), np.zeros(8)
    assert rt.memcpy(0, 0, 0, 0, 99) == rt.memset(0, 0, 0, 0) == rt.memcpy(device, 8, device, 8, D2D) == 0
    assert rt.memcpy(0, 1, device, 8, D2H) == rt.memcpy(pinned, 1, device, 8, 99) == 100000
    assert rt.memcpy(pinned, 4, device, 8, D2H) == 107000
    assert in_a_thread(lambda: rt.memcpy(pinned, 8, device, 8, D2H)) == 107002
    assert rt.memcpy(pinned, 8, device, 8, H2D) == rt.memcpy_async(pinned, 8, device, 8, H2D, 0) == 0
    assert rt.memcpy_async(array.ctypes.data, 8, device, 8, H2D, 0) == 107000
    assert rt.memcpy_async(pinned, 8, pinned + 4, 4, 0, 0) == 207000


def test_a_2d_copy_leaves_the_gaps_alone(card):
    source, device = np.arange(12, dtype=np.uint8).reshape(3, 4), card.upload(np.full((3, 5), 99, np.uint8))
    ok(card.rt.memcpy2d(device, 5, source.ctypes.data, 4, 2, 3, H2D))
    assert card.download(device, (3, 5), np.uint8).tolist() == [[*row[:2], 99, 99, 99] for row in source.tolist()]
    assert card.rt.memcpy2d(device, 5, device, 5, 2, 3, D2D) == 207000
    assert card.rt.memcpy2d(device, 1, source.ctypes.data, 4, 2, 3, H2D) == 100000


def test_devices_copy_to_each_other_only_with_peer_access(boot):
    card = boot(devices=2)
    first = card.upload(np.int32(5))
    ok(card.rt.set_device(1))
    second = card.upload(np.int32(0))
    assert card.rt.memcpy(second, 4, first, 4, D2D) == 107000
    assert card.rt.device_can_access_peer(1, 0) == (1, 0)
    ok(card.rt.device_enable_peer_access(0, 0))
    ok(card.rt.memcpy(second, 4, first, 4, D2D))
    assert card.download(second, (), np.int32) == 5


def test_sizes_follow_the_page_policy(boot):
    card = boot(hbm_bytes=8 << 20, allocator="best-fit")
    rt = card.rt
    pointers = [
        ok(rt.malloc(33, 0)),
        ok(rt.malloc_align32(33, 0)),
        ok(rt.malloc((1 << 20) + 1, 0)),
        ok(rt.malloc(1, 1)),
    ]
    assert all(pointer % 64 == 0 for pointer in pointers)
    assert (rt.malloc(0, 0), rt.malloc(5 << 20, 0), rt.get_mem_info(0)) == ((0, 100000), (0, 207001), (0, 0, 0))
    assert rt.get_mem_info(1) == ((4 << 20) - 192, 8 << 20, 0)
    assert (rt.mem_flush(pointers[0], 33), rt.mem_invalidate(pointers[0], 1 << 40)) == (0, 107000)
    trace = card.finish()
    assert sql(trace, "SELECT actual_bytes FROM allocations") == [(128,), (64,), (2 << 20,), (2 << 20,)]
    assert sql(trace, "SELECT size_bytes FROM memory_events WHERE action = 'oom'") == [(5 << 20,)]


def test_a_fault_is_returned_once_and_later_tasks_run(card):
    stream, marker, heard = card.stream(), card.upload(np.uint8(0)), []
    fields = "task_id", "stream_id", "device_id", "error_code"
    ok(
        card.rt.set_exception_info_callback(
            lambda info: heard.append([getattr(card.rt, f"get_{f}_from_exception_info")(info) for f in fields])
        )
    )
    ok(card.bad_gather(stream))
    ok(card.rt.memset_async(marker, 1, 1, 1, stream))
    assert [card.rt.synchronize_stream(handle) for handle in (0, stream, stream)] == [0, 507035, 0]
    assert card.download(marker, (), np.uint8) == 1 and heard == [[0, 1, 0, 507035]]
    assert "in1[1] = 4" in card.acl.get_recent_err_msg()
    assert card.rt.get_task_id_from_exception_info(0) == 0xFFFFFFFF


def test_stop_on_failure_stops_the_whole_context(card):
    rt, stream, other = card.rt, card.stream(), card.stream()
    assert [rt.set_stream_failure_mode(stream, mode) for mode in (1, 0)] == [0, 207000]
    card.slow(other, 1 << 30)
    ok(card.bad_gather(stream))
    assert [rt.synchronize_stream(handle) for handle in (other, stream, stream)] == [507035] * 3
    assert rt.record_event(ok(rt.create_event()), other) == 507035
    assert sql(card.finish(), "SELECT status FROM tasks WHERE stream NOT NULL") == [("dropped",), ("failed",)]


@pytest.mark.parametrize(
    ("chip", "op_type", "code"), [("910B3", "Add", 507035), ("910B3", "MatMul", 507015), ("910A", "Add", 507015)]
)
def test_an_unmapped_address_faults_with_the_cores_code(boot, chip, op_type, code):
    card, x = boot(chip), np.zeros((1024, 1024), np.float32)
    pointer = ok(card.rt.malloc(x.nbytes, 0))
    ok(card.execute(op_type, [card.describe(pointer, x)] * 2, [card.describe(pointer, x)]))
    ok(card.rt.free(pointer))
    assert card.rt.synchronize_device() == code
    assert "freed at test_contexts_and_streams.py" in card.acl.get_recent_err_msg()


def test_an_overrun_into_mapped_memory_succeeds_and_corrupts(card):
    buffer, victim = card.upload(np.zeros(32, np.uint8)), card.upload(np.zeros(32, np.uint8))
    ok(card.rt.memset(buffer, 128, 1, 128))
    assert card.download(victim, 32, np.uint8).all()


def test_timeouts_and_abort(boot):
    card, x = boot("310B4", timing_only=True), np.broadcast_to(np.float16(0), (16384, 16384))
    rt, operand, stream = card.rt, card.describe(ok(card.rt.malloc(x.nbytes, 0)), x), card.stream()
    ok(rt.set_op_execute_timeout(1))
    ok(card.execute("MatMul", [operand] * 2, [operand], stream))
    assert [rt.synchronize_stream_with_timeout(stream, 5), rt.synchronize_device_with_timeout(5)] == [507046] * 2
    assert rt.synchronize_stream(stream) == 507014
    ok(card.execute("MatMul", [operand] * 2, [operand], stream))
    assert rt.stream_abort(stream) == 0
    assert rt.synchronize_stream(stream) == 0
    assert sql(card.finish(), "SELECT status, dur_ns FROM tasks") == [("failed", 10**9), ("dropped", None)]


def test_the_overflow_status_follows_the_switch(card):
    rt, big, status, seen = card.rt, np.full(2, 60000, np.float16), ok(card.rt.malloc(64, 0)), []
    for prepare in (lambda: 0, lambda: rt.set_stream_overflow_switch(0, 1)):
        ok(prepare())
        card.compute("Add", [big, big], [big])
        ok(rt.get_overflow_status(status, 64, 0))
        ok(rt.synchronize_stream(0))
        seen.append(int(card.download(status, (), np.uint32)))
    assert seen == [0, 1]


def test_a_kernels_workspace_is_planned_and_released(card):
    before, x = card.rt.get_mem_info(1), np.zeros((5, 5), np.float32)
    stream, pointer = card.stream(), card.upload(x)
    ok(card.execute("MatMul", [card.describe(pointer, x)] * 2, [card.describe(pointer, x)], stream))
    assert (card.rt.destroy_stream(stream), card.rt.free(pointer), card.rt.get_mem_info(1)) == (0, 0, before)
    assert sql(card.finish(), "SELECT size_bytes FROM allocations WHERE purpose = 'workspace'") == [(2 * 5 * 16 * 4,)]
