"""The source line that submitted the task, from the copy in the trace."""

import asyncio
import os
import shlex
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from pygments.token import Token, is_token_subtype
from textual.app import SuspendNotSupported
from textual.binding import BindingType

from npudbg.trace.rows import Frame, is_native_source
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute, Tell
from npudbg.tui.session import Scene
from npudbg.tui.widgets.lines import Line, Span, dotted, line
from npudbg.tui.widgets.pane import ListPane

_INKS = {
    Token.Comment: "comment",
    Token.String: "string",
    Token.Number: "number",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Function: "function",
    Token.Name.Class: "function",
    Token.Name.Builtin: "function",
}
_COLOUR_AFTER_S = 0.2
_LONGEST_HIGHLIGHTED = 200_000


@lru_cache(16)
def highlighted(text: str, in_colour: bool, is_native: bool) -> list[list[Span]]:
    """Return the spans of each line of source, which is Python or else C++."""
    text = text.expandtabs(4).removesuffix("\n")
    if len(text) > _LONGEST_HIGHLIGHTED or not in_colour:
        return [[(row, "")] for row in text.split("\n")]
    from pygments.lexers import get_lexer_by_name

    rows: list[list[Span]] = [[]]
    for _, token, value in get_lexer_by_name("cpp" if is_native else "python").get_tokens_unprocessed(text):
        ink = next((ink for kind, ink in _INKS.items() if is_token_subtype(token, kind)), "")
        first, *others = value.split("\n")
        rows[-1].append((first, ink))
        rows += [[(part, ink)] for part in others]
    return rows


