"""Corners of the real runtime's rules, each with the code that a card gives."""

import threading

import numpy as np
import pytest
from support import D2D, D2H, H2D, ok, sql

from npudbg.replay.replaying import replay
from npudbg.trace.reader import Trace

VECTOR_CORE_EXCEPTION = 507035


def replays_identically(card):
    with Trace(card.finish()) as trace:
        return replay(trace)["identical"]


def test_stop_on_failure_of_one_stream_holds_for_its_whole_context(card):
    rt = card.rt
    marked = card.stream()
    other = card.stream()
    event = ok(rt.create_event())
    ok(rt.set_stream_failure_mode(marked, 1))
    ok(rt.record_event(event, marked))
    ok(card.bad_gather(other))
    assert rt.synchronize_stream(other) == VECTOR_CORE_EXCEPTION
    assert rt.synchronize_stream(other) == VECTOR_CORE_EXCEPTION
    assert card.bad_gather(marked) == VECTOR_CORE_EXCEPTION
    assert rt.stream_query(marked)[1] == VECTOR_CORE_EXCEPTION
    assert rt.query_event(event)[1] == VECTOR_CORE_EXCEPTION
    assert rt.query_event_status(event)[1] == VECTOR_CORE_EXCEPTION
    assert rt.query_event_wait_status(event)[1] == VECTOR_CORE_EXCEPTION
    ok(rt.create_context(0))
    assert rt.synchronize_stream(0) == 0
    assert replays_identically(card)


def test_only_a_sync_that_is_waiting_hears_of_an_abort(card):
    rt = card.rt
    stream = card.stream()
    context = ok(rt.get_context())
    never = ok(rt.create_notify(0))
    ok(rt.wait_and_reset_notify(never, stream, 0))
    thread = threading.Thread(target=lambda: (rt.set_context(context), rt.stream_abort(stream)))
    thread.start()
    assert rt.synchronize_stream(stream) == 107023
    thread.join()
    assert rt.synchronize_stream(stream) == 0
    ok(rt.create_context(0))
    assert rt.stream_abort(stream) == 107003
    assert replays_identically(card)


@pytest.mark.parametrize(("chip", "code"), [("910B3", 0), ("910_9391", 0), ("910A", 207000), ("310P3", 207000)])
def test_a_2d_copy_stays_on_the_device_only_asynchronously_and_on_newer_chips(boot, chip, code):
    card = boot(chip)
    rows = np.arange(32, dtype=np.uint8).reshape(4, 8)
    source = card.upload(rows)
    target = card.upload(np.zeros(12, np.uint8))
    assert card.rt.memcpy2d(target, 3, source, 8, 3, 4, D2D) == 207000
    assert card.rt.memcpy2d_async(target, 3, source, 8, 3, 4, D2D, 0) == code
    ok(card.rt.synchronize_stream(0))
    expected = np.zeros((4, 3)) if code else rows[:, :3]
    np.testing.assert_array_equal(card.download(target, (4, 3), np.uint8), expected)


def test_the_kind_of_a_2d_copy_is_corrected_for_pinned_memory_only(card):
    rt = card.rt
    on_device = card.upload(np.arange(8, dtype=np.uint8))
    pinned = ok(rt.malloc_host(8))
    pageable = np.zeros(8, np.uint8)
    assert rt.memcpy2d(pinned, 4, on_device, 4, 4, 2, 0) == 100000
    assert rt.memcpy2d(on_device, 4, pinned, 4, 4, 2, 5) == 100000
    assert rt.memcpy2d(pageable.ctypes.data, 4, on_device, 4, 4, 2, H2D) == 107000
    assert rt.memcpy2d(pinned, 4, on_device, 4, 4, 2, H2D) == 0
    assert card.acl.util.ptr_to_bytes(pinned, 8) == bytes(range(8))
    assert rt.memcpy2d_async(on_device, 4, pinned, 4, 4, 2, D2H, 0) == 0


def test_a_forced_reset_needs_a_device_that_is_set(boot):
    rt = boot(set_device=False).rt
    assert rt.reset_device_force(0) == 507007
    ok(rt.set_device(0))
    assert rt.reset_device_force(0) == 0
    assert rt.reset_device_force(0) == 507007


