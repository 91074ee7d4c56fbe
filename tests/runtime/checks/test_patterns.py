"""Each failure that users reported, and its fixed twin. A program's lines are tagged with the role they get."""

import contextlib
import ctypes
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import D2D, D2H, H2D, ok

from npudbg.analysis import findings
from npudbg.errors import DeadlockError
from npudbg.runtime import Buffer, Context, Event, Stream, Tensor
from npudbg.trace.reader import Trace

ONES = np.ones(1024, np.float32)
SIZE = ONES.nbytes
PATTERNS = []


def pattern(kind, *phrases, severity="error", **options):
    return lambda body: PATTERNS.append(pytest.param(body, kind, phrases, severity, options, id=body.__name__))


def view(pointer, size=SIZE):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pointer))


def in_thread(body):
    thread = threading.Thread(target=body, name="worker")
    thread.start()
    return thread


@pattern("stream-race", "wait for it on stream 2", "covers only stream 2")
def sync_of_the_wrong_stream(card, rt, fixed):
    a, b, x, y = card.stream(), card.stream(), card.upload(ONES), card.upload(ONES)
    rt.memset_async(x, SIZE, 0, SIZE, a)  # write
    rt.synchronize_stream(a if fixed else b)
    rt.memcpy_async(y, SIZE, x, SIZE, D2D, b)  # read


@pattern("stream-race", "default stream")
def the_default_stream_orders_nothing(card, rt, fixed):
    a, x = card.stream(), card.upload(ONES)
    rt.memset_async(x, 64, 0, 64, 0)  # write
    rt.memset_async(x + 63 + fixed, 64, 0, 64, a)  # write


@pattern("stream-race", "synchronous copy")
def a_synchronous_copy_waits_for_nothing(card, rt, fixed):
    a, x = card.stream(), card.upload(ONES)
    rt.memset_async(x, SIZE, 0, SIZE, a)  # write
    time.sleep(0.001)
    while fixed and ok(rt.stream_query(a)):
        pass
    card.download(x, 4, np.float32)  # read


@pattern("stream-race", "overtook")
def a_race_explains_the_unwritten_bytes_that_it_reads(card, rt, fixed):
    a, b, x, y = card.stream(), card.stream(), ok(rt.malloc(SIZE, 0)), card.upload(ONES)
    card.slow(a)
    rt.memset_async(x, SIZE, 0, SIZE, a)  # write
    rt.memcpy_async(y, SIZE, x, SIZE, D2D, a if fixed else b)  # read


@pattern("stream-race")
def an_event_that_was_not_reset_lets_a_wait_through(card, rt, fixed):
    a, b, x, event = card.stream(), card.stream(), card.upload(ONES), ok(rt.create_event_with_flag(1))
    rt.record_event(event, a)
    if fixed:
        rt.reset_event(event, a)
    rt.synchronize_stream(a)
    card.slow(b)
    rt.memset_async(x, SIZE, 0, SIZE, a)  # write
    rt.record_event(event, a)
    rt.stream_wait_event(b, event)
    rt.memset_async(x, SIZE, 1, SIZE, b)  # write


@pattern("stream-race")
def rows_of_a_2d_copy(card, rt, fixed):
    a, b, x, pinned = card.stream(), card.stream(), card.upload(ONES), ok(rt.malloc_host(SIZE))
    rt.memcpy2d_async(x, 64, pinned, 32, 32, 8, H2D, a)  # write
    rt.memset_async(x + 95 + fixed, 32, 0, 32, b)  # write


@pytest.mark.parametrize("handover", ["none", "join", "alive", "queue", "simple", "event", "poll", "lock", "future"])
def test_order_passes_between_threads(card, handover):
    rt, a, b, x = card.rt, card.stream(), card.stream(), card.upload(ONES)
    box = queue.SimpleQueue() if handover == "simple" else queue.Queue()
    event, lock, done = threading.Event(), threading.Lock(), []

    def produce():
        rt.set_device(0)
        with lock:
            rt.memset_async(x, SIZE, 0, SIZE, a)
            rt.synchronize_stream(a)
        done.append(box.put(1) or event.set())

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(produce) if handover == "future" else in_thread(produce)
        while not done or (handover == "poll" and not event.is_set()) or (handover == "alive" and thread.is_alive()):
            time.sleep(0.001)
        waits = {"queue": box.get, "simple": box.get, "event": event.wait, "lock": lock.acquire}
        waits.get(handover, getattr(thread, "result" if handover == "future" else handover, int))()
        rt.memset_async(x, SIZE, 1, SIZE, b)
        rt.synchronize_stream(b)
    races = [found["severity"] for found in found_in(card) if found["kind"] == "stream-race"]
    assert races == (["warning"] if handover == "none" else [])


