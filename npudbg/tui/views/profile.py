"""The Profile tab: where the time went, the top operators, advice and idle gaps."""

from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.strip import Strip
from textual.widget import Widget

from npudbg.analysis.profile import report
from npudbg.analysis.profile.operators import GROUPINGS, Group
from npudbg.analysis.profile.report import Profile
from npudbg.analysis.profile.split import CAUSES
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import counted, duration, size
from npudbg.tui.keys import key
from npudbg.tui.messages import Go, Light
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.pane import Line, PickList, Span, TextPane, line, meter, resource_ink
from npudbg.tui.widgets.roofline import Roofline

_PARTS = (("█", "cube"), ("▓", "warn"), ("▒", "copy"), ("░", "muted"))
_PAGES = ("advice", "pipes", "gaps", "roofline")
_ASK_ABOVE_TASKS = 1_000_000
_BYTES_PER_TASK = 200


def _split_lines(profile: Profile, width: int) -> list[Line]:
    whole, bar, legend, done = max(sum(profile.time), 1), [], [], 0
    for name, ns, (glyph, ink) in zip(report.SPLIT_NAMES, profile.time, _PARTS, strict=True):
        bar.append((glyph * (round((done + ns) / whole * width) - round(done / whole * width)), ink))
        done += ns
        text = f" {name} {duration(ns)} " if width > 100 else f" {name} "
        legend += [(glyph, ink), (text, ""), (f"{ns / whole:.0%}   ", "strong")] * bool(ns)
    return [Line(bar), Line(legend)]


def _advice_lines(profile: Profile) -> Iterator[Line]:
    if profile.served:
        yield line(str(profile.served), "accent")
    for one in profile.advice:
        target = Go(one.task_id, note=one.evidence) if one.task_id else None
        yield Line([("▲ ", "warn"), (one.kind, "strong")], [(report.saving(one), "warn")], target)
        yield line(one.evidence, target=target)
        yield line(one.remedy, "ok", target)
    if not profile.advice:
        yield line("No rule found 5% of the time to save.", "muted")


def _gap_lines(profile: Profile) -> Iterator[Line]:
    for cause, ns in profile.idle_by_cause.items():
        yield Line([(f"{duration(ns):>9} ", "strong"), (CAUSES[cause], "")])
    for gap in profile.gaps:
        spans = [(f"{duration(gap.dur_ns):>9} ", ""), (f"{gap.cause:<9}", "warn"), (f"before {gap.before}", "")]
        note = f"The device was idle for {duration(gap.dur_ns)} before this task: {CAUSES[gap.cause]}."
        yield Line(spans, [(f" at {duration(gap.start_ns)}", "muted")], Go(gap.task_id, note=note))
    if not profile.gaps:
        yield line("No idle gap is on record.", "muted")


def _pipe_lines(group: Group) -> Iterator[Line]:
    for pipe, share in group.pipes.items():
        yield Line([(f"{pipe:<8}", "muted"), *meter(share, resource_ink(group.resource), 24), (f" {share:>4.0%}", "")])
    if not group.pipes:
        yield line(
            "It has no pipe counters. A card records them for cube and vector kernels, with PipeUtilization.", "muted"
        )
    if group.flops and group.total_ns:
        rates = f"{group.flops / group.total_ns / 1000:,.2f} TFLOP/s and {group.moved_bytes / group.total_ns:,.0f} GB/s"
        yield line(f"{rates}, going by its shapes", "muted")


class Operators(PickList):
    header_rows = 1

    def render_line(self, y: int) -> Strip:
        columns = f"{'runs':>8}{'mean':>10}{'total':>10}{'':>13}{'bound by':<8}"
        return super().render_line(y) if y else self.draw(Line([("operator", "muted")], [(columns, "muted")]))


