"""Kernels by arithmetic intensity and speed, on two log axes, under the chip's roofs."""

from collections.abc import Sequence
from math import log10

from npudbg.analysis.profile.operators import Group
from npudbg.chips.chip import Chip
from npudbg.chips.cost import CUBE_MACS_PER_CYCLE, VECTOR_BYTES_PER_CYCLE, resource_for
from npudbg.tui.widgets.lanes import Cells
from npudbg.tui.widgets.pane import Line, TextPane, line, resource_ink

_LEAST_INTENSITY, _MOST_INTENSITY = -2, 4  # powers of ten, in FLOP per byte
_SLOWEST, _FASTEST = 0, 6  # powers of ten, in GFLOP/s
_MARGIN = 5
_SPEEDS = ("1G", "10G", "100G", "1T", "10T", "100T", "1P")


def _roofs(chip: Chip) -> dict[str, float]:
    """The float16 peaks, in GFLOP/s."""
    per_cycle = {"cube": chip.cores.cube * 2 * CUBE_MACS_PER_CYCLE}
    per_cycle["vector"] = resource_for(chip, False)[1] * VECTOR_BYTES_PER_CYCLE // 2
    return {name: flops * chip.cores.clock_mhz / 1000 for name, flops in per_cycle.items()}


def _is_known(group: Group) -> bool:
    return bool(group.flops and group.moved_bytes and group.total_ns)


class Roofline(TextPane):
    can_focus = False

    def __init__(self) -> None:
        super().__init__("Roofline", wrap=False)
        self._shown: tuple[Sequence[Group], Group | None, Chip | None] = (), None, None

    def show(self, groups: Sequence[Group], picked: Group | None, chip: Chip | None) -> None:
        self._shown = groups, picked, chip
        width, height = self.size.width - _MARGIN, self.size.height - 1
        known = [group for group in groups if _is_known(group)]
        if not known or width < 10 or height < 2:
            self.set_lines([line("It needs kernels with types and shapes.", "muted")])
            return
        rows = [Cells(width) for _ in range(height)]

        def row_of(speed: float) -> int:
            return min(max(round((_FASTEST - log10(speed)) / (_FASTEST - _SLOWEST) * (height - 1)), 0), height - 1)

        def cell_of(power: float) -> int:
            share = (power - _LEAST_INTENSITY) / (_MOST_INTENSITY - _LEAST_INTENSITY)
            return min(max(round(share * (width - 1)), 0), width - 1)

        for name, peak in _roofs(chip).items() if chip else ():
            for cell in range(width):
                intensity = 10 ** (_LEAST_INTENSITY + cell / (width - 1) * (_MOST_INTENSITY - _LEAST_INTENSITY))
                speed = intensity * (chip.memory.bandwidth_gbps if chip else 1)
                rows[row_of(min(speed, peak))].put(cell, "·" if speed < peak else "─", "muted")
            rows[row_of(peak)].write(width - len(name), name, "muted")
        for group in (*reversed(known), *([picked] if picked and _is_known(picked) else [])):
            glyph, ink = ("◉", "accent strong") if group is picked else ("•", resource_ink(group.resource))
            rows[row_of(group.flops / group.total_ns)].put(cell_of(log10(group.flops / group.moved_bytes)), glyph, ink)
        labels = {row_of(10**power): text for power, text in enumerate(_SPEEDS)}
        axis = Cells(width)
        for power in range(_LEAST_INTENSITY, _MOST_INTENSITY, 1 if width > 40 else 2):
            axis.write(cell_of(power), f"╵{10**power:g}", "muted")
        self.set_lines(
            [Line([(f"{labels.get(at, ''):>4} ", "muted"), *row.spans()]) for at, row in enumerate([*rows, axis])]
        )

    def on_resize(self) -> None:
        self.show(*self._shown)