@pytest.mark.parametrize(("chip", "code"), [("910B3", 0), ("310P3", 0), ("910A", 207000), ("310B4", 207000)])
def test_older_chips_cannot_capture(boot, chip, code):
    card = boot(chip)
    assert card.acl.mdl.ri_capture_begin(card.stream(), 0) == code


def test_the_older_event_queries(card):
    rt = card.rt
    plain = ok(rt.create_event())
    ex = ok(rt.create_event_ex_with_flag(1))
    assert rt.query_event(plain) == (0, 0)
    assert rt.query_event_status(plain) == (0, 0)
    assert rt.query_event(ex)[1] == 207000
    assert rt.query_event_wait_status(ex)[1] == 207000


def test_event_flags(card):
    rt = card.rt
    cross_stream = ok(rt.create_event_with_flag(0x4))
    ok(rt.record_event(cross_stream, 0))
    assert rt.stream_wait_event(card.stream(), cross_stream) == 0
    for flag in (0x10, 0x20):
        assert rt.create_event_with_flag(flag)[1] == 0
        assert rt.create_event_with_flag(flag | 0x1)[1] == 107000
        assert rt.create_event_ex_with_flag(flag)[1] == 107000


@pytest.mark.parametrize(("chip", "ids_taken"), [("910B3", 0), ("310P3", 4)])
def test_an_event_that_only_tells_time_takes_no_hardware_id_on_newer_chips(boot, chip, ids_taken):
    card = boot(chip)
    for flags in (0x2, 0x8, 0xA):
        ok(card.rt.create_event_with_flag(flags))
    ok(card.rt.record_event(ok(card.rt.create_event_ex_with_flag(0x8)), 0))
    assert card.process.cluster.devices[0].event_ids.used == ids_taken


def test_small_refusals(card):
    rt = card.rt
    assert rt.process_report(0) == 100000
    assert rt.process_report(-2) == 100000
    assert rt.set_stream_overflow_switch(0, 2) == 100000
    assert ok(rt.get_device_utilization_rate(0))["memory_utilization"] == -1


def test_finalize_before_any_init_succeeds_once(card):
    assert card.acl.finalize_reference()[1] == 100037
    assert card.acl.finalize() == 0
    assert card.acl.finalize() == 100037


@pytest.mark.parametrize(("asked_s", "limit_s"), [(None, 68), (1000, 1000), (5000, 2176)])
def test_the_kernel_timeout_of_a_910a(boot, asked_s, limit_s):
    card = boot("910A", inject=("timeout@op=Add",))
    if asked_s:
        ok(card.rt.set_op_execute_timeout(asked_s))
    ones = np.ones(4, np.float32)
    operand = card.describe(card.upload(ones), ones)
    ok(card.execute("Add", [operand, operand], [operand]))
    assert sql(card.finish(), "SELECT dur_ns FROM tasks WHERE op_type = 'Add'") == [(limit_s * 10**9,)]


@pytest.mark.parametrize(
    ("listed", "visible"),
    [("2", [2]), ("1,3", [1, 3]), ("0, 2", [0, 2]), ("1,7,3", [1]), ("0,2,x,3", [0, 2])],
)
def test_visible_devices_are_numbered_from_0(boot, monkeypatch, listed, visible):
    card = boot(devices=4, set_device=False)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
    rt = card.rt
    last = len(visible) - 1
    assert rt.get_device_count() == (len(visible), 0)
    assert rt.set_device(len(visible)) == 107001
    ok(rt.set_device(last))
    assert rt.get_device() == (last, 0)
    card.upload(np.ones(4))
    path = card.finish()
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES")
    assert sql(path, "SELECT device FROM tasks") == [(visible[-1],)]
    with Trace(path) as trace:
        assert replay(trace)["identical"]


@pytest.mark.parametrize("listed", ["", "2,1", "1,1", "9", "x"])
def test_a_bad_list_of_visible_devices_leaves_none(boot, monkeypatch, capsys, listed):
    card = boot(devices=4, set_device=False)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
    assert card.rt.get_device_count()[1] == 207004
    assert card.rt.set_device(0) == 107001
    assert "ASCEND_RT_VISIBLE_DEVICES" in capsys.readouterr().err
