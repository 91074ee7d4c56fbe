"""The models that `into` opens compute what the run's own kernels did, and nearly all of a training step has one."""

from pathlib import Path

import numpy as np
import pytest
from support import npudbg

from npudbg.analysis import values
from npudbg.analysis.kernel import OpenKernel
from npudbg.errors import NpudbgError
from npudbg.kernels.tile import hazards
from npudbg.runtime import Context, Stream, Tensor, simulate
from npudbg.trace.reader import Trace

STEPS = Path(__file__).parents[1] / "programs" / "training_steps.py"
NOT_COMPUTED = {"aten::max_pool2d_with_indices": {1}, "aten::native_batch_norm": {0, 1}}
"""The outputs that models leave out: the places of maxima, and running statistics."""


def compare(trace, task, tolerance=1e-4):
    """Run all blocks of a task's model, and compare its outputs with the task's."""
    opened = OpenKernel(trace, task)
    outputs = None
    while True:
        run = opened.new_run(trace, outputs)
        outputs = run.finish()
        assert hazards.find(opened.kernel, run).hazards == [], opened.title
        if opened.listed_blocks.stop == opened.blocks:
            break
        opened = OpenKernel(trace, task, opened.listed_blocks.stop)
    for row in trace.launch(task.launch_id).operands:
        if row.is_output and row.slot not in NOT_COMPUTED.get(opened.title, ()):
            recorded = values.operand_values(trace, task, row)
            assert recorded.known is None, recorded.note
            wanted = recorded.array
            if wanted.dtype == np.uint8:  # A workspace, which holds nothing for the program.
                continue
            margin = tolerance * float(np.abs(wanted).max()) + 1e-6
            np.testing.assert_allclose(
                outputs[row.slot], wanted, 10 * tolerance, margin, err_msg=f"{opened.title} {row.name}"
            )


@pytest.mark.parametrize("network", ["transformer", "resnet"])
@pytest.mark.slow
def test_a_training_step_opens_and_gives_its_own_values(network):
    npudbg("run", "-o", "t.db", STEPS, network, "--small")
    trace = Trace(Path("t.db"))
    opens = {}
    spent_ns = {True: 0, False: 0}
    for (task_id,) in trace.rows("SELECT id FROM tasks WHERE kind = 'kernel'"):
        task = trace.task(task_id)
        plan = trace.plan_of(task)
        key = plan.id if "conv" in plan.title else plan.title
        if key not in opens:
            try:
                compare(trace, task)
                opens[key] = True
            except NpudbgError:
                opens[key] = False
        spent_ns[opens[key]] += task.duration_ns
    assert spent_ns[True] > 9 * spent_ns[False], opens


@pytest.mark.parametrize(
    ("op_type", "shapes", "attrs"),
    [
        ("Conv2D", [(2, 4, 9, 20), (6, 2, 3, 2), (6,)], {"strides": (1, 1, 2, 1), "pads": (1, 0, 2, 1), "groups": 2}),
        ("LogSoftmax", [(3, 20_000)], {}),
        ("ReduceMean", [(3, 5, 7)], {"axes": (0, 2)}),
        ("RmsNorm", [(3, 70), (70,)], {}),
        ("InstanceNorm", [(2, 3, 4, 5), (3,), (3,)], {}),
        ("HardSigmoid", [(40,)], {"alpha": 0.4}),
        ("PRelu", [(2, 40), (40,)], {}),
        ("Mul", [(3, 1, 7), (5, 1)], {}),
    ],
)
def test_a_single_operator_opens(op_type, shapes, attrs):
    rng = np.random.default_rng(0)
    with simulate(trace="t.db"), Context(), Stream() as stream:
        stream.launch(
            op_type, *(Tensor.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes), **attrs
        )
        stream.synchronize()
    trace = Trace(Path("t.db"))
    ((task_id,),) = trace.rows("SELECT id FROM tasks WHERE kind = 'kernel'")
    compare(trace, trace.task(task_id))


