"""Moves that cover many tasks at once: to the next module, to the next training step, and to a match of a search."""

from collections.abc import Callable

from npudbg.analysis.structure import Step, structure_of
from npudbg.debugger.cursor import Cursor, Stop
from npudbg.errors import NpudbgError
from npudbg.trace.rows import LAST_ID, Task


def _step_until(cursor: Cursor, forward: bool, has_arrived: Callable[[Task], bool]) -> Stop:
    while True:
        stop = cursor.step(forward)
        task = cursor.position.task
        if stop.reason != "step" or task is None or has_arrived(task):
            return stop
        if cursor.cancel.is_set():
            return Stop("pause")


def to_module(cursor: Cursor, forward: bool) -> Stop:
    """Move to the first task of the next run of a module, or backwards to the last task of the run before."""
    trace = cursor.trace
    structure = structure_of(trace)
    if cursor.live is None and not structure.module_paths:
        raise NpudbgError(
            "This trace names no modules. PyTorch programs and models have them, and so do profiles that were "
            "taken with with_stack=True."
        )

    def module_of(task: Task) -> tuple[tuple[str, ...], bool]:
        scope = structure.scope_of(trace, task)
        return scope.modules, bool(trace.launch(task.launch_id).forward_stack_id)

    start = module_of(cursor.position.task) if cursor.position.task else None

    def has_arrived(task: Task) -> bool:
        module = module_of(task)
        return bool(module[0]) and module != start

    return _step_until(cursor, forward, has_arrived)


def go_to_step(cursor: Cursor, step: Step) -> Stop:
    task = structure_of(cursor.trace).first_task(cursor.trace, step)
    if task is None:
        raise NpudbgError(f"No task of step {step.number} has ended. Choose an earlier step.")
    cursor.go_to(task)
    return Stop("step")


def _run_to_next_step(cursor: Cursor) -> Stop:
    """Let a live program run until a task ends that was launched in a later step than the task at the cursor."""
    launched_ns = cursor.position.task.submit_ns if cursor.position.task else -1

    def next_edge_ns() -> int:
        edges = [edge for step in structure_of(cursor.trace).steps for edge in (step.start_ns, step.end_ns)]
        return min((edge for edge in edges if edge > launched_ns), default=LAST_ID)

    stop = _step_until(cursor, True, lambda task: task.submit_ns >= next_edge_ns())
    if stop.reason != "step":
        return stop
    # A step is known only once the host has finished it, and by then the device may be well into it.
    return go_to_step(cursor, Step(0, next_edge_ns(), LAST_ID))


def to_step(cursor: Cursor, forward: bool) -> Stop:
    """Move to the first task of the next training step, or of the one before."""
    structure = structure_of(cursor.trace)
    task = cursor.position.task
    launched_ns = task.submit_ns if task else -1
    if forward:
        steps = [step for step in structure.steps if step.start_ns > launched_ns]
    else:
        steps = [step for step in reversed(structure.steps) if step.end_ns <= launched_ns]
    if steps and structure.first_task(cursor.trace, steps[0]):
        return go_to_step(cursor, steps[0])
    if forward and cursor.live and cursor.live.exit_code is None:
        return _run_to_next_step(cursor)
    if not structure.steps:
        structure.step_numbered(1)  # This raises the error that says where steps come from.
    raise NpudbgError(f"There is no {'later' if forward else 'earlier'} step.")
