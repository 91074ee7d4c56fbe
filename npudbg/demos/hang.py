"""Two rounds share one event. Both records land before the consumer's reset, which clears them."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import EVENT_SYNC, Tensor, check, clean_up, launch, upload

ROUNDS, SIZE = 2, 1024

check(acl.init())
check(acl.rt.set_device(0))
producer, consumer = (check(acl.rt.create_stream()) for _ in range(2))
# The bug is to share one event between the rounds.
events = [check(acl.rt.create_event_with_flag(EVENT_SYNC)) for _ in range(ROUNDS if "--fixed" in sys.argv else 1)]
weights, hidden = upload(np.eye(SIZE, dtype=np.float32)), Tensor((SIZE, SIZE), np.float32)

launch("MatMul", [weights, weights], hidden, consumer)
for step in range(ROUNDS):
    event = events[step % len(events)]
    check(acl.rt.record_event(event, producer))
    check(acl.rt.stream_wait_event(consumer, event))
    check(acl.rt.reset_event(event, consumer))

check(acl.rt.synchronize_stream(consumer))
print(f"all {ROUNDS} rounds ran")
for event in events:
    check(acl.rt.destroy_event(event))
clean_up(producer, consumer)
check(acl.rt.reset_device(0))
check(acl.finalize())
