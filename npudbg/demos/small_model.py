"""A text classifier for the demos, written as a graph directly so that they need no ONNX."""

from pathlib import Path

import numpy as np

from npudbg.models import graph
from npudbg.models.graph import Gear, Graph, Node, Port

WORDS, LENGTH, WIDTH, CLASSES = 500, 16, 256, 4


def write_model(path: Path) -> Path:
    rng = np.random.default_rng(1)
    shapes = {"table": (WORDS, WIDTH), "w1": (WIDTH, WIDTH), "w2": (WIDTH, WIDTH), "w3": (WIDTH, CLASSES)}
    weights = {name: (rng.standard_normal(shape) / 8).astype(np.float32) for name, shape in shapes.items()}
    nodes = [
        Node("Gather", "embed", ("table", "ids"), ("words",), {}),
        Node("MatMul", "block/value", ("words", "w1"), ("value",), {}),
        Node("MatMul", "block/gate", ("words", "w2"), ("gate",), {}),
        Node("Sigmoid", "block/squash", ("gate",), ("share",), {}),
        Node("Mul", "block/mix", ("value", "share"), ("mixed",), {}),
        Node("ReduceMean", "pool", ("mixed",), ("mean",), {"axes": [1], "keepdims": 0}),
        Node("MatMul", "head", ("mean", "w3"), ("scores",), {}),
    ]
    inputs = [Port("ids", "ids", "int64", (-1, LENGTH))]
    outputs = [Port("scores", "scores", "float32", (-1, CLASSES))]
    gears = [Gear((batch,), ((batch, LENGTH),), ((batch, CLASSES),)) for batch in (1, 2, 4)]
    model = Graph({"": 13}, inputs, outputs, nodes, {}, "batch", gears, 1 << 18)
    path.write_bytes(b"".join(graph.encode(model, graph.pack(model, weights))))
    return path
