import contextlib
import os
import pickle
import pkgutil
import queue
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ok, sql

from npudbg.errors import NpudbgError


def test_threads_interleave_by_virtual_time_whatever_the_wall_clock_does(boot):
    def run(pause):
        card = boot()
        context, results = ok(card.rt.get_context()), queue.Queue()

        def work(number):
            card.rt.set_context(context)
            for _ in range(5):
                sum(range(pause * number))
                results.put((number, ok(card.rt.malloc(64, 0))))

        with ThreadPoolExecutor(3, "worker") as pool:
            list(pool.map(work, range(3)))
        return [results.get() for _ in range(15)], sql(card.finish(), "SELECT thread, name, start_ns FROM api_calls")

    order, rows = run(0)
    assert (order, rows) == run(100_000)
    assert [number for number, _ in order] != sorted(number for number, _ in order)


def test_a_sleep_and_a_timeout_advance_the_virtual_clock(card):
    card.slow(0, 1 << 30)
    time.sleep(0.002)
    assert card.rt.stream_query(0) == (0, 0)
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=0.01)
    assert not threading.Event().wait(0.01)
    card.rt.get_device()
    ((start_ns,),) = sql(card.finish(), "SELECT start_ns FROM api_calls WHERE name LIKE '%get_device'")
    assert start_ns == pytest.approx(22_025_000, abs=10)


def test_a_thread_that_will_submit_later_is_no_deadlock(card):
    rt, context, stream = card.rt, ok(card.rt.get_context()), card.stream()
    event, (reader, writer) = ok(rt.create_event_with_flag(1)), os.pipe()

    def late():
        os.read(reader, 1)  # Blocks where the runtime cannot see, until the main thread has its turn again.
        time.sleep(0.01)
        rt.set_context(context)
        rt.record_event(event, 0)

    thread = threading.Thread(target=late)
    thread.start()
    time.sleep(0.001)
    os.write(writer, b".")
    ok(rt.stream_wait_event(stream, event))
    ok(rt.synchronize_stream(stream))
    thread.join()
    assert sql(card.finish(), "SELECT DISTINCT thread FROM spans WHERE kind = 'away'") == [(1,)]


def test_pythons_threading_is_put_back_and_its_threads_live_on(boot):
    before = threading.Lock, threading.Thread.start, time.sleep
    card = boot()
    pool = ThreadPoolExecutor(1)
    assert pool.submit(card.acl.get_soc_name).result() == "Ascend910B3"
    card.finish()
    assert (threading.Lock, threading.Thread.start, time.sleep) == before
    assert pool.submit(abs, -1).result(10) == 1
    pool.shutdown()
    with pytest.raises(NpudbgError, match="needs a simulated device"):
        card.acl.init()


def test_spinning_on_a_queue_or_an_event_hands_the_turn_over(card):
    requests, answers, stop = queue.Queue(), queue.Queue(), threading.Event()

    def work():
        while not stop.is_set():
            with contextlib.suppress(queue.Empty):
                answers.put(requests.get_nowait() * 2)

    thread, got = threading.Thread(target=work), []
    thread.start()
    for number in range(20):
        requests.put(number)
        while answers.empty():
            pass
        got.append(answers.get())
    stop.set()
    while thread.is_alive():
        pass
    assert got == list(range(0, 40, 2)) and sql(card.finish(), "SELECT count(*) FROM spans") == [(0,)]


def test_a_thread_that_only_wakes_from_timeouts_does_not_move_the_clock(card):
    stop = threading.Event()
    empty = queue.Queue()
    beats = []

    def monitor():
        while not stop.wait(0.02):
            with contextlib.suppress(queue.Empty):
                empty.get(timeout=0.02)
            beats.append(card.rt.get_device_count())

    thread = threading.Thread(target=monitor)
    thread.start()
    time.sleep(0.0001)
    while len(beats) < 3:
        select.select([], [], [], 0.1)  # The host waits where npudbg cannot see it.
    card.slow(0)
    ok(card.rt.synchronize_stream(0))
    stop.set()
    thread.join()
    ((end_ns,),) = sql(card.finish(), "SELECT max(end_ns) FROM tasks")
    assert end_ns < 1_000_000


@pytest.mark.parametrize("function", ["time.sleep", "os.write", "_thread.allocate_lock"])
def test_a_replaced_built_in_is_pickled_by_name_and_never_becomes_a_method(card, function):
    replaced = pkgutil.resolve_name(function)
    holder = type("Holder", (), {"kept": replaced})()
    assert holder.kept is replaced
    assert pickle.loads(pickle.dumps(replaced)) is replaced