@pattern("host-race", "H2D")
def a_source_is_refilled_by_a_call(card, rt, fixed):
    a, x, pinned = card.stream(), card.upload(ONES), ok(rt.malloc_host(SIZE))
    rt.memcpy_async(x, SIZE, pinned, SIZE, H2D, a)  # read
    if fixed:
        rt.synchronize_stream(a)
    rt.memcpy(pinned, SIZE, ONES.ctypes.data, SIZE, 0)  # write


@pattern("host-race", "happened to come in that order")
def a_source_is_refilled_through_a_view_after_its_copy_ended(card, rt, fixed):
    a, x, pinned, event = card.stream(), card.upload(ONES), ok(rt.malloc_host(SIZE)), ok(rt.create_event())
    rt.memcpy_async(x, SIZE, pinned, SIZE, H2D, a)  # read
    rt.record_event(event, a)
    time.sleep(0.001)
    assert view(pinned).sum() == 0 and (not fixed or ok(rt.query_event_status(event)))
    view(pinned)[9] = 1  # write


@pattern("host-race", "D2H")
def a_destination_is_read_through_a_view(card, rt, fixed):
    big = 1 << 20
    a, x, pinned = card.stream(), card.upload(np.ones(big, np.uint8)), ok(rt.malloc_host(big))
    rt.memcpy_async(pinned, big, x, big, D2H, a)  # write
    if fixed:
        rt.synchronize_device()
    assert np.add(view(pinned, big), 0)[-1] == fixed  # read


@pattern("host-race")
def halves_of_one_page(card, rt, fixed):
    a, x, pinned = card.stream(), card.upload(ONES), ok(rt.malloc_host(256))
    rt.memcpy_async(pinned, 128, x, 128, D2H, a)  # write
    view(pinned, 256)[128:] = 7
    with open("/dev/zero", "rb", buffering=0) as file:
        assert file.readinto(view(pinned, 256)[128:]) == 128
    both = view(pinned, 256)
    both[128:].tofile("half.bin")
    both[200] = 1
    both[127 + fixed] = 1  # write


@pattern("host-race")
def a_destination_is_saved(card, rt, fixed):
    a, x, pinned = card.stream(), card.upload(ONES), ok(rt.malloc_host(SIZE))
    rt.memcpy_async(pinned, SIZE, x, SIZE, D2H, a)  # write
    if fixed:
        rt.synchronize_stream(a)
    np.save("result.npy", view(pinned))  # read


@pattern("use-after-free", "A view")
def a_view_outlives_its_buffer(card, rt, fixed):
    with Buffer(SIZE, pinned=True) as buffer:  # allocated freed
        values = buffer.view().copy() if fixed else buffer.view()
    assert values[5] == 0  # read


@pattern("out-of-bounds", "reads 8 bytes from a host buffer that has 4")
def an_overrun_of_a_python_buffer(card, rt, fixed):
    rt.memcpy(card.upload(ONES), 8, card.acl.util.bytes_to_ptr(b"1234" * (1 + fixed)), 8, H2D)  # read


@pattern("host-race", "not known")
def a_system_call_refills_a_source(card, rt, fixed):
    a, x, pinned = card.stream(), card.upload(ONES), ok(rt.malloc_host(SIZE))  # allocated
    rt.memcpy_async(x, SIZE, pinned, SIZE, H2D, a)  # read
    if fixed:
        rt.synchronize_stream(a)
    with open(__file__, "rb", buffering=0) as file:
        assert file.readinto(view(pinned)) == SIZE


@pattern("host-race", "'worker'")
def a_callback_fills_the_source_of_the_next_copy(card, rt, fixed):
    a, x, pinned = card.stream(), card.upload(ONES), ok(rt.malloc_host(SIZE))
    thread = in_thread(lambda: rt.process_report(-1))
    rt.subscribe_report(thread.ident, a)
    rt.launch_callback(lambda _: view(pinned).fill(3), None, int(fixed), a)  # write
    rt.memcpy_async(x, SIZE, pinned, SIZE, H2D, a)  # read
    thread.join()


@pattern("use-after-free", "had not run yet", "now belongs")
def a_workspace_is_freed_and_reused(card, rt, fixed):
    a, x = card.stream(), ok(rt.malloc(SIZE, 0))  # allocated
    card.slow(a)
    rt.memset_async(x, SIZE, 0, SIZE, a)  # submitted
    if fixed:
        rt.synchronize_stream(a)
    rt.free(x)  # freed
    assert card.upload(ONES) == x  # reused


