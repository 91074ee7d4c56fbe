"""The task at the cursor: its outcome, times, operands and counters."""

from collections.abc import Iterator

from npudbg.analysis import state, summary
from npudbg.chips.counters import PIPE_RATIO
from npudbg.debugger import variables
from npudbg.diagnosis.codes import meaning
from npudbg.runner.orders import LinePause
from npudbg.text import counted, duration, size
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Operand, Plan, Task, is_native_source
from npudbg.tui.messages import Execute, Go
from npudbg.tui.session import Scene
from npudbg.tui.widgets.lines import STATE_MARKS, Line, cut, dotted, line, meter, resource_ink
from npudbg.tui.widgets.pane import TextPane

_BAR_CELLS = 12


def _problems(scene: Scene) -> Iterator[Line]:
    trace = scene.trace
    for error in trace.errors(1):
        target = Go(error.task_id, memory_ns=None if error.task_id else error.time_ns)
        yield line(f"✖ {error.code or ''} {error.message}.", "fail", target)
    if scene.findings:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in scene.findings))
        yield line(f"Findings, on 4: {kinds}.", "fail" if scene.findings[0].severity == "error" else "warn")
    if "exception" in trace.meta:
        yield line(f"The program raised {trace.meta['exception']}", "warn")
    if not scene.state and trace.meta.get("status") != "complete":
        kernel = trace.meta.get("in_kernel")
        yield line(f"The run was interrupted inside {kernel}." if kernel else "The run was interrupted.", "warn")
    if "thread_order" in trace.meta:
        yield line("A thread lost its turn outside the runtime, so another run may differ.", "warn")


def _hint(scene: Scene) -> str:
    if scene.trace.is_imported:
        return "Click a task, or press n to step. 5 shows where the time went."
    went_wrong = scene.trace.error_count() or scene.marked
    return f"Press n to step to the first task, or c to run {'to what went wrong' if went_wrong else 'on'}."


def _overview(scene: Scene) -> Iterator[Line]:
    trace = scene.trace
    yield from _problems(scene)
    if "tour" not in trace.meta:
        yield line(trace.meta.get("hint") or _hint(scene), "accent")
    if trace.extent[0]:
        start_ns, end_ns = summary.device_span(trace)
        facts = {
            "tasks": f"{trace.extent[0]:,}",
            "time": duration(end_ns - start_ns),
            "steps": f"{len(scene.structure.steps):,}" if scene.structure.steps else None,
            "processes": str(len({one.process_id for one in trace.streams.values()})) if trace.is_a_job else None,
            "devices": str(len(trace.devices)) if len(trace.devices) > 1 else None,
            "streams": str(len(trace.streams)),
            "host threads": str(len(trace.threads)) if trace.threads else None,
        }
        yield from (Line([(name, "muted")], [(text, "")]) for name, text in facts.items() if text)
    if trace.is_imported:
        yield line(f"Imported from {trace.meta['imported'].replace(' ', ', ')}; {trace.meta.get('source')}.", "muted")
        yield from (line(text, "warn") for text in trace.import_notes())
    else:
        program = trace.meta.get("program", "A program").rpartition("/")[2]
        yield line(f"{program} on a simulated {trace.meta.get('chip')}.", "muted")


def _outcome(trace: Trace, task: Task, plan: Plan) -> Iterator[Line]:
    if error := trace.error_of(task):
        yield line(f"✖ {error.code or ''} {meaning(error.code)}", "fail strong")
        yield line(error.message.partition(" failed: ")[2] or error.message, "fail", Execute("origin"))
        return
    took = "dumped" if task.duration_ns is None else duration(task.duration_ns)
    outcome = {"dropped": "dropped before its end", "pending": "has not ended"}.get(task.status, took)
    cores = ""
    if plan.resource and plan.units:
        cores = f" on {counted(plan.units, state.RESOURCE_NOUNS.get(plan.resource, plan.resource))}"
    yield Line([STATE_MARKS[task.status], (f" {outcome}", "strong"), (cores, resource_ink(plan.resource))])


def _operand(operand: Operand, plan: Plan, is_roomy: bool) -> Line:
    what = f"{operand.dtype}{list(operand.shape)}".replace(" ", "")
    what = what if plan.op_type or operand.pitch else size(operand.size_bytes)
    where = f"{operand.address:#x}" if operand.space == "device" and is_roomy else operand.space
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


