import numpy as np
from support import ok

from npudbg.analysis import state, timeline
from npudbg.trace.reader import Trace
from npudbg.trace.rows import START, Task


def busy_trace(boot):
    card = boot(timing_only=True)
    stream = card.stream()
    pointer = ok(card.rt.malloc(1 << 24, 0))
    rng = np.random.default_rng(0)
    for size in rng.integers(1, 1 << 24, 400).tolist():
        ok(card.rt.memset_async(pointer, size, 0, size, stream))
        if size % 20 == 0:
            ok(card.rt.synchronize_stream(stream))
    ok(card.rt.stream_wait_event(stream, ok(card.rt.create_event_with_flag(1))))
    for _ in range(5):
        ok(card.rt.memset_async(pointer, 1, 0, 1, stream))
    trace = Trace(card.finish())
    return trace, trace.all(Task, "SELECT * FROM _task ORDER BY id")


def test_seeks_agree_with_a_scan(boot):
    trace, tasks = busy_trace(boot)
    stream_id = tasks[0].stream_id
    for position in (0, 1, 137, 398, 400, 403, 406):
        assert trace.from_position(stream_id, position, 5) == tasks[position : position + 5]
    for moment in (START, *(task.moment for task in tasks[:400:7])):
        now = state.stream_state(trace, stream_id, moment)
        done = sum(task.moment <= moment for task in tasks)
        assert now.done == done
        assert now.unfinished == sum(task.submit_ns <= moment.time_ns for task in tasks) - done


def test_a_dense_lane_shows_the_exact_load_of_each_cell(boot):
    trace, tasks = busy_trace(boot)
    window = timeline.Window(0, tasks[399].end_ns // 40 * 40, 40)
    busy = np.zeros(window.span_ns, bool)
    for task in tasks[:400]:
        busy[task.start_ns : task.end_ns] = True
    np.testing.assert_allclose(
        timeline.stream_lane(trace, tasks[0].stream_id, window).load, busy.reshape(40, -1).mean(1)
    )
