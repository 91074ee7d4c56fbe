import random

import pytest
from reference_engine import Job, simulate

from npudbg._core.engine import Action, Engine, Flag, Launch, Resource, Status, Stream
from npudbg._core.ids import IdPool


def random_case(rng):
    capacities = [rng.randint(1, 4) for _ in range(2)]
    priorities = [rng.randint(0, 2) for _ in range(rng.randint(1, 5))]
    jobs, now = [], 0
    for _ in range(rng.randint(1, 40)):
        now += rng.choice([0, 0, 0, 1, 3])
        action = rng.choice(["RUN"] * 6 + ["SET", "SET", "SET", "CLEAR", "WAIT", "TAKE"])
        job = Job(now, rng.randrange(len(priorities)), action, rng.randint(1, 6), limit=rng.choice([0, 0, 0, 4]))
        if action != "RUN":
            job.flag = rng.randrange(2)
        elif rng.random() < 0.9:
            job.resource = rng.randrange(2)
            job.units = rng.randint(1, capacities[job.resource])
        jobs.append(job)
    return jobs, priorities, capacities, rng.choice([2, 5, 100]), rng.randint(1, 3)


@pytest.mark.parametrize("block", range(8))
def test_engine_agrees_with_the_reference_model(block):
    for seed in range(block * 50, block * 50 + 50):
        jobs, priorities, capacities, depth, latency = case = random_case(random.Random(seed))
        simulate(*case, horizon=jobs[-1].submit + 7 * len(jobs) + 10)
        engine, effects, tasks = Engine(), [], []
        engine.on_task = effects.append
        streams = [Stream(number, priority, depth, latency) for number, priority in enumerate(priorities)]
        resources, flags = [Resource(capacity) for capacity in capacities], [Flag(), Flag()]
        for job in jobs:
            engine.run_until(job.submit)
            resource = None if job.resource is None else resources[job.resource]
            launch = Launch(Action[job.action], job.duration, resource, job.units)
            flag = None if job.flag is None else flags[job.flag]
            tasks.append(engine.submit(streams[job.stream], launch, flag, job.limit))
        engine.run()
        got = [
            task and (task.id, task.ready_ns, task.start_ns, task.end_ns, task.status == Status.FAILED)
            for task in tasks
        ]
        assert got == [job.id and (job.id, job.ready, job.start, job.end, job.failed) for job in jobs], seed
        assert effects == sorted(effects, key=lambda task: (task.end_ns, task.id))


def test_priority_orders_the_queue_but_never_preempts():
    engine, cores = Engine(), Resource(1)
    low, other, high = (Stream(number, priority, 8, 1) for number, priority in enumerate((7, 7, 0)))
    running, queued = (engine.submit(stream, Launch(Action.RUN, 10, cores)) for stream in (low, other))
    engine.run_until(5)
    urgent = engine.submit(high, Launch(Action.RUN, 10, cores))
    engine.run()
    assert [task.start_ns for task in (running, urgent, queued)] == [1, 11, 21]
    assert (urgent.cause_id, queued.cause_id) == (running.id, urgent.id)


def test_a_fault_reaches_the_host_through_the_completion_queue():
    engine, stream, failing = Engine(), Stream(0, 0, 2, 1), Launch(Action.RUN, 5)
    failing.on_end = lambda task: setattr(task, "code", 7)
    task = engine.submit(stream, failing)
    engine.run()
    assert (stream.finished, stream.reaped, stream.fault) == (1, 0, None)
    assert stream.reap() == 2 and stream.fault is task


def test_dropping_a_stream_frees_its_cores_at_once():
    engine, cores = Engine(), Resource(2)
    one, two = Stream(0, 0, 8, 1), Stream(1, 0, 8, 1)
    doomed = [engine.submit(one, Launch(Action.RUN, 100, cores, 2)) for _ in range(2)]
    waiting = engine.submit(two, Launch(Action.RUN, 5, cores, 2))
    engine.run_until(10)
    engine.drop(one)
    engine.run()
    assert [task.status for task in doomed] == [Status.DROPPED] * 2
    assert (waiting.start_ns, engine.now_ns, cores.free) == (10, 15, 2)


def test_hardware_task_ids_wrap_at_16_bits():
    engine, stream, launch = Engine(), Stream(0, 0, 1 << 20, 1), Launch(Action.RUN, 1)
    tasks = [engine.submit(stream, launch) for _ in range(65538)]
    assert [task.hardware_id for task in tasks[-3:]] == [65535, 0, 1]


def test_ids_come_round_last_and_run_out():
    pool = IdPool(3)
    assert [pool.take(), pool.take()] == [0, 1]
    pool.give_back(0)
    assert [pool.take(), pool.take(), pool.take()] == [2, 0, None]
