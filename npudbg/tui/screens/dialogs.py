"""The help, and the long answers of commands."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import ModalScreen

from npudbg.tui.keys import key
from npudbg.tui.messages import Go
from npudbg.tui.widgets.lines import Line
from npudbg.tui.widgets.pane import TextPane


class Dialog(ModalScreen[Go | None]):
    """Lines of text over the screen. Its result is the target of the row that the user followed, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [key("escape,q,question_mark", "dismiss", "Close the dialog")]

    def __init__(self, title: str, lines: Sequence[Line]) -> None:
        super().__init__()
        self.pane = TextPane()
        self.pane.set_titles(title, "j k scroll · esc closes")
        self.pane.set_lines(lines)
        self.pane.styles.max_height = len(lines) + len(lines) // 2 + 3

    def compose(self) -> ComposeResult:
        yield self.pane

    def on_go(self, message: Go) -> None:
        self.dismiss(Go(message.task_id, message.frame))

    def on_click(self) -> None:
        if self.app.mouse_over is not self.pane:
            self.dismiss()
