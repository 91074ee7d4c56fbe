"""One stream computes token ids and another looks them up. It prints the right answer, by luck."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import EVENT_SYNC, Tensor, check, clean_up, download, launch, upload

WORDS, WIDTH, LENGTH = 512, 512, 64

check(acl.init())
check(acl.rt.set_device(0))
prepare, compute = (check(acl.rt.create_stream()) for _ in range(2))
ready = check(acl.rt.create_event_ex_with_flag(EVENT_SYNC))
weights, offsets = upload(np.eye(WORDS, WIDTH, dtype=np.float32)), upload(np.arange(LENGTH, dtype=np.int32))
ids = upload(np.full(LENGTH, WORDS, np.int32))  # Padding, which is no valid id.
table, words = Tensor((WORDS, WIDTH), np.float32), Tensor((LENGTH, WIDTH), np.float32)

launch("MatMul", [weights, weights], table, compute)
launch("Add", [offsets, offsets], ids, prepare)
if "--fixed" in sys.argv:  # The bug is to leave this out.
    check(acl.rt.record_event(ready, prepare))
    check(acl.rt.stream_wait_event(compute, ready))
launch("Gather", [table, ids], words, compute)

ret = acl.rt.synchronize_stream(compute)
print(f"synchronize_stream returned {ret}" if ret else f"ids: {download(words).argmax(1)[:6].tolist()}")
check(acl.rt.destroy_event(ready))
clean_up(prepare, compute)
check(acl.rt.reset_device(0))
check(acl.finalize())
