import json
import subprocess

import numpy as np
import pytest
from model_calls import Loaded, convert
from onnx_models import Net, cnn, detector, transformer, truth
from support import npudbg, ok

from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import Spec
from npudbg.models.compiler import model_from
from npudbg.runtime import Model

IMAGE = np.random.default_rng(1).standard_normal((1, 3, 16, 16)).astype(np.float32)


def converted(source, *options):
    convert(f"--model={source}", "--framework=5", f"--output={source.with_suffix('')}", *options)
    return source.with_suffix(".om")


def result_types(path):
    """Return the type that each node computes."""
    model = model_from(path.read_bytes(), path.name, None)
    steps = model.program([Spec(port.dtype, port.shape) for port in model.graph.inputs]).schedule.steps
    return {step.kernel.node: step.kernel.outputs[0][1].dtype for step in steps if step.kernel}


def test_the_toolkits_atc_takes_a_real_line(toolkit, tmp_path):
    cnn(tmp_path / "cnn.onnx")
    line = (
        'atc --model=./cnn.onnx --framework=5 --output=model/net.v2 --input_shape="x:1,3,16,16" '
        "--input_format=NCHW --output_type=FP32 --log=info --enable_small_channel=1 --save_original_model=false "
        "--soc_version=Ascend310 --op_select_implmode=high_precision --check_report=report.json"
    )
    script = f". {toolkit.root}/set_env.sh && {line}"
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, cwd=tmp_path, check=True)
    assert "ATC run success" in done.stdout
    assert "Ignored" in done.stderr
    assert result_types(tmp_path / "model/net.v2.om")["stem"] == "float16"


def test_compile_keeps_float32_and_takes_the_converters_spelling(tmp_path):
    cnn(tmp_path / "cnn.onnx")
    npudbg("compile", "--model=cnn.onnx", "--framework=5", "--output=net.v2", "--soc_version=Ascend310")
    assert set(result_types(tmp_path / "net.v2.om").values()) == {"float32"}


@pytest.mark.parametrize(
    ("options", "halved"),
    [
        ((), "product relu exp square"),
        (("--precision_mode_v2=fp16",), "product relu exp square"),
        (("--precision_mode=allow_mix_precision",), "product relu"),
        (("--precision_mode=allow_fp32_to_fp16",), "product"),
        (("--precision_mode=must_keep_origin_dtype",), ""),
        (("--keep_dtype=keep.txt",), "product exp"),
    ],
)
def test_a_precision_mode_chooses_the_nodes_in_float16(tmp_path, options, halved):
    net = Net(x=("float32", (2, 4)))
    x = net.Exp(net.Relu(net.MatMul("x", net.random(4, 4), name="product"), name="relu"), name="exp")
    (tmp_path / "keep.txt").write_text("square\r\n\r\nOpType::Relu\r\n")
    types = result_types(converted(net.save(tmp_path / "m.onnx", net.Mul(x, x, name="square")), *options))
    assert [name for name in ("product", "relu", "exp", "square") if types[name] == "float16"] == halved.split()


def test_float16_is_near_onnxruntime_with_float32_at_the_ends(card, tmp_path):
    rng = np.random.default_rng(3)
    boxes = np.sort(rng.integers(0, 9, (1, 12, 2, 2)), axis=2).reshape(1, 12, 4).astype(np.float32)
    for source, feeds in (
        (cnn(tmp_path / "cnn.onnx"), {"x": IMAGE}),
        (transformer(tmp_path / "open.onnx"), {"ids": rng.integers(0, 50, (2, 5))}),
        (detector(tmp_path / "by_values.onnx"), {"boxes": boxes, "logits": np.float32(rng.normal(size=(1, 1, 12)))}),
    ):
        with Model(converted(source)) as model:
            (got,) = model.run(*feeds.values())
        assert got.dtype == np.float32
        np.testing.assert_array_equal(got, got.astype(np.float16))
        np.testing.assert_allclose(got, truth(source, **feeds)[0], atol=3e-3)


