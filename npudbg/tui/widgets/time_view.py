"""The stretch of time that a timeline shows, and how it follows the cursor."""

from npudbg.analysis import summary
from npudbg.analysis.structure import Step
from npudbg.analysis.timeline import Window
from npudbg.trace.queries.task_conditions import IS_WORK
from npudbg.trace.rows import END, START
from npudbg.tui.session import Scene

ZOOM = 1.6
PAN = 0.2


def _work_time(scene: Scene) -> tuple[int, int]:
    """Return the start and end of the device's work. A profiler's own marks before and after it do not count."""
    trace = scene.trace
    start_ns, end_ns = summary.device_span(trace)
    if trace.has_pending():
        return start_ns, max(end_ns, trace.extent[1], scene.moment.time_ns)
    if trace.is_imported and (first := trace.first_from(START, True, *IS_WORK)):
        last = trace.first_from(END, False, *IS_WORK) or first
        return first.start_ns or 0, last.moment.time_ns
    failed_allocations = [error.time_ns for error in trace.errors(1) if error.time_ns and not error.task_id]
    return start_ns, max([end_ns, *failed_allocations])


class TimeView:
    def __init__(self) -> None:
        self.start_ns = 0
        self.span_ns = 1000
        self.fits: str | None = "auto"
        """`step` or `run` while the view keeps fitting that, None once the user has zoomed, `auto` until chosen."""
        self.step: Step | None = None
        """The step that the view fits."""
        self._fitted_for: object = None

    def window(self, cells: int) -> Window:
        return Window(self.start_ns, max(self.span_ns, cells), cells)

    def _step_to_fit(self, scene: Scene) -> Step | None:
        steps = scene.structure.steps
        went_wrong = scene.trace.error_count() or scene.marked
        if len(steps) < 2 or self.fits == "run" or (self.fits == "auto" and (went_wrong or scene.state)):
            return None
        if scene.task:
            return scene.structure.step_at(scene.task.submit_ns)
        return steps[1] if len(steps) > 2 else steps[0]  # The first step also warms up, so it is not typical.

    def follow(self, scene: Scene, has_moved: bool) -> None:
        """Fit the step or the run. If the user has zoomed, only bring a cursor that has moved back into view."""
        now_ns = scene.moment.time_ns
        if self.fits is None:
            if has_moved and not self.start_ns <= now_ns < self.start_ns + self.span_ns:
                self.start_ns = max(now_ns, _work_time(scene)[0]) - self.span_ns // 2
            return
        step = self._step_to_fit(scene)
        facts = scene.trace, scene.trace.extent, step, scene.state and now_ns
        if facts != self._fitted_for:
            self._fitted_for = facts
            step_time = scene.structure.device_time(scene.trace, step) if step else None
            self.step = step if step_time else None
            start_ns, end_ns = step_time or _work_time(scene)
            margin_ns = max((end_ns - start_ns) // 80, 500)
            self.start_ns = max(start_ns - margin_ns, 0)
            self.span_ns = end_ns - start_ns + 3 * margin_ns

    def fit(self, scene: Scene) -> None:
        """Fit the cursor's step. If that is in view already, fit the whole run."""
        self.fits = "run" if self.step else "step"
        self._fitted_for = None
        self.follow(scene, has_moved=False)

    def move_to(self, scene: Scene, start_ns: float, span_ns: float, cells: int) -> None:
        whole_ns = scene.trace.extent[1] + 1000
        self.span_ns = int(min(max(span_ns, cells), 1.5 * whole_ns))
        self.start_ns = int(min(max(start_ns, -self.span_ns // 4), whole_ns - self.span_ns // 2))
        self.fits = None
        self.step = None
