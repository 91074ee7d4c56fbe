"""Runs each aclnn operator on dense tensors and on views, against PyTorch. It prints what went wrong, as JSON."""

import json
import math
import sys
from ctypes import c_float

import torch
import torch.nn.functional as F
from aclnn_client import Client, Int4, Out, Refused, S

torch.manual_seed(0)
R = torch.randn
X, ROW, COLUMN = R(2, 3, 4), R(4), R(3, 1)
UNIT = torch.rand(2, 3, 4) * 0.8 + 0.1
INTS, SMALL = torch.randint(-9, 9, (2, 3, 4), dtype=torch.int32), torch.tensor([0, 1, 2, 3], dtype=torch.int8)
IMAGE = R(2, 4, 7, 6)
F32, I64 = torch.float32, torch.int64
CASES = []


def case(name, *arguments):
    CASES.append((name, arguments))


def also_in_place(name, x, *arguments, truth, after=()):
    case(name, x, *arguments, Out(truth), *after)
    case(f"Inplace{name}", Out(truth.to(x.dtype), x), *arguments, *after)


def elementwise():
    names = "Acos Asin Atan Cos Cosh Erf Exp Expm1 Log Log10 Log1p Log2 Reciprocal Rsqrt Sigmoid Sin Sinh Sqrt Tan Tanh"
    for name in names.split():
        also_in_place(name, UNIT, truth=getattr(torch, name.lower())(UNIT))
    for name in ("Ceil", "Floor", "Round", "Trunc", "Neg", "Relu"):
        also_in_place(name, INTS / 2, truth=getattr(torch, name.lower())(INTS / 2))
        also_in_place(name, INTS, truth=getattr(torch, name.lower())(INTS))
    for name in ("Hardsigmoid", "Hardswish"):
        also_in_place(name, X * 3, truth=getattr(F, name.lower())(X * 3))
    for name, function in {"Abs": torch.abs, "Sign": torch.sign, "Gelu": F.gelu, "Silu": F.silu}.items():
        case(name, X.half(), Out(function(X.half())))
    case("Exp", SMALL, Out(SMALL.exp()))
    case("Sin", X.bfloat16(), Out(X.bfloat16().sin().float()))
    case("GeluV2", X, 1, Out(F.gelu(X, approximate="tanh")))
    also_in_place("Elu", X, S(0.5), S(2.0), S(3.0), truth=torch.ops.aten.elu(X, 0.5, 2, 3))
    also_in_place("LeakyRelu", X, S(0.25), truth=F.leaky_relu(X, 0.25))
    also_in_place("Threshold", X, S(0.5), S(-2.0), truth=F.threshold(X, 0.5, -2))
    case("Softplus", X, S(2.0), S(1.0), Out(F.softplus(X, 2, 1)))
    case("Clamp", X, S(-math.inf), S(0.5), Out(X.clamp(max=0.5)))
    case("Clamp", INTS, S(-2), None, Out(INTS.clamp(min=-2)))
    case("ClampMin", X, S(0.5), Out(X.clamp(min=0.5)))
    also_in_place("ClampMax", X, S(0.5), truth=X.clamp(max=0.5))
    case("Cast", X * 9, torch.int16, Out((X * 9).short()))
    case("Cast", INTS, torch.bool, Out(INTS.bool()))


