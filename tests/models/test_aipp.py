import random
import re
import shutil

import numpy as np
import pytest
from model_calls import Loaded, convert
from onnx_models import Net, recorded
from support import batch, npudbg, ok, sql

from npudbg.analysis.precision import report
from npudbg.analysis.precision.comparison import compare_values
from npudbg.errors import NpudbgError
from npudbg.models import aipp_file
from npudbg.models.compiler import model_from
from npudbg.models.settings import Settings
from npudbg.trace.reader import Trace

JPEG = dict(
    zip((f"matrix_r{at // 3}c{at % 3}" for at in range(9)), (256, 0, 359, 256, -88, -183, 256, 454, 0), strict=True)
)
TO_YUV = dict(zip(JPEG, (66, 129, 25, -38, -74, 112, 112, -94, -18), strict=True))
SCALED = {"mean_chn_0": 104, "mean_chn_2": 3, "min_chn_1": 116.28, "var_reci_chn_0": 0.0171, "var_reci_chn_1": 2}
CROPPED = {"src_image_size_w": 16, "src_image_size_h": 10, "crop": "true", "load_start_pos_w": 4, "load_start_pos_h": 2}
PADDED = {"padding": "true", "left_padding_size": 2, "bottom_padding_size": 2, "padding_value": 7}
BYTES_OF_TWO_PIXELS = {"YUV420SP_U8": 3, "RGB888_U8": 6, "XRGB8888_U8": 8, "YUV400_U8": 2}


def identity(path, shape=(1, 3, 6, 8)):
    net = Net(x=("float32", shape))
    return net.save(path, net.Identity("x"))


def text_of(keys):
    return "aipp_op {\n" + "".join(f"  {key}: {value}\n" for key, value in keys.items()) + "}\n"


def compiled(folder, keys, *options, shape=(1, 3, 6, 8)):
    (folder / "a.cfg").write_text(text_of({"aipp_mode": "static"} | keys))
    source = identity(folder / "m.onnx", shape)
    convert(f"--model={source}", f"--output={folder}/m", f"--insert_op_conf={folder}/a.cfg", *options)
    return folder / "m.om"


