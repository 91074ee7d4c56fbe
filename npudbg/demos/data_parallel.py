"""Each rank makes the gradients of four layers, and all ranks sum them. With --fixed, summing overlaps computing."""

import sys

import numpy as np

from npudbg import hccl
from npudbg.runtime import Event, Stream, Tensor

LAYERS, WIDTH, BATCH, STEPS = 4, 512, 512, 2


def train(comm: hccl.Comm) -> float:
    with Stream() as compute, Stream() as exchange, Event() as ready:
        x = Tensor.from_numpy(np.full((BATCH, WIDTH), (comm.rank + 1) / 64, np.float32))
        weights = [Tensor.from_numpy(np.eye(WIDTH, dtype=np.float32)) for _ in range(LAYERS)]
        gradients, hidden = [Tensor.empty((WIDTH, WIDTH)) for _ in range(LAYERS)], Tensor.empty((BATCH, WIDTH))

        def share(gradient: Tensor) -> None:
            compute.record(ready)
            exchange.wait(ready)
            hccl.all_reduce(gradient, gradient, WIDTH * WIDTH, np.float32, "sum", comm, exchange)

        for _ in range(STEPS):
            for weight, gradient in zip(weights, gradients, strict=True):
                compute.launch("MatMul", x, weight, out=hidden)
                compute.launch("MatMul", x, hidden, out=gradient, transpose_x1=True)
                if "--fixed" in sys.argv:
                    share(gradient)
            for gradient in () if "--fixed" in sys.argv else gradients:
                share(gradient)
            exchange.record(ready)
            compute.wait(ready)
        compute.synchronize()
        return float(gradients[0].numpy()[0, 0])


print("each rank's summed gradient:", hccl.launch(train))
