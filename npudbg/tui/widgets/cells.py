"""A row of terminal cells that charts paint into, and the rulers that charts share."""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import ceil, floor, log2, log10

from rich.cells import cell_len

from npudbg.analysis.timeline import Window
from npudbg.text import plain, time_unit
from npudbg.trace.rows import Task
from npudbg.tui.widgets.lines import Span, cut

LEVELS = " ▁▂▃▄▅▆▇█"
_SHORTEST_CUT_NAME = 9
_CELLS_PER_TICK = 14


class Cells:
    """One row of a picture. The cell after a wide character holds an empty glyph."""

    def __init__(self, count: int) -> None:
        self.glyphs = [" "] * count
        self.inks = [""] * count
        self.tasks: list[Task | None] = [None] * count
        """The task that a click on each cell picks."""

    def put(self, cell: int, glyph: str, ink: str) -> None:
        if 0 <= cell < len(self.glyphs):
            if self.glyphs[cell] == "":
                self.glyphs[cell - 1] = " "
            if self.glyphs[cell + 1 : cell + 2] == [""]:
                self.glyphs[cell + 1] = " "
            self.glyphs[cell] = glyph
            self.inks[cell] = ink

    def fill(self, cells: range, glyph: str, ink: str) -> None:
        cells = range(max(cells.start, 0), min(cells.stop, len(self.glyphs)))
        if cells:
            self.put(cells[0], glyph, ink)  # The two ends may cut a wide character in half.
            self.put(cells[-1], glyph, ink)
            self.glyphs[cells.start : cells.stop] = [glyph] * len(cells)
            self.inks[cells.start : cells.stop] = [ink] * len(cells)

    def write(self, cell: int, text: str, ink: str) -> None:
        for glyph in text:
            width = cell_len(glyph)
            if width and cell >= 0 and cell + width <= len(self.glyphs):
                if width > 1:
                    self.put(cell + 1, " ", ink)
                self.put(cell, glyph, ink)
                if width > 1:
                    self.glyphs[cell + 1] = ""
            cell += width

    def label(self, cells: range, names: list[str], ink: str, centred: bool = False) -> None:
        """Write the first of the names that fits whole. Failing that, cut the last, if enough of it stays to read."""
        room = len(cells)
        if room < 2:
            return
        names = [plain(name) for name in names]
        text = next((name for name in names if cell_len(name) <= room), None)
        if text is None and names and room >= _SHORTEST_CUT_NAME:
            text = cut(names[-1], room)
        if text:
            self.write(cells.start + ((room - cell_len(text)) // 2 if centred else 0), text, ink)

    def bar(self, cells: range, ink: str, names: list[str]) -> None:
        """Paint a solid bar. A thin line on its left edge keeps it apart from its neighbour, even without colour."""
        if cells:
            self.fill(cells, " ", f"{ink} bar")
            self.put(cells[0], "▏", f"{ink} bar")
            self.label(cells[1:], names, f"{ink} bar")

    def is_blank(self, cells: range) -> bool:
        if cells.start < 0 or cells.stop > len(self.glyphs):
            return False
        return all(self.glyphs[cell] == " " and not self.inks[cell] for cell in cells)

    def copy(self) -> "Cells":
        duplicate = Cells(0)
        duplicate.glyphs = self.glyphs[:]
        duplicate.inks = self.inks[:]
        duplicate.tasks = self.tasks[:]
        return duplicate

    def spans(self) -> list[Span]:
        spans = []
        start = 0
        for ink, run in groupby(self.inks):
            stop = start + len(list(run))
            spans.append(("".join(self.glyphs[start:stop]), ink))
            start = stop
        return spans


def paint_area(rows: list[Cells], shares: Sequence[float], inks: Sequence[str]) -> None:
    """Paint an area chart over rows, with a share and an ink for each of their cells. Anything above zero shows."""
    whole = 8 * len(rows)
    eighths = [(round(share * whole) or 1) if share > 0 else 0 for share in shares]
    for below, row in zip(range(0, whole, 8), reversed(rows), strict=True):
        glyphs = " " * below + LEVELS
        row.glyphs = [glyphs[height] if height < below + 8 else "█" for height in eighths]
        row.inks = [ink if height > below else "" for height, ink in zip(eighths, inks, strict=True)]


def round_step(least: float) -> float:
    """Return the smallest of 1, 2 and 5 times a power of ten that is at least this."""
    power = 10.0 ** floor(log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def bytes_per_row(top_bytes: int, rows: int) -> int:
    """Return a round number of bytes for one row of a chart, so that the rows reach just above the top."""
    least = max(top_bytes / rows, 1)
    unit = 2 ** max(floor(log2(least)) - 2, 0)
    return int(ceil(least / unit) * unit)


def ruler(window: Window, name_tick: Callable[[int, int], str], mark: str) -> Cells:
    """Return a row of ticks at round values. `name_tick` gets a value and the distance between ticks."""
    cells = Cells(window.cells)
    step = int(round_step(max(window.span_ns * _CELLS_PER_TICK / window.cells, 1)))
    for value in range(max(-(-window.start_ns // step), 0) * step, window.end_ns, step):
        text = mark + name_tick(value, step)
        cell = window.cell_of(value)
        if cells.is_blank(range(cell, cell + len(text))):
            cells.write(cell, text, "muted")
    return cells


def time_ruler(window: Window, mark: str = "╷") -> Cells:
    scale, unit = time_unit(max(window.end_ns, 1))

    def name_tick(time_ns: int, step_ns: int) -> str:
        digits = max(len(str(scale)) - len(str(step_ns)), 0)
        return f"{time_ns / scale:.{digits}f} {unit}"

    return ruler(window, name_tick, mark)
