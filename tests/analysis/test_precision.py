import json

import numpy as np
import pytest
from formats.samples import START_NS, tensor_dump
from model_calls import convert
from onnx_models import Net, cnn, truth
from screens import app_for, drive
from support import npudbg

from npudbg.analysis.precision import report
from npudbg.analysis.precision.comparison import compare_values
from npudbg.analysis.precision.distance import Tensor, aligned, distance
from npudbg.cli.inputs import open_trace
from npudbg.errors import NpudbgError
from npudbg.runtime import Context, Model, simulate

KEEP = "--precision_mode=must_keep_origin_dtype"
X = np.random.default_rng(0).uniform(0.01, 0.2, (4, 32)).astype(np.float32)


def run(source, name, *inputs, options=(), **settings):
    """Compile a model, and record one inference for each input."""
    convert(f"--model={source}", f"--output={source.parent / name}", *options)
    path = source.parent / f"{name}.db"
    with simulate(trace=path, **settings), Context(), Model(source.parent / f"{name}.om") as model:
        for x in inputs:
            model.run(x)
    return path


def compared(a, b, *limit):
    with open_trace(a) as one, open_trace(b) as other:
        return report.as_json(compare_values(one, other, *limit))


def in_both_types(source, *inputs, **settings):
    return run(source, "wide", *inputs, options=[KEEP], **settings), run(source, "half", *inputs, **settings)


def squaring(path):
    net = Net(x=("float32", X.shape))
    x = net.Relu("x", name="relu")
    return net.save(path, net.Sqrt(net.Mul(x, x, name="square"), name="root"))


@pytest.fixture(scope="module")
def cancelling(tmp_path_factory):
    """Two runs of a model that adds 1,000 and later takes it away."""
    net = Net(x=("float32", X.shape))
    x = net.Relu(net.Add(net.Abs("x", name="/in/abs"), np.float32(1000), name="/in/shift"), name="relu")
    x = net.Sub(x, np.float32(999.9), name="unshift")
    folder = tmp_path_factory.mktemp("cancelling")
    return in_both_types(net.save(folder / "m.onnx", net.Tanh(x, name="tanh")), X * 2)


def test_distances_are_those_of_numpy():
    a = np.random.default_rng(1).standard_normal(600_000) * np.linspace(1e-3, 1e3, 600_000)
    b = (a + np.cos(a)).astype(np.float16)
    wide = b.astype(np.float64)
    for found in (distance(a, b), distance(a * 1e250, wide * 1e250)):
        assert found.cosine == pytest.approx(a @ wide / np.linalg.norm(a) / np.linalg.norm(wide), abs=1e-12)
        assert found.relative_error == pytest.approx(np.linalg.norm(a - wide) / np.linalg.norm(a), rel=1e-3)
    assert distance(a, b).max_abs_error == np.abs(a - wide).max()
    assert distance(a, b).worst_element == np.abs(a - wide).argmax()


@pytest.mark.parametrize(
    ("a", "b", "diverges"),
    [
        ([0, 0], [0, 0], False),
        ([], [], False),
        ([1, -np.inf], [1, -np.inf], False),
        ([1, -3.4e38, -3.4e38], [1, -np.inf, -65504], False),
        ([1, -9e4], [1, -np.inf], True),
        ([1e-9, 0], [0, 0], True),
        ([1, 9e4], [1, np.inf], True),
        ([np.nan, 1], [1, 1], True),
    ],
)
def test_zero_and_nonfinite_count_on_one_side_only(a, b, diverges):
    assert distance(np.float32(a), np.float16(b)).diverges(-1) == diverges


