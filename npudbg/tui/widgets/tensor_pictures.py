"""A tensor as a heat map, and as the picture that it is. Each character shows two pixels, one above the other."""

from math import ceil, prod

import numpy as np

from npudbg.analysis import pictures, statistics
from npudbg.kernels.tensors import Array
from npudbg.tui.widgets.lines import Line, Span, wrapped
from npudbg.tui.widgets.tensor_data import Loaded, shares

_RAMP = ["#2c1a55", "#3b3f88", "#35618d", "#2a7f8e", "#219c89", "#3dbb74", "#8bd646", "#e8e419"]
_SHADES = ".:-=+*#@"
_NONFINITE = -1
_UNKNOWN = -2
_PADDING = "╱"
_NARROWEST_CAPTION = 40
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


def looks_like_photograph(loaded: Loaded) -> bool:
    """Say whether a tensor is best shown as a picture at once.

    That is so if it is known to be one, or if it has the shape of one and neighbouring pixels agree.
    """
    if loaded.framings:
        return True
    if not loaded.picture_count or loaded.statistics.nan or loaded.statistics.inf:
        return False
    pixels = pictures.channels_of(loaded.raw.reshape(loaded.shape), 0)
    if pixels.shape[-1] == 4 and loaded.raw.dtype != np.uint8:  # Four attention heads are no picture.
        return False
    return bool(np.abs(np.diff(pixels, axis=1)).mean() < 0.5 * pixels.std())


def _cells(rgb: Array, columns: int, line_count: int, is_plain: bool) -> list[list[Span]]:
    colours = _means(rgb.astype(np.float32), line_count if is_plain else 2 * line_count, columns)
    if is_plain:
        levels = np.clip(colours @ _LUMINANCE / 255 * (len(_SHADES) + 1), 0, len(_SHADES))
        return [[("".join(f" {_SHADES}"[level] for level in row), "")] for row in levels.astype(int).tolist()]
    codes = np.rint(colours).astype(int) @ (1 << 16, 1 << 8, 1)
    return [
        [("▀", f"#{one:06x} on#{other:06x}") for one, other in zip(upper, lower, strict=True)]
        for upper, lower in zip(codes[::2].tolist(), codes[1::2].tolist(), strict=True)
    ]


def _padding(cells: int) -> list[Span]:
    return [(_PADDING * cells, "warn")] if cells else []


def picture(loaded: Loaded, number: int, width: int, height: int, is_plain: bool) -> list[Line]:
    """Draw one picture of a batch, as large as fits. Its padding is hatched, and takes a cell however thin it is."""
    rgb, caption, margins = loaded.picture(number)
    if loaded.picture_count > 1:
        caption = f"← picture {number + 1} of {loaded.picture_count} → {caption}"
    legend = [("  ", ""), *_padding(2), (" padding", "muted")] if any(margins) else []
    below = wrapped(Line([(caption, "muted"), *legend]), max(width, _NARROWEST_CAPTION))
    room = max(height - len(below), 1)
    tall, wide, _ = rgb.shape
    scale = min(width / (wide + sum(margins[:2])), 2 * room / (tall + sum(margins[2:])))
    left, right = (ceil(margin * scale) for margin in margins[:2])
    top, bottom = (ceil(margin * scale / 2) for margin in margins[2:])
    columns = max(min(int(wide * scale), width - left - right), 1)
    line_count = max(min(int(tall * scale / 2), room - top - bottom), 1)
    hatched = Line(_padding(left + columns + right))
    lines = [Line([*_padding(left), *row, *_padding(right)]) for row in _cells(rgb, columns, line_count, is_plain)]
    return [*[hatched] * top, *lines, *[hatched] * bottom, *below]
