"""The race checker against a transitive closure, on seeded random programs."""

import random

import numpy as np
import pytest
from support import D2D, Card, ok

from npudbg.frontends.acl import build
from npudbg.runtime.host.simulation import in_this_process
from npudbg.settings.options import Options, chip_with

CHIP, WORDS = chip_with(), 16
ACTIONS = ["add", "copy", "set", "download", "sync", "event", "poll", "notify", "new", *["record", "wait"] * 3]


class Program:
    """Submits random work, and writes down which task is bound to follow which."""

    def __init__(self, card, seed):
        self.card, self.rt, self.rng = card, card.rt, random.Random(seed)
        self.arena = card.upload(np.arange(WORDS, dtype=np.float32))
        self.streams = [0, card.stream(), card.stream()]
        self.events = {ok(self.rt.create_event_ex_with_flag(1)): set() for _ in range(2)}
        self.host, self.known = set(), {stream: set() for stream in self.streams}
        self.before, self.accesses = {}, {}

    def task(self, stream, reads=(), writes=(), after=()):
        number = self.card.process.cluster.engine.task_count
        self.before[number] = self.host | self.known.get(stream, set()) | set(after)
        self.accesses[number] = {w for part in reads for w in part}, {w for part in writes for w in part}
        done = self.before[number] | {number}
        if stream is None:
            self.host = done
        else:
            self.known[stream] = done
        return done

    def step(self):
        rt, rng, count = self.rt, self.rng, self.rng.choice((1, 2, 4))
        stream, other, event = rng.choice(self.streams), rng.choice(self.streams), rng.choice(list(self.events))
        a, b = (range(start, start + count) for start in rng.choices(range(WORDS - count + 1), k=2))
        source, target, size = self.arena + 4 * a.start, self.arena + 4 * b.start, 4 * count
        action = rng.choice(ACTIONS)
        if action == "add":
            x, y = (self.card.describe(pointer, np.zeros(count, np.float32)) for pointer in (source, target))
            ok(self.card.execute("Add", [x, x], [y], stream))
            self.task(stream, [a], [b])
        elif action == "copy":
            ok(rt.memcpy_async(target, size, source, size, D2D, stream))
            self.task(stream, [a], [b])
        elif action == "set":
            ok(rt.memset_async(target, size, rng.randrange(60), size, stream))
            self.task(stream, [], [b])
        elif action == "download":
            self.card.download(source, count, np.float32)
            self.task(None, [a])
        elif action == "record":
            ok(rt.record_event(event, stream))
            self.events[event] = self.task(stream)
        elif action == "wait" and self.events[event]:
            ok(rt.stream_wait_event(stream, event))
            self.task(stream, after=self.events[event])
        elif action == "event":
            ok(rt.synchronize_event(event))
            self.host = self.host | self.events[event]
        elif action == "notify" and other != stream:  # The wait is queued before its record.
            notify = ok(rt.create_notify(0))
            ok(rt.wait_and_reset_notify(notify, stream, 0))
            waiting = self.task(stream)
            ok(rt.record_notify(notify, other))
            self.known[stream] = waiting | self.task(other)
        elif action in ("sync", "poll") or (action == "new" and stream):
            if action == "new":
                ok(rt.destroy_stream(stream))
                self.streams[self.streams.index(stream)] = self.card.stream()
            elif action == "sync":
                ok(rt.synchronize_stream(stream))
            while action == "poll" and ok(rt.stream_query(stream)):
                pass
            self.host = self.host | self.known.get(stream, set())

    def races(self):
        return {
            frozenset((a, b))
            for b, (b_reads, b_writes) in self.accesses.items()
            for a, (a_reads, a_writes) in self.accesses.items()
            if a < b and a not in self.before[b] and (a_writes & (b_reads | b_writes) or a_reads & b_writes)
        }


def run(program_seed, schedule_seed):
    """The true races, those reported as (earlier, later), the order of effects, and the memory at the end."""
    with in_this_process(Options(CHIP, seed=schedule_seed)) as process:
        card, reported, order = Card(build()), set(), []
        card.process = process
        ok(card.rt.set_device(0))
        shadow = process.cluster.observer.memory.shadow
        shadow.on_race = lambda earlier, _, later, *__: reported.add((earlier.id, later.id))
        process.cluster.engine.on_task = lambda task: order.append(task.id)
        program = Program(card, program_seed)
        for _ in range(program.rng.choice((8, 16, 40))):
            program.step()
        ok(card.rt.synchronize_device())
        return program.races(), reported, order, card.download(program.arena, WORDS, np.float32).tobytes()


@pytest.mark.parametrize("block", range(4))
def test_the_checker_agrees_with_a_transitive_closure(block):
    clean = 0
    for seed in range(block * 500, block * 500 + 500):
        true, reported, order, memory = run(seed, seed % 5)
        assert set(map(frozenset, reported)) <= true, seed
        assert {later for _, later in reported} == {max(pair, key=order.index) for pair in true}, seed
        if not true:
            clean += 1
            assert clean % 2 or all(run(seed, other)[3] == memory for other in (seed + 5, seed + 6)), seed
    assert 100 < clean < 400
