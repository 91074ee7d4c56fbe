import json
import random

import numpy as np
import onnx
import onnx_cases
import pytest
from onnx_models import Net, cnn, detector, recorded, transformer, truth
from support import batch, npudbg, refused, sql

from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import Spec
from npudbg.models.compiler import model_from
from npudbg.models.schedule import schedule
from npudbg.models.specialise import Kernel
from npudbg.runtime import Model

IMAGE = np.random.default_rng(1).standard_normal((1, 3, 16, 16)).astype(np.float32)


def test_the_node_cases_of_common_operators_pass(tmp_path):
    found = onnx_cases.outcomes(filter(onnx_cases.is_common, onnx_cases.cases()), tmp_path)
    refused_cases = {name: why for name, (verdict, why) in found.items() if verdict == "refused"}
    assert len(found) > 700
    assert {name: why for name, (verdict, why) in found.items() if verdict == "wrong"} == {}
    assert len(refused_cases) < 0.01 * len(found), refused_cases


def test_a_compiled_model_runs_unmodified_and_its_trace_steps_and_replays(tmp_path):
    source = cnn(tmp_path / "cnn.onnx")
    facts = json.loads(npudbg("compile", source, "-o", "cnn.om", "--json").stdout)
    assert (facts["tasks"], facts["streams"], facts["events"], facts["reference_nodes"]) == (11, 2, 2, ["tail"])
    (got,), trace, _ = recorded(tmp_path, "cnn.om", {"x": IMAGE}, repeats=2)
    np.testing.assert_allclose(got, truth(source, x=IMAGE)[0], atol=1e-5)
    assert sql(trace, "SELECT * FROM findings") == []
    rows = sql(trace, "SELECT id, model, execution, resource FROM tasks WHERE name IN ('tail', 'head')")
    assert [row[1:] for row in rows] == [("cnn.om", n, core) for n in (1, 2) for core in ("vector", "cube")]
    replies = batch(trace, "break op head", "continue", "print out0")
    assert replies[1]["task_id"] == rows[1][0]
    assert np.array_equal(np.float32(replies[2]["values"]), got)
    result = json.loads(npudbg("replay", "--json", trace).stdout)
    assert result["identical"]
    assert result["outputs_not_compared"] == 0
    assert json.loads(npudbg("replay", "--json", "--seed", "5", trace).stdout)["identical"]


def test_the_converters_options_change_the_inputs_and_outputs(tmp_path):
    source = cnn(tmp_path / "cnn.onnx", ("n", 3, 16, 16))
    options = "--input_shape=x:1,3,16,16", "--input_fp16_nodes=x", "--output_type=FP16", "--soc_version=Ascend910B3"
    npudbg("compile", source, "-o", "half", *options)
    (got,), _, _ = recorded(tmp_path, "half.om", {"x": IMAGE.astype(np.float16)})
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, truth(source, x=IMAGE)[0], atol=2e-3)


def test_a_vendor_model_is_recognised_and_can_be_substituted(tmp_path):
    source = cnn(tmp_path / "cnn.onnx")
    (tmp_path / "vendor.om").write_bytes(b"IMOD" + bytes(300))
    with pytest.raises(AssertionError, match=r"vendor's own format.*--model vendor.om=SOURCE.onnx"):
        recorded(tmp_path, "vendor.om", {"x": IMAGE})
    (got,), _, _ = recorded(tmp_path, tmp_path / "vendor.om", {"x": IMAGE}, f"--model=vendor.om={source}")
    np.testing.assert_allclose(got, truth(source, x=IMAGE)[0], atol=1e-5)


def test_bad_sources_and_options_get_one_message(tmp_path):
    net = Net(x=("float32", (2,)))
    net.save(tmp_path / "odd.onnx", net.Add(net.Frobnicate(net.Relu("x"), name="mystery"), "x"), "relu0:0")
    model = onnx.load(tmp_path / "odd.onnx")
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    (tmp_path / "odd.onnx").write_bytes(model.SerializeToString())
    assert "'mystery' (Frobnicate)" in refused("compile", "odd.onnx")
    transformer(tmp_path / "t.onnx")
    assert "Did you mean ids?" in refused("compile", "t.onnx", "--input_shape=idz:1,4")
    assert "only its first size" in refused("compile", "t.onnx", "--dynamic_batch_size=1,2")
    assert not list(tmp_path.glob("*.om"))


