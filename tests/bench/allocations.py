"""Makes a million memory events, with 20,000 blocks live."""

import random

import acl

acl.init()
acl.rt.set_device(0)
rng, live = random.Random(0), [0] * 20_000
for _ in range(510_000):
    slot = rng.randrange(len(live))
    if live[slot]:
        acl.rt.free(live[slot])
    live[slot] = acl.rt.malloc(int(2 ** rng.uniform(6, 22)), 0)[0]