class Source(ListPane):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right", "sideways(8)", "Scroll right"),
        key("left", "sideways(-8)", "Scroll left"),
    ]

    def __init__(self) -> None:
        super().__init__("Source")
        self.scene: Scene | None = None
        self.frames: tuple[Frame, ...] = ()
        self.depth = 0
        self._rows: list[list[Span]] = []
        self._skip = 0
        self._label = ""
        self._in_colour = False
        self._points_at_line = False
        """False while the pane only shows the program, with no line that the cursor stands on."""

    def on_show(self) -> None:
        """The lexer takes longer to load than the first frame to draw, so colour comes with the next."""
        if not self._in_colour:
            self.run_worker(self._colour())

    async def _colour(self) -> None:
        if "pygments.lexers.python" not in sys.modules:
            await asyncio.sleep(_COLOUR_AFTER_S)
        self._in_colour = True
        if self.frame and (text := self.text_of(self.frame.file)):
            self._rows = highlighted(text, True, is_native_source(self.frame.file))
            self.refresh()

    @property
    def frame(self) -> Frame | None:
        return self.frames[self.depth] if self.frames else None

    @property
    def has_stack(self) -> bool:
        return bool(self.frames)

    def show(self, scene: Scene, wanted: Frame | None = None) -> None:
        """Show the line at the cursor, or the wanted one."""
        old = self.scene
        self.scene = scene
        trace = scene.trace
        has_moved = old is None or (old.task, old.moment, old.line) != (scene.task, scene.moment, scene.line)
        if not has_moved and wanted is None and self.frames:
            self.refresh()
            return
        stack_id = trace.stack_at(scene.moment, scene.task)
        self._points_at_line = stack_id is not None or wanted is not None or scene.line is not None
        if scene.line:
            self.frames = tuple(Frame(*frame) for frame in scene.line.frames)
            self.depth = 0
        elif stack_id is not None:
            self.frames = trace.stack(stack_id)
            self.depth = trace.telling_depth(stack_id)
        else:
            self.frames = () if scene.task else self._program(scene)
            self.depth = max(len(self.frames) - 1, 0)
        if wanted:
            self.frames = self.frames if wanted in self.frames else (wanted,)
            self.depth = self.frames.index(wanted)
        self._load()

    def _program(self, scene: Scene) -> tuple[Frame, ...]:
        """Return a stack that leads to the program's own file, which says most before the first task."""
        first = scene.trace.task(1) or scene.trace.call(1)
        if first and (frames := scene.trace.stack(first.stack_id)):
            return frames
        program = scene.trace.meta.get("program_file")
        return (Frame(program, 1, "<module>"),) if program else ()

    def show_stack(self, scene: Scene, stack_id: int | None, label: str) -> None:
        """Show a stack in place of the cursor's, with a label before its line."""
        self.scene = scene
        self._points_at_line = True
        self._label = label
        self.frames = scene.trace.stack(stack_id)
        self.depth = scene.trace.telling_depth(stack_id)
        self._load()

    def text_of(self, file: str) -> str | None:
        return self.scene.trace.source(file) if self.scene else None

    def margin(self, file: str, number: int) -> list[Span]:
        """Return what stands between a line's number and its code."""
        return []

    def _load(self) -> None:
        frame = self.frame
        self._skip = 0
        text = frame and self.text_of(frame.file)
        self._rows = highlighted(text, self._in_colour, is_native_source(frame.file)) if frame and text else []
        self.set_count(max(len(self._rows) or len(self.frames), 1))
        if frame is None:
            self.set_titles("Source")
            return
        name = frame.title if self._points_at_line else frame.site.partition(":")[0]
        has_levels = self._points_at_line and not self._label and len(self.frames) > 1
        levels = f"frame {self.depth + 1} of {len(self.frames)} · [ out  ] in" if has_levels else ""
        self.set_titles(dotted(self._label, name), "build with -g for lines" if frame.has_only_offset else levels)
        self.highlight(frame.line - 1 if self._rows else self.depth, centre=True)

    def on_resize(self) -> None:
        self.highlight(self.index, centre=True)

    def change_frame(self, outwards: int) -> None:
        if self.frames:
            self.depth = min(max(self.depth + outwards, 0), len(self.frames) - 1)
            self._load()

    def action_sideways(self, cells: int) -> None:
        self._skip = max(self._skip + cells, 0)
        self.refresh()

    @property
    def picked(self) -> Frame | None:
        """The highlighted line."""
        return self.frame and self.frame._replace(line=self.index + 1 if self._rows else self.frame.line)

    def toggle_breakpoint(self) -> None:
        if self.scene and (at := self.picked):
            numbers = [str(point.number) for point in self.scene.breakpoints if point.is_at(at)]
            self.post_message(Execute(f"delete {' '.join(numbers)}" if numbers else f"break {at.site}"))

    def edit(self) -> None:
        at = self.picked
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
        if at is None or not Path(at.file).is_file():
            self.post_message(Tell("That file is not on this machine. The pane shows the trace's copy.", True))
        elif not editor:
            self.post_message(Tell("Set $EDITOR to open the file.", True))
        else:
            try:
                with self.app.suspend():
                    subprocess.run([*shlex.split(editor), f"+{at.line}", os.path.abspath(at.file)], check=False)
            except (OSError, ValueError, SuspendNotSupported) as error:
                self.post_message(Tell(f"Cannot start {editor}: {error}. Check $EDITOR.", True))

    def _stack_row(self, index: int) -> Line:
        """Return a frame of the stack, which stands in for source that the trace lacks."""
        if not self.frames:
            imported = self.scene and self.scene.trace.is_imported
            return line(
                "No stack here. Profile with with_stack=True." if imported else "No call has been made.", "muted"
            )
        frame = self.frames[index]
        here = index == self.depth
        spans = [("▶ " if here else "  ", "accent"), (frame.site, ""), (frame.title.removeprefix(frame.site), "muted")]
        return Line(spans, ink="here" if here else "")

    def row(self, index: int) -> Line:
        frame = self.frame
        if frame is None or not self._rows or self.scene is None:
            return self._stack_row(index)
        here = self._points_at_line and index + 1 == frame.line
        marked = any(point.is_at(frame._replace(line=index + 1)) for point in self.scene.breakpoints)
        gutter = [("●" if marked else " ", "fail"), ("▶" if here else " ", "accent")]
        gutter.append((f"{index + 1:>{len(str(self.count))}} ", "accent" if here else "muted"))
        code = []
        skip = self._skip
        for text, ink in self._rows[index]:
            code.append((text[skip:], ink))
            skip = max(skip - len(text), 0)
        return Line([*gutter, *self.margin(frame.file, index + 1), *code], ink="here" if here else "")
