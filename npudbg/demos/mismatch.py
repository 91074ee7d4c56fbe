"""Ranks sum their losses, and then gather their batch sizes. A rank with nothing to do skips the sum."""

import sys

import numpy as np

from npudbg import hccl
from npudbg.runtime import Stream, Tensor

BATCHES = (8, 8, 0, 5)


def step(comm: hccl.Comm) -> tuple[float, list[int]]:
    batch = BATCHES[comm.rank]
    loss, count = Tensor.from_numpy(np.array([batch / 4], np.float32)), Tensor.from_numpy(np.array([batch], np.int32))
    counts = Tensor.empty([comm.size], np.int32)
    with Stream() as stream:
        if batch or "--fixed" in sys.argv:  # The bug is to branch around a collective.
            hccl.all_reduce(loss, loss, 1, np.float32, "sum", comm, stream)
        hccl.all_gather(count, counts, 1, np.int32, comm, stream)
    return float(loss.numpy()[0]), counts.numpy().tolist()


print("loss and batch sizes:", hccl.launch(step)[0])