def test_damaged_models_are_refused_or_load(tmp_path):
    npudbg("compile", cnn(tmp_path / "cnn.onnx"))
    rng = random.Random(0)
    for name in ("cnn.om", "cnn.onnx"):
        whole, refusals = (tmp_path / name).read_bytes(), 0
        for attempt in range(150):
            data = bytearray(whole[: rng.randrange(len(whole))] if attempt % 5 == 0 else whole)
            data[rng.randrange(min(len(data), 1500))] ^= 1 << rng.randrange(8)
            try:
                model_from(bytes(data), name, None)
            except NpudbgError:
                refusals += 1
        assert refusals >= (150 if name == "cnn.om" else 60)


def test_shapes_that_depend_on_values(boot, tmp_path):
    boot()
    rng = np.random.default_rng(0)
    with Model(source := detector(tmp_path / "d.onnx")) as model:
        for shift in (-1, 2, -20):
            boxes, logits = rng.random((1, 12, 4), np.float32), rng.standard_normal((1, 1, 12), np.float32) + shift
            np.testing.assert_array_equal(
                model.run(boxes, logits)[0], truth(source, boxes=boxes, logits=logits)[0], strict=True
            )


def _reaches(steps, without=None):
    """For each step, the steps that are bound to be over before it."""
    before, tails = [], {}
    for index, step in enumerate(steps):
        direct = [wait for wait in step.waits if (index, wait) != without] + tails.get(step.lane, [])
        before.append({earlier for one in direct for earlier in (one, *before[one])})
        tails[step.lane] = [index]
    return before


@pytest.mark.parametrize("seed", range(40))
def test_a_schedule_keeps_every_order_with_no_spare_event_and_no_shared_live_bytes(seed):
    rng, kernels = random.Random(seed), []
    for index in range(rng.randint(1, 30)):
        reads = rng.choices(kernels, k=rng.randint(0, 2)) if kernels else []
        output = f"t{index}", Spec("uint8", (rng.choice([1, 512, 700, 4000]),))
        kernels.append(Kernel(f"n{index}", "Add", tuple(one.outputs[0] for one in reads), (output,), ()))
    plan = schedule(kernels, ())
    steps, before = plan.steps, _reaches(plan.steps)
    needs = {(at, int(name[1:]) + 1) for at, step in enumerate(steps[1:-1], 1) for name in step.kernel.reads}
    needs |= {(len(steps) - 1, at) for at in range(len(steps) - 1)} | {(at, 0) for at in range(1, len(steps))}
    assert all(earlier in before[later] for later, earlier in needs)
    for wait in [(at, wait) for at, step in enumerate(steps) for wait in step.waits]:
        fewer = _reaches(steps, without=wait)
        assert not all(earlier in fewer[later] for later, earlier in needs)
    spans = {at: (plan.offsets[f"t{at - 1}"], k.outputs[0][1].size_bytes) for at, k in enumerate(kernels, 1)}
    for new, (start, size) in spans.items():
        assert start + size <= plan.workspace_bytes
        for old, (low, length) in spans.items():
            if old < new and low < start + size and start < low + length:
                assert {old, *(user for user, made in needs if made == old and user in spans)} <= before[new]


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (10, lambda net: net.Resize("x", np.float32([1, 1, 2, 1.5]), mode="linear")),
        (9, lambda net: net.Upsample("x", np.float32([1, 1, 2, 3]))),
        (11, lambda net: net.Hardmax("x")),
        (13, lambda net: net.DequantizeLinear(net.QuantizeLinear("x", np.float32(0.1)), np.float32(0.1))),
        (17, lambda net: net.ConvTranspose("x", net.random(4, 3, 2, 2), net.random(6), group=2, strides=[2, 2])),
    ],
)
def test_nodes_that_the_reference_lacks_or_gets_wrong_match_onnxruntime(card, tmp_path, opset, node):
    net = Net(opset, x=("float32", (1, 4, 4, 6)))
    path, x = net.save(tmp_path / "node.onnx", node(net)), net.random(1, 4, 4, 6) * 5
    with Model(path) as model:
        np.testing.assert_allclose(model.run(x)[0], truth(path, x=x)[0], atol=1e-5)
