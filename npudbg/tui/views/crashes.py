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
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import counted
from npudbg.trace.queries.task_conditions import NOT_DROPPED
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute, Go, Tell
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.pane import Line, PickList, TextPane, line

_MOST_LISTED = 500


def _target(task_id: int | None, time_ns: int | None) -> Go | None:
    return Go(task_id) if task_id else None if time_ns is None else Go(None, memory_ns=time_ns)


def _dump_lines(dump: dumps.Dump) -> list[Line]:
    lines = [line(f"✖ {dump_text.headline(dump)}", "fail strong", _target(dump["task_id"], dump["time_ns"]))]
    for title, entries in dump_text.outline(dump):
        lines += [Line(), line(title, "muted strong")]
        for entry in entries:
            target = Go(entry.task_id, entry.frame) if entry.task_id or entry.frame else None
            spans = [(f"  {entry.text}", ""), (f"   {entry.code}" if entry.code else "", "accent")]
            lines.append(Line(spans, target=target))
    return lines


class CrashesView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("r", "replay", "Replay up to just before the fault", "replay"),
        key("o", "about('origin')", "Go to the last writer of the fault's bad value", "origin"),
        key("x", "about('')", "Inspect the failed task's tensors", "inspect"),
        key("y", "screen.copy", "Copy the dump as Markdown", "copy"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session, "crashes")
        self.faults, self.details = PickList("Faults", wrap=False), TextPane("Crash dump", id="dump")
        self.errors: list[Error] = []
        self.dump: dumps.Dump | None = None
        self._causes: dict[int, int] = {}
        self._loaded_for: object = None
        self._background = session.background()

    def compose(self) -> ComposeResult:
        yield self.faults
        yield self.details

    def first_focus(self) -> Widget:
        return self.details

    def show(self, scene: Scene) -> None:
        trace, count = scene.trace, scene.trace.error_count()
        facts = trace, count, scene.state and trace.extent
        if facts == self._loaded_for:
            return
        self._loaded_for, self.errors, self.dump = facts, trace.errors(_MOST_LISTED), None
        self.faults.display = count > 1
        self.faults.styles.max_height = min(count, 6) + 2
        if count:
            self.faults.set_titles(counted(count, "fault"), f"the first {_MOST_LISTED}" * (count > _MOST_LISTED))
            self.run_worker(self._load(with_causes=True))
            return
        found = [line(f"The checks found {findings.tally([f.severity for f in scene.findings])}: press 4.")] * bool(
            scene.findings
        )
        hint = "To see what a crash dump looks like, run `npudbg demo bad-index`, or cause one with --inject."
        self.details.set_titles("Crash dump")
        self.details.set_lines([line(dump_text.no_fault(trace), "strong"), *found, line(hint, "muted")])

    def on_pick_list_moved(self) -> None:
        self.run_worker(self._load(with_causes=False))

    async def _load(self, with_causes: bool) -> None:
        errors, known = self.errors, self._causes
        error = errors[min(self.faults.index, len(errors) - 1)]

        def build(trace: Trace) -> tuple[dict[int, int], dumps.Dump]:
            causes = dumps.causes(trace, errors) if with_causes else known
            return causes, dumps.dump(trace, error, causes.get(error.id))

        self.details.set_titles("Crash dump", "reading…")
        try:
            self._causes, self.dump = await self._background.run(build)
        except Cancelled:
            return None
        except NpudbgError as failure:
            return self.details.set_lines([line(str(failure), "fail")])
        rows = []
        for entry in errors:
            role = dump_text.role_text(entry.id, self._causes.get(entry.id))
            spans = [
                (f"{entry.id} ", "muted"),
                (f"{entry.code} " if entry.code else "", "muted" if entry.id in self._causes else "fail"),
            ]
            rows.append(
                Line([*spans, (entry.message, "")], [(f" {role}", "muted")], _target(entry.task_id, entry.time_ns))
            )
        self.faults.set_lines(rows)
        role = dump_text.role_text(error.id, self.dump["caused_by"])
        self.details.set_titles(
            f"{error.code or ''} {self.dump['meaning']} · {role}".strip(), "enter goes to a task or a line"
        )
        return self.details.set_lines(_dump_lines(self.dump), to_top=True)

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
        """In another process, since a simulation takes over the threads of its own."""
        self.post_message(Tell(f"Replaying up to task {task_id}… esc cancels."))
        command = (
            "-P",
            "-m",
            "npudbg",
            "replay",
            "--json",
            "--until",
            str(task_id),
            "--",
            self.session.trace.path,
        )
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
        difference, trace = json.loads(printed)["first_difference"], self.session.trace
        failed = trace.task(task_id)
        before = trace.first_from(failed.moment_before, False, *NOT_DROPPED) if failed else None
        note = f"Replayed identically up to just before the fault. Press n to step into task {task_id}."
        note = f"The replay differs: {difference['message']}" if difference else note
        self.post_message(Go(before.id if before else 0, note=note))

    def cancel(self) -> bool:
        return bool([worker for worker in self.workers.cancel_group(self, "replay") if not worker.is_finished])

    def copy_text(self) -> tuple[str, str] | None:
        return (dump_text.as_markdown(self.dump), "the dump as Markdown") if self.dump else None
