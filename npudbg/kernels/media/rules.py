"""What the engines ask of sizes, strides and regions. A card checks these only when the task runs."""

from npudbg.chips.dvpp import Generation
from npudbg.kernels.media.layouts import NV12, NV21, Layout, PixelFormat, Region, aligned
from npudbg.kernels.media.stills import LARGEST, SMALLEST, Header

_SMALLEST_WIDTH = 10
_SMALLEST_HEIGHT = 6
_LARGEST_SIDE = 4096
_LARGEST_INPUT_SIDE = 8192
_LAST_LARGE_FORMAT = 10
_NARROWEST_STRIDE = 32
_LARGEST_STRIDE = 16384
_MOST_SHRUNK = 32
_MOST_STRETCHED = 16


class Refusal(Exception):
    """An engine will fail the task. The message says why, and `advice` what to do."""

    def __init__(self, why: str, advice: str) -> None:
        super().__init__(why)
        self.advice = advice


class WrongMemory(Refusal):
    """The engine cannot reach a buffer, whatever picture it holds."""


def _check_sides(what: str, layout: Layout, least: tuple[int, int], most: tuple[int, int]) -> None:
    if not (least[0] <= layout.width <= most[0] and least[1] <= layout.height <= most[1]):
        raise Refusal(
            f"its {what} is {layout.width} × {layout.height}, but must be {least[0]} × {least[1]} to "
            f"{most[0]} × {most[1]}",
            "Set the descriptor's width and height within those limits.",
        )


def _check_even(what: str, layout: Layout) -> None:
    if layout.width % layout.format.across or layout.height % layout.format.down:
        sides = "width and height" if layout.format.down == 2 else "width"
        why = f"its {what} is {layout.width} × {layout.height}, but {layout.format.name} needs an even {sides}"
        raise Refusal(why, f"Round the {sides} to even.")


def _check_strides(what: str, layout: Layout, alignment: int) -> None:
    """Check the strides of a picture whose rows must have a multiple of this many pixels."""
    format = layout.format
    multiple = alignment * format.pixel_bytes if format.pixel_bytes == 3 else alignment
    why = layout.flaw
    if why is None and layout.width_stride % multiple:
        why = f"the width stride must be a multiple of {multiple}"
    if why is None and not _NARROWEST_STRIDE <= layout.width_stride <= _LARGEST_STRIDE:
        why = f"the width stride must be {_NARROWEST_STRIDE} to {_LARGEST_STRIDE}"
    if why is None and layout.height_stride > _LARGEST_STRIDE:
        why = f"the height stride must be at most {_LARGEST_STRIDE}"
    if why:
        least = Layout.padded(format, layout.width, layout.height, 16, 2)
        raise Refusal(
            f"its {what} is {layout}, but {why}",
            f"Set the strides that the buffer has. The least for this picture are "
            f"{max(least.width_stride, _NARROWEST_STRIDE)} × {least.height_stride}, and the width stride counts bytes.",
        )


def check_vpc_input(dvpp: Generation, layout: Layout) -> None:
    may_be_large = layout.format in (NV12, NV21) if dvpp.is_first else layout.format.number <= _LAST_LARGE_FORMAT
    largest = _LARGEST_INPUT_SIDE if may_be_large else _LARGEST_SIDE
    _check_sides("input", layout, (_SMALLEST_WIDTH, _SMALLEST_HEIGHT), (largest, largest))
    if not dvpp.takes_any_input_stride or layout.flaw:
        _check_strides("input", layout, 16)


def check_vpc_output(dvpp: Generation, layout: Layout) -> None:
    _check_sides("output", layout, (_SMALLEST_WIDTH, _SMALLEST_HEIGHT), (_LARGEST_SIDE, dvpp.tallest_output))
    _check_even("output", layout)
    _check_strides("output", layout, 16)


def check_region(what: str, region: Region, layout: Layout) -> None:
    """Check a region to crop or to paste into. It may take in the pixel that rounds an odd side up to even."""
    advice = "A region's edges belong to it: the whole of a picture is 0, width - 1, 0, height - 1."
    right = min(aligned(layout.width, 2), layout.columns)
    bottom = min(aligned(layout.height, 2), layout.height_stride)
    if not (region.left <= region.right < right and region.top <= region.bottom < bottom):
        raise Refusal(
            f"its {what} region ({region}) is not within the {layout.width} × {layout.height} picture", advice
        )
    is_subsampled = layout.format.across > 1 or layout.format.down > 1
    if is_subsampled and (region.left % 2 or region.top % 2 or region.width % 2 or region.height % 2):
        raise Refusal(
            f"its {what} region ({region}) must have an even left and top, and an odd right and bottom", advice
        )


def check_scale(crop: Region, paste: Region) -> None:
    for old, new in ((crop.width, paste.width), (crop.height, paste.height)):
        if new * _MOST_SHRUNK < old or new > old * _MOST_STRETCHED:
            raise Refusal(
                f"it scales {crop.width} × {crop.height} to {paste.width} × {paste.height}, but each axis may only "
                f"be scaled by 1/{_MOST_SHRUNK} to {_MOST_STRETCHED}",
                "Scale in two steps.",
            )


def check_jpeg_input(layout: Layout) -> None:
    largest = LARGEST["JPEG"]
    _check_sides("input", layout, (SMALLEST, SMALLEST), (largest, largest))
    _check_strides("input", layout, 16)


def decoded_layout(dvpp: Generation, kind: str, header: Header, format: PixelFormat) -> Layout:
    """Return how a decoder lays out a JPEG or a PNG. An odd side that must be even is rounded as the chip does."""
    width, height = header.width, header.height
    layout = Layout.padded(format, width, height, dvpp.jpeg_alignment if kind == "JPEG" else 128, 16)
    if dvpp.is_first:
        return layout._replace(width=width - width % format.across, height=height - height % format.down)
    return layout._replace(width=aligned(width, format.across), height=aligned(height, format.down))
