"""VPC, JPEG and PNG, against Pillow and plain NumPy."""

import io
import sys

import numpy as np
import pytest
from pictures import BGR, NV12, NV21, RGB, RGBA, UNKNOWN, Dvpp, distance, nv12_of, saved, scene, up
from PIL import Image, ImageOps
from support import H2D, ok, sql

from npudbg.errors import NpudbgError
from npudbg.kernels.media import pixels
from npudbg.kernels.media.layouts import BY_NUMBER, Layout

AICPU_EXCEPTION = 507018


@pytest.fixture
def dvpp(boot):
    return Dvpp(boot("Ascend310P3"))


@pytest.mark.parametrize(("chip", "stride"), [("Ascend910A", 256), ("Ascend310P3", 192), ("Ascend910B3", 192)])
@pytest.mark.parametrize("format", [NV12, NV21])
def test_a_jpeg_is_decoded_with_the_chips_strides(boot, chip, stride, format):
    dvpp = Dvpp(boot(chip))
    file = saved(scene(130, 100))
    picture = dvpp.decode(file, format)
    assert dvpp.geometry(picture) == (0, 0, 0, 0)
    assert dvpp.sync() == 0
    assert dvpp.geometry(picture) == (130, 100, stride, 112)
    assert distance(dvpp.shown(picture), Image.open(io.BytesIO(file))) < 1.5
    assert dvpp.findings() == []


@pytest.mark.parametrize(("chip", "stride"), [("Ascend310P3", 192), ("Ascend310B1", 256), ("Ascend910B3", 256)])
def test_a_library_that_declares_a_stride_of_128_works(boot, chip, stride):
    dvpp = Dvpp(boot(chip))
    picture = dvpp.decode(saved(scene(130, 100)), width_stride=256, height_stride=112)
    assert dvpp.sync() == 0
    assert dvpp.geometry(picture)[2] == stride