@pattern("use-after-free", "happened to be over")
def pinned_memory_is_freed_after_a_sleep(card, rt, fixed):
    a, x, pinned = card.stream(), card.upload(ONES), ok(rt.malloc_host(SIZE))  # allocated
    rt.memcpy_async(x, SIZE, pinned, SIZE, H2D, a)  # submitted
    rt.destroy_stream(a) if fixed else time.sleep(0.001)
    rt.free_host(pinned)  # freed


@pattern("use-after-free", "was freed before")
def a_stale_pointer_to_unmapped_memory(card, rt, fixed):
    x = ok(rt.malloc(SIZE, 0))  # allocated
    rt.free(0 if fixed else x)  # freed
    assert rt.memset(x, SIZE, 0, SIZE) == (0 if fixed else 507013)  # write


@pattern("use-after-free", "was reused", "record_stream", allocator="caching")
def a_missing_record_stream(card, rt, fixed):
    with Context(), Stream() as a, Stream() as b, Event() as ready, Buffer(SIZE, stream=b) as out:
        q = Buffer(SIZE, stream=a)  # allocated
        a.memset(q)
        a.record(ready)
        b.wait(ready)
        b.copy(out, q)  # submitted
        if fixed:
            q.record_stream(b)
        q.close()  # freed
        with Buffer(SIZE, stream=a) as again:  # reused
            a.memset(again, 1)  # write


@pattern("bad-free", "already freed")
def a_double_free(card, rt, fixed):
    x, y = ok(rt.malloc(SIZE, 0)), card.upload(ONES)  # allocated
    rt.free(x)  # freed
    rt.free(y if fixed else x)  # free


@pattern("bad-free", "host memory")
def pinned_memory_goes_to_the_wrong_call(card, rt, fixed):
    pinned = ok(rt.malloc_host(SIZE))  # allocated
    (rt.free_host if fixed else rt.free)(pinned)  # free


@pattern("out-of-bounds", "1,000 bytes past the end", "into the")
def an_overrun_into_a_neighbour(card, rt, fixed):
    x = ok(rt.malloc(1000 * (1 + fixed), 0))  # allocated
    ok(rt.malloc(1000, 0))  # victim
    assert rt.memset(x, 2000, 0, 2000) == 0  # write


@pattern("out-of-bounds", "1 byte past")
def an_overrun_of_pinned_memory(card, rt, fixed):
    x, pinned = card.upload(ONES), ok(rt.malloc_host(99 + fixed))  # allocated
    rt.memcpy(pinned, 100, x, 100, D2H)  # write


