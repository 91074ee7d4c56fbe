"""Threads call `acl` with wrong handles, sizes, pointers and order. Arguments: a seed, the rounds, a model.

With a further argument, the calls that wait are made too.

A call may return a code, or refuse its arguments with a message that names it. Any other exception is a fault of
npudbg's, and ends the thread with a traceback.
"""

import faulthandler
import random
import sys
import threading

import acl
import numpy as np

from npudbg.demos.pyacl_kit import check, upload

SEED, ROUNDS = map(int, sys.argv[1:3])
MODEL_PATH = sys.argv[3]
# These wait for ever when they are misused, as on a card, and a deadlock ends the run.
WAITING = ("process_report", "wait_event", "reset_notify", "launch_callback")
SKIPPED = ("thread",) if sys.argv[4:] else ("thread", *WAITING)
MODULES = acl, acl.rt, acl.op, acl.mdl, acl.util, acl.prof, acl.media, acl.blas
ENTRIES = [
    entry
    for module in MODULES
    for name, entry in vars(module).items()
    if hasattr(entry, "cost") and not any(word in name for word in SKIPPED)
]
ORDERING = [entry for entry in ENTRIES if any(word in entry.name for word in ("event", "notify", "stream", *WAITING))]
ODD_VALUES = [None, 0.5, float("nan"), "", b"1234", [], [[1, 2]], [None], {}, {"dimCount": 1, "dims": [2]}]

faulthandler.enable()
check(acl.rt.set_device(0))
tensors = [upload(np.arange(count, dtype=np.int32)) for count in (4, 4, 64)]
numbers = [0, 0, 1, 2, 4, 64, -1, 1 << 40, check(acl.mdl.load_from_file(MODEL_PATH))]
numbers += [value for tensor in tensors for value in (tensor.ptr, tensor.desc, tensor.buffer)]
accepted_arguments = {}
codes = set()


def random_argument(rng):
    recent = rng.choice(numbers[-12:])
    integers = [rng.choice(numbers)] * 4 + [recent, recent, recent + 8]
    return rng.choice([*integers, "Add", MODEL_PATH, [recent], (2,), rng.choice(ODD_VALUES)])


def is_refusal(entry, error):
    """Whether the exception is the one that pyACL documents for bad arguments of this call."""
    if isinstance(error, TypeError):
        return str(error).startswith(f"{entry.name} args parse failed")
    return entry.name.startswith(("acl.util.", "acl.media.")) and entry.name in str(error)


def call(rng, entry):
    """Look for arguments that the entry parses. Once some are known, it gets others of the same kinds."""
    for count in rng.sample(range(10), 10):
        if entry in accepted_arguments:
            arguments = [rng.choice(numbers) if isinstance(old, int) else old for old in accepted_arguments[entry]]
        else:
            arguments = [random_argument(rng) for _ in range(count)]
        try:
            result = entry(*arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            if is_refusal(entry, error):
                continue
            error.add_note(f"From {entry.name}{tuple(arguments)}")
            raise
        accepted_arguments[entry] = arguments
        return result
    return None


def launch_an_operator(rng):
    a, b, out = rng.choices(tensors, k=3)
    operands = [a.desc, b.desc], [a.buffer, b.buffer], [out.desc], [out.buffer]
    stream = rng.choice([0, *numbers[-5:]])
    codes.add(acl.op.execute_v2(rng.choice(["Add", "Gather"]), *operands, 0, stream))


def remember(result):
    """Keep a new handle or pointer for later calls, or note a code."""
    if isinstance(result, tuple) and isinstance(result[0], int):
        if result[0]:
            numbers.append(result[0])
        else:
            codes.add(result[-1])
    elif isinstance(result, int):
        if result > 1 << 24:
            numbers.append(result)
        else:
            codes.add(result)


def work(rng):
    for _ in range(ROUNDS):
        if rng.random() < 0.03:
            acl.rt.set_device(rng.randrange(2))
        if rng.random() < 0.1:
            launch_an_operator(rng)
        remember(call(rng, rng.choice(ORDERING if sys.argv[4:] and rng.random() < 0.5 else ENTRIES)))


threads = [threading.Thread(target=work, args=(random.Random(SEED * 3 + number),)) for number in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(len(accepted_arguments) / len(ENTRIES))
print(*sorted(code for code in codes if isinstance(code, int)))
