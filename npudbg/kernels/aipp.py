"""AIPP, the step in front of a model that turns a picture's bytes into its input: swap, crop, convert, scale, pad."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from npudbg.kernels.operator import KernelFault, Operator, Problem, bad_attr, bad_input
from npudbg.kernels.tensors import Array, Shape, Spec

OP_TYPE = "Aipp"
FORMATS = {"YUV420SP_U8": 1, "XRGB8888_U8": 2, "RGB888_U8": 3, "YUV400_U8": 4}
"""The formats of a picture, with AscendCL's number for each."""
CHANNELS = {"YUV420SP_U8": 3, "XRGB8888_U8": 4, "RGB888_U8": 3, "YUV400_U8": 1}
SIDES = ("left", "right", "top", "bottom")
_LARGEST_FLOAT16 = 65504.0
LIMITS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("src_image_size_w", "src_image_size_h", "crop_size_w", "crop_size_h"), (0, 4096)),
    **dict.fromkeys(("load_start_pos_w", "load_start_pos_h"), (0, 4095)),
    **dict.fromkeys(("input_bias", "output_bias", "mean_chn", "min_chn"), (0, 255)),
    **dict.fromkeys(("var_reci_chn", "padding_value"), (-_LARGEST_FLOAT16, _LARGEST_FLOAT16)),
    **{f"{side}_padding_size": (0, 32) for side in SIDES},
    "matrix": (-32768, 32767),
}
"""The lowest and the highest value of each numeric setting."""


class Objection(NamedTuple):
    """Why settings cannot work, and the settings that are to blame, the likeliest first."""

    why: str
    keys: tuple[str, ...]


class Aipp(Struct, frozen=True):
    """The settings for one picture, under the names of the converter's file. Numbered keys are one tuple here."""

    input_format: str = ""
    src_image_size_w: int = 0
    src_image_size_h: int = 0
    rbuv_swap_switch: bool = False
    ax_swap_switch: bool = False
    crop: bool = False
    load_start_pos_w: int = 0
    load_start_pos_h: int = 0
    crop_size_w: int = 0
    crop_size_h: int = 0
    csc_switch: bool = False
    matrix: tuple[int, ...] = (298, 516, 0, 298, -100, -208, 298, 0, 409)
    input_bias: tuple[int, ...] = (16, 128, 128)
    output_bias: tuple[int, ...] = (16, 128, 128)
    mean_chn: tuple[int, ...] = (0, 0, 0, 0)
    min_chn: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    var_reci_chn: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    padding: bool = False
    left_padding_size: int = 0
    right_padding_size: int = 0
    top_padding_size: int = 0
    bottom_padding_size: int = 0
    padding_value: float = 0.0

    @property
    def region(self) -> tuple[int, int, int, int]:
        """The part of the source that is read: left, top, width and height."""
        if self.crop:
            return self.load_start_pos_w, self.load_start_pos_h, self.crop_size_w, self.crop_size_h
        return 0, 0, self.src_image_size_w, self.src_image_size_h

    @property
    def margins(self) -> tuple[int, ...]:
        """The padding on the left, on the right, at the top and at the bottom."""
        return tuple(getattr(self, f"{side}_padding_size") if self.padding else 0 for side in SIDES)

    @property
    def result_size(self) -> tuple[int, int]:
        """The height and the width of what the model gets."""
        left, right, top, bottom = self.margins
        return self.region[3] + top + bottom, self.region[2] + left + right

    @property
    def stored_shape(self) -> Shape:
        """The rows, columns and bytes for each column of one picture in memory."""
        if self.input_format == "YUV420SP_U8":
            return self.src_image_size_h * 3 // 2, self.src_image_size_w, 1
        return self.src_image_size_h, self.src_image_size_w, CHANNELS[self.input_format]

    @property
    def picture_bytes(self) -> int:
        return Spec("uint8", self.stored_shape).size_bytes

    def sized_for(self, height: int, width: int) -> "Aipp":
        """Return the settings with each size of 0 replaced by what a model of this size needs."""
        left, right, top, bottom = self.margins
        return structs.replace(
            self,
            src_image_size_w=self.src_image_size_w or width,
            src_image_size_h=self.src_image_size_h or height,
            crop_size_w=self.crop_size_w or (width - left - right if self.crop else 0),
            crop_size_h=self.crop_size_h or (height - top - bottom if self.crop else 0),
        )