def test_a_cards_layouts_are_undone():
    x = np.arange(2 * 20 * 3 * 5).reshape(2, 20, 3, 5)
    tiled = np.pad(x, [(0, 0), (0, 12), (0, 0), (0, 0)]).reshape(2, 2, 16, 3, 5).transpose(0, 1, 3, 4, 2)
    matrix = x.reshape(30, 20)
    fractal = np.pad(matrix, [(0, 2), (0, 12)]).reshape(2, 16, 2, 16).transpose(2, 0, 1, 3)
    for plain, other in ((x, Tensor(tiled, "NC1HWC0")), (x, Tensor(x.transpose(0, 2, 3, 1), "NHWC"))):
        np.testing.assert_array_equal(aligned(Tensor(plain), other)[1], plain)
    np.testing.assert_array_equal(aligned(Tensor(fractal, "FRACTAL_NZ"), Tensor(matrix))[0], matrix)
    assert aligned(Tensor(matrix), Tensor(matrix.T)) is None


def test_a_healthy_model_does_not_diverge_and_the_figures_are_the_outputs(tmp_path):
    source = cnn(tmp_path / "cnn.onnx")
    image = np.random.default_rng(1).standard_normal((1, 3, 16, 16)).astype(np.float32)
    runs = in_both_types(source, image)
    found = compared(*runs)
    with simulate(), Context(), Model(tmp_path / "half.om") as model:
        error = np.abs(model.run(image)[0] - truth(source, x=image)[0]).max()
    assert found["first_diverging"] is None
    assert [len(found["nodes"]), found["nodes"][0]["name"], found["only_in_b"]] == [11, "stem", []]
    assert found["nodes"][-1]["max_abs_error"] == pytest.approx(error, abs=1e-6)
    assert compared(*runs, 1.0)["first_diverging"] == "stem"


@pytest.mark.parametrize(
    ("scale", "chip", "note"),
    [(3000, "Ascend910B3", "not finite in B"), (3000, "Ascend310", "saturated in B"), (1e-4, "A2", "all zero in B")],
)
def test_a_node_that_leaves_float16s_range_made_the_error(tmp_path, scale, chip, note):
    source = squaring(tmp_path / "m.onnx")
    wide, half = in_both_types(source, X, X * scale, chip=chip)
    found = compared(wide, half)
    assert found["first_diverging"] == compared(half, wide)["first_diverging"] == "square"
    assert (found["nodes"][1]["note"], found["nodes"][1]["run"]) == (note, 2)
    assert (found["cause"]["kind"], found["cause"]["keep_in_float32"]) == ("made", ["square"])
    advised = run(source, "advised", X, X * scale, options=[f"--precision_mode={found['cause']['precision_mode']}"])
    assert compared(wide, advised)["first_diverging"] is None


def test_cancellation_only_magnifies_and_the_advice_cures_it(cancelling):
    done = npudbg("diff", "--values", *cancelling, "--json", status=1)
    found = json.loads(done.stdout)
    assert found["first_diverging"] == "unshift"
    assert [found["cause"][key] for key in ("kind", "is_tested", "made_by")] == ["magnified", True, "/in/shift"]
    folder = cancelling[0].parent
    (folder / "keep.txt").write_text("\n".join(found["cause"]["keep_in_float32"]))
    cured = run(folder / "m.onnx", "cured", X * 2, options=[f"--keep_dtype={folder}/keep.txt"])
    assert "none diverges" in npudbg("diff", "--values", cancelling[0], cured).stdout


def test_other_weights_are_not_blamed_on_precision(tmp_path):
    paths = []
    for name, options in (("wide", [KEEP]), ("half", [])):
        net = Net(x=("float32", X.shape))
        weights = net.random(32, 32)
        product = net.MatMul(net.Relu("x"), weights if options else weights.T, name="product")
        paths.append(run(net.save(tmp_path / "m.onnx", product), name, X, options=options))
    cause = compared(*paths)["cause"]
    assert "in1 of MatMul, a weight or an input of the model, differs" in cause["message"]
    assert cause["advice"] is None


