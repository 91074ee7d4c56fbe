"""The guided tour of the `tour` demo: one hint at a time, each until the user has done what it asks."""

from collections.abc import Callable
from typing import NamedTuple

from npudbg.tui.session import Scene
from npudbg.tui.widgets.lines import Line, wrapped
from npudbg.tui.widgets.pane import Picture


class Hint(NamedTuple):
    story: str
    key: str
    request: str
    is_done: Callable[[Scene, str], bool]
    """Whether the user has done it, given the scene and the name of the tab in view."""


def _is_at_fault(scene: Scene, _: str) -> bool:
    return scene.task is not None and scene.task.status == "failed"


def _is_at_upload(scene: Scene, tab: str) -> bool:
    return tab == "streams" and scene.task is not None and scene.trace.plan_of(scene.task).kind == "copy"


HINTS = (
    Hint(
        "This classifier got error 507035 at its last synchronize. Let us find why.",
        "n",
        "to step to the first task. N steps back.",
        lambda scene, _: scene.task is not None,
    ),
    Hint(
        "Every pane follows the cursor: the queue, the task, and its source line.",
        "c",
        "to continue to the first thing that went wrong.",
        _is_at_fault,
    ),
    Hint(
        "A Gather read past the end of its table, long before the program heard.",
        "x",
        "to inspect the indices as this kernel read them.",
        lambda _, tab: tab == "tensor",
    ),
    Hint(
        "The bad element is picked. It is one past the last row of the table.",
        "o",
        "to follow this value to its origin.",
        _is_at_upload,
    ),
    Hint(
        "This line uploaded it: unknown words get an id that the table lacks.",
        "2",
        "to see what held the device's memory at this moment.",
        lambda _, tab: tab == "memory",
    ),
    Hint(
        "The embedding table holds the most. ← and → move in time, P to the peak.",
        "6",
        "to run a query. The whole run is one SQLite file.",
        lambda _, tab: tab == "sql",
    ),
    Hint(
        "That is the tour. Record your own program with: npudbg run PROG.py",
        "esc",
        "to close these hints, and ? for every key.",
        lambda *_: False,
    ),
)


class Tour(Picture, can_focus=False):
    def __init__(self) -> None:
        super().__init__()
        self.number = 0

    def follow(self, scene: Scene, tab: str) -> None:
        """Go on to the next hint if the user has done what this one asks."""
        while HINTS[self.number].is_done(scene, tab):
            self.number += 1
        self.set_titles(f"Tour · {self.number + 1} of {len(HINTS)}", "esc ends the tour")
        self.on_resize()

    def on_resize(self) -> None:
        self.styles.height = len(self.paint()) + 2
        self.repaint()

    def paint(self) -> list[Line]:
        hint = HINTS[self.number]
        request = Line([("Press ", "strong"), (f" {hint.key} ", "accent bar strong"), (f" {hint.request}", "strong")])
        return [*wrapped(Line([(hint.story, "")]), self.width), *wrapped(request, self.width)]
