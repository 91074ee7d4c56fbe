"""Threads call `acl` with wrong handles, sizes, pointers and order. Arguments: a seed, the rounds, a model."""

import faulthandler
import random
import sys
import threading

import acl
import numpy as np

from npudbg.demos.pyacl_kit import check, upload

seed, rounds, model_path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
# These wait for ever when they are misused, as on a card, and a deadlock ends the run.
SKIPPED = ("thread", "process_report", "wait_event", "reset_notify", "launch_callback")
MODULES = acl, acl.rt, acl.op, acl.mdl, acl.util, acl.prof, acl.media
ENTRIES = [
    f for m in MODULES for name, f in vars(m).items() if hasattr(f, "cost") and not any(s in name for s in SKIPPED)
]
faulthandler.enable()
check(acl.rt.set_device(0))
tensors = [upload(np.arange(count, dtype=np.int32)) for count in (4, 4, 64)]
known = [0, 0, 1, 2, 4, 64, -1, 1 << 40, check(acl.mdl.load_from_file(model_path))]
known += [value for tensor in tensors for value in (tensor.ptr, tensor.desc, tensor.buffer)]
shapes, codes = {}, set()


def argument(rng):
    recent = rng.choice(known[-12:])
    return rng.choice([*[rng.choice(known)] * 4, recent, recent, recent + 8, "Add", model_path, [recent], (2,)])


def call(rng, entry):
    """Once the kinds of an entry's arguments are known, it gets those."""
    for count in rng.sample(range(10), 10):
        arguments = [argument(rng) for _ in range(count)]
        if entry in shapes:
            arguments = [rng.choice(known) if isinstance(old, int) else old for old in shapes[entry]]
        try:
            result = entry(*arguments)
        except (TypeError, ValueError):
            continue
        shapes[entry] = arguments
        return result
    return None


def work(rng):
    for _ in range(rounds):
        if rng.random() < 0.03:
            acl.rt.set_device(rng.randrange(2))
        if rng.random() < 0.1:
            a, b, c = rng.choices(tensors, k=3)
            lists = [a.desc, b.desc], [a.buffer, b.buffer], [c.desc], [c.buffer]
            codes.add(acl.op.execute_v2(rng.choice(["Add", "Gather"]), *lists, 0, rng.choice([0, *known[-5:]])))
        result = call(rng, rng.choice(ENTRIES))
        if isinstance(result, tuple) and isinstance(result[0], int):
            known.append(result[0]) if result[0] else codes.add(result[-1])
        elif isinstance(result, int):
            known.append(result) if result > 1 << 24 else codes.add(result)


threads = [threading.Thread(target=work, args=(random.Random(seed * 3 + number),)) for number in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(*sorted(code for code in codes if isinstance(code, int)))
