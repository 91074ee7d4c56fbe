"""The Profile tab: where the time went, by step, module, line and operator, with advice."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis.profile import report
from npudbg.analysis.profile.flame import Node
from npudbg.analysis.profile.operators import GROUPINGS, Group
from npudbg.analysis.profile.profiler import Profiler
from npudbg.analysis.profile.report import Profile
from npudbg.analysis.profile.steps import describe_steps
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import counted, duration
from npudbg.trace.reader import Trace
from npudbg.tui.keys import key
from npudbg.tui.messages import Light, Tell
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets import profile_lines
from npudbg.tui.widgets.flame import Flame
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import dotted, line
from npudbg.tui.widgets.pane import PickList, TextPane
from npudbg.tui.widgets.roofline import Roofline
from npudbg.tui.widgets.steps import StepChart

_MOST_TASKS_LIT = 1_000_000
_ONLY_TOTALS = "These files hold totals per operator, but no times of tasks."


def _next(choices: list[str], current: str) -> str:
    return choices[(choices.index(current) + 1) % len(choices)] if current in choices else choices[0]


class ProfileView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("t", "narrow(1)", "Narrow the profile to the next step", "one step", "t/T"),
        key("T", "narrow(-1)", "Narrow the profile to the previous step"),
        key("O", "outlier", "Narrow the profile to the slowest step that stands out", "outlier"),
        key("b", "group", "Group the operators by type, shape or source line", "group"),
        key("s", "sort", "Sort the operators by total, runs, mean or name", "sort"),
        key(
            "v", "turn", "Show the next of operators, advice, roofline, pipes and idle gaps, where not all fit", "view"
        ),
        key("L,l", "light", "Light the critical path on the timeline, or stop that", "critical path", "L"),
        key("r", "read", "Start reading again after a stop", "read"),
    ]
    leading_keys = ("read", "view", "one step", "outlier", "zoom", "by", "bottom-up", "group", "sort", "go to task")
    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "profile")
        self.split = TextPane("Time", "split")
        self.steps = StepChart()
        self.flame = Flame()
        self.operators = PickList("Operators", "operators", wrap=False)
        self.roofline = Roofline()
        self.advice = TextPane("Advice", "advice")
        self.pipes = TextPane("Pipes", "pipes")
        self.gaps = TextPane("Idle gaps", "gaps", wrap=False)
        self.split.can_focus = self.pipes.can_focus = False
        self.profile: Profile | None = None
        self.groups: list[Group] = []
        self.step: int | None = None
        self._grouping = GROUPINGS[0]
        self._order = "total"
        self._flame_grouping = ""
        self._is_bottom_up = False
        self._read: tuple[object, Profiler] | None = None
        """What the background thread has read of the trace, after the facts that it was read for."""
        self._background = session.background()
        self._loaded_for: object = None
        self._jobs = 0
        self._groupings: list[str] = []

    def compose(self) -> ComposeResult:
        self.operators.set_header(profile_lines.OPERATOR_HEADER)
        self.operators.add_class("-current")
        yield Box(self.split, self.steps, id="summary")
        yield self.flame
        yield Box(self.operators, self.roofline, self.advice, self.pipes, self.gaps, id="details")

    def first_focus(self) -> Widget:
        return self.operators if self.has_class("-no-flame") else self.flame

    def show(self, scene: Scene) -> None:
        if (scene.trace, scene.trace.extent) != self._loaded_for and not self._jobs:
            self._loaded_for = scene.trace, scene.trace.extent
            if self.profile is None:
                self.split.set_lines([line("Working out the profile. Escape stops.", "muted")])
            self.run_worker(self._load(with_profile=True))

    def action_read(self) -> None:
        self.show(self.session.scene())

    def _profiler(self, trace: Trace) -> Profiler:
        facts = trace, trace.extent
        if self._read is None or self._read[0] != facts:
            self._read = facts, Profiler(trace)
        return self._read[1]

    async def _load(self, with_profile: bool) -> None:
        def read(trace: Trace) -> tuple[Profile, Node]:
            profiler = self._profiler(trace)
            profile = self.profile
            if with_profile or profile is None or profile.step != self.step:
                profile = profiler.profile(self.step)
            self._groupings = profiler.groupings
            if self._flame_grouping not in self._groupings:
                self._flame_grouping = self._groupings[0]
            root = profiler.tree(self._flame_grouping, self._is_bottom_up, self.step)
            root.children  # noqa: B018 - the first level reads every entry, which the interface's thread should not.
            return profile, root

        self._jobs += 1
        try:
            profile, root = await self._background.run(read)
        except NpudbgError as error:
            self._show_failure(error)
        else:
            self._draw(profile, root)
        finally:
            self._jobs -= 1

    def _show_failure(self, error: NpudbgError) -> None:
        if self._jobs > 1:  # A later job has replaced this one.
            return
        if self.profile:
            self.step = self.profile.step
            self.post_message(Tell(str(error), not isinstance(error, Cancelled)))
        else:
            self._loaded_for = None
            self.split.set_lines(
                [line("Stopped. Press r to start again." if isinstance(error, Cancelled) else str(error))]
            )

    def _draw(self, profile: Profile, root: Node) -> None:
        is_new = profile is not self.profile
        self.profile = profile
        direction = "bottom-up" if self._is_bottom_up else "top-down"
        self.flame.show(root, dotted(f"Device time by {self._flame_grouping}", direction))
        if not root.total_ns and self.screen.focused is self.flame:
            self.screen.set_focus(self.operators)
        self.set_class(not root.total_ns, "-no-flame")
        self.set_class(len(profile.steps) > 1, "-steps")
        if is_new:
            self.advice.set_lines(list(profile_lines.advice_lines(profile)), to_top=True)
            self.gaps.set_lines(list(profile_lines.gap_lines(profile)), to_top=True)
            self.steps.show(profile.steps, profile.step)
            self._list_operators()
        self.on_resize()
        self.refresh_bindings()

    def on_resize(self) -> None:
        profile = self.profile
        if profile is None:
            return
        has_steps = len(profile.steps) > 1
        width = (self.size.width * 2 // 5 if has_steps else self.size.width) - 3
        if profile.devices:
            self.split.set_lines(profile_lines.split_lines(profile, width, as_table=has_steps))
        else:
            self.split.set_lines([line(report.nothing_to_profile(profile) or _ONLY_TOTALS, "muted")])
        title = dotted(
            "Time" if profile.step is None else f"Step {profile.step}",
            duration(sum(profile.time)) if profile.devices else None,
            f"summed over {len(profile.devices)} devices" if len(profile.devices) > 1 else None,
        )
        path = f"critical path: {counted(profile.path.length, 'task')}" if profile.path.length else ""
        self.split.set_titles(title, path if profile.step is None else "esc shows all steps")
        if has_steps:
            usual, _, outlier = describe_steps(profile.steps).partition(". ")
            self.steps.set_titles(usual.rstrip("."), f"▲ {outlier.rstrip('.')}" if outlier else "none stands out")
        depth = len(self.flame.rows_of_bars()) if self.flame.width > 0 else 6
        self.flame.styles.max_height = (
            1000 if self.flame.is_maximized else min(max(depth, 2), self.size.height // 4) + 2
        )

    def _list_operators(self) -> None:
        if self.profile:
            self.groups = sorted(self.profile.groups[self._grouping], key=report.ORDERS[self._order])
            whole_ns = max(sum(group.total_ns for group in self.groups), 1)
            self.operators.set_titles(f"Operators by {self._grouping}", f"sorted by {self._order}")
            lines = [profile_lines.operator_line(group, group.total_ns / whole_ns) for group in self.groups]
            self.operators.set_lines(lines, to_top=True)
            self.on_pick_list_moved()

    def on_pick_list_moved(self) -> None:
        if self.profile is None:
            return
        group = self.groups[self.operators.index] if self.groups else None
        bound = f"bound by {group.bound}" if group and group.bound else ""
        self.pipes.set_titles(dotted("Pipes", group.name if group else None), bound)
        self.pipes.set_lines(list(profile_lines.pipe_lines(group)) if group else [])
        chip = self.profile.chip
        roofs = f"float16 roofs of {chip.name}" if chip else "no roofs: the chip is unknown"
        if chip and self.profile.is_inferred:
            roofs += ", going by the counters"
        self.roofline.show(self.profile.groups["shape"], group, chip)
        self.roofline.set_titles("Roofline · FLOP/s", roofs)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        profile = self.profile
        if action == "read":
            return profile is None and not self._jobs
        if action == "narrow":
            return profile is not None and len(profile.steps) > 1
        if action == "outlier":
            return profile is not None and any(step.is_outlier for step in profile.steps)
        if action == "light":
            return profile is not None and 0 < profile.path.length <= _MOST_TASKS_LIT
        return profile is not None or action not in ("group", "sort", "turn")

    def _narrow_to(self, step: int | None) -> None:
        self.step = step
        self.run_worker(self._load(with_profile=False))

    def action_narrow(self, change: int) -> None:
        if self.profile:
            choices = [None, *(step.number for step in self.profile.steps)]
            index = choices.index(self.step) if self.step in choices else 0
            self._narrow_to(choices[(index + change) % len(choices)])

    def action_outlier(self) -> None:
        if self.profile:
            self._narrow_to(max(self.profile.steps, key=lambda step: step.duration_ns).number)

    def on_step_chart_picked(self, message: StepChart.Picked) -> None:
        self._narrow_to(None if message.number == self.step else message.number)

    def on_flame_wanted(self, message: Flame.Wanted) -> None:
        if self.profile is None:
            return
        if message.next_grouping:
            self._flame_grouping = _next(self._groupings, self._flame_grouping)
        else:
            self._is_bottom_up = not self._is_bottom_up
        self.run_worker(self._load(with_profile=False))

    def cancel(self) -> bool:
        if self._jobs:
            self._background.cancel()
        elif len(self.flame.zoomed) > 1:
            self.flame.action_zoom_out()
        elif self.step is not None:
            self._narrow_to(None)
        else:
            return False
        return True

    def action_group(self) -> None:
        self._grouping = _next(list(GROUPINGS), self._grouping)
        self._list_operators()

    def action_sort(self) -> None:
        self._order = _next(list(report.ORDERS), self._order)
        self._list_operators()

    def action_turn(self) -> None:
        panes = [self.operators, self.advice, self.roofline, self.pipes, self.gaps]
        if self.is_roomy:  # Only the pipes and the gaps share a place.
            had_focus = self.gaps.has_focus
            self.feature(panes, self.operators if self.gaps.has_class("-current") else self.gaps)
            self.screen.set_focus(self.operators if had_focus else self.gaps)
        else:
            self.feature(panes)
        self.set_class(self.gaps.has_class("-current"), "-gaps")

    def action_light(self) -> None:
        if self.profile:
            parts = ", ".join(f"{name} {duration(time_ns)}" for name, time_ns in self.profile.path.time_ns.items())
            self.post_message(Light(frozenset(self.profile.path.task_ids()), f"The critical path is lit: {parts}."))

    def copy_text(self) -> tuple[str, str] | None:
        pane = next((pane for pane in (self.advice, self.gaps) if pane.has_focus), self.operators)
        return (pane.text, "the pane") if self.profile else None
