"""What the tabs of an open trace share."""

from textual.containers import Container
from textual.widget import Widget

from npudbg.tui.session import Scene, Session


class View(Container):
    """It is given the scene whenever that changes while it is visible, and when it becomes visible."""

    leading_keys: tuple[str, ...] = ()
    """The labels that the footer shows first."""

    def __init__(self, session: Session, id: str) -> None:
        super().__init__(id=id)
        self.session = session
        self.last_focus: Widget | None = None

    def show(self, scene: Scene) -> None:
        """Draw this scene."""

    def first_focus(self) -> Widget:
        raise NotImplementedError

    def cancel(self) -> bool:
        """Stop slow work of its own. Returns whether there was any."""
        return False

    def copy_text(self) -> tuple[str, str] | None:
        """What `y` copies, and a noun for it."""
        return None
