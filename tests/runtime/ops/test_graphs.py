import json
import threading

import numpy as np
import pytest
from support import H2D, npudbg, ok, sql

from npudbg.runtime import Buffer, Event, Graph, Stream, Tensor


def test_a_graph_with_a_side_stream_runs_again_on_the_same_addresses(card):
    with Stream() as main, Stream() as side, Event() as fork, Event() as join, Buffer(16, pinned=True) as host:
        x, a, b, y = (Tensor.empty([4]) for _ in range(4))
        with Graph() as graph:
            with graph.capture(main):
                main.copy(x, host)
                main.record(fork)
                side.wait(fork)
                main.launch("Add", x, x, out=a)
                side.launch("Mul", x, x, out=b)
                side.record(join)
                main.wait(join)
                main.launch("Sub", b, a, out=y)
            assert card.process.cluster.engine.task_count == 0
            for value in (3, 5):
                host.view(np.float32)[:] = value
                graph.replay(main)
                main.synchronize()
                assert y.numpy().tolist() == [value * value - 2 * value] * 4
    trace = card.finish()
    assert sql(trace, "SELECT kind FROM findings WHERE severity = 'error'") == []
    assert sql(trace, "SELECT count(*), count(DISTINCT stream) FROM tasks WHERE model = 'graph 1'") == [(16, 2)]
    assert json.loads(npudbg("replay", "--json", trace).stdout)["identical"]


@pytest.mark.parametrize("reused", [False, True])
def test_a_captured_buffer_that_was_freed_is_found(card, reused):
    with Stream() as stream, Graph() as graph:
        keep, x = Tensor.from_numpy(np.ones(4, np.float32)), Tensor.from_numpy(np.ones(4, np.float32))
        with graph.capture(stream):
            stream.launch("Relu", x, out=keep)
        x.close()
        if reused:
            assert Tensor.from_numpy(np.ones(4, np.float32)).buffer.address == x.buffer.address
        graph.replay(stream)
    [(kind, message)] = sql(card.finish(), "SELECT kind, message FROM findings WHERE severity = 'error'")
    assert kind == "use-after-free" and "Graph 1 runs at" in message and ("now belongs" in message) == reused


def test_each_misuse_of_a_capture_has_its_code(card):
    rt, mdl, main, side, other = card.rt, card.acl.mdl, card.stream(), card.stream(), card.stream()
    event, plain, pointer = ok(rt.create_event_ex_with_flag(1)), ok(rt.create_event()), ok(rt.malloc(8, 0))
    host, context = np.zeros(8, np.uint8), ok(rt.get_context())

    def elsewhere(call):
        found = []
        thread = threading.Thread(target=lambda: found.append(rt.set_context(context) or call()))
        thread.start()
        thread.join()
        return found[0]

    def copy(*stream):
        return (rt.memcpy_async if stream else rt.memcpy)(pointer, 8, host.ctypes.data, 8, H2D, *stream)

    assert (mdl.ri_capture_begin(0, 0), mdl.ri_capture_end(main)[1]) == (107031, 107029)
    ok(mdl.ri_capture_begin(main, 0))
    status, graph = ok(mdl.ri_capture_get_info(main))
    ok(rt.record_event(event, main))
    ok(rt.stream_wait_event(side, event))
    assert status == 1 and {mdl.ri_execute_async(graph, other), mdl.ri_destroy(graph)} == {107026}
    assert {rt.synchronize_stream(side), rt.stream_query(main)[1], rt.destroy_stream(main)} == {107027}
    assert {rt.synchronize_event(event), rt.query_event_status(event)[1], rt.destroy_event(event)} == {107028}
    assert (rt.record_event(plain, main), copy(), elsewhere(copy), copy(other)) == (207000, 107030, 107030, 107041)
    assert (mdl.ri_capture_end(side)[1], elsewhere(lambda: mdl.ri_capture_end(main)[1])) == (107036, 107038)
    ok(rt.memset_async(pointer, 8, 0, 8, side))
    assert mdl.ri_capture_end(main)[1] == 107025 and ok(mdl.ri_capture_get_info(side))[0] == 0

    for spoil, code in ((lambda: copy(main), 107000), (lambda: rt.stream_wait_event(main, event), 107024)):
        ok(mdl.ri_capture_begin(main, 1))
        assert (elsewhere(copy), spoil(), ok(mdl.ri_capture_get_info(main))[0]) == (0, code, 2)
        assert (rt.memset_async(pointer, 8, 0, 8, main), mdl.ri_capture_end(main)[1]) == (507903, 507903)
    ok(mdl.ri_capture_begin(main, 2))
    assert copy() == 0 and elsewhere(lambda: mdl.ri_capture_end(main)[1]) == 0
