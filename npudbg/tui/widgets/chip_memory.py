"""The lines that show a block's on-chip memory: a map of each memory, and the state of each queue's buffers."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from npudbg.analysis.kernel import Inside
from npudbg.kernels.tile.program import View
from npudbg.text import size
from npudbg.tui.messages import Execute
from npudbg.tui.widgets.cells import Cells
from npudbg.tui.widgets.lines import Line, Span, alternating

_LOOKS = {"free": ("○", "muted"), "filling": ("◐", "copy"), "queued": ("●", "warn"), "in use": ("◉", "vector")}
_LABEL_WIDTH = 5
_SHARE_WIDTH = 5


def _map_line(buffers: list[dict[str, Any]], capacity: int, width: int, touched: set[str]) -> Line:
    """Draw one memory from its first byte to its last, with the instruction's buffers picked out."""
    cells = Cells(max(width - _LABEL_WIDTH - _SHARE_WIDTH, 1))
    count = max(width - _LABEL_WIDTH - _SHARE_WIDTH, 1)
    cells.fill(range(count), "·", "muted")
    for place, buffer in sorted(enumerate(buffers), key=lambda one: one[1]["name"] in touched):
        first = min(buffer["address"] * count // capacity, count - 1)
        stop = max((buffer["address"] + buffer["size_bytes"]) * count // capacity, first + 1)
        ink = "accent strong" if buffer["name"] in touched else alternating("vector", place)
        cells.bar(range(first, stop), ink, [buffer["name"], buffer["queue"] or ""])
    taken = max(buffer["address"] + buffer["size_bytes"] for buffer in buffers)
    label: Span = (f"{buffers[0]['space']:<{_LABEL_WIDTH}}", "")
    return Line([label, *cells.spans(), (f"{taken / capacity:>{_SHARE_WIDTH}.0%}", "muted")])


def memory_lines(inside: Inside, width: int) -> Iterator[Line]:
    program = inside.opened.program
    buffers = inside.buffers()
    touched = {program.buffers[one.buffer].name for one in inside.instruction.operands if isinstance(one, View)}
    for space in dict.fromkeys(buffer["space"] for buffer in buffers):
        own = [buffer for buffer in buffers if buffer["space"] == space]
        yield _map_line(own, max(program.capacities[space], 1), width, touched)
    for name, members in groupby(buffers, lambda buffer: buffer["queue"] or buffer["name"]):
        group = list(members)
        shown = next((buffer for buffer in group if buffer["name"] in touched), group[0])
        spans: list[Span] = [(f"{name} ", "accent strong" if shown["name"] in touched else "")]
        for state in filter(None, (buffer["state"] for buffer in group)):
            glyph, ink = _LOOKS[state]
            spans.append((f"{glyph} {state} ", ink))
        spans.append((f"{shown['dtype']}{shown['shape']}".replace(" ", ""), "muted"))
        yield Line(
            spans, [(f" {size(shown['size_bytes'])} {shown['space']}", "muted")], Execute(f"print {shown['name']}")
        )