def arithmetic():
    for name, function in {"Add": torch.add, "Sub": torch.sub}.items():
        also_in_place(name, X, COLUMN, S(1.5), truth=function(X, COLUMN, alpha=1.5))
        also_in_place(name, INTS + 2**24, SMALL, S(1.0), truth=function(INTS + 2**24, SMALL))
        also_in_place(f"{name}s", X.half(), S(0.1), S(2), truth=function(X.half(), 0.1, alpha=2))
    for name, function in {"Mul": torch.mul, "Div": torch.div}.items():
        also_in_place(name, X, ROW.half(), truth=function(X, ROW.half()))
        also_in_place(f"{name}s", X, S(3), truth=function(X, 3))
        case(name, SMALL, INTS | 1, Out(function(SMALL, INTS | 1)))
    case("Add", X.half(), COLUMN.bfloat16(), S(1), Out(X.half() + COLUMN.bfloat16()))
    case("Add", INTS > 0, INTS < -3, S(True), Out((INTS > 0) + (INTS < -3)))
    case("Add", torch.tensor(2.0), torch.tensor(3.0), S(1), Out(torch.tensor(5.0)))
    case("Add", R(0, 4), ROW, S(1), Out(R(0, 4)))
    case("Mul", SMALL * 40, (SMALL * 40).byte(), Out(SMALL * 40 * (SMALL * 40).byte()))
    case("Muls", INTS + 2**24, S(1), Out(INTS + 2**24))
    case("Muls", INTS + 2**24, S(1.0), Out(((INTS + 2**24) * 1.0).int()))
    case("Muls", INTS > 0, S(3), Out((INTS > 0) * 3))
    for name in ("Addcmul", "Addcdiv"):
        also_in_place(name, X, COLUMN, ROW, S(0.5), truth=getattr(torch, name.lower())(X, COLUMN, ROW, value=0.5))
    also_in_place("PowTensorTensor", UNIT, ROW, truth=UNIT**ROW)
    case("PowTensorTensor", INTS, SMALL - 1, Out(INTS ** (SMALL - 1)))
    also_in_place("PowTensorScalar", X, S(3), truth=X**3)
    case("PowScalarTensor", S(2.5), X, Out(2.5**X))
    case("PowScalarTensor", S(2.5), ROW[:1], Out(2.5 ** ROW[:1]))
    case("Maximum", X, COLUMN, Out(X.maximum(COLUMN)))
    case("Minimum", INTS, ROW, Out(INTS.minimum(ROW)))
    case("Sum", [X, ROW, COLUMN], Out(X + ROW + COLUMN))


def tests_and_fills():
    for name in ("Eq", "Ne", "Gt", "Ge", "Lt", "Le"):
        also_in_place(f"{name}Tensor", INTS, SMALL, truth=getattr(torch, name.lower())(INTS, SMALL))
        also_in_place(f"{name}Scalar", INTS / 2, S(1), truth=getattr(torch, name.lower())(INTS / 2, 1))
    case("EqScalar", torch.tensor([0.1]).half(), S(0.1), Out(torch.tensor([True])))
    also_in_place("LogicalAnd", INTS, SMALL, truth=INTS.logical_and(SMALL))
    also_in_place("LogicalOr", X.relu(), SMALL, truth=X.relu().logical_or(SMALL))
    also_in_place("LogicalNot", INTS > 0, truth=INTS <= 0)
    case("SWhere", COLUMN > 0, X, SMALL, Out(torch.where(COLUMN > 0, X, SMALL)))
    case("InplaceMaskedFillScalar", Out(X.masked_fill(ROW > 0, -math.inf), X), ROW > 0, S(-math.inf))
    case("InplaceCopy", Out(COLUMN.expand(2, 3, 4).half()), COLUMN)
    case("InplaceFillScalar", Out(torch.full((3, 2), 2)), S(2.5))
    case("InplaceFillTensor", Out(torch.full((3, 2), 2.5)), torch.tensor([2.5]))
    case("InplaceOne", Out(torch.ones(3, 2).bfloat16()))
    case("InplaceZero", Out(torch.zeros(3, 2).bool()))
    case("Arange", S(1), S(10), S(3), Out(torch.arange(1, 10, 3)))
    case("Arange", S(1.0), S(-1.0), S(-0.25), Out(torch.arange(1, -1, -0.25)))


def reductions():
    case("Max", X, Out(X.max()))
    case("Min", INTS, Out(INTS.min().view(1)))
    case("Amax", X, [0, -1], True, Out(X.amax((0, -1), True)))
    case("Mean", X.half(), [1], False, F32, Out(X.half().mean(1, dtype=F32)))
    case("ReduceSum", INTS > 0, [], False, I64, Out((INTS > 0).sum()))
    case("ReduceSum", X, [2, 0], True, F32, Out(X.sum((2, 0), True)))
    case("ReduceSum", R(0, 3), [0], False, F32, Out(torch.zeros(3)))
    for order in (0.0, 1.0, 2.0, 3.5, math.inf, -math.inf):
        case("Norm", X, S(order), [1], False, Out(X.norm(order, 1)))
    case("ArgMax", X, 1, False, Out(X.argmax(1).int()))
    case("Cumsum", SMALL * 40, 0, I64, Out((SMALL * 40).cumsum(0)))
    case("Dot", ROW, ROW * 2, Out(ROW @ ROW * 2))
    for is_descending in (False, True):
        values, order = INTS.sort(stable=True, dim=1, descending=is_descending)
        case("Argsort", INTS, 1, is_descending, Out(order))
        case("Sort", INTS, True, 1, is_descending, Out(values), Out(order))
        case("Topk", X, 2, -1, is_descending, True, *map(Out, X.topk(2, -1, is_descending)))
    case("Softmax", X, 1, Out(X.softmax(1)))
    case("LogSoftmax", X.half(), -1, Out(X.half().log_softmax(-1)))
    labels = UNIT[0].softmax(1)
    loss = F.cross_entropy(X[0], labels, reduction="none")
    case("SoftmaxCrossEntropyWithLogits", X[0], labels, Out(loss), Out(X[0].softmax(1) - labels))


