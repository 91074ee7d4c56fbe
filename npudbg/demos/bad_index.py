"""Looks tokens up in an embedding table. One sentence has a word that the table lacks."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import Tensor, check, clean_up, download, launch, upload

WORDS, WIDTH, LENGTH = 211, 256, 8
# The bug: ids run from 0 to 210, so the id for an unknown word is one too high.
UNKNOWN = WORDS - 1 if "--fixed" in sys.argv else WORDS
SENTENCES = [[3, 17, 42, 8, 99, 150, 7, 1], [5, 23, 61, 2, 180, UNKNOWN, 9, 1], [4, 4, 77, 12, 30, 6, 200, 1]]

check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
rng = np.random.default_rng(1)
table = upload(rng.standard_normal((WORDS, WIDTH), np.float32))
weights = upload(rng.standard_normal((WIDTH, WIDTH), np.float32) / 16)
words, hidden, probs = (Tensor((LENGTH, WIDTH), np.float32) for _ in range(3))

for sentence in SENTENCES:
    ids = upload(np.array(sentence, np.int32))
    launch("Gather", [table, ids], words, stream)
    launch("MatMul", [words, weights], hidden, stream)
    launch("Relu", [hidden], hidden, stream)
    launch("Softmax", [hidden], probs, stream)

ret = acl.rt.synchronize_stream(stream)
print(f"synchronize_stream returned {ret}" if ret else f"classes: {download(probs).argmax(1).tolist()}")
clean_up(stream)
check(acl.rt.reset_device(0))
check(acl.finalize())
