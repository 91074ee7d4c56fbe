"""Lines of styled text, from which every pane is drawn.

A style is called an ink. Inks are named, and npudbg.tcss gives each name its colour in the current theme.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size
from textual.message import Message

from npudbg.chips.engines import ENGINES
from npudbg.text import plain
from npudbg.trace.rows import Plan

Span = tuple[str, str]
"""Text and its inks, separated by spaces. Besides INKS there are `second`, a darker shade, and #rrggbb colours."""

INKS = (
    *("muted", "strong", "accent", "ok", "warn", "fail", "cube", "vector", "aicpu", "copy", "host", "bar"),
    *("selected", "selected-blurred", "here", "range", "keyword", "string", "number", "comment", "function"),
)
SERIES_INKS = ("cube", "vector", "copy", "aicpu", "accent")
"""For the largest few of anything that a legend names."""
PHASE_INKS = {"forward": "cube", "backward": "vector", "optimiser": "accent", "communication": "warn"}
STATE_MARKS: dict[str, Span] = {
    "ok": ("✓", "ok"),
    "failed": ("✖", "fail"),
    "dropped": ("⊘", "warn"),
    "running": ("▶", "accent"),
    "blocked": ("‖", "warn"),
    "queued": ("·", ""),
    "pending": ("·", ""),
    "future": (" ", "muted"),
    "idle": ("○", "muted"),
}
_EIGHTHS = ("", *"▏▎▍▌▋▊▉")
_NARROWEST_WRAPPED = 12


class Line(NamedTuple):
    spans: Sequence[Span] = ()
    right: Sequence[Span] = ()
    """Spans that are set against the right edge. A line that has any is cut, and never wrapped."""
    target: Message | None = None
    """The message that Enter posts."""
    ink: str = ""


def line(text: str, ink: str = "", target: Message | None = None) -> Line:
    return Line([(text, ink)], target=target)


def tree_line(text: str) -> Line:
    """Return a line of a tree of waits, whose roots stand out from its branches."""
    words = text.lstrip("│├└─ ")
    return Line([(text.removesuffix(words), "muted"), (words, "fail strong" if words.startswith(("✖", "↻")) else "")])


def dotted(*parts: str | None) -> str:
    """Join the parts of a title, leaving out those that are empty."""
    return " · ".join(part for part in parts if part)


def shorter_names(name: str) -> list[str]:
    """Return a name, and what can stand for it in a narrow bar: `blocks.3` becomes `3`, and `a.py:3 f` `a.py:3`."""
    index = name.rpartition(".")[2]
    if index.isdecimal():
        return [name, index]
    return [name, name.partition(" ")[0]] if ":" in name else [name]


def legend_names(sites: Sequence[str]) -> list[str]:
    """Shorten sites such as `main.py:4 via kit.py:9` to their first part, or to their last where the first repeats."""
    firsts = [site.partition(" ")[0] for site in sites]
    return [
        first if firsts.count(first) == 1 else site.rpartition(" ")[2]
        for first, site in zip(firsts, sites, strict=True)
    ]


def width_of(spans: Sequence[Span]) -> int:
    return sum(cell_len(text) for text, _ in spans)


def resource_ink(resource: str | None) -> str:
    if resource is None:
        return "muted"
    if resource in ENGINES:
        return "aicpu"  # A task of the AI CPU drives each engine of DVPP.
    return resource if resource in ("cube", "vector", "aicpu") else "copy"


def plan_ink(plan: Plan) -> str:
    return "warn" if plan.kind == "collective" and plan.resource is None else resource_ink(plan.resource)


def alternating(ink: str, number: int) -> str:
    """Return the ink, in its darker shade for odd numbers, so that neighbours differ."""
    return f"{ink} second" if number % 2 else ink


def meter(share: float, ink: str, cells: int) -> list[Span]:
    filled = round(min(max(share, 0), 1) * cells)
    return [("━" * filled, ink), ("─" * (cells - filled), "muted second")]


def bar(share: float, cells: int) -> str:
    """Return a solid bar over this share of the cells, to an eighth of a cell. Anything above zero shows."""
    eighths = max(round(min(share, 1) * cells * 8), 1) if share > 0 else 0
    return "█" * (eighths // 8) + _EIGHTHS[eighths % 8]


def cut(text: str, width: int) -> str:
    """Shorten text to a width, with an ellipsis."""
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def wrapped(source: Line, width: int, indent: int | None = None) -> list[Line]:
    """Break a line at spaces. By default, the later parts of an indented line are indented a little more."""
    text = "".join(part for part, _ in source.spans)
    if source.right or cell_len(plain(text)) <= width or width < _NARROWEST_WRAPPED:
        return [source]
    if indent is None:
        leading = len(text) - len(text.lstrip())
        indent = leading + 2 if leading else 0
    indent = min(indent, width // 2)
    rows: list[list[Span]] = [[]]
    used = 0
    for part, ink in source.spans:
        for word in plain(part).replace(" ", " \0").split("\0"):
            pieces = chop_cells(word, width - indent) if cell_len(word) > width - indent else [word]
            for piece in pieces:
                if used + cell_len(piece.rstrip()) > width:
                    rows.append([(" " * indent, "")])
                    used = indent
                rows[-1].append((set_cell_size(piece, min(cell_len(piece), width - used)), ink))
                used += cell_len(piece)
    return [source._replace(spans=row) for row in rows]
