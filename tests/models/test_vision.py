import numpy as np
import pytest
from onnx_models import Net, truth
from support import batch, sql

from npudbg.runtime import Context, Model, simulate

X = np.random.default_rng(4).standard_normal((2, 4, 7, 10)).astype(np.float32)
NONE = np.float32([])


def results(net, outputs, folder, x=X, **options):
    """Compare each output with onnxruntime's, and return the trace."""
    source = net.save(folder / "m.onnx", *outputs)
    with simulate(trace=folder / "t.db", **options), Context(), Model(source) as model:
        got = model.run(x)
    for name, one, wanted in zip(outputs, got, truth(source, x=x), strict=True):
        np.testing.assert_allclose(one, wanted, atol=1e-5, err_msg=name, strict=True)
    return folder / "t.db"


def engines(trace):
    return dict(sql(trace, "SELECT DISTINCT op_type, resource FROM tasks WHERE kind = 'kernel'"))


def test_resizing_matches_onnxruntime_on_the_vector_unit(tmp_path):
    net = Net(x=("float32", X.shape))
    outputs = []
    for transform in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        for mode in ("nearest", "linear", "cubic"):
            attrs = {"mode": mode, "coordinate_transformation_mode": transform}
            outputs.append(net.Resize("x", NONE, NONE, np.int64([2, 4, 16, 8]), **attrs))
            outputs.append(net.Resize("x", NONE, np.float32([1, 1, 2, 0.5]), **attrs))
    outputs.append(net.Resize("x", NONE, np.float32([1, 1, 1.7, 0.65]), mode="linear"))
    assert engines(results(net, outputs, tmp_path)) == {"ResizeD": "vector"}


def test_each_operator_is_on_the_engine_that_runs_it(tmp_path):
    net = Net(x=("float32", X.shape))
    spread = {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2], "dilations": [2, 1], "group": 2}
    outputs = [
        net.ConvTranspose("x", net.random(4, 3, 3, 2), net.random(6), **spread),
        net.ConvTranspose("x", net.random(4, 2, 2, 2), strides=[2, 2], auto_pad="SAME_UPPER"),
        net.InstanceNormalization("x", net.random(4), net.random(4), epsilon=0.1),
        net.Pad("x", np.int64([0, 0, 1, 1] * 2), mode="reflect"),
        net.Einsum("x", net.random(10, 3), equation="nchw,wk->nchk"),
        net.NonZero("x"),
    ]
    assert engines(results(net, outputs, tmp_path)) == {
        "Conv2DTransposeD": "cube",
        "onnx.ConvTranspose": "cube",
        "InstanceNorm": "vector",
        "onnx.Pad": "vector",
        "onnx.Einsum": "cube",
        "onnx.NonZero": "aicpu",
    }


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend310"])
def test_a_tiled_convolution_matches_onnxruntime_without_a_hazard(tmp_path, chip):
    x = np.random.default_rng(5).standard_normal((2, 20, 5, 140)).astype(np.float32)
    net = Net(x=("float32", x.shape))
    outputs = [
        net.Conv("x", net.random(130, 20, 3, 3), net.random(130), pads=[1, 1, 1, 1], strides=[2, 4]),
        net.Conv("x", net.random(6, 10, 2, 3), pads=[3, 2, 0, 1], dilations=[2, 1], group=2),
    ]
    trace = results(net, outputs, tmp_path, x, chip=chip, fidelity="pipeline")
    assert sql(trace, "SELECT count(*) FROM findings") == [(0,)]
    assert sql(trace, "SELECT card_name FROM tasks WHERE kind = 'kernel'") == [("Conv2D_float32_tiled",)] * 2


def test_into_opens_a_convolution(tmp_path):
    net = Net(x=("float32", X.shape))
    trace = results(net, [net.Conv("x", net.random(8, 4, 3, 3), pads=[1, 1, 1, 1])], tmp_path)
    assert "instruction" in batch(trace, "break op Conv2D", "continue", "into", "step 9")[-1]
