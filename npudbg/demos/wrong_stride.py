"""Decodes a JPEG and scales it for a model. It works the decoded picture's strides out itself, and gets them wrong."""

import io
import sys

import acl
from PIL import Image, ImageDraw

from npudbg.demos.pyacl_kit import HOST_TO_DEVICE, check

WIDTH, HEIGHT, SIDE = 400, 300, 224
NV12 = 1


def draw_a_house() -> bytes:
    image = Image.new("RGB", (WIDTH, HEIGHT), "skyblue")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 230, WIDTH, HEIGHT), "tan")
    pen.ellipse((300, 20, 370, 90), "gold")
    pen.rectangle((90, 130, 250, 250), "ivory")
    pen.polygon((70, 130, 170, 50, 270, 130), "firebrick")
    pen.rectangle((150, 180, 190, 250), "navy")
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def describe(data: int, size: int, width: int, height: int, width_stride: int, height_stride: int) -> int:
    desc: int = acl.media.dvpp_create_pic_desc()
    acl.media.dvpp_set_pic_desc_data(desc, data)
    acl.media.dvpp_set_pic_desc_size(desc, size)
    acl.media.dvpp_set_pic_desc_format(desc, NV12)
    acl.media.dvpp_set_pic_desc_width(desc, width)
    acl.media.dvpp_set_pic_desc_height(desc, height)
    acl.media.dvpp_set_pic_desc_width_stride(desc, width_stride)
    acl.media.dvpp_set_pic_desc_height_stride(desc, height_stride)
    return desc


check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
channel = acl.media.dvpp_create_channel_desc()
check(acl.media.dvpp_create_channel(channel))

jpeg = draw_a_house()
coded = check(acl.media.dvpp_malloc(len(jpeg)))
check(acl.rt.memcpy(coded, len(jpeg), acl.util.bytes_to_ptr(jpeg), len(jpeg), HOST_TO_DEVICE))
size = check(acl.media.dvpp_jpeg_predict_dec_size(acl.util.bytes_to_ptr(jpeg), len(jpeg), NV12))
pixels = check(acl.media.dvpp_malloc(size))
decoded = describe(pixels, size, WIDTH, HEIGHT, 0, 0)
check(acl.media.dvpp_jpeg_decode_async(channel, coded, len(jpeg), decoded, stream))
check(acl.rt.synchronize_stream(stream))

strides = WIDTH, HEIGHT  # The bug: these suit VPC, but the decoder has padded further.
if "--fixed" in sys.argv:
    strides = acl.media.dvpp_get_pic_desc_width_stride(decoded), acl.media.dvpp_get_pic_desc_height_stride(decoded)
source = describe(pixels, size, WIDTH, HEIGHT, *strides)
scaled = check(acl.media.dvpp_malloc(SIDE * SIDE * 3 // 2))
target = describe(scaled, SIDE * SIDE * 3 // 2, SIDE, SIDE, SIDE, SIDE)
check(acl.media.dvpp_vpc_resize_async(channel, source, target, acl.media.dvpp_create_resize_config(), stream))
check(acl.rt.synchronize_stream(stream))
print(f"Scaled {WIDTH} x {HEIGHT} to {SIDE} x {SIDE}. Every call returned 0.")

for buffer in (coded, pixels, scaled):
    check(acl.media.dvpp_free(buffer))
check(acl.media.dvpp_destroy_channel(channel))
check(acl.rt.destroy_stream(stream))
check(acl.rt.reset_device(0))
check(acl.finalize())
