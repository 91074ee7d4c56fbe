import random

from npudbg._core.engine import Action, Engine, Launch, Stream
from npudbg._core.records import Drain, Recorder
from npudbg._core.stacks import Stacks


def test_records_of_any_size_pass_through_a_small_ring_in_order():
    rng = random.Random(0)
    memory = bytearray(512)
    got = []
    drain = Drain(memory)
    recorder = Recorder(memory, lambda: got.extend(drain.take(rng.randint(1, 400)).packed))
    sent = [rng.randbytes(rng.choice([0, 1, 50, 2000])) for _ in range(300)]
    for packed in sent:
        recorder.put_packed(packed)
    assert got + drain.take(512).packed == sent


def test_a_task_is_written_as_pending_only_once_it_has_lingered():
    def ids(rows):
        return rows.flat(("column",) * 15)[1][::15]

    memory = bytearray(1 << 16)
    drain = Drain(memory)
    engine = Engine(Recorder(memory))
    stream = Stream(1, 0, 8, 1)
    for duration in (1, 100):
        engine.submit(stream, Launch(Action.RUN, duration))
    engine.run_until(50)
    assert ids(drain.take(1 << 16).tasks) == [1]
    assert ids(drain.take_pending(False).tasks) == []
    assert ids(drain.take_pending(False).tasks) == [2]
    engine.run()
    last = drain.take(1 << 16)
    assert ids(last.tasks) == []
    assert ids(last.tasks_again) == [2]


def test_a_stack_is_resolved_once_and_has_every_frame():
    seen = []
    stacks = Stacks(lambda frames: seen.append(frames) or len(seen))

    def helper():
        return stacks.capture()

    ids = []
    for _ in range(3):
        ids.append(helper())
    ids.append(helper())
    assert ids == [1, 1, 1, 2]
    assert seen[0][0] == (__file__, helper.__code__.co_firstlineno + 1, "helper")
    assert seen[1][1][1] == seen[0][1][1] + 1
