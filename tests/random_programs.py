"""Seeded programs that race freely over a few buffers."""

import random

import numpy as np
from support import D2D, D2H, H2D, ok

from npudbg.settings.addresses import DEVICE_BASE

ELEMENTS = 64
ARENA = 3 << 16


def random_program(card, seed, steps, on_task=None):
    """Returns the arena's address. `on_task` gets each task's id and a copy of the arena just after it."""
    rng, rt, size = random.Random(seed), card.rt, ELEMENTS * 4
    arena, pinned, like = ok(rt.malloc(ARENA, 0)), ok(rt.malloc_host(ARENA)), np.zeros(ELEMENTS, np.float32)
    memory = np.frombuffer(card.process.cluster.devices[0].memory.view(DEVICE_BASE, ARENA), np.uint8)
    if on_task:
        card.process.cluster.engine.on_task = lambda task: on_task(task.id, memory.copy())
    streams, event = [card.stream() for _ in range(3)], ok(rt.create_event_ex_with_flag(1))
    places = [arena + offset for offset in (0, 128, 256, 1024, 65536 - 128, 70000, 2 * 65536 + 4)]
    operands = [card.describe(place, like) for place in places]
    numbers = np.random.default_rng(seed)
    for _ in range(steps):
        stream, one, other = rng.choice(streams), rng.choice(places), rng.choice(places)
        fresh = numbers.standard_normal(ARENA // 4, np.float32) if rng.random() < 0.3 else None
        choice = rng.random()
        if choice < 0.6:
            op_type, count = rng.choice([("Add", 2), ("Mul", 2), ("Sub", 2), ("Tanh", 1), ("Softmax", 1), ("Gelu", 1)])
            ok(card.execute(op_type, rng.choices(operands, k=count), [rng.choice(operands)], stream))
        elif choice < 0.7 and fresh is not None:
            ok(
                rt.memcpy(
                    *rng.choice([(arena, ARENA, fresh.ctypes.data, ARENA), (pinned, ARENA, fresh.ctypes.data, ARENA)]),
                    4,
                )
            )
        elif choice < 0.72:
            ok(rt.memset_async(*rng.choice([(one, size, 1, size), (arena, ARENA, 0, ARENA)]), stream))
        elif choice < 0.8:
            ok(rt.memcpy_async(*rng.choice([(one, size, pinned, size, H2D), (pinned, size, one, size, D2H)]), stream))
        elif choice < 0.85:
            ok(rt.memcpy_async(one, size, other, size, D2D, stream))
        elif choice < 0.9:
            ok(rt.memcpy2d_async(one, 48, pinned, 32, 16, 5, H2D, stream))
        elif choice < 0.97:
            ok(rt.record_event(event, stream) if rng.random() < 0.5 else rt.stream_wait_event(stream, event))
        else:
            ok(rt.synchronize_stream(stream))
    return arena