def layers():
    weight, bias, mean, variance = R(3, 4), R(3, 4), R(4), torch.rand(4) + 0.5
    case("LayerNorm", X, [3, 4], weight, bias, 0.1, *map(Out, torch.native_layer_norm(X, [3, 4], weight, bias, 0.1)))
    y, _, rstd = torch.native_layer_norm(X, [4], None, None, 0.1)
    case("LayerNorm", X, [4], None, None, 0.1, Out(y), None, Out(rstd))
    sizes = 2, 4, 42, 2, 0.1
    case("GroupNorm", IMAGE, ROW, mean, *sizes, *map(Out, torch.native_group_norm(IMAGE, ROW, mean, *sizes)))
    running = mean.clone(), variance.clone()
    results = torch.native_batch_norm(IMAGE, ROW, bias[0], *running, True, 0.2, 0.1)
    case("BatchNorm", IMAGE, ROW, bias[0], *map(Out, running, (mean, variance)), True, 0.2, 0.1, *map(Out, results))
    y = F.batch_norm(IMAGE, mean, variance, eps=0.1)
    case("BatchNorm", IMAGE, None, None, Out(mean, mean), variance, False, 0.2, 0.1, Out(y), None, None)
    rstd = (X.square().mean((1, 2), True) + 0.1).rsqrt()
    case("RmsNorm", X, weight, 0.1, Out(F.rms_norm(X, [3, 4], weight, 0.1)), Out(rstd.flatten()))
    case("AddRmsNorm", X - UNIT, UNIT, weight, 0.1, Out(X * rstd * weight), Out(rstd), Out(X))
    case("SwiGlu", X, 0, Out(F.silu(X[:1]) * X[1:]))
    case("GeGluV3", X, -1, 0, False, Out(X[..., :2] * F.gelu(X[..., 2:])), Out(F.gelu(X[..., 2:])))
    signs = torch.tensor([[-1, -1, 1, 1], [-1, 1, -1, 1]])
    for mode, partners in enumerate(([2, 3, 0, 1], [1, 0, 3, 2])):
        case("RotaryPositionEmbedding", X, weight, bias, mode, Out(X * weight + X[..., partners] * signs[mode] * bias))


def products():
    matrix, batch = R(4, 5), R(2, 4, 5)
    case("Matmul", R(3, 1, 2, 4).copy_(X[0, :2]), batch, Out((X[0, :2] @ batch).expand(3, 2, 2, 5)), 1)
    case("Matmul", ROW, batch, Out(ROW @ batch), 0)
    case("Matmul", X, ROW.half(), Out(X @ ROW.half().float()), 0)
    case("Mm", X[0], matrix, Out(X[0].half().float() @ matrix.half().float()), 2)
    case("Mm", torch.tensor([[1 + 2.0**-11, 1 + 2.0**-13]]), torch.eye(2), Out(torch.tensor([[1 + 2.0**-11, 1]])), 3)
    case("BatchMatMul", X.bfloat16(), batch.bfloat16(), Out(X.bfloat16() @ batch.bfloat16()), 0)
    case("Mv", X[0], ROW, Out(X[0] @ ROW), 0)
    addend = R(2, 3, 5)
    also_in_place("Addmm", addend[0], X[0], matrix, S(2), S(0.5), truth=2 * addend[0] + X[0] @ matrix / 2, after=[0])
    also_in_place("Baddbmm", addend, X, batch, S(0), S(1), truth=X @ batch, after=[0])
    case("Gemm", X[0].T, matrix, COLUMN, c_float(2), c_float(3), 1, 0, Out(2 * X[0] @ matrix + 3 * COLUMN), 0)
    case("TransMatmulWeight", Out(matrix.half(), matrix.half()))
    x, weight, scale = X[0].half(), torch.randint(-8, 8, (4, 5), dtype=torch.int8), torch.rand(2, 5).half()
    truth = x.float() @ (weight * scale.float().repeat_interleave(2, 0))
    case("WeightQuantBatchMatmulV2", x, Int4(weight), scale, None, None, None, None, 2, Out(truth.half()))
    truth = x.float() @ ((weight + scale[1].float()) * scale[0]) + scale[1]
    case("WeightQuantBatchMatmulV2", x, weight, scale[0], scale[1], None, None, scale[1], 0, Out(truth.half()))
    square = R(3, 3) + 3 * torch.eye(3)
    for upper, transpose, unit in ((True, False, False), (False, False, True), (True, True, False)):
        triangle = square.triu() if upper else square.tril()
        solved = torch.linalg.solve_triangular(
            triangle.T if transpose else triangle, X, upper=upper != transpose, unitriangular=unit
        )
        case("TriangularSolve", X, square, upper, transpose, unit, Out(solved), Out(square.expand(2, 3, 3)))


