"""Kernels by arithmetic intensity and speed, on two logarithmic axes, under the chip's roofs."""

from collections.abc import Sequence
from math import ceil, floor, log10
from typing import NamedTuple

from rich.cells import cell_len

from npudbg.analysis.profile.operators import Group
from npudbg.chips.chip import Chip
from npudbg.chips.cost import CUBE_MACS_PER_CYCLE, VECTOR_BYTES_PER_CYCLE, resource_for
from npudbg.text import plain
from npudbg.tui.widgets.cells import Cells
from npudbg.tui.widgets.lines import Line, cut, line, resource_ink
from npudbg.tui.widgets.pane import Picture

_AXIS_WIDTH = 6
_MOST_NAMED = 6
_MOST_PLOTTED = 300
_LONGEST_NAME = 22
_SPEED_NAMES = dict(enumerate(("1M", "10M", "100M", "1G", "10G", "100G", "1T", "10T", "100T", "1P", "10P"), -3))
"""By the power of ten of the GFLOP/s."""
_BRAILLE_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
"""The bit of each of a Braille character's dots, by column and row."""
_BRAILLE_BLANK = 0x2800


def _roofs(chip: Chip) -> dict[str, float]:
    """Return the float16 peaks, in GFLOP/s."""
    per_cycle = {"cube": chip.cores.cube * 2 * CUBE_MACS_PER_CYCLE}
    per_cycle["vector"] = resource_for(chip, False)[1] * VECTOR_BYTES_PER_CYCLE // 2
    return {name: flops * chip.cores.clock_mhz / 1000 for name, flops in per_cycle.items() if flops}


def _point(group: Group) -> tuple[float, float]:
    """Return the powers of ten of a group's FLOP per byte, and of its GFLOP/s."""
    return log10(group.flops / group.moved_bytes), log10(group.flops / group.total_ns)


def _is_known(group: Group) -> bool:
    return bool(group.flops and group.moved_bytes and group.total_ns)


class Scale(NamedTuple):
    """An axis from one power of ten to another, over some cells."""

    first: float
    last: float
    cells: int

    def place(self, power: float) -> float:
        return min(max((power - self.first) / (self.last - self.first), 0), 0.999) * self.cells

    def powers(self) -> range:
        return range(ceil(min(self.first, self.last)), floor(max(self.first, self.last)) + 1)


class Roofline(Picture, can_focus=False):
    def __init__(self) -> None:
        super().__init__("Roofline", "roofline")
        self._groups: list[Group] = []
        self._picked: Group | None = None
        self._chip: Chip | None = None

    def show(self, groups: Sequence[Group], picked: Group | None, chip: Chip | None) -> None:
        """Plot these groups, which come heaviest first."""
        self._groups = [group for group in groups if _is_known(group)][:_MOST_PLOTTED]
        self._picked = picked if picked and _is_known(picked) else None
        self._chip = chip
        self.repaint()

    def _paint_roofs(self, rows: list[Cells], across: Scale, down: Scale, chip: Chip) -> None:
        dots: dict[tuple[int, int], int] = {}
        for peak in _roofs(chip).values():
            for half_cell in range(2 * across.cells):
                power = across.first + (across.last - across.first) * half_cell / (2 * across.cells)
                speed = min(power + log10(chip.memory.bandwidth_gbps), log10(peak))
                if speed >= down.last:
                    row, dot_row = divmod(int(4 * down.place(speed)), 4)
                    cell, dot_column = divmod(half_cell, 2)
                    dots[row, cell] = dots.get((row, cell), 0) | _BRAILLE_DOTS[dot_column][dot_row]
        for (row, cell), bits in dots.items():
            rows[row].put(cell, chr(_BRAILLE_BLANK + bits), "muted")
        for name, peak in _roofs(chip).items():
            rows[int(down.place(log10(peak)))].write(across.cells - len(name) - 1, f" {name}", "muted")

    def _write_name(self, rows: list[Cells], group: Group, row: int, cell: int, ink: str) -> bool:
        """Write an operator's name beside its dot, where it covers no other. Return whether there was such a place."""
        text = cut(plain(group.op_type.rpartition("::")[2]), _LONGEST_NAME)
        width = cell_len(text)
        places = [(row, cell + 2, text), (row, cell - width - 1, text)]
        places += [(row - 1, cell, f"╭{text}"), (row + 1, cell, f"╰{text}")]
        places += [(row - 1, cell - width, f"{text}╮"), (row + 1, cell - width, f"{text}╯")]
        for y, start, label in places:
            stop = start + cell_len(label)
            if 0 <= y < len(rows) and start >= 0 and stop <= len(rows[y].glyphs):
                around = range(max(start - 1, 0), min(stop + 1, len(rows[y].glyphs)))
                if all(rows[y].inks[one] in ("", "muted") and not rows[y].glyphs[one].isalpha() for one in around):
                    rows[y].write(start, label, ink)
                    return True
        return False

    def paint(self) -> list[Line]:
        width = self.width - _AXIS_WIDTH
        height = self.size.height - 1
        if not self._groups or width < 10 or height < 2:
            return [line("A roofline needs kernels with types and shapes.", "muted")]
        intensities, speeds = zip(*map(_point, self._groups), strict=True)
        peaks = [log10(peak) for peak in _roofs(self._chip).values()] if self._chip else []
        across = Scale(min(intensities) - 0.5, max(*intensities, 2.5) + 0.9, width)
        fastest = max((*speeds, *peaks)) + 0.2
        down = Scale(fastest, min(max(min(speeds) - 0.2, fastest - 5), fastest - 2), height)
        rows = [Cells(width) for _ in range(height)]
        if self._chip:
            self._paint_roofs(rows, across, down, self._chip)

        def place(group: Group) -> tuple[int, int]:
            intensity, speed = _point(group)
            return int(down.place(speed)), int(across.place(intensity))

        heaviest: dict[str, Group] = {}
        for group in self._groups:
            heaviest.setdefault(group.op_type, group)
        named = list(heaviest.values())[:_MOST_NAMED]
        if self._picked:
            named = [self._picked, *(group for group in named if group.op_type != self._picked.op_type)]
        inks = [("accent strong" if group is self._picked else resource_ink(group.resource)) for group in named]
        for group, ink in reversed(list(zip(named, inks, strict=True))):
            row, cell = place(group)
            rows[row].put(cell, "◉" if group is self._picked else "●", f"{ink} strong")
        for group, ink in zip(named, inks, strict=True):
            self._write_name(rows, group, *place(group), ink)
        for group in self._groups:
            row, cell = place(group)
            if rows[row].inks[cell] in ("", "muted") and not rows[row].glyphs[cell].isalpha():
                rows[row].put(cell, "•", f"{resource_ink(group.resource)} second")
        return self._framed(rows, across, down)

    def _framed(self, rows: list[Cells], across: Scale, down: Scale) -> list[Line]:
        speeds = {int(down.place(power)): f"{_SPEED_NAMES.get(power, '')}┤" for power in down.powers()}
        ticks = Cells(across.cells)
        ticks.write(across.cells - 10, " FLOP/byte", "muted")
        for power in across.powers():
            text = f"╵{10.0**power:g}"
            cell = int(across.place(power))
            if ticks.is_blank(range(cell, cell + len(text))):
                ticks.write(cell, text, "muted")
        lines = [Line([(speeds.get(y, "│").rjust(_AXIS_WIDTH), "muted"), *row.spans()]) for y, row in enumerate(rows)]
        return [*lines, Line([("└".rjust(_AXIS_WIDTH), "muted"), *ticks.spans()])]
