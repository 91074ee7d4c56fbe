"""JPEG and PNG, as DVPP's engines read and write them."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from npudbg.kernels.media import pixels
from npudbg.kernels.media.layouts import BY_NAME, Layout, PixelFormat
from npudbg.kernels.media.libraries import pillow
from npudbg.kernels.media.pixels import Planes
from npudbg.kernels.tensors import Array

SMALLEST = 32
LARGEST = {"JPEG": 8192, "PNG": 4096}
UNKNOWN_SAMPLING = 1000
_SAMPLINGS = {(1, 1): 0, (2, 1): 1, (2, 2): 2, (1, 2): 4, (4, 1): 5}
"""The value of `ACL_JPEG_CSS_`, by how many pixels share their colour across and down."""
_GREY = 3
_OWN_FORMATS = {0: "NV42", 1: "NV61", 2: "NV21", _GREY: "GREY", 4: "YVU440"}
_ORIENTATION_TAG = 0x0112
_FIRST_TURNED_ORIENTATION = 5
_START_OF_SCAN = 0xDA
_ARITHMETIC_FRAMES = (0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF)
END_OF_JPEG = b"\xff\xd9"
_PNG_COMPONENTS = {"1": 1, "L": 1, "I;16": 1, "LA": 2, "RGBA": 4}


class BadFile(Exception):
    """Coded bytes that an engine cannot decode. The message says why, and `advice` what to do."""

    def __init__(self, why: str, advice: str) -> None:
        super().__init__(why)
        self.advice = advice


class Header(NamedTuple):
    """What the start of a file says. The width and height are those after turning it upright."""

    width: int
    height: int
    components: int
    sampling: int = UNKNOWN_SAMPLING
    has_alpha: bool = False
    unsupported: str | None = None
    """What it is that the engine cannot decode, such as `progressive`."""

    @property
    def own_format(self) -> PixelFormat:
        """The format that keeps a JPEG's sampling."""
        return BY_NAME[_OWN_FORMATS.get(self.sampling, "NV21")]


@contextmanager
def _reading(why: str) -> Iterator[None]:
    """Turn what Pillow raises for bad bytes into a BadFile. Its warnings are no business of the program."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error) as error:
        advice = "Check the file, and that all its bytes were copied and are counted in the size."
        raise BadFile(f"{why} ({error})", advice) from None


def _open(kind: str, data: bytes) -> Any:
    plugin = pillow(f"{kind.title()}ImagePlugin")
    with _reading(f"its {len(data):,} bytes do not start with a whole {kind} header"):
        return getattr(plugin, f"{kind.title()}ImageFile")(io.BytesIO(data))


def _markers(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the marker and the offset of each segment of a JPEG, up to its first scan."""
    offset = 2
    while offset + 4 <= len(data):
        if data[offset] != 0xFF or data[offset + 1] in (0, 0xFF):
            offset += 1
            continue
        yield data[offset + 1], offset
        if data[offset + 1] == _START_OF_SCAN:
            return
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])


def _sampling(image: Any) -> int:
    factors = [(across, down) for _, across, down, _ in image.layer]
    if len(factors) == 1:
        return _GREY
    if len(factors) != 3 or factors[1] != factors[2] or 0 in factors[1]:
        return UNKNOWN_SAMPLING
    return _SAMPLINGS.get((factors[0][0] / factors[1][0], factors[0][1] / factors[1][1]), UNKNOWN_SAMPLING)


def _orientation(image: Any) -> int:
    try:
        with _reading("its EXIF data is damaged"):
            found = image.getexif().get(_ORIENTATION_TAG)
    except BadFile:
        return 1
    return int(found) if found in range(1, 9) else 1


def _jpeg_header(image: Any, data: bytes) -> Header:
    sampling = _sampling(image)
    unsupported = None
    if image.info.get("progressive"):
        unsupported = "progressive"
    elif any(marker in _ARITHMETIC_FRAMES for marker, _ in _markers(data)):
        unsupported = "arithmetic-coded"
    elif image.mode == "CMYK" or (image.mode == "RGB" and image.info.get("adobe_transform") == 0):
        unsupported = f"stored as {image.mode}"
    elif sampling not in _OWN_FORMATS:
        unsupported = "sampled otherwise than 444, 422, 420, 440 or 400"
    width, height = image.size[::-1] if _orientation(image) >= _FIRST_TURNED_ORIENTATION else image.size
    return Header(width, height, image.layers, sampling, unsupported=unsupported)