class AippPort(NamedTuple):
    """An input of a model that goes through static AIPP."""

    input_format: str
    spec: Spec
    """How the bytes of its pictures lie."""
    own_shape: Shape
    """The shape that the model had before AIPP was put in front of it."""


DEFAULTS: dict[str, Any] = structs.asdict(Aipp())
RECORD_BYTES = 4 * sum(np.size(value) for value in DEFAULTS.values())
"""What the settings of one picture take in the extra input of dynamic AIPP: a float32 for each number."""


def out_of_range(settings: Aipp) -> Objection | None:
    for key, (lowest, highest) in LIMITS.items():
        for value in np.ravel(getattr(settings, key)).tolist():
            if not lowest <= value <= highest:
                return Objection(f"{key} is {value:g}, but must be from {lowest:g} to {highest:g}", (key,))
    return None


def _misplaced(settings: Aipp) -> Objection | None:
    """Return what is wrong with the source's size and the region in it."""
    source = f"{settings.src_image_size_w}x{settings.src_image_size_h}"
    for axis, start, size in zip("wh", settings.region[:2], settings.region[2:], strict=True):
        keys = f"src_image_size_{axis}", f"load_start_pos_{axis}", f"crop_size_{axis}"
        whole = getattr(settings, keys[0])
        for key, value in zip(keys, (whole, start, size), strict=True):
            if value % 2 and settings.input_format == "YUV420SP_U8":
                return Objection(f"{key} is {value}, but must be even for YUV420SP_U8", (key, "input_format"))
        if size < 1 or start + size > whole:
            why = f"the crop does not fit into the source of {source}: {keys[1]} is {start}, and {keys[2]} is {size}"
            return Objection(why, (keys[2], keys[1], "crop"))
    return None


def objection_to(settings: Aipp, channels: int, height: int, width: int) -> Objection | None:
    """Return why the settings cannot feed a model's input of these sizes, or None if they can."""
    if settings.input_format not in FORMATS:
        return Objection(f"input_format is not set. Give one of {', '.join(FORMATS)}", ("input_format",))
    if found := out_of_range(settings) or _misplaced(settings):
        return found
    if settings.csc_switch and settings.input_format == "YUV400_U8":
        return Objection("YUV400_U8 has no colours to convert. Turn csc_switch off", ("csc_switch",))
    available = 3 if settings.csc_switch else CHANNELS[settings.input_format]
    if channels > available:
        why = f"the model takes {channels} channels, but {settings.input_format} gives {available}"
        return Objection(why, ("input_format",))
    made_height, made_width = settings.result_size
    if (made_height, made_width) != (height, width):
        axis = "w" if made_width != width else "h"
        why = (
            f"the picture comes out {made_width} wide and {made_height} high, but the model takes one {width} wide and "
            f"{height} high. AIPP does not resize: crop or pad to the model's size, or resize before it"
        )
        return Objection(why, (f"crop_size_{axis}" if settings.crop else "", f"src_image_size_{axis}", "padding"))
    return None


def packed(batch: Sequence[Aipp]) -> Array:
    """Return the bytes of dynamic AIPP's extra input."""
    rows = [np.hstack([FORMATS[one.input_format], *structs.astuple(one)[1:]]) for one in batch]
    return np.array(rows, np.float32).view(np.uint8)


def _unpacked(record: Array) -> Aipp:
    numbers = iter(np.nan_to_num(np.frombuffer(record.tobytes(), np.float32)).tolist())
    number = next(numbers)
    fields: list[Any] = [next((name for name in FORMATS if FORMATS[name] == number), "")]
    for default in list(DEFAULTS.values())[1:]:
        if isinstance(default, tuple):
            fields.append(tuple(type(item)(next(numbers)) for item in default))
        else:
            fields.append(type(default)(next(numbers)))
    return Aipp(*fields)


def from_attrs(attrs: Any) -> Aipp:
    given = {key: attrs[key] for key in DEFAULTS if key in attrs}
    frozen: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    return Aipp(**frozen)


def settings_of(problem: Problem, arrays: Sequence[Array | None] | None = None) -> list[Aipp] | None:
    """Return the settings for each picture of a task, or None if they lie in an input whose values are not given."""
    if problem.optional(1) is None:
        return [from_attrs(problem.attrs)] * problem.attrs["shape"][0]
    records = arrays[1] if arrays else None
    return None if records is None else [_unpacked(record) for record in records]


def sizes_of(shape: Sequence[int], layout: str) -> tuple[int, int, int]:
    """Return the channels, the height and the width of a model's input."""
    return shape[layout.index("C")], shape[layout.index("H")], shape[layout.index("W")]