def _belongs_to(scene: Scene, task: Task) -> Iterator[Line]:
    trace = scene.trace
    launch = trace.launch(task.launch_id)
    scope = scene.structure.scope_of(trace, task)
    step = scene.structure.step_at(task.submit_ns)
    execution = trace.execution(task)
    if launch.node or scope.modules:
        yield line(launch.node or " › ".join(scope.modules), "accent")
    if execution:
        yield line(f"in {execution.title}", "muted")
    elif step or scope.phase:
        yield line(dotted(step and f"step {step.number}", scope.phase, scope.operator), "muted")
    if forward_frames := trace.stack(launch.forward_stack_id):
        frame = forward_frames[trace.telling_depth(launch.forward_stack_id)]
        yield line(f"backward of {frame.site}", "muted", Go(task.id, frame=frame))


def _facts(trace: Trace, task: Task, plan: Plan) -> Iterator[Line]:
    times = {
        "submitted": task.submit_ns if task.call_id or task.span_id else None,
        "started": task.start_ns,
        "ended": task.end_ns,
    }
    for name, time_ns in times.items():
        if time_ns is not None:
            yield Line([(name, "muted")], [(f"{time_ns / 1000:,.3f} µs", "")])
    call = trace.call(task.call_id)
    span = trace.span(task.span_id)
    facts = {
        "operator": span.name if span else None,
        "call": trace.name(call.name_id) if call else None,
        "kernel": plan.name if plan.op_type else None,
        "on a card": card.name if (card := trace.card_kernel(plan.id)) else None,
        "workspace": size(plan.workspace_bytes) if plan.workspace_bytes else None,
    }
    facts |= {name: str(value) for name, value in plan.attrs.items() if value is not False}
    yield from (Line([(name, "muted")], [(cut(f" {text}", 30), "")]) for name, text in facts.items() if text)


def _details(scene: Scene, task: Task, is_roomy: bool) -> list[Line]:
    trace = scene.trace
    launch = trace.launch(task.launch_id)
    plan = launch.plan
    lines = [*_outcome(trace, task, plan), *_belongs_to(scene, task)]
    lines += [_operand(operand, plan, is_roomy) for operand in launch.operands]
    counters = list(_counters(trace, task, plan)) if task.status == "ok" else []
    waits = []
    for reason in state.history(trace, task):
        target = Go(reason.task_id) if reason.task_id else None
        waits.append(line(reason.text, "warn" if reason.text.startswith("wait") else "", target))
    for section in (counters, waits, list(_facts(trace, task, plan))):
        if section and is_roomy:
            lines.append(Line())
        lines += section
    return lines


def _variable_lines(scene: Scene, pause: LinePause) -> Iterator[Line]:
    if note := variables.queued_note(scene.trace):
        yield line(note, "warn")
    if is_native_source(pause.frames[0][0]):
        yield line("npudbg reads no variables of C or C++. gdb does.", "muted")
    for variable in sorted(pause.variables, key=lambda variable: variable.address is None):
        target = Execute(f"print {variable.name}")
        ink = "accent" if variable.address else ""
        yield Line([(f"{variable.name} ", f"{ink} strong"), (variable.text, ink or "muted")], [("", "")], target)


class Inspector(TextPane):
    scene: Scene | None = None

    def show(self, scene: Scene) -> None:
        moved = self.scene is None or (self.scene.task, self.scene.line) != (scene.task, scene.line)
        self.scene = scene
        task = scene.task
        trace = scene.trace
        if scene.line:
            self.set_titles(f"Variables of {scene.line.frames[0][2]}", "enter inspects device memory")
            self.set_lines(list(_variable_lines(scene, scene.line)), moved)
        elif task is None:
            self.set_titles("The profile" if trace.is_imported else "Before the first task")
            self.set_lines(list(_overview(scene)), moved)
        else:
            self.set_titles(f"Task {task.id} · {trace.plan_of(task).title}", trace.stream_name(task.stream_id))
            self.set_lines(_details(scene, task, self.size.height > 18), moved)

    def on_resize(self) -> None:
        if self.scene:
            self.show(self.scene)
