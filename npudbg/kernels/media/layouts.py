"""The pixel formats, and how a picture lies in memory."""

import re
from typing import NamedTuple

from npudbg.kernels.tensors import Array, Spec

_LABEL = re.compile(r"(\w+) (\d{1,6})x(\d{1,6})")


def aligned(number: int, multiple: int) -> int:
    return number + -number % multiple


class PixelFormat(NamedTuple):
    number: int
    name: str
    constant: str
    """The format's name in C, after `PIXEL_FORMAT_`."""
    packed: str
    """The bytes that repeat along each row of the first plane."""
    chroma: str = ""
    """The order of the two colour channels, if they follow the first plane."""
    across: int = 1
    """How many pixels side by side share one U and one V."""
    down: int = 1
    is_planar: bool = False
    """Whether U and V have a plane each, in place of one that they share."""

    @property
    def is_yuv(self) -> bool:
        return "Y" in self.packed

    @property
    def pixel_bytes(self) -> int:
        """The bytes that a pixel takes in a row of the first plane."""
        return len(self.packed) // max(self.packed.count("Y"), 1)

    @property
    def half_rows(self) -> int:
        """How many halves of a row of bytes all planes together take for each row of pixels."""
        return 2 + (4 // (self.across * self.down) if self.chroma else 0)

    def steps(self, channel: str) -> tuple[int, int]:
        """Return how many pixels one sample of the channel covers, across and down."""
        return (self.across, self.down) if channel in "UV" else (1, 1)


_FORMATS = (
    PixelFormat(0, "GREY", "YUV_400", "Y"),
    PixelFormat(1, "NV12", "YUV_SEMIPLANAR_420", "Y", "UV", 2, 2),
    PixelFormat(2, "NV21", "YVU_SEMIPLANAR_420", "Y", "VU", 2, 2),
    PixelFormat(3, "NV16", "YUV_SEMIPLANAR_422", "Y", "UV", 2),
    PixelFormat(4, "NV61", "YVU_SEMIPLANAR_422", "Y", "VU", 2),
    PixelFormat(5, "NV24", "YUV_SEMIPLANAR_444", "Y", "UV"),
    PixelFormat(6, "NV42", "YVU_SEMIPLANAR_444", "Y", "VU"),
    PixelFormat(7, "YUYV", "YUYV_PACKED_422", "YUYV", across=2),
    PixelFormat(8, "UYVY", "UYVY_PACKED_422", "UYVY", across=2),
    PixelFormat(9, "YVYU", "YVYU_PACKED_422", "YVYU", across=2),
    PixelFormat(10, "VYUY", "VYUY_PACKED_422", "VYUY", across=2),
    PixelFormat(11, "YUV444", "YUV_PACKED_444", "YUV"),
    PixelFormat(12, "RGB", "RGB_888", "RGB"),
    PixelFormat(13, "BGR", "BGR_888", "BGR"),
    PixelFormat(14, "ARGB", "ARGB_8888", "ARGB"),
    PixelFormat(15, "ABGR", "ABGR_8888", "ABGR"),
    PixelFormat(16, "RGBA", "RGBA_8888", "RGBA"),
    PixelFormat(17, "BGRA", "BGRA_8888", "BGRA"),
    PixelFormat(20, "YV12", "YVU_PLANAR_420", "Y", "VU", 2, 2, is_planar=True),
    PixelFormat(1000, "YUV440", "YUV_SEMIPLANAR_440", "Y", "UV", 1, 2),
    PixelFormat(1001, "YVU440", "YVU_SEMIPLANAR_440", "Y", "VU", 1, 2),
)
BY_NUMBER = {one.number: one for one in _FORMATS}
BY_NAME = {one.name: one for one in _FORMATS}
NV12 = BY_NAME["NV12"]
NV21 = BY_NAME["NV21"]
UNKNOWN_FORMAT = 10000


class Region(NamedTuple):
    """A rectangle of pixels. Its edges belong to it."""

    left: int
    right: int
    top: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left + 1

    @property
    def height(self) -> int:
        return self.bottom - self.top + 1

    def __str__(self) -> str:
        return f"left {self.left}, right {self.right}, top {self.top}, bottom {self.bottom}"


class Layout(NamedTuple):
    """A picture in its buffer. The picture is the top left corner, and the rest is padding."""

    format: PixelFormat
    width: int
    height: int
    width_stride: int
    """The bytes from one row to the next."""
    height_stride: int

    @classmethod
    def padded(cls, format: PixelFormat, width: int, height: int, across: int = 1, down: int = 1) -> "Layout":
        """Return the layout whose rows and columns of pixels are rounded up to these multiples."""
        return cls(format, width, height, aligned(width, across) * format.pixel_bytes, aligned(height, down))

    @classmethod
    def of(cls, spec: Spec | None) -> "Layout | None":
        """Return the layout that an operand's format and shape describe, or None if it is no picture."""
        found = _LABEL.fullmatch(spec.format) if spec and spec.dtype == "uint8" and len(spec.shape) == 2 else None
        if spec is None or found is None or found[1] not in BY_NAME:
            return None
        format = BY_NAME[found[1]]
        layout = cls(format, int(found[2]), int(found[3]), spec.shape[1], 2 * spec.shape[0] // format.half_rows)
        return layout if layout.flaw is None and layout.spec.shape == spec.shape else None

    @property
    def spec(self) -> Spec:
        """The picture as an operand: its rows of bytes, with a format such as `NV12 500x375`."""
        rows = self.height_stride * self.format.half_rows // 2
        return Spec("uint8", (rows, self.width_stride), f"{self.format.name} {self.width}x{self.height}")

    @property
    def size_bytes(self) -> int:
        return self.width_stride * self.height_stride * self.format.half_rows // 2

    @property
    def whole(self) -> Region:
        return Region(0, self.width - 1, 0, self.height - 1)

    @property
    def columns(self) -> int:
        """How many pixels a row has room for."""
        pixels = self.width_stride // self.format.pixel_bytes
        return pixels - pixels % self.format.across

    @property
    def flaw(self) -> str | None:
        """Why no buffer can hold such a picture, whatever the engine."""
        format = self.format
        if self.width < 1 or self.height < 1:
            return "it has no pixels"
        if self.columns < self.width:
            row_bytes = aligned(self.width, format.across) * format.pixel_bytes
            return f"a row takes {row_bytes} bytes, which is more than the width stride"
        if self.height_stride < self.height:
            return "the height stride is less than the height"
        if self.height_stride % format.down or (format.chroma and self.width_stride % format.across):
            return f"{format.name} needs even strides"
        return None

    def planes(self, data: Array) -> dict[str, Array]:
        """Return a view of each channel's samples, with the padding, by the channel's letter."""
        format = self.format
        flat = data.reshape(-1)
        first_bytes = self.width_stride * self.height_stride
        first = flat[:first_bytes].reshape(self.height_stride, -1)[:, : self.columns * format.pixel_bytes]
        planes = {}
        for letter in dict.fromkeys(format.packed):
            planes[letter] = first[:, format.packed.index(letter) :: len(format.packed) // format.packed.count(letter)]
        rest = flat[first_bytes : self.size_bytes]
        rows = self.height_stride // format.down
        for at, letter in enumerate(format.chroma):
            planes[letter] = rest.reshape(2, rows, -1)[at] if format.is_planar else rest.reshape(rows, -1)[:, at::2]
        return planes

    def planes_in(self, data: Array, region: Region) -> dict[str, Array]:
        """Return a view of each channel's samples that belong to the region."""
        planes = {}
        for letter, plane in self.planes(data).items():
            across, down = self.format.steps(letter)
            rows = slice(region.top // down, region.bottom // down + 1)
            planes[letter] = plane[rows, region.left // across : region.right // across + 1]
        return planes

    @property
    def strides_text(self) -> str:
        return f"{self.width_stride} × {self.height_stride}"

    def __str__(self) -> str:
        return f"{self.format.name} {self.width} × {self.height} with strides {self.strides_text}"