@pytest.mark.parametrize(("chip", "size"), [("Ascend910A", (130, 98)), ("Ascend310P3", (132, 100))])
def test_odd_sides_are_rounded_to_even(boot, chip, size):
    dvpp = Dvpp(boot(chip))
    picture = dvpp.decode(saved(scene(131, 99)))
    assert dvpp.sync() == 0
    assert dvpp.geometry(picture)[:2] == size
    assert distance(dvpp.shown(picture), scene(131, 99).crop((0, 0, *size))) < 5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_turned_upright(dvpp, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(scene(96, 64), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert ok(dvpp.media.dvpp_jpeg_get_image_info(dvpp.card.acl.util.bytes_to_ptr(file), len(file))) == (
        *upright.size,
        3,
    )
    picture = dvpp.decode(file)
    assert dvpp.sync() == 0
    assert distance(dvpp.shown(picture), upright) < 2


@pytest.mark.parametrize(("mode", "subsampling", "css", "format"), [("RGB", 0, 0, 6), ("RGB", 1, 1, 4), ("L", 0, 3, 0)])
def test_the_format_unknown_keeps_the_files_sampling(dvpp, mode, subsampling, css, format):
    image = scene(64, 48).convert(mode)
    file = saved(image, subsampling=subsampling)
    assert ok(dvpp.media.dvpp_jpeg_get_image_info_v2(dvpp.card.acl.util.bytes_to_ptr(file), len(file)))[3] == css
    own = dvpp.decode(file, UNKNOWN)
    assert dvpp.sync() == 0
    assert dvpp.media.dvpp_get_pic_desc_format(own.desc) == format
    converted = dvpp.picture(64, 48)
    assert dvpp.resize(own, converted) == 0
    assert dvpp.sync() == 0
    assert distance(dvpp.shown(converted), image.convert("RGB")) < 2


def test_a_file_may_still_be_on_its_way_at_the_call(dvpp):
    rt = dvpp.card.rt
    file = saved(scene())
    pinned = ok(rt.malloc_host(len(file)))
    ok(rt.memcpy(pinned, len(file), dvpp.card.acl.util.bytes_to_ptr(file), len(file), 0))
    coded = dvpp.upload(saved(scene(64, 64)).ljust(len(file)))
    dvpp.card.slow(dvpp.stream)
    ok(rt.memcpy_async(coded, len(file), pinned, len(file), H2D, dvpp.stream))
    picture = dvpp.picture(size=1 << 16)
    ok(dvpp.media.dvpp_jpeg_decode_async(dvpp.channel, coded, len(file), picture.desc, dvpp.stream))
    assert dvpp.sync() == 0
    assert distance(dvpp.shown(picture), scene()) < 2


BAD_JPEGS = {
    "is progressive": lambda: saved(scene(), progressive=True),
    "is truncated": lambda: saved(scene())[:2000],
    "whole JPEG header": lambda: saved(scene())[:100],
    "do not start with": lambda: saved(scene(), "PNG"),
    "stored as CMYK": lambda: saved(scene().convert("CMYK")),
    "is arithmetic-coded": lambda: saved(scene()).replace(b"\xff\xc0", b"\xff\xc9", 1),
    "each side must be 32": lambda: saved(scene(16, 16)),
}


@pytest.mark.parametrize("why", BAD_JPEGS)
def test_a_jpeg_that_cannot_be_decoded_fails_at_the_sync(dvpp, why):
    dvpp.decode(BAD_JPEGS[why](), size=1 << 16)
    assert dvpp.sync() == AICPU_EXCEPTION
    assert why in dvpp.card.acl.get_recent_err_msg()
    [(kind, _, summary)] = dvpp.findings()
    assert kind == "bad-picture"
    assert why in summary


def test_the_header_calls_give_the_cards_codes(dvpp):
    pointer_to = dvpp.card.acl.util.bytes_to_ptr
    progressive = saved(scene(), progressive=True)
    assert dvpp.media.dvpp_jpeg_get_image_info(pointer_to(progressive), 100) == (0, 0, 0, 500001)
    assert dvpp.media.dvpp_jpeg_get_image_info(0, 100) == (0, 0, 0, 100000)
    assert dvpp.media.dvpp_jpeg_get_image_info_v2(pointer_to(progressive), len(progressive))[-1] == 148052
    assert dvpp.media.dvpp_jpeg_predict_dec_size(pointer_to(progressive), len(progressive), RGB) == (0, 100027)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_no_damaged_file_does_more_than_fail(dvpp, kind):
    random = np.random.default_rng(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    whole = np.frombuffer(saved(scene(48, 48), kind, exif=exif), np.uint8)
    codes = set()
    for _ in range(150):
        damaged = whole.copy()
        damaged[random.integers(0, 700, 2)] = random.integers(0, 256, 2)
        dvpp.decode(damaged.tobytes(), UNKNOWN, kind.lower(), size=1 << 16)
        codes.add(dvpp.sync())
    assert codes == {0, AICPU_EXCEPTION}


@pytest.mark.parametrize(("mode", "format"), [("RGB", RGB), ("L", RGB), ("P", RGB), ("RGBA", RGBA), ("RGBA", RGB)])
def test_a_png_is_decoded_exactly(dvpp, mode, format):
    image = scene(70, 41).convert(mode)
    picture = dvpp.decode(saved(image, "PNG"), format, "png")
    assert dvpp.sync() == 0
    channels = 4 if format == RGBA else 3
    assert dvpp.geometry(picture) == (70, 41, 128 * channels, 48)
    found = np.frombuffer(dvpp.download(picture.pointer, picture.size), np.uint8).reshape(48, 128, channels)
    assert np.array_equal(found[:41, :70], image.convert("RGBA"[:channels]))


def test_the_length_of_an_encoded_jpeg_comes_when_its_task_ends(dvpp):
    media = dvpp.media
    source = dvpp.of(scene())
    config = media.dvpp_create_jpege_config()
    ok(media.dvpp_set_jpege_config_level(config, 100))
    capacity = ok(media.dvpp_jpeg_predict_enc_size(source.desc, config))
    assert capacity == 2 << 20
    file = ok(media.dvpp_malloc(capacity))
    size = np.array([capacity], np.int32).tobytes()
    size_pointer = dvpp.card.acl.util.bytes_to_ptr(size)
    ok(media.dvpp_jpeg_encode_async(dvpp.channel, source.desc, file, size_pointer, config, dvpp.stream))
    assert np.frombuffer(size, np.int32)[0] == capacity
    assert dvpp.sync() == 0
    encoded = dvpp.download(file, capacity)[: np.frombuffer(size, np.int32)[0]]
    assert encoded.endswith(b"\xff\xd9")
    assert distance(Image.open(io.BytesIO(encoded)), scene()) < 2
    assert dvpp.findings() == []


@pytest.mark.parametrize("size", [(64, 48), (300, 226), (200, 120)])
def test_bilinear_resizing_samples_as_pillows_transform_does(dvpp, size):
    noise = np.random.default_rng(0).integers(0, 256, (180, 208), np.uint8)
    target = dvpp.picture(*size)
    assert dvpp.resize(dvpp.picture(200, 120, data=noise), target) == 0
    assert dvpp.sync() == 0
    found = np.frombuffer(dvpp.download(target.pointer, target.size), np.uint8).reshape(-1, up(size[0], 16))
    luma = Image.fromarray(noise[:120, :200]).convert("F")
    expected = luma.transform(size, Image.Transform.EXTENT, (0, 0, 200, 120), Image.Resampling.BILINEAR)
    assert np.abs(found[: size[1], : size[0]] - np.asarray(expected)).max() <= 0.51


def test_nearest_resizing_picks_pixels(dvpp):
    noise = np.random.default_rng(0).integers(0, 256, (144, 192), np.uint8)
    target = dvpp.picture(64, 32)
    ok(dvpp.media.dvpp_set_resize_config_interpolation(dvpp.config, 2))
    assert dvpp.resize(dvpp.picture(192, 96, data=noise), target) == 0
    assert dvpp.sync() == 0
    assert dvpp.download(target.pointer, 64 * 32) == noise[:96:3, ::3].tobytes()


def test_vpc_converts_between_bgr_and_nv12(dvpp):
    image = scene(64, 48)
    yuv = dvpp.picture(64, 48)
    rgb = dvpp.picture(64, 48, RGB)
    assert dvpp.resize(dvpp.picture(64, 48, BGR, np.asarray(image)[..., ::-1].copy()), yuv) == 0
    assert dvpp.media.dvpp_vpc_convert_color_async(dvpp.channel, yuv.desc, rgb.desc, dvpp.stream) == 0
    assert dvpp.sync() == 0
    assert distance(np.frombuffer(dvpp.download(yuv.pointer, yuv.size), np.uint8), nv12_of(image).ravel()) < 1
    assert distance(np.frombuffer(dvpp.download(rgb.pointer, rgb.size), np.uint8), np.ravel(image)) < 1.5


@pytest.mark.parametrize("format", BY_NUMBER.values(), ids=lambda format: format.name)
def test_every_format_keeps_a_picture(format):
    image = scene(50, 30).convert("L").convert("RGB") if format.name == "GREY" else scene(50, 30)
    layout = Layout.padded(format, 50, 30, 16, 16)
    data = pixels.laid_out(pixels.split(np.asarray(image), "RGB"), layout)
    assert Layout.of(layout.spec) == layout
    assert distance(pixels.as_rgb(layout.planes_in(data, layout.whole), (30, 50)), image) < 1


def test_a_paste_leaves_the_rest_of_its_output(dvpp):
    media = dvpp.media
    target = dvpp.picture(96, 96, data=np.full(96 * 144, 77, np.uint8))
    crop = media.dvpp_create_roi_config(20, 83, 10, 57)
    paste = media.dvpp_create_roi_config(16, 79, 24, 71)
    source = dvpp.of(scene())
    ok(media.dvpp_vpc_crop_and_paste_async(dvpp.channel, source.desc, target.desc, crop, paste, dvpp.stream))
    assert dvpp.sync() == 0
    whole = nv12_of(scene())
    expected = np.full((144, 96), 77, np.uint8)
    expected[24:72, 16:80] = whole[10:58, 20:84]
    expected[96 + 12 : 96 + 36, 16:80] = whole[120 + 5 : 120 + 29, 20:84]
    assert dvpp.download(target.pointer, target.size) == expected.tobytes()


def test_a_batch_crops_each_input_as_often_as_its_count_says(dvpp):
    media = dvpp.media
    images = scene(), scene(shift=70)
    sources = media.dvpp_create_batch_pic_desc(2)
    targets = media.dvpp_create_batch_pic_desc(3)
    for index, image in enumerate(images):
        dvpp.picture(200, 120, data=nv12_of(image, 208), desc=media.dvpp_get_pic_desc(sources, index))
    outputs = [dvpp.picture(64, 48, desc=media.dvpp_get_pic_desc(targets, index)) for index in range(3)]
    crops = [media.dvpp_create_roi_config(left, left + 63, 0, 47) for left in (0, 40, 80)]
    assert media.dvpp_vpc_batch_crop_async(dvpp.channel, sources, [1, 2], targets, crops, dvpp.stream) == (targets, 0)
    assert dvpp.sync() == 0
    for output, image, left in zip(outputs, (images[0], images[1], images[1]), (0, 40, 80), strict=True):
        assert distance(dvpp.shown(output), image.crop((left, 0, left + 64, 48))) < 2
    assert media.dvpp_vpc_batch_crop_async(dvpp.channel, sources, [2, 2], targets, crops, dvpp.stream)[1] == 100000
    with pytest.raises(ValueError, match="1 to 256"):
        media.dvpp_vpc_batch_crop_async(dvpp.channel, sources, [], targets, crops, dvpp.stream)
    assert media.dvpp_destroy_batch_pic_desc(targets) == 0


def test_what_the_host_refuses_at_the_call(boot):
    dvpp = Dvpp(boot("Ascend910A"))
    source = dvpp.of(scene())
    assert dvpp.resize(source, dvpp.picture(64, 48, RGB)) == 100027
    assert dvpp.resize(source, dvpp.picture(64, 48, pointer=0)) == 100000
    ok(dvpp.media.dvpp_set_resize_config_interpolation(dvpp.config, 5))
    assert dvpp.resize(source, dvpp.picture(64, 48)) == 100000
    ok(dvpp.media.dvpp_set_resize_config_interpolation(dvpp.config, 4))
    ok(dvpp.media.dvpp_destroy_channel(dvpp.channel))
    assert dvpp.resize(source, dvpp.picture(64, 48)) == 100000
    assert "has no channel" in dvpp.card.acl.get_recent_err_msg()


@pytest.mark.parametrize(("chip", "rate", "engines"), [("Ascend310P3", 360, 12), ("Ascend310B1", 800, 2)])
def test_vpc_has_the_published_throughput(boot, chip, rate, engines):
    dvpp = Dvpp(boot(chip, timing_only=True))
    source = dvpp.picture(1920, 1080)
    for _ in range(engines + 1):
        dvpp.stream = dvpp.card.stream()
        assert dvpp.resize(source, dvpp.picture(224, 224)) == 0
    ok(dvpp.card.rt.synchronize_device())
    tasks = sql(dvpp.card.finish(), "SELECT dur_ns, contention_ns > 0 FROM tasks WHERE resource = 'vpc' ORDER BY id")
    assert [round(1e9 / duration_ns) for duration_ns, _ in tasks] == [rate] * (engines + 1)
    assert [waited for _, waited in tasks] == [0] * engines + [1]


def test_without_pillow_a_call_says_what_to_install(dvpp, monkeypatch):
    file = saved(scene())
    monkeypatch.setitem(sys.modules, "PIL.JpegImagePlugin", None)
    with pytest.raises(NpudbgError, match=r"pip install 'npudbg\[media\]'"):
        dvpp.decode(file)
