"""Buffers and tensors as the pictures that they hold."""

from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from npudbg.analysis import origin, values
from npudbg.analysis.work import operand_of, work_of
from npudbg.kernels import aipp
from npudbg.kernels.effects import raw_bytes
from npudbg.kernels.media import pixels
from npudbg.kernels.media.layouts import Layout, Region
from npudbg.kernels.media.libraries import pillow
from npudbg.kernels.media.models import AippInput, inputs_of_aipp
from npudbg.kernels.tensors import Array, widened
from npudbg.trace import rows
from npudbg.trace.reader import Trace

_SMALLEST_SIDE = 16
_MOST_LOPSIDED = 8
_FEWEST_BYTES = 90


class Framing(NamedTuple):
    """Where one picture lies in an operand's bytes. What is outside the region is padding, or is not read."""

    layout: Layout
    region: Region
    offset: int = 0

    @classmethod
    def of(cls, layout: Layout) -> "Framing":
        return cls(layout, layout.whole)

    @property
    def caption(self) -> str:
        layout = self.layout
        if self.region == layout.whole:
            return str(layout)
        region = self.region
        return f"{layout}, of which {region.width} × {region.height} from ({region.left}, {region.top}) is read"


class Picture(NamedTuple):
    rgb: Array
    """The picture's bytes, by row, column and colour channel."""
    caption: str
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The pixels of padding on its left, on its right, above it and below it."""


def _framings_for_aipp(trace: Trace, task: rows.Task, operands: Mapping[str, rows.Operand]) -> Sequence[AippInput]:
    settings = values.operand_values(trace, task, operands["in1"]).array if "in1" in operands else None
    return inputs_of_aipp(work_of(trace, task.launch_id).recipe.problem, [None, settings])


def _layout_from_writer(trace: Trace, task: rows.Task, source: rows.Operand) -> Layout | None:
    """Return the layout with which DVPP wrote what a copy reads, if the copy takes that picture whole."""
    if source.space != "device" or source.pitch or source.size_bytes < _FEWEST_BYTES:
        return None
    hops = origin.chain(trace, source.address or 0, 1, task.moment_before)
    for row in trace.launch(hops[-1].task.launch_id).operands if hops else ():
        layout = Layout.of(operand_of(trace, row).spec)
        if row.is_output and layout and row.address == hops[-1].address and layout.size_bytes <= source.size_bytes:
            return layout
    return None


def framings_of(trace: Trace, task: rows.Task, row: rows.Operand) -> list[Framing]:
    """Return the pictures in an operand of DVPP, in AIPP's input or in a copy of a picture, as its task sees them."""
    if layout := Layout.of(operand_of(trace, row).spec):
        return [Framing.of(layout)]
    if trace.is_imported:
        return []
    launch = trace.launch(task.launch_id)
    operands = {one.name: one for one in launch.operands}
    if launch.plan.op_type == aipp.OP_TYPE and row.name == "in0":
        return [Framing(one.layout, one.region, one.offset) for one in _framings_for_aipp(trace, task, operands)]
    layout = _layout_from_writer(trace, task, operands["in0"]) if launch.plan.kind == "copy" else None
    return [Framing.of(layout)] if layout else []


def in_buffer(array: Array, framing: Framing) -> Picture:
    """Return the picture that the bytes give if they are read so. Nothing is corrected."""
    layout, region, offset = framing
    data = np.frombuffer(raw_bytes(array), np.uint8)[offset : offset + layout.size_bytes]
    rgb = pixels.as_rgb(layout.planes_in(data, region), (region.height, region.width))
    margins = region.left, layout.columns - 1 - region.right, region.top, layout.height_stride - 1 - region.bottom
    return Picture(rgb, framing.caption, margins)


def axes_of(shape: tuple[int, ...]) -> str | None:
    """Return CHW or HWC if the last axes of a shape can be those of a picture with one, three or four channels."""
    if not 3 <= len(shape) <= 4:
        return None

    def is_picture(channels: int, *sides: int) -> bool:
        return channels in (1, 3, 4) and min(sides) >= _SMALLEST_SIDE and max(sides) <= _MOST_LOPSIDED * min(sides)

    if is_picture(*shape[-3:]):
        return "CHW"
    return "HWC" if is_picture(shape[-1], *shape[-3:-1]) else None


def channels_of(array: Array, number: int) -> Array:
    """Return one picture of a tensor as rows, columns and channels, from 0 to 1. Only bytes are not stretched."""
    image = array.reshape(-1, *array.shape[-3:])[number]
    if axes_of(array.shape) == "CHW":
        image = image.transpose(1, 2, 0)
    if array.dtype == np.uint8:
        return np.asarray(image / 255)
    halves = widened(image).astype(np.float64) / 2  # These cannot overflow when they are subtracted.
    finite = halves[np.isfinite(halves)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return np.asarray(np.nan_to_num((halves - low) / ((high - low) or 1), nan=0, posinf=1, neginf=0))


def in_tensor(array: Array, number: int) -> Picture:
    """Return one picture of a tensor that has a picture's shape. Its channels are taken for red, green and blue."""
    channels = channels_of(array, number)
    height, width, count = channels.shape
    colours = channels[..., :3] if count > 1 else channels.repeat(3, axis=2)
    caption = f"{width} × {height}, {axes_of(array.shape)}, {'as RGB' if count > 1 else 'grey'}"
    if array.dtype != np.uint8:
        caption += ", stretched from min to max"
    return Picture(np.rint(colours * 255).astype(np.uint8), caption)


def count_in(array: Array, framings: Sequence[Framing]) -> int:
    """Return how many pictures there are, in a buffer with these framings or else in a tensor."""
    if framings:
        return len(framings)
    return array.size // int(np.prod(array.shape[-3:])) if axes_of(array.shape) else 0


def picture_in(array: Array, framings: Sequence[Framing], number: int) -> Picture:
    return in_buffer(array, framings[number]) if framings else in_tensor(array, number)


def write_png(pictures: Sequence[Picture], file: BinaryIO) -> None:
    """Write the pictures one below the other, without their padding."""
    library = pillow()
    width = max(picture.rgb.shape[1] for picture in pictures)
    rows_of = [np.pad(one.rgb, ((0, 0), (0, width - one.rgb.shape[1]), (0, 0))) for one in pictures]
    library.fromarray(np.concatenate(rows_of)).save(file, "PNG")
