"""Two processes on one cluster: each has its own handles, contexts and host memory, and they share the hardware."""

import threading

import numpy as np
from support import H2D, ok, sql

from npudbg.runtime.host import threads
from npudbg.runtime.state.process import Process

MIB = 1 << 20


def run_in(process, body):
    """Run the function on a new thread of that process, and return its result."""
    results = []
    thread = threading.Thread(target=lambda: results.append(body()))
    host_thread = process.new_thread("main", process.cluster.gate.current().clock_ns)
    process.cluster.observer.thread_adopted(host_thread)
    threads.start_as(host_thread, thread)
    thread.join()
    return results[0]


def on_device(card, process, body):
    """Run the function in that process, with its default context of device 0 current."""

    def whole():
        ok(card.rt.set_device(0))
        return body()

    return run_in(process, whole)


def test_initialisation_and_default_contexts_are_a_process_s_own(card):
    other = Process(card.process.cluster)
    assert card.acl.init() == 0
    assert run_in(other, card.acl.init) == 0
    assert run_in(other, lambda: card.rt.reset_device(0)) == 507007
    assert on_device(card, other, lambda: card.rt.reset_device(0)) == 0
    assert other.shares[0].default_context is None
    assert card.rt.synchronize_device() == 0


def test_a_handle_means_nothing_in_another_process(card):
    other = Process(card.process.cluster)
    stream = card.stream()
    assert on_device(card, other, lambda: card.rt.synchronize_stream(stream)) == 107017
    assert card.rt.synchronize_stream(stream) == 0


def test_memory_is_freed_only_by_the_process_that_allocated_it(card):
    other = Process(card.process.cluster)
    pinned = ok(card.rt.malloc_host(4096))
    on_card = ok(card.rt.malloc(4096, 0))
    assert other.locate(pinned).space == "pageable"
    assert card.process.locate(pinned).space == "pinned"
    assert on_device(card, other, lambda: card.rt.free_host(pinned)) == 107000
    assert on_device(card, other, lambda: card.rt.free(on_card)) == 107000
    assert card.rt.free_host(pinned) == 0
    assert card.rt.free(on_card) == 0


def test_what_one_process_allocates_the_other_lacks(boot):
    card = boot(hbm_bytes=64 * MIB)
    other = Process(card.process.cluster)
    large = ok(card.rt.malloc(48 * MIB, 0))
    assert on_device(card, other, lambda: card.rt.malloc(32 * MIB, 0)[1]) == 207001
    ok(card.rt.free(large))
    assert on_device(card, other, lambda: card.rt.malloc(32 * MIB, 0)[1]) == 0


def test_their_buffers_do_not_overlap(card):
    other = Process(card.process.cluster)
    mine = card.upload(np.full(256, 1, np.uint8))
    theirs = on_device(card, other, lambda: card.upload(np.full(256, 2, np.uint8)))
    assert theirs != mine
    assert card.download(mine, 256, np.uint8).tolist() == [1] * 256


def test_a_kernel_waits_for_the_cores_that_the_other_process_holds(boot):
    card = boot(timing_only=True)
    other = Process(card.process.cluster)
    matrix = np.zeros((4096, 4096), np.float16)

    def multiply():
        operands = [card.describe(ok(card.rt.malloc(matrix.nbytes, 0)), matrix) for _ in range(3)]
        for operand in operands[:2]:
            pointer = card.acl.get_data_buffer_addr(operand[1])
            ok(card.rt.memcpy(pointer, 64, matrix.ctypes.data, 64, H2D))
        ok(card.execute("MatMul", operands[:2], operands[2:]))

    multiply()
    on_device(card, other, multiply)
    trace = card.finish()
    first, second = sql(trace, "SELECT submit_ns, start_ns, end_ns FROM tasks WHERE op_type = 'MatMul'")
    assert sql(trace, "SELECT process FROM tasks WHERE op_type = 'MatMul' ORDER BY id") == [(1,), (2,)]
    assert sql(trace, "SELECT id FROM processes") == [(1,), (2,)]
    assert second[0] < first[2]
    assert second[1] == first[2]
