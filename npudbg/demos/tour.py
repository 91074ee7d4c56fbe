"""Classifies support tickets with a small text model. One ticket has a word that the model has never seen."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import Tensor, check, clean_up, download, launch, upload

WORDS = 8000
WIDTH = 256
CLASSES = 16
LENGTH = 128
rng = np.random.default_rng(0)
vocabulary = {f"word{number}": number for number in range(WORDS)}
tickets = [[f"word{number}" for number in rng.integers(0, WORDS, LENGTH)] for _ in range(6)]
tickets[3][37] = "reimbursment"

# The bug: unknown words get the next free id, for which the table has no row.
UNKNOWN = 0 if "--fixed" in sys.argv else len(vocabulary)


def random_weights(rows: int, columns: int) -> np.ndarray:
    return (rng.integers(-8, 8, (rows, columns)) / 64).astype(np.float16)


check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
table = upload(random_weights(WORDS, WIDTH))
dense = upload(random_weights(WIDTH, 4 * WIDTH))
head = upload(random_weights(4 * WIDTH, CLASSES))

results = []
for ticket in tickets:
    tokens = [vocabulary.get(word, UNKNOWN) for word in ticket]
    ids = upload(np.array(tokens, np.int32))
    words = Tensor((LENGTH, WIDTH), np.float16)
    hidden = Tensor((LENGTH, 4 * WIDTH), np.float16)
    scores = Tensor((LENGTH, CLASSES), np.float16)
    launch("Gather", [table, ids], words, stream)
    launch("MatMul", [words, dense], hidden, stream)
    launch("Gelu", [hidden], hidden, stream)
    launch("MatMul", [hidden, head], scores, stream)
    results.append(launch("Softmax", [scores], scores, stream))

ret = acl.rt.synchronize_stream(stream)
if ret:
    print(f"synchronize_stream returned {ret}")
else:
    print("classes:", [int(download(scores).sum(0).argmax()) for scores in results])
clean_up(stream)
check(acl.rt.reset_device(0))
check(acl.finalize())
