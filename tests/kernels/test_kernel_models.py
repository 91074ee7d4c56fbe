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


def compare(trace, task):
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
            wanted = values.operand_values(trace, task, row).array
            margin = 1e-4 * np.abs(wanted).max() + 1e-6
            np.testing.assert_allclose(outputs[row.slot], wanted, 1e-3, margin, err_msg=f"{opened.title} {row.name}")


@pytest.mark.parametrize("network", ["transformer", "resnet"])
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
