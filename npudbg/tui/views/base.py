"""What the tabs of an open trace share."""

from collections.abc import Sequence

from textual.widget import Widget

from npudbg.tui.session import Scene, Session
from npudbg.tui.widgets.framed import Box


class View(Box):
    """A tab. It is given the scene when it becomes visible, and whenever the scene changes while it is."""

    leading_keys: tuple[str, ...] = ()
    """The labels of the keys that the footer shows first."""
    follows_cursor = True
    """Whether moving the cursor changes what the tab shows. If not, the footer does not offer such keys."""

    def __init__(self, session: Session, id: str) -> None:
        super().__init__(id=id)
        self.session = session
        self.last_focus: Widget | None = None

    def show(self, scene: Scene) -> None:
        """Draw this scene."""

    def first_focus(self) -> Widget:
        raise NotImplementedError

    def cancel(self) -> bool:
        """Act on Escape, by stopping slow work or dropping a selection. Return whether there was anything to do."""
        return False

    def copy_text(self) -> tuple[str, str] | None:
        """Return what `y` copies, and a noun for it."""
        return None

    @property
    def is_roomy(self) -> bool:
        """Whether the terminal is large enough for all of a tab's panes at once."""
        return self.screen.has_class("-wide") and self.screen.has_class("-tall")

    def feature(self, panes: Sequence[Widget], wanted: Widget | None = None) -> None:
        """Of panes that share one place, show this one, or else the next. The focus goes along."""
        if wanted is None:
            current = next(index for index, pane in enumerate(panes) if pane.has_class("-current"))
            wanted = panes[(current + 1) % len(panes)]
        had_focus = self.screen.focused in panes
        for pane in panes:
            pane.set_class(pane is wanted, "-current")
        if had_focus:
            self.screen.set_focus(wanted if wanted.can_focus else self.first_focus())
