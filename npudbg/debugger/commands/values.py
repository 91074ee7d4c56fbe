"""Commands about values: showing them, saving them and following them back."""

from pathlib import Path

import numpy as np

from npudbg.analysis import dumps, origin, statistics
from npudbg.analysis.values import Values
from npudbg.debugger import expressions
from npudbg.debugger.commands.moving import describe_task
from npudbg.debugger.expressions import Tensor
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import widened
from npudbg.trace.rows import Moment

_MOST_PRINTED = 1 << 24


def _selected(debugger: Debugger, tensor: Tensor) -> Values:
    moment, task = debugger.cursor.position
    return expressions.select(tensor.whole(debugger.trace, task, moment), tensor.selection)


def _shown(debugger: Debugger, tensor: Tensor) -> Reply:
    if debugger.interactive:
        return Reply({}, "", True, tensor)
    values = _selected(debugger, tensor)
    array, dtype = values.array, tensor.operand.spec.dtype
    if array.size > _MOST_PRINTED and not values.missing:
        raise NpudbgError(f"{tensor.label} has {array.size:,} elements. Print a slice of it, or `save` it.")
    data = {
        "dtype": dtype,
        "shape": list(array.shape),
        "values": statistics.as_lists(values),
        "note": values.note,
    }
    lines = [f"{tensor.label}: {dtype}{list(array.shape)}"]
    if not values.missing:
        shown = widened(array) if values.known is None else np.array(data["values"], object)
        lines.append(np.array2string(shown, 110, 5, threshold=200, formatter={"object": statistics.number}))
        lines += [statistics.describe(statistics.summarize(values))] * (array.size > 1)
    return Reply(data, "\n".join([*lines, values.note] if values.note else lines))


def _print(debugger: Debugger, rest: str) -> Reply:
    inside = debugger.cursor.inside
    rest = rest or next(iter(inside.views() if inside and debugger.interactive else ()), "")
    if not rest:
        if not debugger.interactive:
            raise Usage
        return Reply({}, "", True)
    return _shown(debugger, expressions.parse_tensor(debugger.trace, debugger.cursor.position.task, rest, inside))


def save(values: Values, file: str) -> Path:
    """bfloat16 is saved as float32, which holds it exactly and which NumPy can load."""
    if values.known is not None and not values.known.all():
        raise NpudbgError(f"Cannot save it, since values are {values.note}.")
    path = Path(file if file.endswith(".npy") else file + ".npy").expanduser()
    try:
        with path.open("xb") as output:
            np.save(output, widened(values.array) if values.array.dtype.name == "bfloat16" else values.array)
    except (OSError, ValueError) as error:
        raise NpudbgError(f"Cannot write {path}: {getattr(error, 'strerror', error)}. Choose another name.") from None
    return path


def _save(debugger: Debugger, rest: str) -> Reply:
    what, _, file = rest.partition(" to ")
    if not file.strip():
        raise Usage
    if what[:1].isalpha():
        tensor = expressions.parse_tensor(debugger.trace, debugger.cursor.position.task, what, debugger.cursor.inside)
    else:
        tensor = expressions.parse_memory(what)
    path = save(_selected(debugger, tensor), file.strip())
    return Reply({"file": str(path)}, f"Saved {path}.")


def _what_to_follow(debugger: Debugger, rest: str) -> tuple[str, int, int, Moment]:
    """The space, address and size of some bytes, and the moment at which they are meant."""
    trace, (moment, _) = debugger.trace, debugger.cursor.position
    if rest and not rest.startswith(("in", "out")):
        address, _, count = rest.partition(" ")
        return "device", expressions.integer(address, "address"), expressions.byte_count(count or "1"), moment
    task, hop = debugger.task(), debugger.followed
    if not rest:
        error = trace.error_of(task)
        if error and (blamed := dumps.bad_bytes(trace, task, trace.parse(error.details))):
            return blamed[0].space, (blamed[0].address or 0) + blamed[1], blamed[2], task.moment_before
        if hop and hop.task.id == task.id and (source := origin.source_of(trace, hop)):
            return source[0].space, (source[0].address or 0) + source[1], hop.size_bytes, task.moment_before
    tensor = expressions.parse_tensor(trace, task, rest or "in0")
    is_output = tensor.row is not None and tensor.row.is_output
    if is_output and tensor.operand.space != "device":  # A download: its bytes came from its source.
        source = origin.source_of(trace, origin.Hop(task, *tensor.extent()))
        if source:
            return source[0].space, (source[0].address or 0) + source[1], tensor.extent()[1], task.moment_before
    return tensor.operand.space, *tensor.extent(), task.moment if is_output else task.moment_before


def _origin(debugger: Debugger, rest: str) -> Reply:
    debugger.trace.require_recorded("`origin`")
    trace, (space, address, size_bytes, moment) = debugger.trace, _what_to_follow(debugger, rest)
    hops = origin.chain(trace, address, size_bytes, moment) if space == "device" else []
    data: dict[str, object] = {"task_id": None, "chain": [hop.task.id for hop in hops], "host_stack": None}
    if space != "device":
        task = debugger.task()
        noun = "a constant" if space == "constant" else f"{space} host memory"
        data |= {"task_id": task.id, "host_stack": trace.stack_json(task.stack_id)}
        return Reply(data, f"The trail ends here: it is {noun}, handed over at {trace.site(task.stack_id)}.")
    if not hops:
        return Reply(data, "No task wrote it before: that memory was never initialised.")
    debugger.cursor.go_to(hops[0].task)
    debugger.followed, data["task_id"] = hops[0], hops[0].task.id
    source = origin.source_of(trace, hops[-1])
    if source and source[0].space != "device":
        data["host_stack"] = trace.stack_json(hops[-1].task.stack_id)
    lines = [f"{'Copied from' if at else 'Written by'} {origin.describe(trace, hop)}." for at, hop in enumerate(hops)]
    return Reply(data, "\n".join(lines if debugger.interactive else [*lines, describe_task(trace, hops[0].task)]))


COMMANDS = {
    "print": Command(
        _print,
        "print OPERAND[SLICE] [as DTYPE]",
        "Show an input as the task read it, or an output as it left it. In a kernel: dst, src0 or a buffer.",
        "p",
    ),
    "x": Command(
        lambda debugger, rest: _shown(debugger, expressions.parse_memory(rest)),
        "x ADDRESS DTYPE COUNT",
        "Show device memory at the cursor. The count may be a shape, such as 4x8.",
    ),
    "save": Command(_save, "save OPERAND[SLICE] | ADDRESS DTYPE COUNT to FILE", "Write the values as a .npy file."),
    "origin": Command(
        _origin,
        "origin [OPERAND[INDEX] | ADDRESS [BYTES]]",
        "Go to the last writer of that element. Alone, it follows a fault's bad value, or goes on through a copy.",
        "o",
    ),
}
