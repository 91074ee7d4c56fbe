"""A crash dump in brief, for its first screen: the line at fault, and what to do next."""

from npudbg.analysis.dump_text import Line
from npudbg.analysis.dumps import Dump
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame, telling_depth


def blamed_line(trace: Trace, dump: Dump) -> Line:
    """Return the program's own line that launched the failed task, or that asked for the memory."""
    frames = [Frame.from_json(frame) for frame in dump["launch_stack"] or ()]
    if frames:
        frame = frames[telling_depth(frames, trace.is_helper)]
        return Line(frame.title, dump["task_id"], frame, trace.code(frame))
    if dump.get("line"):
        return Line(f"{dump['file']}, line {dump['line']}. A log cannot name the program's own line.")
    return Line("None is on record.")


def next_step(dump: Dump) -> str:
    meaning = dump["meaning"] or ""
    if dump["out_of_memory"]:
        return str(dump["out_of_memory"]["advice"])
    if dump["caused_by"]:
        return f"Mend fault {dump['caused_by']} first. This one only follows from it."
    if "cannot_tell" in dump:
        if dump.get("dump_file") and not dump.get("dump"):
            return "Open the tensor dump named below together with this log, to see the kernel's inputs."
        if dump["task_id"]:
            return "Press x to inspect the inputs that the card dumped."
        return str(dump["advice"])
    if dump["fatal"]:
        return "The device has stopped, so a retry is in vain. Reset it, make new streams, and do the work again."
    if dump["written_by"]:
        return "Press o to go to the task that wrote the bad value, and mend the value there. x shows it."
    if dump["written_by"] is not None:
        return "Nothing ever wrote that value. Fill the buffer first, or wait for the stream that does."
    if dump["nearest_allocation"]:
        return "Compare the operand's size with the buffer's, and check that it is not freed before this task has run."
    if "time" in meaning:
        return "The kernel ran past its time limit. Press x to check its inputs, or raise the limit."
    return "Press x to inspect the task's inputs, or r to replay up to just before the fault."
