"""Pictures for the tests, and the steps that every program takes with DVPP."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from support import D2H, H2D, ok, sql

NV12, NV21, RGB, BGR, RGBA, UNKNOWN = 1, 2, 12, 13, 16, 10000


def up(number, multiple):
    return number + -number % multiple


def scene(width=200, height=120, shift=0):
    """Return a smooth RGB picture in which no two corners and no two channels are alike."""
    y, x = np.mgrid[:height, :width]
    x = x + shift
    waves = 128 + 90 * np.sin(x / 23) * np.cos(y / 17), 40 + 170 * y / height, 210 - 150 * (x % 400) / 400 + y / 9
    return Image.fromarray(np.stack(waves, -1).astype(np.uint8))


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **{"quality": 95} | options)
    return file.getvalue()


def nv12_of(image, width_stride=None, height_stride=None):
    """Return the picture's rows of bytes in NV12, made with Pillow."""
    luma, u, v = image.convert("YCbCr").split()
    width_stride = width_stride or image.width
    height_stride = height_stride or image.height
    data = np.zeros((height_stride * 3 // 2, width_stride), np.uint8)
    data[: image.height, : image.width] = luma
    chroma = data[height_stride : height_stride + image.height // 2, : image.width]
    chroma[:, 0::2] = u.reduce(2)
    chroma[:, 1::2] = v.reduce(2)
    return data


def rgb_of(data, width, height, width_stride, height_stride, swap=False):
    """Return the RGB of NV12, or with `swap` of NV21, made with Pillow."""
    rows = np.frombuffer(data, np.uint8)[: width_stride * height_stride * 3 // 2].reshape(-1, width_stride)
    chroma = [rows[height_stride:, first::2].repeat(2, 0).repeat(2, 1) for first in ((1, 0) if swap else (0, 1))]
    bands = [Image.fromarray(plane[:height, :width]) for plane in (rows, *chroma)]
    return Image.merge("YCbCr", bands).convert("RGB")


def distance(one, other):
    """Return the mean difference of two pictures' bytes."""
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


@dataclass
class Picture:
    desc: int
    pointer: int
    size: int


class Dvpp:
    """A channel and a stream on a card."""

    def __init__(self, card):
        self.card = card
        self.media = media = card.acl.media
        self.stream = card.stream()
        self.channel = media.dvpp_create_channel_desc()
        ok(media.dvpp_create_channel(self.channel))
        self.config = media.dvpp_create_resize_config()

    def upload(self, data, malloc=None):
        data = bytes(data)
        pointer = ok((malloc or self.media.dvpp_malloc)(len(data)))
        ok(self.card.rt.memcpy(pointer, len(data), self.card.acl.util.bytes_to_ptr(data), len(data), H2D))
        return pointer

    def download(self, pointer, size):
        data = bytes(size)
        ok(self.card.rt.memcpy(self.card.acl.util.bytes_to_ptr(data), size, pointer, size, D2H))
        return data

    def picture(self, width=0, height=0, format=NV12, data=None, **fields):
        """Describe a picture with VPC's least strides, in a new buffer. `fields` override any of that."""
        pixel_bytes = {RGB: 3, BGR: 3, RGBA: 4}.get(format, 1)
        fields = {"width_stride": up(width, 16) * pixel_bytes, "height_stride": up(height, 2)} | fields
        rows = fields["height_stride"] * (3 if format in (NV12, NV21) else 2) // 2
        fields.setdefault("size", fields["width_stride"] * rows if data is None else data.nbytes)
        if "pointer" not in fields:
            fields["pointer"] = ok(self.media.dvpp_malloc(fields["size"])) if data is None else self.upload(data)
        desc = fields.pop("desc", None) or self.media.dvpp_create_pic_desc()
        pointer = fields.pop("pointer")
        for name, value in (fields | {"data": pointer, "format": format, "width": width, "height": height}).items():
            ok(getattr(self.media, f"dvpp_set_pic_desc_{name}")(desc, value))
        return Picture(desc, pointer, fields["size"])

    def of(self, image):
        data = nv12_of(image, up(image.width, 16))
        return self.picture(*image.size, data=data)

    def geometry(self, picture):
        names = "width", "height", "width_stride", "height_stride"
        return tuple(getattr(self.media, f"dvpp_get_pic_desc_{name}")(picture.desc) for name in names)

    def shown(self, picture):
        """Return the RGB of a picture in NV12 or NV21, as its descriptor says it lies."""
        swap = self.media.dvpp_get_pic_desc_format(picture.desc) == NV21
        return rgb_of(self.download(picture.pointer, picture.size), *self.geometry(picture), swap)

    def decode(self, file, format=NV12, kind="jpeg", **fields):
        """Queue the decoding of a file into a buffer of the predicted size."""
        host = self.card.acl.util.bytes_to_ptr(file)
        if "size" not in fields:
            fields["size"] = ok(getattr(self.media, f"dvpp_{kind}_predict_dec_size")(host, len(file), format))
        picture = self.picture(format=format, **fields)
        decode = getattr(self.media, f"dvpp_{kind}_decode_async")
        ok(decode(self.channel, self.upload(file), len(file), picture.desc, self.stream))
        return picture

    def resize(self, source, target):
        return self.media.dvpp_vpc_resize_async(self.channel, source.desc, target.desc, self.config, self.stream)

    def sync(self):
        return self.card.rt.synchronize_stream(self.stream)

    def findings(self):
        """End the run, and return its findings other than leaks, as (kind, severity, summary)."""
        return sql(self.card.finish(), "SELECT kind, severity, message FROM findings WHERE kind != 'leak'")
