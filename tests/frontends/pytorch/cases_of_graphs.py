"""Mistakes with graphs, and their twins. twins.py runs them."""

from contextlib import suppress
from functools import partial

import torch
import torch_npu  # noqa: F401


def new_input(copies):
    x = torch.ones(4, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = (x * 2).clone().exp()  # The product and its copy are freed at once, but stay the graph's.
    if copies:
        x.copy_(torch.zeros(4))
    else:
        x = torch.zeros(4, device="npu")
    graph.replay()
    return y.tolist()


def read_the_loss(inside):
    x = torch.ones(4, device="npu")
    graph = torch.npu.NPUGraph()
    with suppress(RuntimeError):
        with torch.npu.graph(graph):
            loss = x.sum()
            if inside:
                loss.item()
        graph.replay()
        loss.item()


CASES = {
    "a rebound input: error use-after-free": partial(new_input, copies=False),
    "a copied input: ": partial(new_input, copies=True),
    "a read inside: error sync-in-capture": partial(read_the_loss, inside=True),
    "a read afterwards: ": partial(read_the_loss, inside=False),
}
