"""The keys that every tab of an open trace has, and when each can work."""

from textual.binding import BindingType

from npudbg.tui.keys import key
from npudbg.tui.session import Scene

BINDINGS: list[BindingType] = [
    key("n", "execute('step')", "Step to the next task, on any stream, or to the next match", "step", "n/N"),
    key("N", "execute('reverse-step')", "Step back, on any stream"),
    key("c", "execute('continue')", "Continue to a breakpoint, a problem or the end", "continue", "c/C"),
    key("C", "execute('reverse-continue')", "Continue backwards"),
    key("x", "execute('print')", "Inspect the task's tensors", "inspect"),
    key("o", "execute('origin')", "Go to the last writer of the bad value or of in0", "origin"),
    key("i", "execute('into')", "Step inside the task's kernel", "into"),
    key("m", "along(True)", "Step to the next task of the picked stream"),
    key("M", "along(False)", "Step back on the picked stream"),
    key("W", "execute('why')", "Say what this task and its stream wait for"),
    key("p", "pause", "Pause a live run", "pause"),
    key("R", "restart", "Restart a live run"),
    key("slash", "find", "Search tasks by name, module, kind or line", "find"),
    key("colon", "ask('')", "Type a debugger command", "command"),
    key("1", "tab('streams')", "Show the streams"),
    key("2", "tab('memory')", "Show the memory"),
    key("3", "tab('crashes')", "Show the crash dumps"),
    key("4", "tab('findings')", "Show the findings"),
    key("5", "tab('profile')", "Show the profile"),
    key("6", "tab('sql')", "Run SQL"),
    key("7", "tab('topology')", "Show the devices, their links and the collectives"),
    key("8", "tab('compare')", "Show the comparison that :compare PATH has opened"),
    key("9", "tab('ranks')", "Show the ranks by steps, and who waits for whom"),
    key("z", "zoom_pane", "Fill the screen with the focused pane, or undo that"),
    key("y", "copy", "Copy what the pane shows"),
    key("escape", "back", "Cancel what is running, or go back"),
    key("question_mark", "help", "Show the keys and commands", "help"),
    key("q", "app.quit", "Quit", "quit"),
]
CURSOR_LABELS = ("step", "continue", "inspect", "origin", "into", "find")
"""The footer's labels for the keys that move the cursor or ask about it."""


def has_blocks(scene: Scene) -> bool:
    """Return whether the trace has kernels that `msprof op` measured block by block."""
    return "op_blocks" in scene.trace.meta.get("imported", "").split()


def _can_run(scene: Scene, command: object, is_moving: bool) -> bool:
    trace = scene.trace
    is_live = scene.state in ("paused", "running")
    if trace.is_imported and trace.extent == (0, 0):  # A log or a table of totals has no time to move in.
        return False
    if command == "continue":
        has_stops = trace.error_count() or scene.findings or scene.breakpoints
        return bool(is_live or has_stops or not trace.is_imported)
    if command in ("origin", "into") and trace.is_imported:
        return command == "into" and has_blocks(scene)
    if command == "print" and trace.is_imported and "dump" not in trace.meta["imported"]:
        return False
    if command not in ("print", "origin", "into") or is_moving:
        return True
    if scene.task is None:
        return False
    launch = trace.launch(scene.task.launch_id)
    if command == "into":
        return scene.inside is None and launch.plan.resource in ("cube", "vector") and scene.task.status != "pending"
    return bool(launch.operands)


def can_work(scene: Scene, action: str, parameters: tuple[object, ...], is_moving: bool) -> bool:
    """Say whether an action makes sense. While the cursor `is_moving`, it is not known which task it will be about."""
    if action == "pause":
        return scene.state == "running" or (is_moving and scene.state == "paused")
    if action == "restart":
        return scene.state in ("paused", "running", "ended")
    if action in ("find", "along"):
        return bool(scene.trace.extent[0] or scene.state)
    return action != "execute" or _can_run(scene, parameters[0], is_moving)