def test_float16_overflows_and_a_weight_beyond_it_is_clamped_with_a_note(card, tmp_path, capsys):
    net = Net(x=("float32", (2,)))
    source = net.save(tmp_path / "m.onnx", net.Mul("x", "x"), net.Mul("x", np.float32(-3e38)))
    squares, masked = Loaded(card.acl, converted(source)).run(np.float32([0, 300]))
    assert squares.tolist() == [0, np.inf]
    assert masked[0] == 0
    assert "became ±65504 in: w0" in capsys.readouterr().err


def test_float16_ends_need_no_cast(tmp_path):
    types = result_types(converted(cnn(tmp_path / "cnn.onnx"), "--input_fp16_nodes=x", "--output_type=FP16"))
    assert [name for name in types if name.startswith("cast")] == []


def test_out_nodes_become_the_outputs_in_their_order(card, tmp_path):
    net = Net(x=("float32", (1, 4, 4, 3)))
    _, second = net.Split(net.Relu("x", name="a/relu"), axis=1, outputs=2, name="split")
    source = net.save(tmp_path / "m.onnx", net.Neg(second, name="dropped"))
    path = converted(source, "--out_nodes=split:1;a/relu:0", "--output_type=split:1:FP16", "--input_format=NHWC")
    model = Loaded(card.acl, path)
    x = np.arange(-24, 24, dtype=np.float32).reshape(1, 4, 4, 3)
    half, whole = model.run(x)
    np.testing.assert_array_equal(half, np.float16(x[:, 2:]), strict=True)
    np.testing.assert_array_equal(whole, np.maximum(x, 0), strict=True)
    assert "dropped" not in result_types(path)
    assert card.acl.mdl.get_input_format(model.desc, 0) == 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--framework=0", "Caffe model. Convert it to ONNX"),
        ("--framework=1", "mindspore.export"),
        ("--framework=3", "tf2onnx"),
        ("--soc_version=<soc_version>", "Unknown chip"),
        ("--out_nodes=stem:1", "that node has 1 output"),
        ("--out_nodes=stme:0", "Did you mean stem:0"),
        ("--precision_mode=force_fp61", "Did you mean force_fp16"),
        ("--precision_mode=force_fp16 --precision_mode_v2=fp16", "exclude each other"),
        ("--insert_op_conf=none.cfg", "none.cfg, which cannot be read"),
        ("--is_output_adjust_hw_layout=true", "does not support"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_refused(tmp_path, option, message):
    with pytest.raises(NpudbgError, match=message):
        converted(cnn(tmp_path / "cnn.onnx"), *option.split())
    assert not (tmp_path / "cnn.om").exists()


def test_single_operators_are_checked_and_written_into_a_folder(card, tmp_path):
    def tensor(*shape, dtype="float"):
        return {"format": "ND", "shape": shape, "type": dtype}

    add = {"op": "Add", "input_desc": [tensor(8, 16), tensor()], "output_desc": [tensor(8, 16)]}
    axes = tensor(1, dtype="int32") | {"is_const": True, "const_value": [1]}
    keep = [{"name": "keep_dims", "type": "bool", "value": True}]
    total = {"op": "ReduceSum", "input_desc": [tensor(2, 3), axes], "output_desc": [tensor(2, 1)], "attr": keep}
    options = "--singleop=ops.json", "--output=op_models", "--soc_version=Ascend310"
    (tmp_path / "ops.json").write_text(json.dumps([add, total]))
    convert(*options)
    names = sorted(path.name for path in (tmp_path / "op_models").iterdir())
    assert names == ["0_Add_0_2_8_16_0_2_0_2_8_16.om", "1_ReduceSum_0_2_2_3_3_2_1_0_2_2_1.om"]
    ok(card.acl.op.set_model_dir("op_models"))
    for text, message in (
        (json.dumps([add, add | {"output_desc": [tensor(8)]}]), "operator 2: Add: out0 is declared as"),
        (json.dumps([{"op": "Add"}]), "missing required field `output_desc`"),
        ('[\n{"op": "Add",\n}]', "ops.json, line 3: "),
    ):
        (tmp_path / "ops.json").write_text(text)
        with pytest.raises(NpudbgError, match=message):
            convert(*options)
