"""Launches small kernels on 8 streams, with an event every 50 tasks. Each depends on the one before."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import check, upload

check(acl.init())
check(acl.rt.set_device(0))
streams = [check(acl.rt.create_stream()) for _ in range(8)]
events = [check(acl.rt.create_event()) for _ in streams]
sums, one = [upload(np.zeros(256, np.float32)) for _ in streams], upload(np.ones(256, np.float32))
for _ in range(int(sys.argv[1]) // 400):
    for stream, event, x in zip(streams, events, sums, strict=True):
        for _ in range(50):
            acl.op.execute_v2("Add", [x.desc, one.desc], [x.buffer, one.buffer], [x.desc], [x.buffer], 0, stream)
        check(acl.rt.record_event(event, stream))
    for number, stream in enumerate(streams):
        check(acl.rt.stream_wait_event(stream, events[number - 1]))
check(acl.rt.synchronize_device())
