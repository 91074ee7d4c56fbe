"""The Crashes tab."""

import asyncio
import json
import sys
from contextlib import suppress
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis import dump_text, dumps, findings
from npudbg.analysis.next_step import blamed_line, next_step
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import counted
from npudbg.trace.queries.task_conditions import NOT_DROPPED
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute, Go, Tell
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import Line, Span, line, tree_line, wrapped
from npudbg.tui.widgets.pane import PickList, TextPane

_MOST_LISTED = 500
_LABEL_WIDTH = 7


def _target(task_id: int | None, time_ns: int | None) -> Go | None:
    """Return where a fault leads: to its task, or for a failed allocation to the memory at that time."""
    if task_id:
        return Go(task_id)
    return None if time_ns is None else Go(None, memory_ns=time_ns)


def _entry_line(entry: dump_text.Line, label: Span) -> Line:
    spans = [label, (entry.text, ""), (f"   {entry.code}" if entry.code else "", "accent")]
    return Line(spans, target=Go(entry.task_id, entry.frame) if entry.task_id or entry.frame else None)


def _dump_lines(trace: Trace, dump: dumps.Dump, width: int) -> list[Line]:
    """Return the cause, the line and the next step, and below them the whole dump."""

    def label(text: str) -> Span:
        return text.ljust(_LABEL_WIDTH), "muted strong"

    fault = _target(dump["task_id"], dump["time_ns"])
    brief = [
        Line([label("Cause"), (f"✖ {dump_text.headline(dump)}", "fail strong")], target=fault),
        _entry_line(blamed_line(trace, dump), label("Line")),
        Line([label("Next"), (next_step(dump), "ok")], target=fault),
    ]
    lines = [part for one in brief for part in wrapped(one, width, _LABEL_WIDTH)]
    for title, entries in dump_text.outline(dump):
        if title == dump_text.WAITS_TITLE:
            lines += [Line(), line(title, "muted strong"), *(tree_line(f"  {entry.text}") for entry in entries)]
        elif title != dump_text.LOG_TITLE and [entry.text for entry in entries] != [next_step(dump)]:
            lines += [Line(), line(title, "muted strong")]
            lines += [_entry_line(entry, ("  ", "")) for entry in entries]
    return lines


def _log_lines(dump: dumps.Dump) -> list[Line]:
    """Return the log's lines, with the words that give the cause marked."""
    lines = []
    for one in dump.get("log_lines", ()):
        before, cause, after = one["text"].partition(dump["error_text"] or dump["cause"] or "\n")
        lines.append(Line([(f"{one['line']} ", "accent"), (before, ""), (cause, "fail strong"), (after, "")]))
    return lines


