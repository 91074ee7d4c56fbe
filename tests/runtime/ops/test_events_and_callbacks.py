import numpy as np
import pytest
from support import ok, sql

from npudbg.errors import DeadlockError

SYNC, TIME_LINE = 1, 8


def create(rt, flavour, flags=SYNC):
    return ok(rt.create_event() if flavour == "plain" else getattr(rt, f"create_event{flavour}_with_flag")(flags))


@pytest.mark.parametrize(
    ("flavour", "status", "wait", "idle", "reset"),
    [("plain", 0, 107000, 0, 0), ("", 0, 0, 507046, 0), ("_ex", 1, 0, 0, 207000)],
)
def test_the_three_flavours_before_any_record(card, flavour, status, wait, idle, reset):
    rt, stream = card.rt, card.stream()
    event = create(rt, flavour)
    assert rt.query_event_status(event) == (status, 0)
    assert (rt.synchronize_event(event), rt.stream_wait_event(stream, event)) == (0, wait)
    assert rt.synchronize_stream_with_timeout(stream, 1) == idle
    assert rt.query_event_wait_status(event) == ((0, 207000) if flavour == "_ex" else (int(bool(idle)), 0))
    assert (rt.record_event(event, 0), rt.synchronize_stream(stream), rt.reset_event(event, 0)) == (0, 0, reset)


@pytest.mark.parametrize("flavour", ["plain", "", "_ex"])
def test_a_wait_orders_two_streams(card, flavour):
    rt, producer, consumer = card.rt, card.stream(), card.stream()
    event, source, target = create(rt, flavour), card.upload(np.uint8(0)), card.upload(np.uint8(0))
    card.slow(producer)
    ok(rt.memset_async(source, 1, 7, 1, producer))
    ok(rt.record_event(event, producer))
    ok(rt.stream_wait_event(consumer, event))
    ok(rt.destroy_event(event))
    ok(rt.memcpy_async(target, 1, source, 1, 3, consumer))
    ok(rt.synchronize_stream(consumer))
    assert card.download(target, (), np.uint8) == 7


def test_a_wait_binds_to_the_record_before_it(card):
    rt, producer, consumer = card.rt, card.stream(), card.stream()
    event = create(rt, "_ex")
    ok(rt.record_event(event, producer))
    ok(rt.stream_wait_event(consumer, event))
    card.slow(producer, 1 << 30)
    ok(rt.record_event(event, producer))
    assert (rt.synchronize_stream(consumer), rt.query_event_status(event)) == (0, (0, 0))
    assert rt.synchronize_event_with_timeout(event, 0) == 507047


def test_a_reset_can_strand_a_wait_and_that_is_a_deadlock(card):
    rt, producer, consumer = card.rt, card.stream(), card.stream()
    event = create(rt, "")
    for _ in range(2):
        ok(rt.record_event(event, producer))
    for call in (lambda: rt.stream_wait_event(consumer, event), lambda: rt.reset_event(event, consumer)) * 2:
        ok(call())
    with pytest.raises(DeadlockError, match=r"Stream 2 stands at task 5 \(wait e1"):
        rt.synchronize_stream(consumer)
    assert sql(card.finish(), "SELECT kind, severity FROM findings") == [("deadlock", "error")]


def test_elapsed_time(card):
    rt = card.rt
    start, end, untimed = create(rt, "plain"), create(rt, "", TIME_LINE), create(rt, "_ex")
    assert rt.event_elapsed_time(start, end) == (0.0, 507000)
    assert rt.stream_wait_event(0, end) == rt.reset_event(end, 0) == 207000
    ok(rt.record_event(start, 0))
    card.slow(0, 1 << 30)
    for event in (end, untimed):
        ok(rt.record_event(event, 0))
    assert rt.event_elapsed_time(start, end)[1] == 107006
    ok(rt.synchronize_stream(0))
    forwards, backwards = ok(rt.event_elapsed_time(start, end)), ok(rt.event_elapsed_time(end, start))
    assert rt.event_elapsed_time(start, untimed)[1] == 107006
    ends = sql(card.finish(), "SELECT end_ns FROM tasks WHERE kind = 'record'")
    assert forwards == -backwards == (ends[1][0] - ends[0][0]) / 1e6 > 1


def test_a_notify_releases_one_wait_and_device_waits_time_out(card):
    rt, stream, notify = card.rt, card.stream(), ok(card.rt.create_notify(0))
    for _ in range(2):
        ok(rt.wait_and_reset_notify(notify, stream, 2))
    ok(rt.record_notify(notify, 0))
    assert rt.synchronize_stream(stream) == 107019
    ok(rt.set_op_wait_timeout(3))
    ok(rt.stream_wait_event(stream, create(rt, "")))
    assert rt.synchronize_stream(stream) == 107019
    waits = sql(card.finish(), "SELECT status, dur_ns / 1000000000 FROM tasks WHERE kind = 'wait'")
    assert waits == [("ok", 0), ("failed", 2), ("failed", 3)]


def test_polling_makes_progress_in_few_calls(boot):
    card = boot(timing_only=True)
    card.slow(0, 32 << 30)
    polls = next(count for count in range(200) if card.rt.stream_query(0) == (0, 0))
    assert polls > 8


@pytest.mark.parametrize("blocking", [0, 1])
def test_callbacks_run_on_the_report_thread(card, blocking):
    rt, util, stream, context = card.rt, card.acl.util, card.stream(), ok(card.rt.get_context())
    marker, seen, running = card.upload(np.uint8(0)), [], [True]

    def serve(_):
        rt.set_context(context)
        while running:
            rt.process_report(50)

    def callback(argument):
        for _ in range(10):  # Long enough for a stream that is not held to go on.
            value = card.download(marker, (), np.uint8)
        seen.append((argument, int(value)))
        raise ValueError("this does not reach the caller")

    thread = ok(util.start_thread(serve, []))
    assert rt.launch_callback(callback, 0, blocking, stream) == 107015
    assert [rt.subscribe_report(thread, stream) for _ in "ab"] == [0, 107011]
    card.slow(stream, 1 << 30)
    ok(rt.launch_callback(callback, [1, 2], blocking, stream))
    ok(rt.memset_async(marker, 1, 5, 1, stream))
    ok(rt.synchronize_stream(stream))
    assert [rt.unsubscribe_report(thread, stream) for _ in "ab"] == [0, 107011]
    running.clear()
    ok(util.stop_thread(thread))
    assert seen == [([1, 2], 0 if blocking else 5)]


def test_idle_timeouts_fold_into_one_row(card):
    import threading

    ok(card.rt.subscribe_report(threading.get_ident(), 0))
    assert {card.rt.process_report(50) for _ in range(100)} == {507012}
    rows = sql(card.finish(), "SELECT repeats, (end_ns - start_ns) / 1000000 FROM api_calls WHERE result = 507012")
    assert rows == [(100, 5000)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_stop_thread_raises_what_the_thread_raised(card):
    thread = ok(card.acl.util.start_thread(lambda: 1 / 0, None))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        card.acl.util.stop_thread(thread)
