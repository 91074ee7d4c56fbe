"""The findings about DVPP, each beside its clean twin."""

from pathlib import Path

import numpy as np
import pytest
from model_calls import Loaded, convert
from onnx_models import Net
from pictures import NV21, RGB, Dvpp, saved, scene
from support import D2D, ok, sql


@pytest.fixture
def dvpp(boot):
    return Dvpp(boot("Ascend310P3"))


def from_rt_malloc(dvpp):
    return {"pointer": ok(dvpp.card.rt.malloc(1 << 16, 0))}


REFUSED = {
    "its output is from rt.malloc, at test_pictures.py": from_rt_malloc,
    "takes 8,400 bytes, but the size of its descriptor is 7,500": lambda _: {"size": 100 * 50 * 3 // 2},
    "takes 8,400 bytes, but the buffer from": lambda dvpp: {"pointer": ok(dvpp.media.dvpp_malloc(7500))},
    "must be a multiple of 16": lambda _: {"width_stride": 100},
    "more than the width stride": lambda _: {"width_stride": 96},
    "no multiple of 128": lambda dvpp: {"pointer": ok(dvpp.media.dvpp_malloc(1 << 16)) + 64},
    "needs an even width and height": lambda _: {"width": 99},
    "but must be 10 × 6 to 4096 × 4096": lambda _: {"width": 8},
    "may only be scaled by 1/32 to 16": lambda _: {"width": 4000},
}


def test_memory_that_an_engine_cannot_reach_is_found_without_values(boot):
    dvpp = Dvpp(boot("Ascend310P3", timing_only=True))
    assert dvpp.resize(dvpp.of(scene()), dvpp.picture(96, 64)) == 0
    assert dvpp.sync() == 0
    assert dvpp.resize(dvpp.of(scene()), dvpp.picture(96, 64, **from_rt_malloc(dvpp))) == 0
    assert dvpp.sync() == 507018
    assert [kind for kind, _, _ in dvpp.findings()] == ["bad-picture"]


@pytest.mark.parametrize("why", REFUSED)
def test_what_the_engine_refuses_fails_the_sync_with_one_finding(dvpp, why):
    target = dvpp.picture(**{"width": 100, "height": 50} | REFUSED[why](dvpp))
    assert dvpp.resize(dvpp.of(scene()), target) == 0
    assert dvpp.sync() == 507018
    [(kind, severity, summary)] = dvpp.findings()
    assert (kind, severity) == ("bad-picture", "error")
    assert why in summary


def test_the_twin_of_those_is_clean(dvpp):
    assert dvpp.resize(dvpp.of(scene()), dvpp.picture(100, 50)) == 0
    assert dvpp.sync() == 0
    assert dvpp.findings() == []


@pytest.mark.parametrize(
    ("edges", "why"), [((0, 200, 0, 119), "is not within"), ((1, 100, 0, 119), "even left"), ((0, 199, 0, 119), None)]
)
def test_a_regions_edges_belong_to_it(dvpp, edges, why):
    crop = dvpp.media.dvpp_create_roi_config(*edges)
    ok(
        dvpp.media.dvpp_vpc_crop_async(
            dvpp.channel, dvpp.of(scene()).desc, dvpp.picture(64, 48).desc, crop, dvpp.stream
        )
    )
    dvpp.sync()
    assert [why in summary for _, _, summary in dvpp.findings()] == ([True] if why else [])


TOUCHES = {
    "use-after-free": lambda media, picture: media.dvpp_destroy_pic_desc(picture.desc),
    "host-race": lambda media, picture: media.dvpp_set_pic_desc_width(picture.desc, 32),
}


@pytest.mark.parametrize("kind", TOUCHES)
@pytest.mark.parametrize("waits", [False, True])
def test_a_descriptor_must_stay_as_it_is_until_its_task_is_over(dvpp, kind, waits):
    target = dvpp.picture(64, 48)
    assert dvpp.resize(dvpp.of(scene()), target) == 0
    ok(dvpp.media.dvpp_set_pic_desc_width(target.desc, 64))
    ok(dvpp.media.dvpp_destroy_resize_config(dvpp.config))
    if waits:
        dvpp.sync()
    ok(TOUCHES[kind](dvpp.media, target))
    dvpp.sync()
    assert [found[:2] for found in dvpp.findings()] == ([] if waits else [(kind, "error")])


def test_a_buffer_that_is_freed_in_use_is_found_as_for_any_task(dvpp):
    source = dvpp.of(scene())
    assert dvpp.resize(source, dvpp.picture(64, 48)) == 0
    ok(dvpp.media.dvpp_free(source.pointer))
    dvpp.sync()
    assert [kind for kind, _, _ in dvpp.findings()] == ["use-after-free"]


@pytest.mark.parametrize(
    ("fields", "consequence"),
    [
        ({"width_stride": 208}, "the picture is skewed"),
        ({"height_stride": 120}, "the colours are shifted"),
        ({"format": NV21}, "colours come out wrong"),
        ({}, None),
    ],
)
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_picture_must_be_read_as_it_was_written(dvpp, fields, consequence, is_copied):
    decoded = dvpp.decode(saved(scene()))
    pointer = decoded.pointer
    if is_copied:
        pointer = ok(dvpp.media.dvpp_malloc(decoded.size))
        ok(dvpp.card.rt.memcpy_async(pointer, decoded.size, decoded.pointer, decoded.size, D2D, dvpp.stream))
    source = dvpp.picture(200, 120, **{"width_stride": 256, "height_stride": 128, "pointer": pointer} | fields)
    assert dvpp.resize(source, dvpp.picture(64, 48)) == 0
    assert dvpp.sync() == 0
    assert [consequence in summary for _, _, summary in dvpp.findings()] == ([True] if consequence else [])


@pytest.mark.parametrize(("width_stride", "is_changed", "count"), [(208, False, 1), (256, False, 0), (208, True, 0)])
def test_a_picture_is_followed_to_the_host_and_back(dvpp, width_stride, is_changed, count):
    decoded = dvpp.decode(saved(scene()))
    assert dvpp.sync() == 0
    data = dvpp.download(decoded.pointer, decoded.size)
    pointer = dvpp.upload(data[::-1] if is_changed else data)
    source = dvpp.picture(200, 120, width_stride=width_stride, height_stride=128, pointer=pointer)
    assert dvpp.resize(source, dvpp.picture(64, 48)) == 0
    assert dvpp.sync() == 0
    assert ["skewed" in summary for _, _, summary in dvpp.findings()] == [True] * count


def test_a_buffer_may_be_used_again_for_another_layout(dvpp):
    decoded = dvpp.decode(saved(scene()))
    dvpp.sync()
    ok(dvpp.card.rt.memset(decoded.pointer, decoded.size, 9, decoded.size))
    assert dvpp.resize(dvpp.picture(200, 120, pointer=decoded.pointer), dvpp.picture(64, 48)) == 0
    assert dvpp.sync() == 0
    assert dvpp.findings() == []


def test_padding_and_the_rest_of_a_letterbox_need_not_be_written(dvpp):
    media = dvpp.media
    source = dvpp.picture(200, 120)
    rows = np.zeros((180, 200), np.uint8)
    ok(dvpp.card.rt.memcpy2d(source.pointer, 208, rows.ctypes.data, 200, 200, 180, 1))
    box = dvpp.picture(96, 96)
    regions = media.dvpp_create_roi_config(0, 199, 0, 119), media.dvpp_create_roi_config(0, 95, 0, 57)
    ok(media.dvpp_vpc_crop_and_paste_async(dvpp.channel, source.desc, box.desc, *regions, dvpp.stream))
    assert dvpp.sync() == 0
    dvpp.download(box.pointer, box.size)
    assert dvpp.findings() == []


@pytest.mark.parametrize(("second_left", "kinds"), [(48, []), (32, ["stream-race"])])
def test_pastes_from_two_streams_race_only_where_they_overlap(dvpp, second_left, kinds):
    media = dvpp.media
    source = dvpp.of(scene())
    mosaic = dvpp.picture(96, 96)
    crop = media.dvpp_create_roi_config(0, 199, 0, 119)
    for left in (0, second_left):
        paste = media.dvpp_create_roi_config(left, left + 47, 0, 95)
        ok(media.dvpp_vpc_crop_and_paste_async(dvpp.channel, source.desc, mosaic.desc, crop, paste, dvpp.card.stream()))
    ok(dvpp.card.rt.synchronize_device())
    assert [kind for kind, _, _ in dvpp.findings()] == kinds


def test_a_picture_that_nothing_wrote_is_found(dvpp):
    assert dvpp.resize(dvpp.picture(200, 120), dvpp.picture(64, 48)) == 0
    dvpp.sync()
    assert [kind for kind, _, _ in dvpp.findings()] == ["uninitialized-read"]


def model_with_aipp(dvpp, settings):
    """Load a model that takes 96 × 64 pixels through AIPP."""
    net = Net(image=("float32", (1, 3, 64, 96)))
    net.save("m.onnx", net.Relu("image"))
    Path("aipp.cfg").write_text(
        f"aipp_op {{ aipp_mode: static input_format: YUV420SP_U8 csc_switch: true {settings} }}"
    )
    convert("--model=m.onnx", "--framework=5", "--output=m", "--soc_version=Ascend310P3", "--insert_op_conf=aipp.cfg")
    return Loaded(dvpp.card.acl, "m.om")


def run_on(dvpp, model, pointer, size):
    acl = dvpp.card.acl
    assert dvpp.sync() == 0
    inputs = acl.mdl.create_dataset()
    acl.mdl.add_dataset_buffer(inputs, acl.create_data_buffer(pointer, size))
    ok(acl.mdl.execute(model.id, inputs, model.outputs))


CROPPED = "src_image_size_w: 128 src_image_size_h: 64 crop: true"


@pytest.mark.parametrize(
    ("picture", "settings", "severity", "why"),
    [
        ({}, "", None, None),
        ({"format": NV21}, "", "error", "U and V change places"),
        ({"format": NV21}, "rbuv_swap_switch: true", None, None),
        ({}, "rbuv_swap_switch: true", "warning", "U and V change places"),
        ({"format": RGB}, "", "error", "The model gets noise"),
        ({"width": 128}, "", "error", "skewed"),
        ({"height": 96}, "", "error", "colours are shifted"),
        ({"width_stride": 128}, "", "error", "src_image_size_w: 128"),
        ({"width_stride": 128}, CROPPED, None, None),
        ({"width": 84}, "", "error", "12.5% of what the model gets is padding"),
    ],
)
def test_a_picture_must_fit_the_models_aipp(dvpp, picture, settings, severity, why):
    model = model_with_aipp(dvpp, settings)
    target = dvpp.picture(**{"width": 96, "height": 64} | picture)
    assert dvpp.resize(dvpp.of(scene()), target) == 0
    run_on(dvpp, model, target.pointer, target.size)
    assert [(found[1], why in found[2]) for found in dvpp.findings()] == ([(severity, True)] if why else [])


def test_the_advice_names_the_size_that_aipp_reads_and_not_the_one_that_it_crops_to(dvpp):
    model = model_with_aipp(dvpp, CROPPED)
    target = dvpp.picture(160, 64)
    assert dvpp.resize(dvpp.of(scene()), target) == 0
    run_on(dvpp, model, target.pointer, target.size)
    [(advice,)] = sql(dvpp.card.finish(), "SELECT message FROM findings WHERE kind = 'bad-picture'")
    assert "have VPC write 128 × 64" in advice


PIXELS = 96 * 64


@pytest.mark.parametrize(
    ("size", "written", "severity", "why"),
    [
        (PIXELS * 3 // 2, PIXELS * 3 // 2, None, None),
        (PIXELS * 12, PIXELS * 12, "warning", "the model's own input in float32"),
        (PIXELS * 3, PIXELS * 3, "warning", "the size in RGB888_U8"),
        (PIXELS * 3, PIXELS * 3 // 2, None, None),
        (PIXELS * 2, PIXELS * 2, None, None),
        (PIXELS, PIXELS, "error", "the size in YUV400_U8"),
        (64 * 96 + 64, 64 * 96 + 64, "error", "Give it YUV420SP_U8 of 96 × 64"),
    ],
)
def test_the_size_of_an_upload_shows_that_it_is_not_what_aipp_takes(dvpp, size, written, severity, why):
    acl = dvpp.card.acl
    model = model_with_aipp(dvpp, "")
    pointer = ok(acl.rt.malloc(size, 0))
    ok(acl.rt.memset(pointer, size, 9, written))
    ok(acl.update_data_buffer(acl.mdl.get_dataset_buffer(model.inputs, 0), pointer, size))
    assert acl.mdl.execute(model.id, model.inputs, model.outputs) == (100017 if severity == "error" else 0)
    expected = [("bad-picture", severity, True)] if why else []
    assert [(kind, level, why in message) for kind, level, message in dvpp.findings()] == expected


def test_a_header_in_device_memory_says_that_the_program_may_be_for_a_board(dvpp, capsys):
    file = saved(scene())
    assert dvpp.media.dvpp_jpeg_get_image_info(dvpp.upload(file), len(file))[-1] == 107000
    assert "--run-mode device" in capsys.readouterr().err


@pytest.mark.parametrize("is_repacked", [False, True])
def test_a_copy_into_the_models_input_keeps_the_padding_unless_it_takes_the_planes_apart(dvpp, is_repacked):
    model = model_with_aipp(dvpp, "")
    padded = dvpp.picture(96, 64, height_stride=80)
    assert dvpp.resize(dvpp.of(scene()), padded) == 0
    assert dvpp.sync() == 0
    luma, size = 96 * 64, 96 * 96
    pointer = ok(dvpp.card.rt.malloc(size, 0))
    ok(dvpp.card.rt.memcpy(pointer, size, padded.pointer, luma if is_repacked else size, D2D))
    if is_repacked:
        ok(dvpp.card.rt.memcpy(pointer + luma, size - luma, padded.pointer + 96 * 80, size - luma, D2D))
    run_on(dvpp, model, pointer, size)
    assert len(dvpp.findings()) == (0 if is_repacked else 1)