def images():
    for x in (IMAGE[:, :, 0], IMAGE, R(1, 4, 6, 5, 5)):
        rank = x.dim() - 2
        stride, padding, dilation = [2, 1, 2][:rank], [1, 0, 1][:rank], [2, 1, 1][:rank]
        for is_transposed in (False, True):
            weight, bias = R(4, 2, *[2, 3, 2][:rank]), R(4)
            options = stride, padding, dilation, is_transposed, [int(is_transposed), 0, 0][:rank], 2
            case("Convolution", x, weight, bias, *options, Out(torch.convolution(x, weight, bias, *options)), 0)
    for ceil, counts, divisor in ((False, True, 0), (True, False, 0), (True, True, 5)):
        truth = F.avg_pool2d(IMAGE[0], [3, 3], [2, 2], [1, 1], ceil, counts, divisor or None)
        case("AvgPool2d", IMAGE[0], [3], [2, 2], [1, 1], ceil, counts, divisor, 0, Out(truth))
    padded = F.pad(IMAGE, (0, 1, 1, 0), value=-math.inf)
    case("MaxPool", IMAGE, [3, 2], [2, 1], 0, [1, 0, 0, 1], [1, 1], 0, Out(F.max_pool2d(padded, [3, 2], [2, 1])))
    case("AdaptiveAvgPool2d", IMAGE, [3, 4], Out(F.adaptive_avg_pool2d(IMAGE, [3, 4])))
    case("UpsampleNearest2d", IMAGE, [10, 4], Out(F.interpolate(IMAGE, [10, 4])))
    case("Im2col", IMAGE, [2, 3], [2, 1], [1, 0], [1, 2], Out(F.unfold(IMAGE, [2, 3], [2, 1], [1, 0], [1, 2])))


def movement():
    case("Cat", [X, R(0), INTS[:, :1]], -2, Out(torch.cat([X, INTS[:, :1]], 1)))
    case("Stack", [X, UNIT], -1, Out(torch.stack([X, UNIT], -1)))
    case("SplitTensor", X, 3, 2, Out(list(X.split(3, 2))))
    case("Slice", X, -1, -3, 99, 2, Out(X[..., -3::2]))
    case("Expand", COLUMN, [2, -1, 4], Out(COLUMN.expand(2, -1, 4)))
    case("Permute", X, [2, 0, -2], Out(X.permute(2, 0, 1)))
    case("Repeat", COLUMN, [2, 2, 3], Out(COLUMN.repeat(2, 2, 3)))
    case("RepeatInterleaveIntWithDim", X, 2, 1, 6, Out(X.repeat_interleave(2, 1)))
    case("Flip", X, [0, -1], Out(X.flip(0, -1)))
    case("Roll", X, [1, -1], [2, 1], Out(X.roll([1, -1], [2, 1])))
    case("Roll", X, [5], [], Out(X.roll(5)))
    case("ConstantPadNd", X, [1, -2, 0, 2], S(1.5), Out(F.pad(X, [1, -2, 0, 2], value=1.5)))
    case("ReflectionPad1d", X, [3, 1], Out(F.pad(X, [3, 1], "reflect")))
    also_in_place("Tril", X, 1, truth=X.tril(1))
    also_in_place("Triu", X, -1, truth=X.triu(-1))
    index = torch.tensor([[2, 0], [1, 2]])
    case("Embedding", X[0], index, Out(X[0][index]))
    case("GatherV2", X, 1, index.int() - 1, Out(X[:, index - 1]))
    case("IndexSelect", X, -1, index[0], Out(X.index_select(-1, index[0])))
    case("Gather", X[0], 1, index, Out(X[0].gather(1, index)))
    case("InplaceIndexCopy", Out(X.index_copy(1, index[0], UNIT[:, :2]), X), 1, index[0], UNIT[:, :2])
    case("InplaceIndexFillTensor", Out(X.index_fill(2, index[0], 5), X), 2, [2, -4], S(5))