@pytest.mark.parametrize("stream", [".7", ""])
def test_either_side_may_be_a_cards_dump(cancelling, tmp_path, stream):
    shifted = np.float16(X * 2) + np.float16(1000)
    fractal = np.pad(shifted, [(0, 12), (0, 0)]).reshape(1, 16, 2, 16).transpose(2, 0, 1, 3)
    files = {
        "Abs._in_abs": tensor_dump(np.float16(X * 2), 2, START_NS),
        "Add._in_shiftrelu": tensor_dump(fractal, 29, START_NS + 1000),
        "Sub.unshift": tensor_dump(shifted - np.float16(999.9), 2, START_NS + 2000),
        "Cast.trans_Cast_1": tensor_dump(X, 2, START_NS + 3000),
    }
    (tmp_path / "dump").mkdir()
    for task, (name, data) in enumerate(files.items()):
        (tmp_path / "dump" / f"{name}.{task}{stream}.1700000000000000").write_bytes(data)
    for sides in ((cancelling[0], tmp_path / "dump"), (tmp_path / "dump", cancelling[0])):
        found = compared(*sides)
        assert [node["name"] for node in found["nodes"]] == ["/in/abs", "relu", "unshift"]
        assert found["first_diverging"] == "unshift"
        assert (found["cause"]["kind"], found["cause"]["made_by"]) == ("magnified", "relu")
    assert [node["max_abs_error"] for node in compared(cancelling[1], tmp_path / "dump")["nodes"]] == [0, 0, 0]


def test_a_dumped_convolution_has_its_batch_normalisation_folded_in(tmp_path):
    net = Net(x=("float32", (1, 3, 8, 8)))
    x = net.Conv("x", net.random(8, 3, 3, 3), name="conv")
    x = net.BatchNormalization(x, net.random(8), net.random(8) + 5, net.random(8), net.random(8) + 1, name="norm")
    source = net.save(tmp_path / "m.onnx", x)
    image = np.random.default_rng(1).standard_normal((1, 3, 8, 8)).astype(np.float32)
    (tmp_path / "dump").mkdir()
    folded = tensor_dump(np.float16(truth(source, x=image)[0]), 0, START_NS)
    (tmp_path / "dump" / "Conv2D.conv.1.2.1700000000000000").write_bytes(folded)
    found = compared(run(source, "wide", image, options=[KEEP]), tmp_path / "dump")
    assert [node["name"] for node in found["nodes"]] == ["norm"]
    assert found["first_diverging"] is None


def test_another_colour_order_is_blamed_on_the_input(tmp_path):
    source = cnn(tmp_path / "cnn.onnx")
    pixels = (np.random.default_rng(2).random((1, 16, 16, 3)) * [255, 99, 9]).astype(np.uint8)
    (tmp_path / "a.cfg").write_text("aipp_op { aipp_mode: static input_format: RGB888_U8 rbuv_swap_switch: true }")
    swapped = run(source, "swapped", pixels, options=["--insert_op_conf=a.cfg"])
    found = compared(swapped, run(source, "plain", pixels.transpose(0, 3, 1, 2)))
    assert (found["first_diverging"], found["only_in_a"]) == ("stem", ["aipp x"])
    assert "in0 of Conv2D, a weight or an input of the model, differs" in found["cause"]["message"]


def test_runs_that_cannot_be_compared_get_one_message(cancelling, tmp_path):
    net = Net(x=("float32", X.shape))
    source = net.save(tmp_path / "m.onnx", net.Neg("x", name="other"))
    with pytest.raises(NpudbgError, match="no node in common"):
        compared(cancelling[0], run(source, "other", X))
    with pytest.raises(NpudbgError, match="--timing-only"):
        compared(cancelling[0], run(source, "timed", X, timing_only=True))


def test_the_interface_leads_from_the_graph_to_the_two_tensors(cancelling):
    async def script(screen):
        await screen.command(f"diff {cancelling[1]}")
        await screen.until("First diverging: unshift")
        screen.shows("only magnified", "Relative error along the graph", "✖ unshift", "5 nodes")
        await screen.press("enter")
        screen.shows("A wide.db · float32[4, 32] · unshift", "B half.db · float16[4, 32] · unshift")
        before = screen.view.panes[0].element
        await screen.press("l")
        assert [pane.element for pane in screen.view.panes] == [before + 1] * 2
        await screen.press("escape", "k", "o")
        assert screen.app.screen.scene.trace.launch(screen.app.screen.scene.task.launch_id).node == "relu"

    drive(app_for(cancelling[0]), script)
