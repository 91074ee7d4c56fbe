"""Data-parallel training on every device: ranks.py STEPS."""

import sys

import numpy as np

from npudbg import hccl
from npudbg.runtime import Stream, Tensor


def train(comm):
    x, gradient = Tensor.empty((4096, 4096), np.float16), Tensor.empty((4096, 4096), np.float16)
    with Stream() as stream:
        stream.memset(x)
        for _ in range(int(sys.argv[1])):
            stream.launch("MatMul", x, x, out=gradient)
            hccl.all_reduce(gradient, gradient, 4096 * 4096, np.float16, "sum", comm, stream)
            stream.synchronize()


hccl.launch(train)