class CrashesView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("r", "replay", "Replay up to just before the fault", "replay"),
        key("o", "about('origin')", "Go to the last writer of the fault's bad value", "origin"),
        key("x", "about('')", "Inspect the failed task's tensors", "inspect"),
        key("y", "screen.copy", "Copy the dump as Markdown", "copy"),
    ]

    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "crashes")
        self.faults = PickList("Faults", wrap=False)
        self.details = TextPane("Crash dump", id="dump")
        self.log_lines = TextPane(dump_text.LOG_TITLE, id="log")
        self.log_lines.display = False
        self.errors: list[Error] = []
        self.dump: dumps.Dump | None = None
        self._causes: dict[int, int] = {}
        self._loaded_for: object = None
        self._background = session.background()

    def compose(self) -> ComposeResult:
        yield self.faults
        yield Box(self.details, self.log_lines, id="fault")

    def first_focus(self) -> Widget:
        return self.details

    def show(self, scene: Scene) -> None:
        trace = scene.trace
        count = trace.error_count()
        facts = trace, count, scene.state and trace.extent
        if facts == self._loaded_for:
            return
        self._loaded_for = facts
        self.errors = trace.errors(_MOST_LISTED)
        self.dump = None
        self.faults.display = count > 1
        self.faults.styles.max_height = min(count, 6 if self.screen.has_class("-tall") else 3) + 2
        if count:
            self.faults.set_titles(counted(count, "fault"), f"the first {_MOST_LISTED}" if count > _MOST_LISTED else "")
            self.run_worker(self._load(with_causes=True))
            return
        lines = [line(dump_text.no_fault(trace), "strong")]
        if scene.findings:
            lines.append(line(f"The checks found {findings.tally([one.severity for one in scene.findings])}: press 4."))
        hint = "To see what a crash dump looks like, run `npudbg demo bad-index`, or cause one with --inject."
        self.details.set_titles("Crash dump")
        self.details.set_lines([*lines, line(hint, "muted")])

    def on_pick_list_moved(self) -> None:
        self.run_worker(self._load(with_causes=False))

    async def _load(self, with_causes: bool) -> None:
        errors = self.errors
        error = self._picked()

        def build(trace: Trace) -> tuple[dict[int, int], dumps.Dump]:
            causes = dumps.causes(trace, errors) if with_causes else self._causes
            return causes, dumps.dump(trace, error, causes.get(error.id))

        self.details.set_titles("Crash dump", "reading…")
        try:
            self._causes, self.dump = await self._background.run(build)
        except Cancelled:
            return
        except NpudbgError as failure:
            self.details.set_lines([line(str(failure), "fail")])
            return
        self.faults.set_lines([self._row(one) for one in errors])
        title = f"{error.code or ''} {self.dump['meaning']} · {dump_text.role_text(error.id, self.dump['caused_by'])}"
        has_targets = error.task_id or error.time_ns is not None
        self.details.set_titles(title.strip(), "enter goes to a task or a line" if has_targets else "")
        self.log_lines.display = bool(self.dump.get("log_lines"))
        self.log_lines.set_titles(dump_text.LOG_TITLE, self.dump.get("file", ""))
        self.log_lines.set_lines(_log_lines(self.dump), to_top=True)
        self.on_resize()
        self.details.highlight(0)

    def on_resize(self) -> None:
        if self.dump:
            is_beside = self.log_lines.display and self.screen.has_class("-wide")
            width = self.size.width // 2 if is_beside else self.size.width
            self.details.set_lines(_dump_lines(self.session.trace, self.dump, width - 5))

    def _row(self, error: Error) -> Line:
        code = (f"{error.code} " if error.code else "", "muted" if error.id in self._causes else "fail")
        role = (f" {dump_text.role_text(error.id, self._causes.get(error.id))}", "muted")
        return Line(
            [(f"{error.id} ", "muted"), code, (error.message, "")], [role], _target(error.task_id, error.time_ns)
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self.session.trace.is_imported and (action == "replay" or parameters == ("origin",)):
            return False
        return bool(self.errors and self._picked().task_id) or action not in ("replay", "about")

    def _picked(self) -> Error:
        return self.errors[min(self.faults.index, len(self.errors) - 1)]

    def action_about(self, command: str) -> None:
        self.post_message(Go(self._picked().task_id))
        self.post_message(Execute(command or "print"))

    def action_replay(self) -> None:
        self.run_worker(self._replay(self._picked().task_id or 0), group="replay", exclusive=True)

    async def _replay(self, task_id: int) -> None:
        """Replay in another process, since a simulation takes over the threads of the process that it runs in."""
        self.post_message(Tell(f"Replaying up to task {task_id}… esc cancels."))
        command = [
            "-P",
            "-m",
            "npudbg",
            "replay",
            "--json",
            "--until",
            str(task_id),
            "--",
            str(self.session.trace.path),
        ]
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(sys.executable, *command, stdin=pipe, stdout=pipe, stderr=pipe)
        try:
            printed, complaint = await child.communicate()
        finally:
            with suppress(ProcessLookupError):
                child.terminate()
        if not printed:
            self.post_message(Tell(complaint.decode(errors="replace").strip().removeprefix("npudbg: "), True))
            return
        difference = json.loads(printed)["first_difference"]
        trace = self.session.trace
        failed = trace.task(task_id)
        before = trace.first_from(failed.moment_before, False, *NOT_DROPPED) if failed else None
        note = f"Replayed identically up to just before the fault. Press n to step into task {task_id}."
        note = f"The replay differs: {difference['message']}" if difference else note
        self.post_message(Go(before.id if before else 0, note=note))

    def cancel(self) -> bool:
        return bool([worker for worker in self.workers.cancel_group(self, "replay") if not worker.is_finished])

    def copy_text(self) -> tuple[str, str] | None:
        return (dump_text.as_markdown(self.dump), "the dump as Markdown") if self.dump else None