def header_of(kind: str, data: bytes) -> Header:
    """Read the header of a file whose kind is JPEG or PNG."""
    image = _open(kind, data)
    if kind == "JPEG":
        return _jpeg_header(image, data)
    components = _PNG_COMPONENTS.get(image.mode, 3)
    return Header(image.width, image.height, components, has_alpha=image.has_transparency_data)


def check_decodable(kind: str, header: Header) -> None:
    if header.unsupported:
        advice = "Save the file as a baseline YCbCr JPEG, as Pillow does by default, or decode it on the host."
        raise BadFile(f"the JPEG is {header.unsupported}, which the decoder does not support", advice)
    if min(header.width, header.height) < SMALLEST or max(header.width, header.height) > LARGEST[kind]:
        why = f"the {kind} is {header.width} × {header.height}, but each side must be {SMALLEST} to {LARGEST[kind]}"
        raise BadFile(why, "Decode such a file on the host.")


def _upright(plane: Array, orientation: int) -> Array:
    if orientation >= _FIRST_TURNED_ORIENTATION:
        plane = plane.T
    if orientation in (2, 3, 6, 7):
        plane = plane[:, ::-1]
    return plane[::-1] if orientation in (3, 4, 7, 8) else plane


def _decode_jpeg(image: Any, data: bytes, format: PixelFormat) -> Planes:
    scan_offset = max(offset for _, offset in _markers(data))
    if data.rfind(END_OF_JPEG) < scan_offset:
        advice = "Check that the file is whole, and that the size counts all its bytes."
        raise BadFile(f"the JPEG is truncated: its {len(data):,} bytes end in the middle of the picture", advice)
    orientation = _orientation(image)
    steps = format.steps("U")[:: -1 if orientation >= _FIRST_TURNED_ORIENTATION else 1]
    image.draft("YCbCr", None)
    with _reading("the JPEG is damaged"):
        luma, *chroma = (image.convert("YCbCr") if image.mode == "RGB" else image).split()
    bands = [luma, *(band.reduce(steps) for band in chroma)]
    return {letter: _upright(np.asarray(band), orientation) for letter, band in zip("YUV", bands, strict=False)}


def _decode_png(image: Any) -> Planes:
    with _reading("the PNG is truncated or damaged"):
        if image.mode == "I;16":
            return dict.fromkeys("RGB", (np.asarray(image) >> 8).astype(np.uint8))
        return pixels.split(np.asarray(image.convert("RGBA")), "RGBA")


def decode(kind: str, data: bytes, layout: Layout | None) -> Array:
    """Return a buffer with the file's picture. The layout's size may be the file's, rounded to even."""
    header = header_of(kind, data)
    check_decodable(kind, header)
    if layout is None or max(abs(layout.width - header.width), abs(layout.height - header.height)) > 1:
        raise BadFile("the file was not yet in its buffer at the call", "Copy it there before the call.")
    image = _open(kind, data)
    planes = _decode_jpeg(image, data, layout.format) if kind == "JPEG" else _decode_png(image)
    result = np.zeros(layout.spec.shape, np.uint8)
    for letter, target in layout.planes_in(result, layout.whole).items():
        if letter not in planes:
            target[...] = 128
            continue
        plane = planes[letter][: target.shape[0], : target.shape[1]]
        missing = [(0, wanted - length) for wanted, length in zip(target.shape, plane.shape, strict=True)]
        target[...] = plane if plane.shape == target.shape else np.pad(plane, missing, "edge")
    return result


def encode_jpeg(layout: Layout, data: Array, quality: int) -> bytes:
    library = pillow()
    planes = layout.planes_in(data, layout.whole)
    bands = []
    for letter in "YUV":
        across, down = layout.format.steps(letter)
        repeated = planes[letter].repeat(down, 0).repeat(across, 1)
        bands.append(library.fromarray(repeated[: layout.height, : layout.width]))
    file = io.BytesIO()
    subsampling = "4:2:0" if layout.format.down == 2 else "4:2:2"
    library.merge("YCbCr", bands).save(file, "JPEG", quality=quality, subsampling=subsampling)
    return file.getvalue()