def attention():
    q, k, v, bias = R(2, 4, 3, 8).half(), R(2, 2, 5, 8).half(), R(2, 2, 5, 8).half(), R(1, 4, 3, 5).half()

    def attend(layout, order, visible, mask, lengths, mode):
        scores = q.float() @ k.float().repeat_interleave(2, 1).mT * 0.3 + bias
        scores = scores.masked_fill(~visible, -math.inf)
        out = order((scores.softmax(-1) @ v.float().repeat_interleave(2, 1)).half())
        operands = order(q), [order(k)], [order(v)], bias, mask, None, lengths, *[None] * 17
        settings = 4, 0.3, 65535, 65535, layout, 2, mode, 0, 0, 0, True, 0, 0
        case("FusedInferAttentionScoreV2", *operands, *settings, Out(out), Out(scores.logsumexp(-1, True)))

    visible = torch.ones(3, 5).tril(1).bool()
    attend("BSND", lambda x: x.transpose(1, 2), visible, ~visible, None, 0)
    attend("BNSD", lambda x: x, (torch.arange(5) < torch.tensor([[5], [2]])).view(2, 1, 1, 5), None, [5, 2], 0)
    triangle = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    attend("BSH", lambda x: x.transpose(1, 2).flatten(2), torch.ones(3, 5).tril(2).bool(), triangle, None, 3)


REFUSALS = [
    (161001, "other is a null pointer", "Add", X, None, S(1), X),
    (161002, "do not broadcast", "Add", X, R(5), S(1), X),
    (161002, "out has the shape [4], but the result has [2, 3, 4]", "Mul", X, ROW, ROW),
    (161002, "selfRef has the shape [4]", "InplaceCopy", ROW, X),
    (161002, "float32, which cannot be cast to out's bool", "Mul", X, X, X > 0),
    (161002, "float32, which cannot be cast to self's int32", "InplaceMuls", INTS, S(0.5)),
    (161002, "uint32 and int32 have no common type", "Mul", INTS.abs().to(torch.uint32), INTS, INTS),
    (161002, "self is int32", "Softmax", INTS, 0, X),
    (161002, "axis 3 is outside", "Softmax", X, 3, X),
    (161002, "name one twice", "ReduceSum", X, [1, -2], False, F32, X),
    (161002, "inner sizes are 4 and 3", "Mm", X[0], X[0], X[0], 0),
    (161002, "has 9 dimensions", "Abs", R([1] * 9), R([1] * 9)),
    (161002, "k is 5", "Topk", X, 5, 2, True, True, X, INTS),
    (161002, "index[0] is 4", "InplaceIndexFillTensor", X, 2, [4], S(0)),
]


def failures(client):
    for name, arguments in CASES:
        for as_views in (False, True):
            try:
                client.run(name, arguments, as_views)
            except (AssertionError, Refused) as error:
                yield f"{name}{' on views' if as_views else ''}: {error}"
    for code, text, name, *arguments in REFUSALS:
        try:
            client.run(name, arguments, as_views=False)
            yield f"{name} was not refused: {text}"
        except Refused as error:
            if error.args[0] != code or text not in error.args[1]:
                yield f"{name} was refused with {error}, not {code}: {text}"


for family in (elementwise, arithmetic, tests_and_fills, reductions, layers, products, images, movement, attention):
    family()
client = Client(sys.argv[1])
print(json.dumps({"failures": list(failures(client)), "tested": sorted({f"aclnn{name}" for name, _ in CASES})}))
client.close()