class ProfileView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("b", "group", "Group the operators by type, shape or source line", "group"),
        key("s", "sort", "Sort them by total, runs, mean or name", "sort"),
        key("v", "turn", "Show the advice, the pipes, the idle gaps or the roofline", "view"),
        key("l", "light", "Light the critical path on the timeline, or stop that", "critical path"),
        key("r", "read", "Read the tasks of a very large trace, or start again after a stop"),
    ]
    leading_keys = ("view", "group", "sort", "critical path")

    def __init__(self, session: Session) -> None:
        super().__init__(session, "profile")
        self.split, self.operators = TextPane("Time", "split"), Operators("Operators", "operators", wrap=False)
        self.advice, self.pipes = TextPane("Advice", "advice"), TextPane("Pipes", "pipes")
        self.roofline, self.gaps = Roofline(), TextPane("Idle gaps", "gaps", wrap=False)
        self.split.can_focus = self.pipes.can_focus = False
        self.advice.add_class("-current")
        self.profile: Profile | None = None
        self.groups: list[Group] = []
        self._grouping = self._order = self._page = 0
        self._background = session.background()
        self._loaded_for: object = None
        self._loading = self._agreed = False

    def compose(self) -> ComposeResult:
        yield self.split
        yield self.operators
        yield Container(*(getattr(self, name) for name in _PAGES), id="details")

    def first_focus(self) -> Widget:
        return self.operators

    def show(self, scene: Scene) -> None:
        wanted, tasks = (scene.trace, scene.trace.extent), scene.trace.extent[0]
        if tasks > _ASK_ABOVE_TASKS and not self._agreed:
            need = f"Profiling {counted(tasks, 'task')} takes about {size(tasks * _BYTES_PER_TASK)} of memory."
            self.split.set_lines([line(need), line("Press r to start.", "accent")])
        elif wanted != self._loaded_for and not self._loading:
            self._loaded_for, self._loading = wanted, True
            if self.profile is None:
                self.split.set_lines([line("Reading every task. Escape stops.", "muted")])
            self.run_worker(self._load())

    def action_read(self) -> None:
        self._agreed = True
        self.show(self.session.scene())

    async def _load(self) -> None:
        try:
            self.profile = profile = await self._background.run(report.profile_of)
        except NpudbgError as error:
            self._loaded_for = None
            self.split.set_lines(
                [line("Stopped. Press r to start again." if isinstance(error, Cancelled) else str(error))]
            )
            return
        finally:
            self._loading = False
        self.advice.set_lines(list(_advice_lines(profile)))
        self.gaps.set_lines(list(_gap_lines(profile)))
        self.on_resize()
        self._list()

    def cancel(self) -> bool:
        self._background.cancel()
        return self._loading

    def on_resize(self) -> None:
        if profile := self.profile:
            nothing = (
                report.nothing_to_profile(profile) or "These files hold totals per operator, but no times of tasks."
            )
            self.split.set_lines(
                _split_lines(profile, self.size.width - 3) if profile.devices else [line(nothing, "muted")]
            )
            devices = f" · summed over {len(profile.devices)} devices" * (len(profile.devices) > 1)
            path = f"critical path: {counted(len(profile.path), 'task')}" * bool(len(profile.path))
            self.split.set_titles(f"Time · {duration(sum(profile.time))}{devices}" if profile.devices else "Time", path)

    def _list(self) -> None:
        if self.profile is None:
            return
        grouping, order = GROUPINGS[self._grouping], list(report.ORDERS)[self._order]
        self.groups = sorted(self.profile.groups[grouping], key=report.ORDERS[order])
        whole = max(sum(group.total_ns for group in self.groups), 1)
        self.operators.set_titles(f"Operators by {grouping}", f"sorted by {order}")
        self.operators.set_lines([self._row(group, group.total_ns / whole) for group in self.groups], True)
        self.on_pick_list_moved()

    def _row(self, group: Group, share: float) -> Line:
        times = f"{group.runs:>8,}{duration(group.total_ns / max(group.runs, 1)):>10}{duration(group.total_ns):>10} "
        right: list[Span] = [(times, ""), *meter(share, resource_ink(group.resource), 6)]
        right += [(f"{share:>5.0%} ", ""), (f"{group.bound or '':<8}", "muted")]
        return Line([(group.name, "")], right, Go(group.task_id) if group.task_id else None)

    def on_pick_list_moved(self) -> None:
        if self.profile:
            group = self.groups[self.operators.index] if self.groups else None
            self.pipes.set_titles(
                f"Pipes · {group.name}" if group else "Pipes",
                f"bound by {group.bound}" if group and group.bound else "",
            )
            self.pipes.set_lines(list(_pipe_lines(group)) if group else [])
            self.roofline.show(self.profile.groups["shape"], group, self.profile.chip)
            chip = self.profile.chip
            roofs = (
                f"roofs of {chip.name}" + ", going by the counters" * self.profile.is_inferred
                if chip
                else "no roofs: the chip is unknown"
            )
            self.roofline.set_titles("Roofline · FLOP/s by FLOP per byte", roofs)

    def action_group(self) -> None:
        self._grouping = (self._grouping + 1) % len(GROUPINGS)
        self._list()

    def action_sort(self) -> None:
        self._order = (self._order + 1) % len(report.ORDERS)
        self._list()

    def action_turn(self) -> None:
        self._page = (self._page + 1) % len(_PAGES)
        for number, name in enumerate(_PAGES):
            getattr(self, name).set_class(number == self._page, "-current")
        self.operators.focus()

    def action_light(self) -> None:
        if self.profile and len(self.profile.path):
            parts = ", ".join(f"{name} {duration(ns)}" for name, ns in self.profile.path_ns.items())
            self.post_message(Light(frozenset(self.profile.path.tolist()), f"The critical path is lit: {parts}."))

    def copy_text(self) -> tuple[str, str] | None:
        return (self.focused_text(), "the pane") if self.profile else None

    def focused_text(self) -> str:
        return next((pane.text for pane in (self.advice, self.gaps) if pane.has_focus), self.operators.text)
