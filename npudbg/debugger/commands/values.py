"""Commands about values: showing them, saving them and following them back."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npudbg.analysis import dumps, origin, pictures, statistics
from npudbg.analysis.kernel import OpenKernel
from npudbg.analysis.pictures import Framing
from npudbg.analysis.values import Values
from npudbg.analysis.work import work_of
from npudbg.debugger import expressions, variables
from npudbg.debugger.commands import inside
from npudbg.debugger.commands.moving import describe_task
from npudbg.debugger.expressions import Tensor
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.kernels.media.libraries import pillow
from npudbg.kernels.tensors import widened
from npudbg.kernels.tile.program import View, dense
from npudbg.trace.rows import Moment, Operand

_MOST_PRINTED = 1 << 24


def _selected(debugger: Debugger, tensor: Tensor) -> Values:
    moment, task = debugger.cursor.position
    return expressions.select(tensor.whole(debugger.trace, task, moment), tensor.selection)


def _show(debugger: Debugger, tensor: Tensor) -> Reply:
    if debugger.interactive:
        return Reply({}, "", inspects=True, tensor=tensor)
    values = _selected(debugger, tensor)
    array = values.array
    dtype = tensor.operand.spec.dtype
    if array.size > _MOST_PRINTED and not values.missing:
        raise NpudbgError(f"{tensor.label} has {array.size:,} elements. Print a slice of it, or `save` it.")
    data = {"dtype": dtype, "shape": list(array.shape), "values": statistics.as_lists(values), "note": values.note}
    lines = [f"{tensor.label}: {dtype}{list(array.shape)}"]
    if framings := tensor.framings(debugger.trace, debugger.cursor.position.task):
        data["picture"] = framings[0].caption
        lines.append(f"It is {framings[0].caption}. `save {tensor.label} to FILE.png` writes that picture.")
    if not values.missing:
        shown = widened(array) if values.known is None else np.array(data["values"], object)
        lines.append(np.array2string(shown, 110, 5, threshold=200, formatter={"object": statistics.number}))
        if array.size > 1:
            lines.append(statistics.describe(statistics.summarize(values)))
    if values.note:
        lines.append(values.note)
    return Reply(data, "\n".join(lines))


def _named_tensor(debugger: Debugger, text: str) -> Tensor:
    if variable := variables.named(debugger.cursor, text):
        return variables.tensor_of(debugger.trace, debugger.moment, variable, text)
    return expressions.parse_tensor(debugger.trace, debugger.cursor.position.task, text, debugger.cursor.inside)


def _print(debugger: Debugger, rest: str) -> Reply:
    variable = variables.named(debugger.cursor, rest)
    if variable and variable.address is None:
        return Reply({"name": variable.name, "text": variable.text}, f"{variable.name} = {variable.text}")
    if rest:
        return _show(debugger, _named_tensor(debugger, rest))
    if not debugger.interactive:
        raise Usage
    if debugger.cursor.inside and (views := debugger.cursor.inside.views()):
        return _show(debugger, _named_tensor(debugger, next(iter(views))))
    return Reply({}, "", inspects=True)


def _pictures_in(values: Values, framings: Sequence[Framing]) -> list[pictures.Picture]:
    pillow()
    count = pictures.count_in(values.array, framings)
    if count == 0:
        raise NpudbgError(
            f"{values.array.dtype.name}{list(values.array.shape)} is no picture. Say how to read its bytes, as in "
            "`save in0 as nv12 500x374 512x384 to FILE.png`, or save it as a .npy file."
        )
    return [pictures.picture_in(values.array, framings, number) for number in range(count)]


def save(values: Values, file: str, framings: Sequence[Framing] = ()) -> Path:
    """Write the values to a new .npy file, or their pictures to a .png file.

    NumPy cannot load bfloat16, so that becomes float32, which is exact.
    """
    if values.known is not None and not values.known.all():
        raise NpudbgError(f"Cannot save it, since values are {values.note}.")
    shown = _pictures_in(values, framings) if file.lower().endswith(".png") else None
    path = Path(file if shown or file.endswith(".npy") else file + ".npy").expanduser()
    try:
        with path.open("xb") as output:
            if shown:
                pictures.write_png(shown, output)
            else:
                np.save(output, widened(values.array) if values.array.dtype.name == "bfloat16" else values.array)
    except (OSError, ValueError) as error:
        raise NpudbgError(f"Cannot write {path}: {getattr(error, 'strerror', error)}. Choose another name.") from None
    return path


def _save(debugger: Debugger, rest: str) -> Reply:
    what, _, file = rest.partition(" to ")
    if not file.strip():
        raise Usage
    tensor = _named_tensor(debugger, what) if what[:1].isalpha() else expressions.parse_memory(what)
    path = save(
        _selected(debugger, tensor), file.strip(), tensor.framings(debugger.trace, debugger.cursor.position.task)
    )
    return Reply({"file": str(path)}, f"Saved {path}.")


class Followed(NamedTuple):
    """The bytes whose origin is wanted, and the moment at which they are meant."""

    space: str
    address: int
    size_bytes: int
    moment: Moment


def _within(operand: Operand, offset: int, size_bytes: int, moment: Moment) -> Followed:
    return Followed(operand.space, (operand.address or 0) + offset, size_bytes, moment)


def _what_to_follow(debugger: Debugger, rest: str) -> Followed:
    trace = debugger.trace
    if variables.named(debugger.cursor, rest):
        return Followed("device", *_named_tensor(debugger, rest).extent(), debugger.moment)
    if rest and not rest.startswith(("in", "out")):
        address, _, count = rest.partition(" ")
        start = expressions.integer(address, "address")
        return Followed("device", start, expressions.byte_count(count or "1"), debugger.moment)
    task = debugger.task()
    if not rest:
        error = trace.error_of(task)
        if error and (blamed := dumps.bad_bytes(trace, task, trace.parse(error.details))):
            return _within(*blamed, task.moment_before)
        hop = debugger.followed
        if hop and hop.task.id == task.id and (source := origin.source_of(trace, hop)):
            return _within(*source, hop.size_bytes, task.moment_before)
    tensor = expressions.parse_tensor(trace, task, rest or "in0")
    start, size_bytes = tensor.extent()
    is_output = tensor.row is not None and tensor.row.is_output
    is_download = is_output and tensor.operand.space != "device"
    if is_download and (source := origin.source_of(trace, origin.Hop(task, start, size_bytes))):
        return _within(*source, size_bytes, task.moment_before)
    return Followed(tensor.operand.space, start, size_bytes, task.moment if is_output else task.moment_before)


def _origin_inside(debugger: Debugger, rest: str) -> Reply | None:
    """Follow an element of a kernel's tensor, or of an Ascend C kernel's output, to the instruction that made it."""
    trace = debugger.trace
    place = debugger.cursor.inside
    task = debugger.cursor.position.task
    if task is None or not rest[:1].isalpha() or re.match(r"in\d", rest) or variables.named(debugger.cursor, rest):
        return None
    kernel = work_of(trace, task.launch_id).recipe.tiled
    if place is None and not (kernel and kernel.program.is_native and task.status == "ok" and not kernel.program.gap):
        return None
    tensor = expressions.parse_tensor(trace, task, rest, place)
    spec = tensor.operand.spec
    chosen = expressions.select(Values(np.arange(spec.elements).reshape(spec.shape)), tensor.selection).array
    if chosen.size == 0:
        raise NpudbgError(f"{tensor.label} selects no element. Choose another index.")
    opened = place.opened if place else OpenKernel(trace, task)
    if tensor.within:
        _, view, as_read = tensor.within
        element = int(chosen.flat[0]) * spec.item_bytes // view.layout.item_bytes
        if reply := inside.follow(debugger, opened, view, element, place, as_read):
            return reply
        what = "is as the kernel was given it" if tensor.operand.space == "gm" else "is fresh on-chip memory"
        return Reply(
            {"task_id": task.id, "instructions": []}, f"No instruction wrote it before: {tensor.label} {what}."
        )
    assert tensor.row is not None
    view = View(opened.program.inputs + tensor.row.slot, int(chosen.flat[0]) * spec.item_bytes, dense(spec.dtype, ()))
    for window in opened.windows(trace):
        if reply := inside.follow(debugger, window, view, 0, None, False):
            return reply
    text = f"No instruction of task {task.id} wrote {tensor.label}, so it holds what it held before."
    return Reply({"task_id": None, "instructions": [], "chain": [], "host_stack": None}, text)


def _origin(debugger: Debugger, rest: str) -> Reply:
    trace = debugger.trace
    trace.require_recorded("`origin`")
    if reply := _origin_inside(debugger, rest):
        return reply
    space, address, size_bytes, moment = _what_to_follow(debugger, rest)
    hops = origin.chain(trace, address, size_bytes, moment) if space == "device" else []
    data: dict[str, object] = {"task_id": None, "chain": [hop.task.id for hop in hops], "host_stack": None}
    if space != "device":
        task = debugger.task()
        noun = "a constant" if space == "constant" else f"{space} host memory"
        data |= {"task_id": task.id, "host_stack": trace.stack_json(task.stack_id)}
        return Reply(data, f"The trail ends here: it is {noun}, handed over at {trace.site(task.stack_id)}.")
    if not hops:
        return Reply(data, "No task wrote it before: that memory was never initialised.")
    writer = hops[0]
    debugger.cursor.go_to(writer.task)
    debugger.followed = writer
    data["task_id"] = writer.task.id
    source = origin.source_of(trace, hops[-1])
    if source and source[0].space != "device":
        data["host_stack"] = trace.stack_json(hops[-1].task.stack_id)
    lines = [f"Written by {origin.describe(trace, writer)}."]
    lines += [f"Copied from {origin.describe(trace, hop)}." for hop in hops[1:]]
    if not debugger.interactive:
        lines.append(describe_task(trace, writer.task))
    return Reply(data, "\n".join(lines))


COMMANDS = {
    "print": Command(
        _print,
        "print OPERAND[SLICE] [as DTYPE]",
        "Show an input as the task read it, or an output as it left it. Or a kernel's buffer, or a variable.",
        "p",
    ),
    "x": Command(
        lambda debugger, rest: _show(debugger, expressions.parse_memory(rest)),
        "x ADDRESS DTYPE COUNT",
        "Show device memory at the cursor. The count may be a shape, such as 4x8. Or a picture: nv12 64x48.",
    ),
    "save": Command(
        _save,
        "save OPERAND[SLICE] | ADDRESS DTYPE COUNT to FILE",
        "Write the values as a .npy file, or a picture as a .png file.",
    ),
    "origin": Command(
        _origin,
        "origin [OPERAND[INDEX] | ADDRESS [BYTES]]",
        "Go to the last writer of that element. Alone, it follows a fault's bad value, or goes on through a copy.",
        "o",
    ),
}
