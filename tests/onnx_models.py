"""Small generated models, and onnxruntime as the truth about them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from support import ROOT, npudbg

RUN_MODEL = ROOT / "tests/programs/run_model.py"


class Net:
    """Each call such as `net.Relu(x)` adds a node and gives its output. An array becomes a weight."""

    def __init__(self, opset=17, **inputs):
        self.opset = opset
        self.nodes = []
        self.weights = []
        self.rng = np.random.default_rng(0)
        self.inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in inputs.items()
        ]

    def random(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(shape[-1] * 4)).astype(np.float32)

    def _named(self, value):
        if isinstance(value, str):
            return value
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op):
        def add(*inputs, name=None, outputs=1, **attrs):
            name = name or f"{op.lower()}{len(self.nodes)}"
            made = [f"{name}:{slot}" for slot in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self._named, inputs)), made, name, **attrs))
            return made[0] if outputs == 1 else made

        return add

    def save(self, path, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path


def cnn(path, shape=(1, 3, 16, 16)):
    net = Net(x=("float32", shape))
    x = net.Conv("x", net.random(8, 3, 3, 3), net.random(8), pads=[1, 1, 1, 1], name="stem")
    x = net.BatchNormalization(x, net.random(8), net.random(8), net.random(8), net.random(8) + 1)
    x = net.MaxPool(net.Relu(x), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    left, right = (net.Conv(x, net.random(8, 4, size, size), group=2, auto_pad="SAME_UPPER") for size in (3, 1))
    x = net.Flatten(net.GlobalAveragePool(net.Add(net.Elu(left, name="tail"), right)))
    return net.save(path, net.Gemm(x, net.random(10, 8), net.random(10), transB=1, name="head"))


def transformer(path, shape=("batch", "length")):
    net = Net(ids=("int64", shape))
    x = net.Gather(net.random(50, 16), "ids", name="embed")
    sizes = net.Concat(net.Shape("ids"), [4, 4], axis=0)
    parts = net.Split(net.MatMul(x, net.random(16, 48)), axis=-1, outputs=3)
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (net.Transpose(net.Reshape(part, sizes), perm=perm) for part, perm in zip(parts, orders, strict=True))
    mixed = net.Transpose(net.MatMul(net.Softmax(net.MatMul(q, k)), v), perm=[0, 2, 1, 3])
    x = net.LayerNormalization(net.Add(x, net.Reshape(mixed, net.Shape(x))), net.random(16), net.random(16))
    return net.save(path, net.Mul(x, net.Erf(x)))


def detector(path):
    """Write a model whose number of results depends on the values."""
    net = Net(boxes=("float32", (1, 12, 4)), logits=("float32", (1, 1, 12)))
    kept = net.NonMaxSuppression("boxes", net.Sigmoid("logits"), [12], np.float32([0.3]), np.float32([0.5]))
    return net.save(path, net.Relu(net.Gather("boxes", net.Gather(kept, np.int64(2), axis=1), axis=1)))


def truth(path, **feeds):
    return onnxruntime.InferenceSession(str(path)).run(None, feeds)


def recorded(folder, model, feeds, *options, repeats=1):
    """Run a model through the plain pyACL program. Return its outputs, its trace and the time of each inference."""
    np.savez(folder / "in.npz", **feeds)
    arguments = RUN_MODEL, model, folder / "in.npz", folder / "out.npz", repeats
    done = npudbg("run", "--force", "-o", folder / "model.db", *options, *arguments)
    return list(np.load(folder / "out.npz").values()), folder / "model.db", list(map(float, done.stdout.split()))
