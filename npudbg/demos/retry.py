"""Runs two batches at once. Start it with `--inject ecc@op=MatMul,nth=3` to test its error handling."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import Tensor, check, download, launch, upload

SIZE, LAYERS = 512, 3


def run_batches() -> list[float]:
    streams = [check(acl.rt.create_stream()) for _ in range(2)]
    weights = upload(np.eye(SIZE, dtype=np.float32) * 2)
    batches = [upload(np.full((SIZE, SIZE), value, np.float32)) for value in (1, 2)]
    scratch = [Tensor((SIZE, SIZE), np.float32) for _ in batches]
    for _ in range(LAYERS):
        for stream, batch, hidden in zip(streams, batches, scratch, strict=True):
            launch("MatMul", [batch, weights], hidden, stream)
            launch("Relu", [hidden], batch, stream)
    check(acl.rt.synchronize_device())
    return [float(download(batch).mean()) for batch in batches]


check(acl.init())
check(acl.rt.set_device(0))
for attempt in (1, 2):
    try:
        print(f"attempt {attempt}: means {run_batches()}")
        break
    except RuntimeError as error:
        print(f"attempt {attempt}: {error}")
        if "--fixed" in sys.argv:  # The bug is to try again on a device that has stopped.
            check(acl.rt.reset_device(0))
            check(acl.rt.set_device(0))
check(acl.rt.reset_device(0))
check(acl.finalize())
