"""Scales pictures, and converts their colours. A picture here is its planes, by the letters of their channels."""

import numpy as np

from npudbg.kernels.media.layouts import Layout, Region
from npudbg.kernels.tensors import Array

Planes = dict[str, Array]
BILINEAR = "bilinear"
NEAREST = "nearest"
CORNER_BILINEAR = "corner bilinear"
"""TensorFlow's older filter, which measures from the corners of pixels in place of their centres."""
FILTERS = (BILINEAR, NEAREST, CORNER_BILINEAR)

_BLANK = {"U": 128, "V": 128, "A": 255}
"""What a channel holds that the source lacks."""
_TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32)
"""Full-range BT.601, as in JPEG."""
_TO_RGB = np.linalg.inv(_TO_YUV)
_CHROMA_ZERO = np.array([0, 128, 128], np.float32)


def _bytes(numbers: Array) -> Array:
    return np.asarray(np.clip(numbers + np.float32(0.5), 0, 255), np.uint8)


def _stretched(plane: Array, axis: int, length: int, filter: str) -> Array:
    """Bring one axis to this length. No filter looks at more than two samples, however much it shrinks."""
    old_length = plane.shape[axis]
    if old_length == length:
        return plane
    if filter == NEAREST:
        return np.asarray(plane.take(np.arange(length) * old_length // length, axis))
    half = 0.5 if filter == BILINEAR else 0
    positions = np.clip((np.arange(length) + half) * old_length / length - half, 0, old_length - 1)
    before = positions.astype(np.intp)
    weights = np.expand_dims(positions - before, 1 - axis).astype(np.float32)
    one = plane.take(before, axis).astype(np.float32, copy=False)
    other = plane.take(np.minimum(before + 1, old_length - 1), axis)
    return np.asarray(one + (other - one) * weights)


def resized(plane: Array, shape: tuple[int, ...], filter: str = BILINEAR) -> Array:
    result = _stretched(_stretched(plane, 0, shape[0], filter), 1, shape[1], filter)
    return result if result.dtype == np.uint8 else _bytes(result)


def _full_size(planes: Planes, letters: str, shape: tuple[int, ...], filter: str) -> Array:
    """Return these channels at one size, along a last axis."""
    channels = [
        resized(planes[letter], shape, filter) if letter in planes else np.full(shape, _BLANK[letter], np.uint8)
        for letter in letters
    ]
    return np.stack(channels, -1)


def as_rgb(planes: Planes, shape: tuple[int, ...], filter: str = BILINEAR) -> Array:
    """Return the picture at this height and width, with red, green and blue along a last axis."""
    if "Y" not in planes:
        return _full_size(planes, "RGB", shape, filter)
    return _bytes((_full_size(planes, "YUV", shape, filter) - _CHROMA_ZERO) @ _TO_RGB.T)


def _converted(planes: Planes, shape: tuple[int, ...], filter: str) -> Planes:
    """Return a picture of RGB as YUV, and one of YUV as RGB."""
    if "Y" in planes:
        return split(as_rgb(planes, shape, filter), "RGB")
    return split(_bytes(as_rgb(planes, shape, filter) @ _TO_YUV.T + _CHROMA_ZERO), "YUV")


def split(pixels: Array, letters: str) -> Planes:
    """Return the planes of an array that has its channels along the last axis."""
    return {letter: pixels[..., at] for at, letter in enumerate(letters)}


def paste(planes: Planes, layout: Layout, data: Array, region: Region, filter: str = BILINEAR) -> None:
    """Stretch a picture into a region of a buffer, in that buffer's format."""
    if ("Y" in planes) != layout.format.is_yuv:
        planes = _converted(planes, (region.height, region.width), filter)
    for letter, target in layout.planes_in(data, region).items():
        target[...] = resized(planes[letter], target.shape, filter) if letter in planes else _BLANK[letter]


def laid_out(planes: Planes, layout: Layout, filter: str = BILINEAR) -> Array:
    """Return a new buffer with the picture in it. Its padding is zero, which in YUV is green."""
    data = np.zeros(layout.spec.shape, np.uint8)
    paste(planes, layout, data, layout.whole, filter)
    return data
