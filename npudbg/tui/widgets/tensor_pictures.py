"""A tensor as a heat map, and as the picture that it is. Each character shows two pixels, one above the other."""

from math import prod

import numpy as np

from npudbg.analysis import statistics
from npudbg.kernels.tensors import Array
from npudbg.tui.widgets.lines import Line, Span
from npudbg.tui.widgets.tensor_data import Loaded, shares

_RAMP = ["#2c1a55", "#3b3f88", "#35618d", "#2a7f8e", "#219c89", "#3dbb74", "#8bd646", "#e8e419"]
_SHADES = ".:-=+*#@"
_NONFINITE = -1
_UNKNOWN = -2
_SMALLEST_PICTURE = 16
_MOST_LOPSIDED = 8
_LUMINANCE = (0.299, 0.587, 0.114)


def _pooled(matrix: Array, rows: int, columns: int, how: np.ufunc) -> Array:
    """Reduce or stretch the first two axes to that size."""
    for axis, wanted in enumerate((rows, columns)):
        matrix = how.reduceat(matrix, np.arange(wanted) * matrix.shape[axis] // wanted, axis)
    return matrix


def _means(matrix: Array, rows: int, columns: int) -> Array:
    counts = []
    for length, wanted in zip(matrix.shape, (rows, columns), strict=False):
        counts.append(np.maximum(np.diff(np.arange(wanted) * length // wanted, append=length), 1))
    divisors = np.outer(*counts)
    return np.asarray(_pooled(matrix, rows, columns, np.add) / (divisors if matrix.ndim == 2 else divisors[..., None]))


def _fitted(length: int, room: int) -> int:
    """Return a whole multiple of the length if one fits, and else all the room."""
    return length * (room // length) if length <= room else room


def _heat_cell(upper: int, lower: int, is_plain: bool) -> Span:
    if _NONFINITE in (upper, lower):
        return "!", "fail bar strong"
    if _UNKNOWN in (upper, lower):
        return "?", "muted"
    return (_SHADES[upper], "") if is_plain else ("▀", f"{_RAMP[upper]} on{_RAMP[lower]}")


def heat_map(loaded: Loaded, width: int, height: int, is_plain: bool) -> list[Line]:
    """Draw the last axis across and all others down. A cell shows the mean of the elements under it."""
    shape = (prod(loaded.shape[:-1]), loaded.shape[-1]) if loaded.shape else (1, 1)
    numbers = loaded.numbers.reshape(shape)
    rows_per_line = 1 if is_plain else 2
    room = max(height - 1, 1) * rows_per_line
    columns = _fitted(shape[1], width)
    rows = _fitted(shape[0], room)
    if shape[0] <= room:  # A few rows are not stretched far beyond square cells.
        rows = min(rows, max(2 * shape[0] * max(columns // shape[1], 1), 4))
    is_bad = ~np.isfinite(numbers)
    finite_shares = np.where(is_bad, 0, shares(np.where(is_bad, 0, numbers), loaded.statistics))
    levels = np.clip(_means(finite_shares, rows, columns) * len(_RAMP), 0, len(_RAMP) - 1).astype(int)
    if loaded.known is not None:
        levels[_pooled(~loaded.known.reshape(shape), rows, columns, np.logical_or)] = _UNKNOWN
    levels[_pooled(is_bad, rows, columns, np.logical_or)] = _NONFINITE
    lines = []
    for top in range(0, rows, rows_per_line):
        pairs = zip(levels[top], levels[min(top + rows_per_line, rows) - 1], strict=True)
        lines.append(Line([_heat_cell(upper, lower, is_plain) for upper, lower in pairs]))
    scale = [(shade * 2, "") if is_plain else ("██", colour) for shade, colour in zip(_SHADES, _RAMP, strict=True)]
    low = statistics.number(loaded.statistics.min)
    high = statistics.number(loaded.statistics.max)
    legend = [
        (f"{low} ", "muted"),
        *scale,
        (f" {high}   ", "muted"),
        ("!", "fail bar strong"),
        (" NaN or Inf", "muted"),
    ]
    return [*lines, Line([*legend, (f"   {shape[0]:,} rows × {shape[1]:,}", "muted")])]


def picture_layout(shape: tuple[int, ...]) -> str | None:
    """Return CHW or HWC if the last axes of a shape can be those of a picture with one, three or four channels."""
    if not 3 <= len(shape) <= 4:
        return None

    def is_picture(channels: int, *sides: int) -> bool:
        return channels in (1, 3, 4) and min(sides) >= _SMALLEST_PICTURE and max(sides) <= _MOST_LOPSIDED * min(sides)

    if is_picture(*shape[-3:]):
        return "CHW"
    return "HWC" if is_picture(shape[-1], *shape[-3:-1]) else None


def looks_like_photograph(loaded: Loaded) -> bool:
    """Say whether a tensor is best shown as a picture at once: it has its shape, and neighbouring pixels agree."""
    if picture_layout(loaded.shape) is None or loaded.statistics.nan or loaded.statistics.inf:
        return False
    pixels = _pixels(loaded, 0)
    if pixels.shape[-1] == 4 and loaded.raw.dtype != np.uint8:  # Four attention heads are no picture.
        return False
    return bool(np.abs(np.diff(pixels, axis=1)).mean() < 0.5 * pixels.std())


def _pixels(loaded: Loaded, number: int) -> Array:
    """Return one picture of a batch as height, width and channels, from 0 to 1."""
    image = loaded.numbers.reshape(-1, *loaded.shape[-3:])[number]
    if picture_layout(loaded.shape) == "CHW":
        image = image.transpose(1, 2, 0)
    scaled = image / 255 if loaded.raw.dtype == np.uint8 else shares(image, loaded.statistics)
    return np.asarray(np.nan_to_num(scaled, nan=0, posinf=1, neginf=0))


def picture(loaded: Loaded, number: int, width: int, height: int, is_plain: bool) -> list[Line]:
    """Draw one picture of a batch, as large as fits. Its channels are taken for red, green and blue."""
    pixels = _pixels(loaded, number)
    tall, wide, channels = pixels.shape
    lines_free = max(height - 1, 1)
    scale = min(width / wide, 2 * lines_free / tall)
    columns = max(int(wide * scale), 1)
    line_count = max(int(tall * scale / 2), 1)
    colours = pixels[..., :3] if channels > 1 else pixels.repeat(3, axis=2)
    if is_plain:
        levels = np.clip(_means(colours @ _LUMINANCE, line_count, columns) * (len(_SHADES) + 1), 0, len(_SHADES))
        lines = [Line([("".join(f" {_SHADES}"[level] for level in row), "")]) for row in levels.astype(int).tolist()]
    else:
        rgb = np.clip(_means(colours, 2 * line_count, columns) * 255, 0, 255).astype(int) @ (1 << 16, 1 << 8, 1)
        lines = []
        for upper, lower in zip(rgb[::2].tolist(), rgb[1::2].tolist(), strict=True):
            lines.append(Line([("▀", f"#{one:06x} on#{other:06x}") for one, other in zip(upper, lower, strict=True)]))
    count = loaded.numbers.size // pixels.size
    facts = f"{wide} × {tall}, {picture_layout(loaded.shape)}, {'as RGB' if channels > 1 else 'grey'}"
    if loaded.raw.dtype != np.uint8:
        facts += ", stretched from min to max"
    if count > 1:
        facts = f"← picture {number + 1} of {count} → {facts}"
    return [*lines, Line([(facts, "muted")])]
