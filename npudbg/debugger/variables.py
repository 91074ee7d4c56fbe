"""The local variables of a live program that stands on a line of plain Python."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from npudbg.errors import NpudbgError
from npudbg.runner.orders import LinePause, Variable
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment

if TYPE_CHECKING:
    from npudbg.debugger.cursor import Cursor
    from npudbg.debugger.expressions import Tensor


def require(cursor: Cursor) -> LinePause:
    if cursor.line is None:
        raise NpudbgError(
            "Variables show only while a live program stands on a line that launches nothing. "
            "Under `npudbg debug`, set `break FILE:LINE` on such a line, and `continue`."
        )
    return cursor.line


def named(cursor: Cursor, text: str) -> Variable | None:
    """Return the variable that an expression such as `x[0] as float16` starts with, if there is one."""
    name = re.split(r"[\s\[]", text.strip(), maxsplit=1)[0]
    return (
        next((variable for variable in cursor.line.variables if variable.name == name), None) if cursor.line else None
    )


def tensor_of(trace: Trace, moment: Moment, variable: Variable, text: str) -> Tensor:
    """Return the device memory that a variable stands for. A bare pointer stands for the rest of its buffer."""
    # These need NumPy, which the interface's first screen does without.
    from npudbg.debugger import expressions
    from npudbg.kernels.effects import Operand
    from npudbg.kernels.tensors import Spec

    found = expressions.TENSOR.fullmatch(text.strip())
    if variable.address is None or found is None:
        raise NpudbgError(f"{text.strip()} is no device memory. {variable.name} is {variable.text}.")
    if variable.dtype and variable.shape is not None:
        spec = Spec(expressions.dtype_name(variable.dtype), variable.shape)
    elif owner := trace.allocation_at(variable.address, moment.time_ns) or trace.first_allocation_at(variable.address):
        spec = Spec("uint8", (max(owner.address + owner.size_bytes - variable.address, 1),))
    else:
        raise NpudbgError(f"{variable.name} points to {variable.address:#x}, where nothing is allocated.")
    operand = Operand(spec, "device", variable.address, strides=variable.strides)
    tensor = expressions.Tensor(text.strip(), operand, selection=expressions.parse_index(found[2] or ""))
    return tensor.as_type(expressions.dtype_name(found[3])) if found[3] else tensor


def queued_note(trace: Trace) -> str | None:
    if trace.has_pending():
        return "Tasks are still queued, so device memory may not hold their results yet. `step` runs them."
    return None


def as_rows(line: LinePause) -> list[dict[str, Any]]:
    return [
        {"name": one.name, "text": one.text, "address": one.address, "dtype": one.dtype, "shape": one.shape}
        for one in line.variables
    ]


def as_lines(trace: Trace, line: LinePause) -> list[str]:
    lines = [f"  {variable.name} = {variable.text}" for variable in line.variables]
    note = queued_note(trace) if any(variable.address for variable in line.variables) else None
    return [*lines, note] if note else lines