def pixel_at(data, keys, width, height, x, y):
    kind = keys["input_format"]
    if kind == "YUV420SP_U8":
        pair = width * height + y // 2 * width + x // 2 * 2
        u, v = data[pair : pair + 2]
        pixel = [data[y * width + x], *((v, u) if keys.get("rbuv_swap_switch") else (u, v))]
    else:
        size = BYTES_OF_TWO_PIXELS[kind] // 2
        pixel = data[(y * width + x) * size :][:size]
        if size == 4:
            pixel = pixel[:3] if keys.get("ax_swap_switch") else pixel[1:]
        pixel = pixel[::-1] if keys.get("rbuv_swap_switch") else pixel
    if not keys.get("csc_switch"):
        return pixel
    matrix = [
        keys.get(key, usual) for key, usual in zip(JPEG, (298, 516, 0, 298, -100, -208, 298, 0, 409), strict=True)
    ]
    biases = [keys.get("input_bias_0", 16), 128, 128]
    before, after = (biases, [0] * 3) if kind == "YUV420SP_U8" else ([0] * 3, [16, 128, 128])
    sums = [sum(matrix[3 * i + j] * (pixel[j] - before[j]) for j in range(3)) for i in range(3)]
    return [min(max(total // 256 + bias, 0), 255) for total, bias in zip(sums, after, strict=True)]


def slowly(data, keys, channels=3, height=6, width=8):
    """Compute one picture pixel by pixel, in Python's integers."""
    result = np.full((channels, height, width), keys.get("padding_value", 0), np.float16)
    left = keys.get("left_padding_size", 0)
    source = keys.get("src_image_size_w", width), keys.get("src_image_size_h", height)
    for y in range(height - keys.get("bottom_padding_size", 0)):
        for x in range(width - left):
            place = x + keys.get("load_start_pos_w", 0), y + keys.get("load_start_pos_h", 0)
            for at, level in enumerate(pixel_at(data.tolist(), keys, *source, *place)[:channels]):
                lowest = keys.get(f"mean_chn_{at}", 0) + float(np.float16(keys.get(f"min_chn_{at}", 0)))
                result[at, y, left + x] = (level - lowest) * float(np.float16(keys.get(f"var_reci_chn_{at}", 1)))
    return result


def pictures(keys, count=1, height=6, width=8):
    pixels = keys.get("src_image_size_w", width) * keys.get("src_image_size_h", height)
    size = pixels * BYTES_OF_TWO_PIXELS[keys["input_format"]] // 2
    return np.random.default_rng(2).integers(0, 256, (count, size), np.uint8)


NV12 = {"input_format": "YUV420SP_U8"}
RGB = {"input_format": "RGB888_U8"}


@pytest.mark.parametrize(
    ("keys", "channels"),
    [
        (NV12, 3),
        (NV12, 1),
        (NV12 | {"csc_switch": "true"} | SCALED, 3),
        (NV12 | {"csc_switch": "true", "rbuv_swap_switch": "true", "input_bias_0": 0} | JPEG | CROPPED | PADDED, 3),
        (RGB | {"rbuv_swap_switch": "true"} | SCALED | CROPPED, 3),
        (RGB | {"csc_switch": "true"} | TO_YUV, 3),
        (RGB | {"csc_switch": "true"} | TO_YUV, 1),
        ({"input_format": "XRGB8888_U8"}, 3),
        ({"input_format": "XRGB8888_U8", "ax_swap_switch": "true", "rbuv_swap_switch": "true"}, 3),
        ({"input_format": "YUV400_U8"} | SCALED | CROPPED, 1),
    ],
)
def test_static_aipp_gives_the_exact_values(card, tmp_path, keys, channels):
    data = pictures(keys, 2)
    (got,) = Loaded(card.acl, compiled(tmp_path, keys, shape=(2, channels, 6, 8))).run(data)
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, [slowly(one, keys, channels) for one in data])


def test_a_model_describes_its_pictures(card, tmp_path):
    mdl = card.acl.mdl
    keys = NV12 | CROPPED | SCALED
    model = Loaded(card.acl, compiled(tmp_path, keys, "--input_format=NHWC", shape=(1, 6, 8, 3)))
    assert mdl.get_input_size_by_index(model.desc, 0) == 240
    assert mdl.get_input_data_type(model.desc, 0) == 4
    assert ok(mdl.get_input_dims(model.desc, 0))["dims"] == [1, 10, 16, 3]
    assert ok(mdl.get_input_dims_v2(model.desc, 0))["dims"] == [1, 15, 16, 1]
    assert mdl.get_aipp_type(model.id, 0) == (1, 0xFFFFFFFF, 0)
    info = ok(mdl.get_first_aipp_info(model.id, 0))
    assert [info[key] for key in ("inputFormat", "cropSizeW", "meanChn0", "srcFormat")] == [1, 8, 104, 1]
    assert mdl.set_input_aipp(model.id, model.inputs, 0, mdl.create_aipp(1)) == 145016
    np.testing.assert_array_equal(model.run(pictures(keys))[0][0], slowly(pictures(keys)[0], keys).transpose(1, 2, 0))


def test_static_aipp_follows_the_gears(card, tmp_path):
    mdl = card.acl.mdl
    keys = NV12 | {"csc_switch": "true"}
    model = Loaded(card.acl, compiled(tmp_path, keys, "--input_shape=x:1,3,-1,-1", "--dynamic_image_size=6,8;4,2"))
    assert mdl.get_input_size_by_index(model.desc, 0) == 72
    ok(mdl.set_dynamic_hw_size(model.id, model.inputs, 1, 4, 2))
    data = pictures(keys, 1, 4, 2)
    np.testing.assert_array_equal(model.run(data)[0], [slowly(data[0], keys, 3, 4, 2)])
    model = Loaded(card.acl, compiled(tmp_path, keys, "--input_shape=x:-1,3,6,8", "--dynamic_batch_size=1,2,4"))
    ok(mdl.set_dynamic_batch_size(model.id, model.inputs, 1, 2))
    np.testing.assert_array_equal(model.run(pictures(keys, 2))[0], [slowly(one, keys) for one in pictures(keys, 2)])


def test_dynamic_aipp_takes_settings_for_each_picture(card, tmp_path):
    mdl = card.acl.mdl
    options = "--input_shape=x:-1,3,6,8", "--dynamic_batch_size=2,4"
    model = Loaded(card.acl, compiled(tmp_path, {"aipp_mode": "dynamic", "max_src_image_size": 500}, *options))
    assert mdl.get_input_size_by_index(model.desc, 0) == 500
    assert ok(mdl.get_input_index_by_name(model.desc, "ascend_dynamic_aipp_data")) == 1
    assert [mdl.get_aipp_type(model.id, index)[0] for index in range(3)] == [2, 3, 0]
    assert mdl.get_first_aipp_info(model.id, 0) == (None, 100038)
    settings = mdl.create_aipp(2)
    ok(mdl.set_aipp_input_format(settings, 1))
    assert mdl.set_input_aipp(model.id, model.inputs, 1, settings) == 100000
    assert "set_aipp_src_image_size" in card.acl.get_recent_err_msg()
    ok(mdl.set_aipp_src_image_size(settings, 16, 10))
    assert mdl.set_input_aipp(model.id, model.inputs, 1, settings) == 100000
    assert "does not resize" in card.acl.get_recent_err_msg()
    ok(mdl.set_aipp_csc_params(settings, 1, *JPEG.values(), 9, 9, 9, 0, 128, 128))
    ok(mdl.set_aipp_crop_params(settings, 1, 4, 2, 8, 6, 0))
    ok(mdl.set_aipp_crop_params(settings, 1, 4, 2, 6, 4, 1))
    ok(mdl.set_aipp_padding_params(settings, 1, 0, 2, 2, 0, 1))
    ok(mdl.set_aipp_dtc_pixel_mean(settings, 104, 0, 3, 0, 1))
    ok(mdl.set_aipp_dtc_pixel_min(settings, 0.0, 116.28, 0.0, 0.0, 1))
    ok(mdl.set_aipp_pixel_var_reci(settings, 0.0171, 2.0, 1.0, 1.0, 1))
    assert mdl.set_aipp_dtc_pixel_mean(settings, 0, 0, 0, 0, 2) == 100000
    ok(mdl.set_dynamic_batch_size(model.id, model.inputs, 2, 2))
    ok(mdl.set_aipp_by_input_index(model.id, model.inputs, 0, settings))
    ok(mdl.destroy_aipp(settings))
    first = NV12 | {"csc_switch": "true", "input_bias_0": 0} | JPEG | CROPPED
    second = first | SCALED | PADDED | {"padding_value": 0}
    data = pictures(first, 2)
    np.testing.assert_array_equal(model.run(data)[0], [slowly(data[0], first), slowly(data[1], second)])


def test_a_tensor_given_as_a_node_is_answered_with_its_node(tmp_path):
    net = Net(x=("float32", (2,)))
    hidden = net.Relu("x")
    net.save(tmp_path / "m.onnx", net.Neg(hidden))
    with pytest.raises(NpudbgError, match="Name its node: relu0:0"):
        convert(f"--model={tmp_path}/m.onnx", f"--output={tmp_path}/m", f"--out_nodes={hidden}:0")


def test_a_comparison_names_the_setting_that_differs(boot, tmp_path):
    traces = []
    for swap in ("false", "true"):
        card = boot()
        Loaded(card.acl, compiled(tmp_path, NV12 | {"rbuv_swap_switch": swap})).run(pictures(NV12))
        traces.append(shutil.copy(card.finish(), tmp_path / f"{swap}.db"))
    with Trace(traces[0]) as plain, Trace(traces[1]) as swapped:
        cause = report.as_json(compare_values(plain, swapped))["cause"]
    assert cause["message"] == "It made the error: its rbuv_swap_switch is False in A and True in B."


def kinds_found(card):
    return [kind for (kind,) in sql(card.finish(), "SELECT kind FROM findings WHERE kind != 'leak'")]


@pytest.mark.parametrize(("buffer_bytes", "written_bytes"), [(72, 72), (500, 72), (500, 48), (48, 48)])
def test_dynamic_aipp_needs_only_the_bytes_that_its_settings_read(card, tmp_path, buffer_bytes, written_bytes):
    acl = card.acl
    model = Loaded(acl, compiled(tmp_path, {"aipp_mode": "dynamic", "max_src_image_size": 500}))
    pointer = ok(acl.rt.malloc(buffer_bytes, 0))
    ok(acl.rt.memset(pointer, buffer_bytes, 7, written_bytes))
    ok(acl.update_data_buffer(acl.mdl.get_dataset_buffer(model.inputs, 0), pointer, buffer_bytes))
    settings = acl.mdl.create_aipp(1)
    ok(acl.mdl.set_aipp_input_format(settings, 1))
    ok(acl.mdl.set_aipp_src_image_size(settings, 8, 6))
    ok(acl.mdl.set_input_aipp(model.id, model.inputs, 1, settings))
    if buffer_bytes < 72:
        assert acl.mdl.execute(model.id, model.inputs, model.outputs) == 507011
        assert "the pictures take 72 bytes, but the input has 48" in acl.get_recent_err_msg()
    elif written_bytes < 72:
        model.run()
        assert "uninitialized-read" in kinds_found(card)
    else:
        np.testing.assert_array_equal(model.run()[0], np.full((1, 3, 6, 8), 7))
        assert kinds_found(card) == []


def test_the_output_of_a_small_gear_may_be_copied_back_whole(card, tmp_path):
    acl = card.acl
    model = Loaded(acl, compiled(tmp_path, NV12, "--input_shape=x:-1,3,6,8", "--dynamic_batch_size=1,4"))
    ok(acl.mdl.set_dynamic_batch_size(model.id, model.inputs, 1, 1))
    model.run(pictures(NV12))
    whole = np.empty((4, 3, 6, 8), np.float32)
    pointer = acl.get_data_buffer_addr(acl.mdl.get_dataset_buffer(model.outputs, 0))
    ok(acl.rt.memcpy(whole.ctypes.data, whole.nbytes, pointer, whole.nbytes, 2))
    assert kinds_found(card) == []


def test_a_small_gear_may_follow_a_large_one_in_the_same_input(card, tmp_path):
    model = Loaded(card.acl, compiled(tmp_path, NV12, "--input_shape=x:-1,3,6,8", "--dynamic_batch_size=1,2"))
    for count in (2, 1):
        ok(card.acl.mdl.set_dynamic_batch_size(model.id, model.inputs, 1, count))
        model.run(pictures(NV12, count))
    assert kinds_found(card) == []


def test_a_run_without_dynamic_settings_fails_and_says_so(card, tmp_path):
    model = Loaded(card.acl, compiled(tmp_path, {"aipp_mode": "dynamic", "max_src_image_size": 500}))
    assert card.acl.mdl.execute(model.id, model.inputs, model.outputs) == 507011
    assert "set_input_aipp" in card.acl.get_recent_err_msg()


def test_aipp_is_a_task_that_can_be_inspected_and_replayed(tmp_path):
    keys = NV12 | {"csc_switch": "true"} | SCALED
    data = pictures(keys)
    _, trace, _ = recorded(tmp_path, compiled(tmp_path, keys), {"x": data.reshape(1, 9, 8, 1)})
    replies = batch(trace, "break op Aipp", "continue", "print out0")
    np.testing.assert_array_equal(np.float16(replies[2]["values"]), [slowly(data[0], keys)])
    npudbg("replay", trace)


GOOD = text_of({"aipp_mode": "static"} | NV12 | CROPPED | {"mean_chn_0": 104})


def error_of(folder, text, source):
    (folder / "a.cfg").write_text(text)
    try:
        model_from(source, "m.onnx", folder, Settings(insert_op_conf=str(folder / "a.cfg")))
    except NpudbgError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mean_chn_0", "mean_chn0", "line 9: 'mean_chn0' is no key of aipp_op. Did you mean mean_chn_0?"),
        ("104", "103.9", "line 9: mean_chn_0 is '103.9', but must be a whole number. A mean with a fraction"),
        ("104", "300", "line 9: mean_chn_0 is 300, but must be from 0 to 255"),
        ("YUV420SP_U8", "NV12", "line 3: input_format is 'NV12'"),
        ("YUV420SP_U8", "YUV400_U8", "line 3: the model takes 3 channels"),
        (" true", "", "line 6: crop needs a colon and then a value"),
        ("true", "false", "line 4: the picture comes out 16 wide and 10 high"),
        ("pos_w: 4", "pos_w: 3", "line 7: load_start_pos_w is 3, but must be even"),
        ("pos_h: 2", "pos_h: 6", "line 8: the crop does not fit"),
        ("_w: 16", "_w: 0", "line 6: crop needs the size of the source"),
        ("static", "dynamic", "line 2: dynamic AIPP needs max_src_image_size"),
        ("}", "", "line 1: this aipp_op is never closed"),
        ("}", "resize: true }", "line 10: AIPP does not resize"),
        ("}", "crop: false }", "line 10: crop has another value in line 6"),
        ("}", "related_input_rank: 1 }", "line 10: related_input_rank is 1, but the model has 1 input"),
        ("}\n", "}\n" + GOOD, "line 11: the aipp_op of line 1 is for 'x' too"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line(tmp_path, old, new, message):
    source = identity(tmp_path / "m.onnx").read_bytes()
    assert f"a.cfg, {message}" in error_of(tmp_path, GOOD.replace(old, new), source)


def test_a_file_may_be_laid_out_in_any_way():
    (clean,) = aipp_file.parse(GOOD, "a.cfg")
    for text in (
        " ".join(GOOD.split()),
        GOOD.replace(": ", " :").replace("aipp_op {", "# 配置\naipp_op:{"),
        GOOD.replace("\n", ",  # a note: {\r\n").replace("true", "True").replace("static", '"STATIC"'),
    ):
        assert aipp_file.parse(text, "a.cfg")[0].values == clean.values


def test_a_mangled_file_compiles_or_gives_one_line(tmp_path):
    source = identity(tmp_path / "m.onnx").read_bytes()
    rng = random.Random(0)
    spare = [*'{}:#\n\0é"', "-1", "0", "1", "4097", "1e999", "9" * 5000, "nan", "dynamic", "padding", "crop_size_w"]
    outcomes = set()
    for _ in range(300):
        words = re.findall(r"\w+|\W", GOOD)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(words))
            words[at : at + rng.randint(0, 2)] = [rng.choice(spare + words)]
        message = error_of(tmp_path, "".join(words), source)
        outcomes.add(message is None)
        assert message is None or re.fullmatch(r".*a\.cfg, line \d+: .{10,400}", message)
    assert outcomes == {True, False}


def test_c_has_the_same_calls(toolkit, tmp_path):
    compiled(tmp_path, NV12 | CROPPED | SCALED).rename("static.om")
    compiled(tmp_path, {"aipp_mode": "dynamic", "max_src_image_size": 144})
    text = """
    static aclAippInfo info;
    int main(void) {
        uint32_t fixed, open;
        void *memory;
        OK(aclInit(NULL));
        OK(aclrtSetDevice(0));
        OK(aclmdlLoadFromFile("static.om", &fixed));
        OK(aclmdlGetFirstAippInfo(fixed, 0, &info));
        EXPECT(info.inputFormat, ACL_YUV420SP_U8);
        EXPECT(info.meanChn0, 104);
        EXPECT(info.outDims[0].srcDims.dims[3], 8);
        OK(aclmdlLoadFromFile("m.om", &open));
        OK(aclrtMalloc(&memory, 1024, ACL_MEM_MALLOC_HUGE_FIRST));
        aclmdlDataset *inputs = aclmdlCreateDataset();
        OK(aclmdlAddDatasetBuffer(inputs, aclCreateDataBuffer(memory, 144)));
        OK(aclmdlAddDatasetBuffer(inputs, aclCreateDataBuffer((char *)memory + 512, 512)));
        aclmdlAIPP *settings = aclmdlCreateAIPP(1);
        OK(aclmdlSetAIPPInputFormat(settings, ACL_RGB888_U8));
        OK(aclmdlSetAIPPSrcImageSize(settings, 8, 6));
        OK(aclmdlSetAIPPCscParams(settings, 1, 66, 129, 25, -38, -74, 112, 112, -94, -18, 16, 128, 128, 0, 0, 0));
        EXPECT(aclmdlSetAIPPDtcPixelMin(settings, 0, 0, 255.5f, 0, 0), ACL_ERROR_INVALID_PARAM);
        OK(aclmdlSetInputAIPP(open, inputs, 1, settings));
        EXPECT(aclmdlSetInputAIPP(fixed, inputs, 0, settings), ACL_ERROR_GE_AIPP_MODE_INVALID);
        return 0;
    }
    """
    npudbg("run", toolkit.build("aipp.c", text))
