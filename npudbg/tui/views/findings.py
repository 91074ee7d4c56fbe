"""The Findings tab: each finding with its sites, two of them side by side in their source."""

from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis import findings
from npudbg.analysis.caveats import why_no_all_clear
from npudbg.text import sentence
from npudbg.trace.processes import processes_text
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Finding, Site
from npudbg.tui.keys import key
from npudbg.tui.messages import Go
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import Line, Span, line
from npudbg.tui.widgets.pane import PickList
from npudbg.tui.widgets.source import Source
from npudbg.tui.widgets.timeline import Timeline

_MOST_SUMMARY_LINES = 8
_FEWEST_OTHER_ROWS = 8


def _badge(finding: Finding) -> Span:
    return ("✖ ", "fail") if finding.severity == "error" else ("▲ ", "warn")


def _target(trace: Trace, site: Site) -> Go:
    frames = trace.stack(site.stack_id)
    frame = frames[trace.telling_depth(site.stack_id)] if frames else None
    return Go(site.task_id, frame, time_ns=None if site.task_id else site.time_ns)


def _nothing_found(trace: Trace, suppressed: int) -> str:
    if trace.is_imported:
        return "A card's files hold no accesses to check. Run the program under `npudbg check`."
    if reasons := why_no_all_clear(trace):
        return f"No finding is on record. {reasons}"
    if suppressed:
        return f"Nothing but {suppressed:,} that comments in the source suppress."
    return "The checks found nothing. To see a finding, run `npudbg demo race`."


class FindingsView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right,l", "site(1)", "Walk to the next site, or the next link of a chain of waits", "sites", "←→"),
        key("left,h", "site(-1)", "Walk to the previous site"),
        replace(key("enter", "follow", "Go to the site in the Streams tab", "go there"), priority=True),
        key("left_square_bracket", "frame(1)", "Show the callers of the two source lines"),
        key("right_square_bracket", "frame(-1)", "Show the lines that they call"),
        key("y", "screen.copy", "Copy the finding", "copy"),
    ]
    leading_keys = ("sites", "go there", "copy")
    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "findings")
        self.list = PickList("Findings", id="found", wrap=False)
        self.story = PickList(id="story")
        self.timeline = Timeline(is_passive=True)
        self.sources = Source(), Source()
        self.pair = Box(*self.sources, id="pair")
        self.scene: Scene | None = None
        self.found: list[Finding] = []
        self.sites: list[Site] = []
        self.site = 0

    def compose(self) -> ComposeResult:
        yield from (self.list, self.story, self.timeline, self.pair)

    def first_focus(self) -> Widget:
        return self.list

    @property
    def finding(self) -> Finding:
        return self.found[self.list.index]

    def show(self, scene: Scene) -> None:
        self.scene = scene
        trace = scene.trace
        found = list(scene.findings)
        self.story.display = self.pair.display = bool(found)
        self.timeline.set_class(not found, "-empty")
        self.list.styles.max_height = min(len(found), 6 if self.size.height > 30 else 3) + 2 if found else 1000
        if not found:
            self.list.set_lines([line(_nothing_found(trace, len(trace.findings())), "muted")])
        elif found != self.found:
            width = max(len(finding.kind) for finding in found) + 2
            self.list.set_titles(sentence(findings.tally([finding.severity for finding in found])))
            self.list.set_lines([self._row(trace, finding, width) for finding in found])
        site = self.site if found == self.found else 0
        self.found = found
        if found:
            self._load(site)

    def _row(self, trace: Trace, finding: Finding, width: int) -> Line:
        spans = [_badge(finding), (finding.kind.ljust(width), "strong"), (trace.site(finding.stack_id), "")]
        if trace.is_a_job:
            spans.append((f"  {processes_text(trace.processes_of(finding))}", "muted"))
        return Line(spans, [(f" ×{finding.repeats:,}" if finding.repeats > 1 else "", "muted")])

    def _site_line(self, trace: Trace, index: int) -> Line:
        site = self.sites[index]
        is_current = index == self.site
        spans = [
            (f"{'▶' if is_current else ' '}{index + 1} ", "accent strong"),
            (site.text, "strong" if is_current else ""),
        ]
        if self.finding.kind != "deadlock":  # The links of a chain of waits name their lines themselves.
            spans.append((f"  {trace.site(site.stack_id)}", "muted"))
        return Line(spans, target=_target(trace, site))

    def _load(self, site: int) -> None:
        """Show the picked finding: its cause and its fix first, then its sites, and two of them in their source."""
        assert self.scene
        scene = self.scene
        finding = self.finding
        self.sites = scene.trace.sites(finding)
        self.site = site = max(min(site, len(self.sites) - 1), 0)
        cause, *more = finding.summary.split("\n")
        more = [] if finding.kind == "deadlock" else more[:_MOST_SUMMARY_LINES]  # Its sites tell a deadlock's chain.
        site_lines = [self._site_line(scene.trace, index) for index in range(len(self.sites))]
        self.story.set_titles(f"{finding.kind} · {finding.severity}")
        self.story.set_lines(
            [*map(line, (cause, *more)), line(f"Fix: {finding.advice}", "ok"), *site_lines], to_top=True
        )
        most_rows = self.size.height // 2 if self.screen.has_class("-tall") else self.size.height - _FEWEST_OTHER_ROWS
        self.story.styles.max_height = max(min(self.story.count + 2, most_rows), 3)
        self.story.highlight_target(site_lines[site].target if site_lines else None, scroll=site > 0)
        first = max(min(site, len(self.sites) - 2), 0)
        for index, pane in enumerate(self.sources, first):
            pane.display = index < len(self.sites)
            if pane.display:
                pane.show_stack(scene, self.sites[index].stack_id, f"{index + 1} {self.sites[index].role}")
        on_threads = {one.thread_id for one in self.sites if not one.task_id and one.role != "allocated"}
        self.timeline.hosts_are_open = len(on_threads) > 1
        self.timeline.show(replace(scene, marked=tuple(self.sites)), None)
        self.timeline.frame(self.sites)
        self.timeline.styles.max_height = self.timeline.rows_wanted(max(self.size.height // 4, 3)) + 2

    def on_resize(self) -> None:
        if self.scene:
            self.show(self.scene)

    def on_pick_list_moved(self) -> None:
        if not self.found or self.scene is None:
            return
        if not self.story.has_focus:
            self._load(0)
            return
        row = self.story.index
        targets = [_target(self.scene.trace, site) for site in self.sites]
        if isinstance(target := self.story.row(row).target, Go):
            self._load(targets.index(target))
            self.story.highlight(row)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self.found) or action not in ("site", "follow", "frame")

    def action_site(self, change: int) -> None:
        self._load(self.site + change)

    def action_frame(self, outwards: int) -> None:
        for pane in self.sources:
            pane.change_frame(outwards)

    def action_follow(self) -> None:
        if self.scene and self.sites:
            self.post_message(_target(self.scene.trace, self.sites[self.site]))

    def copy_text(self) -> tuple[str, str] | None:
        if self.scene is None or not self.found:
            return None
        return findings.as_text(findings.describe(self.scene.trace, self.finding)), "the finding"