def _objection(problem: Problem, batch: Sequence[Aipp]) -> str | None:
    sizes = sizes_of(problem.attrs["shape"], problem.attrs["layout"])
    for settings in set(batch):
        if found := objection_to(settings, *sizes):
            return found.why
    needed = sum(settings.picture_bytes for settings in batch)
    if needed > problem.input(0).size_bytes:
        return f"the pictures take {needed:,} bytes, but the input has {problem.input(0).size_bytes:,}"
    return None


def _infer(problem: Problem) -> list[Spec]:
    shape = tuple(problem.attrs["shape"])
    if len(shape) != 4 or problem.attrs["layout"] not in ("NCHW", "NHWC"):
        raise bad_attr("shape must have four sizes, and layout must be NCHW or NHWC")
    records = problem.optional(1)
    if records and (records.dtype, records.shape) != ("uint8", (shape[0], RECORD_BYTES)):
        raise bad_input(f"the settings are {records}, but must be uint8[{shape[0]}, {RECORD_BYTES}]")
    if why := _objection(problem, settings_of(problem) or ()):
        raise bad_attr(why)
    return [Spec("float16", shape)]


def _planes(settings: Aipp, data: Array, keeps_fourth: bool) -> list[Array]:
    """Return the channels of the region after the swaps, each at the region's full size."""
    left, top, width, height = settings.region
    stored = data.reshape(settings.stored_shape)
    pixels = stored[top : top + height, left : left + width]
    planes = list(pixels.transpose(2, 0, 1))
    if settings.input_format == "YUV420SP_U8":
        first_row = settings.src_image_size_h + top // 2
        pairs = stored[first_row : first_row + height // 2, left : left + width, 0]
        order = (1, 0) if settings.rbuv_swap_switch else (0, 1)
        return planes + [pairs[:, at::2].repeat(2, axis=0).repeat(2, axis=1) for at in order]
    fourth = []
    if settings.input_format == "XRGB8888_U8":
        fourth = [planes.pop(3 if settings.ax_swap_switch else 0)]
    if settings.rbuv_swap_switch:
        planes.reverse()
    return fourth + planes if keeps_fourth else planes


def _converted(settings: Aipp, planes: Sequence[Array]) -> list[Array]:
    is_from_yuv = settings.input_format == "YUV420SP_U8"
    wide = [plane.astype(np.int32) for plane in planes]
    if is_from_yuv:
        wide = [plane - bias for plane, bias in zip(wide, settings.input_bias, strict=True)]
    result = []
    for row in range(3):
        first, second, third = settings.matrix[3 * row : 3 * row + 3]
        plane = (first * wide[0] + second * wide[1] + third * wide[2]) >> 8
        if not is_from_yuv:
            plane += settings.output_bias[row]
        result.append(plane.clip(0, 255))
    return result


def _fill(settings: Aipp, data: Array, result: Array) -> None:
    """Make one picture's channels, rows and columns of its bytes."""
    planes = _planes(settings, data, keeps_fourth=len(result) == 4)
    if settings.csc_switch:
        planes = _converted(settings, planes)
    left, _, top, _ = settings.margins
    width, height = settings.region[2:]
    if settings.padding:
        result[...] = settings.padding_value
    for channel in range(len(result)):
        lowest, scale = (float(np.float16(one[channel])) for one in (settings.min_chn, settings.var_reci_chn))
        by_level = ((np.arange(256) - settings.mean_chn[channel] - lowest) * scale).astype(np.float16)
        result[channel, top : top + height, left : left + width] = by_level.take(planes[channel])


def _compute(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    batch = settings_of(problem, arrays) or []
    if problem.optional(1):
        if any(not settings.input_format for settings in batch):
            raise KernelFault("its settings were never written. Call set_input_aipp before the run", operand="in1")
        if why := _objection(problem, batch):
            raise KernelFault(why, operand="in1")
    result = np.empty(problem.attrs["shape"], np.float16)
    channels_first = result.transpose([problem.attrs["layout"].index(axis) for axis in "NCHW"])
    data = arrays[0].reshape(-1)
    for settings, picture in zip(batch, channels_first, strict=True):
        _fill(settings, data[: settings.picture_bytes], np.asarray(picture))
        data = data[settings.picture_bytes :]
    return [result]


OPERATORS = [Operator((OP_TYPE,), (1, 2), ("uint8",), _infer, _compute, {**DEFAULTS, "shape": (), "layout": "NCHW"})]