ACLNN = """
#include "aclnnop/aclnn_add.h"
#include "aclnnop/aclnn_convolution.h"
#include "aclnnop/aclnn_layer_norm.h"
#include "aclnnop/aclnn_matmul.h"
#include "aclnnop/aclnn_softmax.h"
static aclTensor *tensor(void) {
    int64_t shape[] = {3, 3, 3, 3};
    float values[81];
    void *data;
    for (int at = 0; at < 81; at++) values[at] = rand() % 9 / 4.0f;
    aclrtMalloc(&data, sizeof values, ACL_MEM_MALLOC_HUGE_FIRST);
    aclrtMemcpy(data, sizeof values, values, sizeof values, ACL_MEMCPY_HOST_TO_DEVICE);
    return aclCreateTensor(shape, 4, ACL_FLOAT, NULL, 0, ACL_FORMAT_NCHW, shape, 4, data);
}
#define RUN(name, ...) OK(name##GetWorkspaceSize(__VA_ARGS__, &size, &executor)); OK(name(room, size, executor, NULL));
int main(void) {
    aclInit(NULL), aclrtSetDevice(0);
    void *room;
    uint64_t size;
    aclOpExecutor *executor;
    float two = 2;
    aclrtMalloc(&room, 1 << 25, ACL_MEM_MALLOC_HUGE_FIRST);
    aclIntArray *ones = aclCreateIntArray((int64_t[]){1, 1}, 2), *zeros = aclCreateIntArray((int64_t[]){0, 0}, 2);
    aclTensor *a = tensor(), *b = tensor(), *out = tensor();
    RUN(aclnnMatmul, a, b, out, 0)
    RUN(aclnnAdd, a, b, aclCreateScalar(&two, ACL_FLOAT), out)
    RUN(aclnnSoftmax, a, 1, out)
    RUN(aclnnLayerNorm, a, aclCreateIntArray((int64_t[]){3}, 1), NULL, NULL, 1e-5, out, NULL, NULL)
    RUN(aclnnConvolution, a, b, NULL, ones, ones, ones, false, zeros, 1, out, 0)
    return aclrtSynchronizeStream(NULL);
}
"""
FUSED = """
import torch, torch_npu
q, k, v = (torch.randn(2, 70, 32).half().npu().requires_grad_() for _ in "qkv")
hidden = torch.ones(70, 70).triu(1).bool().npu()
out = torch_npu.npu_fusion_attention(q, k, v, 2, "BSH", atten_mask=hidden, scale=0.25)[0]
torch_npu.npu_rms_norm(out, torch.rand(32).half().npu().requires_grad_())[0].backward(q.detach())
torch.npu.synchronize()
"""
OF_OTHER_NETWORKS = """
import torch, torch.nn.functional as F, torch_npu
x, weight, bias = (torch.randn(shape).npu().requires_grad_() for shape in ((2, 6, 4, 8), 6, 6))
places = torch.tensor([[3, 0], [1, 2]]).npu()
F.group_norm(x, 3, weight, bias).backward(x.detach())
torch_npu.npu_swiglu(x).backward(x.detach()[..., :4].contiguous())
with torch.no_grad():
    signs = x > 1
    torch_npu.npu_geglu(x), torch_npu.npu_add_rms_norm(x, x, x[0, 0, 0])
    F.mish(x), F.hardsigmoid(x), F.prelu(x, weight)
    x.max(), x.min(), signs.any(0), (~signs).all(-1), weight.dot(bias)
    signs.logical_or(signs.flip(0)), signs.logical_and(signs.flip(0)), signs.logical_not()
    x[0, 0].gather(1, places), x[:, places - 2]
    F.conv_transpose1d(x[0, :1, :1, :2], x[0, :1, :2, :1], weight[:2], stride=300)
torch.npu.synchronize()
"""


def compare_all(condition, tolerance):
    """Compare the models of the tasks of t.db that meet a condition, and return how many they are."""
    trace = Trace(Path("t.db"))
    found = list(trace.rows(f"SELECT id FROM tasks WHERE kind = 'kernel' AND {condition}"))
    for (task_id,) in found:
        compare(trace, trace.task(task_id), tolerance)
    return len(found)


def test_aclnn_operators_open(toolkit):
    npudbg("run", "-o", "t.db", toolkit.build("opened.c", ACLNN))
    assert compare_all("op_type LIKE 'aclnn%'", 1e-4) == 5


def test_fused_operators_open_in_both_directions():
    Path("fused.py").write_text(FUSED)
    npudbg("run", "-o", "t.db", "fused.py")
    assert compare_all("op_type LIKE 'npu::%'", 5e-3) == 4


def test_norms_reductions_gathers_and_gates_of_other_networks_open():
    Path("others.py").write_text(OF_OTHER_NETWORKS)
    npudbg("run", "-o", "t.db", "others.py")
    assert compare_all("op_type NOT IN ('aten::flip', 'aten::bitwise_not')", 1e-4) >= 20
