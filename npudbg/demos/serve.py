"""Classifies batches of tokens: one thread submits, another collects, and three streams overlap."""

import queue
import sys
import threading

import acl
import numpy as np

from npudbg.demos.pyacl_kit import DEVICE_TO_HOST, EVENT_SYNC, HOST_TO_DEVICE, Tensor, check, clean_up, launch, upload

FIXED = "--fixed" in sys.argv
BATCHES, TOKENS, WORDS, WIDTH, CLASSES = 4, 4096, 256, 768, 192

rng = np.random.default_rng(0)
table = (rng.integers(-8, 8, (WORDS, WIDTH)) / 8).astype(np.float16)
weights = (rng.integers(-8, 8, (WIDTH, CLASSES)) / 64).astype(np.float16)
requests = rng.integers(0, WORDS, (BATCHES, TOKENS), np.int32)

check(acl.init())
check(acl.rt.set_device(0))
context = check(acl.rt.create_context(0))
copy_in, compute, copy_out = (check(acl.rt.create_stream()) for _ in range(3))
words, hidden = Tensor((TOKENS, WIDTH), np.float16), Tensor((TOKENS, WIDTH), np.float16)
logits = Tensor((TOKENS, CLASSES), np.float16)


class Batch:
    def __init__(self, tokens: bytes) -> None:
        self.ids, self.probs = Tensor((TOKENS,), np.int32), Tensor((TOKENS, CLASSES), np.float16)
        self.h_ids, self.h_probs = (check(acl.rt.malloc_host(x.size)) for x in (self.ids, self.probs))
        self.uploaded, self.computed, self.done = (
            check(acl.rt.create_event_ex_with_flag(EVENT_SYNC)) for _ in range(3)
        )
        check(acl.rt.memcpy(self.h_ids, self.ids.size, acl.util.bytes_to_ptr(tokens), self.ids.size, 0))


def submit(batch: Batch) -> None:
    ids, probs = batch.ids, batch.probs
    check(acl.rt.memcpy_async(ids.ptr, ids.size, batch.h_ids, ids.size, HOST_TO_DEVICE, copy_in))
    check(acl.rt.record_event(batch.uploaded, copy_in))

    check(acl.rt.stream_wait_event(compute, batch.uploaded))
    launch("Gather", [d_table, ids], words, compute)
    launch("Gelu", [words], hidden, compute)
    launch("MatMul", [hidden, d_weights], logits, compute)
    launch("Softmax", [logits], probs, compute)
    check(acl.rt.record_event(batch.computed, compute))

    check(acl.rt.stream_wait_event(copy_out, batch.computed))
    check(acl.rt.memcpy_async(batch.h_probs, probs.size, probs.ptr, probs.size, DEVICE_TO_HOST, copy_out))
    check(acl.rt.record_event(batch.done, copy_out))


def collect(submitted: queue.Queue[Batch]) -> None:
    check(acl.rt.set_context(context))
    for number in range(BATCHES):
        batch = submitted.get()
        if FIXED:  # The bug is to leave this out.
            check(acl.rt.synchronize_event(batch.done))
        probs = np.frombuffer(acl.util.ptr_to_bytes(batch.h_probs, batch.probs.size), np.float16)
        print(f"batch {number}: class {probs[:CLASSES].argmax()} with p = {probs[:CLASSES].max():.3f}")


batches = [Batch(tokens.tobytes()) for tokens in requests]
d_table, d_weights = upload(table), upload(weights)
submitted: queue.Queue[Batch] = queue.Queue()
collector = threading.Thread(target=collect, args=(submitted,), name="collector")
collector.start()
for batch in batches:
    submit(batch)
    submitted.put(batch)
collector.join()

check(acl.rt.synchronize_device())
for batch in batches:
    check(acl.rt.free_host(batch.h_ids))
    check(acl.rt.free_host(batch.h_probs))
    for event in (batch.uploaded, batch.computed, batch.done):
        check(acl.rt.destroy_event(event))
clean_up(copy_in, compute, copy_out)
check(acl.rt.destroy_context(context))
check(acl.rt.reset_device(0))
check(acl.finalize())
