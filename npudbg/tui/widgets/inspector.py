"""The task at the cursor: its outcome, times, operands and counters."""

from collections.abc import Iterator

from npudbg.analysis import state, summary
from npudbg.chips.counters import PIPE_RATIO
from npudbg.diagnosis.codes import meaning
from npudbg.text import counted, duration, size
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Operand, Plan, Task
from npudbg.tui.messages import Execute, Go
from npudbg.tui.session import Scene
from npudbg.tui.widgets.pane import STATE_MARKS, Line, TextPane, line, meter, resource_ink

_BAR_CELLS = 12


def _overview(scene: Scene) -> Iterator[Line]:
    trace = scene.trace
    for error in trace.errors(1):
        yield line(
            f"✖ {error.code or ''} {error.message}.",
            "fail",
            Go(error.task_id, memory_ns=None if error.task_id else error.time_ns),
        )
    if scene.findings:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in scene.findings))
        yield line(f"Findings, on 4: {kinds}.", "fail" if scene.findings[0].severity == "error" else "warn")
    if "exception" in trace.meta:
        yield line(f"The program raised {trace.meta['exception']}", "warn")
    stop = "to the first fault" if trace.first_fault() else "on"
    yield line(trace.meta.get("hint") or f"Press n to step to the first task, or c to run {stop}.", "accent")
    start, end = summary.device_span(trace)
    if trace.extent[0]:
        threads = counted(len(trace.threads), "host thread")
        yield line(f"{counted(trace.extent[0], 'task')} from {threads}, in {duration(end - start)}.")
    if trace.is_imported:
        yield line(f"Imported from {trace.meta['imported'].replace(' ', ', ')}; {trace.meta.get('source')}.", "muted")
        yield from (line(text, "warn") for text in trace.import_notes())
    else:
        program = trace.meta.get("program", "A program").rpartition("/")[2]
        yield line(f"{program} on a simulated {trace.meta.get('chip')}.", "muted")
    if not scene.state and trace.meta.get("status") != "complete":
        yield line(
            f"The run was interrupted inside {at}."
            if (at := trace.meta.get("in_kernel"))
            else "The run was interrupted.",
            "warn",
        )
    if "thread_order" in trace.meta:
        yield line("A thread lost its turn outside the runtime, so another run may differ.", "warn")


def _outcome(trace: Trace, task: Task, plan: Plan) -> Iterator[Line]:
    if error := trace.error_of(task):
        yield line(f"✖ {error.code or ''} {meaning(error.code)}", "fail strong")
        yield line(error.message.partition(" failed: ")[2] or error.message, "fail", Execute("origin"))
        return
    text = {"dropped": "dropped before its end", "pending": "has not ended"}.get(task.status)
    took = text or ("dumped" if task.duration_ns is None else duration(task.duration_ns))
    where = (
        f" on {counted(plan.units, state.RESOURCE_NOUNS.get(plan.resource, plan.resource))}"
        if plan.resource and plan.units
        else ""
    )
    yield Line([STATE_MARKS[task.status], (f" {took}", "strong"), (where, resource_ink(plan.resource))])


def _operand(operand: Operand, plan: Plan, wide: bool) -> Line:
    what = f"{operand.dtype}{list(operand.shape)}".replace(" ", "")
    what = what if plan.op_type or operand.pitch else size(operand.size_bytes)
    where = f"{operand.address:#x}" if operand.space == "device" and wide else operand.space
    where = operand.format if operand.space == "unknown" else where
    return Line(
        [(f"{operand.name:<5}", "muted"), (what, "")],
        [(f" {where}", "muted")],
        Execute(f"print {operand.name}"),
    )


def _counters(trace: Trace, task: Task, plan: Plan) -> Iterator[Line]:
    counters = {name: value for name, value in trace.task_counters(task).items() if value}
    ratios = {name: value for name, value in counters.items() if PIPE_RATIO.fullmatch(name)}
    for name, ratio in sorted(ratios.items(), key=lambda item: -item[1]):
        pipe = name.removeprefix("aic_").removeprefix("aiv_").partition("_")[0]
        bar = meter(ratio, resource_ink(plan.resource), _BAR_CELLS)
        busy = duration(counters.get(name.replace("_ratio", "_time(us)"), 0) * 1000)
        yield Line([(f"{pipe:<8}", "muted"), *bar, (f" {ratio:>4.0%}", "")], [(f" {busy}", "muted")])
    for name, value in counters.items():
        if name.endswith(("cycles", "(%)")):
            yield Line([(name, "muted")], [(f"{value:,.0f}", "")])
        elif name == "l2_miss_rate":
            yield Line([(name, "muted")], [(f"{value:.0%}", "")])


def _details(trace: Trace, task: Task, wide: bool) -> Iterator[Line]:
    launch = trace.launch(task.launch_id)
    plan = launch.plan
    yield from _outcome(trace, task, plan)
    if launch.node:
        yield line(launch.node, "accent")
    if execution := trace.execution(task):
        yield line(f"in {execution.title}", "muted")
    for frame in trace.stack(launch.forward_stack_id)[trace.telling_depth(launch.forward_stack_id) :][:1]:
        yield line(f"backward of {frame.site}", "muted", Go(task.id, frame=frame))
    yield from (_operand(operand, plan, wide) for operand in launch.operands)
    gap = [Line()] * wide
    if task.status == "ok" and (counters := list(_counters(trace, task, plan))):
        yield from gap + counters
    yield from gap
    for reason in state.history(trace, task):
        yield line(
            reason.text,
            "warn" if reason.text.startswith("wait") else "",
            Go(reason.task_id) if reason.task_id else None,
        )
    yield from gap
    facts = {
        "submitted": task.submit_ns if task.call_id or task.span_id else None,
        "started": task.start_ns,
        "ended": task.end_ns,
    }
    for name, time_ns in facts.items():
        if time_ns is not None:
            yield Line([(name, "muted")], [(f"{time_ns / 1000:,.3f} µs", "")])
    call = trace.call(task.call_id)
    span = trace.span(task.span_id)
    more = {
        "operator": span and span.name,
        "call": call and trace.name(call.name_id),
        "kernel": plan.op_type and plan.name,
    }
    more |= {"workspace": (plan.workspace_bytes and size(plan.workspace_bytes)) or None}
    more |= {name: str(value) for name, value in plan.attrs.items() if value is not False}
    yield from (Line([(name, "muted")], [(f" {text}"[:40], "")]) for name, text in more.items() if text)


class Inspector(TextPane):
    scene: Scene | None = None

    def show(self, scene: Scene) -> None:
        moved = self.scene is None or self.scene.task != scene.task
        self.scene, task, trace = scene, scene.task, scene.trace
        if task is None:
            self.set_titles("Before the first task")
            self.set_lines(list(_overview(scene)), moved)
        else:
            self.set_titles(f"Task {task.id} · {trace.plan_of(task).title}", trace.stream_name(task.stream_id))
            self.set_lines(list(_details(trace, task, self.size.height > 12)), moved)

    def on_resize(self) -> None:
        if self.scene:
            self.show(self.scene)