@pattern("uninitialized-read", "2,048 bytes from offset 2,048")
def a_kernel_reads_more_than_was_written(card, rt, fixed):
    x = ok(rt.malloc(SIZE, 0))  # allocated
    rt.memset(x, SIZE, 0, SIZE if fixed else SIZE // 2)
    card.execute("Relu", [card.describe(x, ONES)], [card.describe(card.upload(ONES), ONES)])  # read


@pattern("uninitialized-read")
def a_gather_may_skip_unwritten_rows(card, rt, fixed):
    x, ids = ok(rt.malloc(SIZE, 0)), np.zeros(1, np.int32)  # allocated
    rt.memset(x, SIZE, 0, 4 * fixed)
    inputs = [card.describe(x, ONES), card.describe(card.upload(ids), ids)]
    card.execute("Gather", inputs, [card.describe(card.upload(ONES), ONES[:1])])  # read


@pattern("no-context", "'MainThread' made one", "acl.rt.set_context")
def a_worker_has_no_context(card, rt, fixed):
    context = ok(rt.create_context(0))  # context

    def work():
        assert rt.get_context()[1] == 107002
        if fixed:
            rt.set_context(context)
        rt.malloc(SIZE, 0)  # call

    in_thread(work).join()


@pattern("wrong-context", "107003")
def a_stream_of_another_context(card, rt, fixed):
    own, a, x = ok(rt.get_context()), card.stream(), card.upload(ONES)  # created
    rt.create_context(0)  # context
    if fixed:
        rt.set_context(own)
    rt.memset_async(x, SIZE, 0, SIZE, a)  # call


@pattern("resource-exhausted", "512 of 512 streams", "511 from", "512 of them are idle", chip="Ascend310B4")
def a_stream_for_each_request(card, rt, fixed):
    for _ in range(600):
        stream, _ = rt.create_stream()  # call holder
        if fixed:
            rt.destroy_stream(stream)


def overflowing(card, fixed):
    x = np.full((16, 16), 1 if fixed else 100, np.float16)
    product = card.compute("MatMul", [x, x], [x])[0]
    card.compute("Mul", [product, product], [x])
    card.compute("Softmax", [np.triu(np.full((4, 4), -np.inf, np.float16), 1)], [x[:4, :4]])


@pattern("overflow", "MatMul", "256 of 256", severity="warning")
def a_product_becomes_inf(card, rt, fixed):
    overflowing(card, fixed)  # overflow


@pattern("overflow", "MatMul", "clamps 256", severity="warning", chip="Ascend910A")
def a_product_is_clamped(card, rt, fixed):
    overflowing(card, fixed)  # overflow


@pattern("out-of-memory", hbm_bytes=8 << 20)
def a_request_is_too_large_and_is_not_tried_again(card, rt, fixed):
    for megabytes in (9, 4)[: 1 + fixed]:
        rt.malloc(megabytes << 20, 0)  # request


@pattern("unseen-error", "507035", inject=("fault@op=Relu",))
def nothing_synchronises_after_a_fault(card, rt, fixed):
    x = card.describe(card.upload(ONES), ONES)
    card.execute("Relu", [x], [x])  # fault
    if fixed:
        rt.synchronize_stream(0)


@pattern("deadlock", "queued on stream 2", "wait for each other")
def two_streams_wait_for_each_other(card, rt, fixed):
    a, b, one, other = card.stream(), card.stream(), ok(rt.create_notify(0)), ok(rt.create_notify(0))
    rt.wait_and_reset_notify(one, a, 0)  # stream
    rt.record_notify(other, a)  # record
    if not fixed:
        rt.wait_and_reset_notify(other, b, 0)  # stream
    rt.record_notify(one, b)  # record
    rt.synchronize_stream(a)  # thread


@pattern("deadlock", "never recorded")
def a_slow_thread_is_no_deadlock(card, rt, fixed):
    a, b, event = card.stream(), card.stream(), ok(rt.create_event_with_flag(1))
    in_thread(lambda: (time.sleep(0.05), rt.set_device(0), fixed and rt.record_event(event, b)))
    rt.stream_wait_event(a, event)  # stream
    rt.synchronize_stream(a)  # thread


def found_in(card):
    with Trace(card.finish()) as trace:
        return [findings.describe(trace, finding) for finding in trace.findings()]


@pytest.mark.parametrize("fixed", [False, True], ids=["bug", "twin"])
@pytest.mark.parametrize(("body", "kind", "phrases", "severity", "options"), PATTERNS)
def test_pattern(boot, body, kind, phrases, severity, options, fixed):
    card = boot(**options)
    with contextlib.suppress(*[DeadlockError] * (kind == "deadlock" and not fixed)):
        body(card, card.rt, fixed)
    found = [
        f
        for f in found_in(card)
        if f["kind"] != "leak" and "error" in (f["severity"], severity == "warning" and "error")
    ]
    assert [(f["kind"], f["severity"]) for f in found] == ([] if fixed else [(kind, severity)]), found
    for finding in found:
        assert all(phrase in finding["message"] for phrase in phrases), finding["message"]
        assert __file__ in [frame["file"] for site in finding["sites"] for frame in site["stack"]]
        for site in finding["sites"]:
            own = [code for frame, code in zip(site["stack"], site["code"], strict=True) if frame["file"] == __file__]
            assert (
                site["text"].startswith("1 of")
                or not own
                or any(site["role"] in code.partition("  # ")[2] for code in own)
            ), site


def test_leaks_at_exit_and_growth(card):
    x = card.describe(card.upload(ONES), ONES)
    for _ in range(5):
        card.rt.malloc(2048, 0)
        card.rt.create_event()
        card.rt.free(card.upload(ONES))
        card.execute("Relu", [x], [x])
    card.stream()
    card.rt.reset_device(0)
    found = found_in(card)
    assert {(f["kind"], f["severity"]) for f in found} == {("leak", "warning")}
    assert [f["count"] for f in found] == [1, 5, 5, 1]
    assert ["per iteration" in f["message"] for f in found] == [False, True, True, False]
    assert "grows by 2 KiB" in found[1]["message"] and "destroys 1 stream" in found[3]["message"]


def test_a_typed_context_releases_what_it_owns(boot):
    card = boot(set_device=False)
    with Context():
        Tensor.from_numpy(ONES), Stream()
    assert found_in(card) == []
