"""The operands of debugger commands: numbers, element types, and tensors with slices."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from npudbg.analysis import pictures, values
from npudbg.analysis.kernel import Inside
from npudbg.analysis.pictures import Framing
from npudbg.analysis.values import Values
from npudbg.analysis.work import operand_of
from npudbg.errors import NpudbgError
from npudbg.kernels.effects import Operand, raw_bytes
from npudbg.kernels.media.layouts import BY_NAME, Layout
from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES, Spec
from npudbg.kernels.tile.program import View
from npudbg.text import parse_size, suggestion
from npudbg.trace import rows
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Moment, Task

Index = tuple[Any, ...]
_SHORT_TYPES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bf16": "bfloat16",
    "int": "int32",
}
_SHORT_TYPES |= {f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)}
_SHORT_TYPES |= {f"{name[0]}{bits}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}
TENSOR = re.compile(r"([\w.]+)\s*(?:\[(.*)\])?(?:\s+as\s+(\w+))?")
_SIDES = r"\s+(\d{1,5})x(\d{1,5})"
_PICTURE = re.compile(rf"(.*?)\s+(?:as\s+)?({'|'.join(BY_NAME)})(?:{_SIDES})?(?:{_SIDES})?", re.IGNORECASE)


def integer(text: str, what: str) -> int:
    try:
        value = int(text.replace(",", ""), 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        value = -1
    if not 0 <= value <= LAST_ID >> 1:
        raise NpudbgError(f"{text!r} is no {what}. Write a whole number, such as 12 or 0x40.")
    return value


def byte_count(text: str) -> int:
    count = integer(text, "size") if text.lower().startswith("0x") else parse_size(text)
    if not 0 < count <= LAST_ID >> 1:
        raise NpudbgError(f"{text} is no size to watch. Give at least one byte.")
    return count


def dtype_name(text: str) -> str:
    name = _SHORT_TYPES.get(text.lower(), text.lower())
    if name not in EVERY_TYPE:
        raise NpudbgError(f"{text!r} is no element type.{suggestion(name, EVERY_TYPE)} Use {', '.join(EVERY_TYPE)}.")
    return name


def parse_index(text: str) -> Index:
    """Parse what NumPy takes between brackets: integers, slices and `...`. Nothing is evaluated."""
    parts: list[Any] = []
    for part in filter(None, (part.strip() for part in text.split(","))):
        try:
            if part == "...":
                parts.append(...)
            elif ":" in part:
                parts.append(slice(*(int(bound) if bound.strip() else None for bound in part.split(":"))))
            else:
                parts.append(int(part))
        except (ValueError, TypeError):
            raise NpudbgError(f"{part!r} is no index. Write it like [3], [0, 2:6] or [..., ::2].") from None
    return tuple(parts)


def select(data: Values, index: Index) -> Values:
    try:
        return data[index]
    except (IndexError, ValueError, OverflowError) as error:
        raise NpudbgError(f"That index does not fit the shape {list(data.array.shape)}: {error}.") from None


class Tensor(NamedTuple):
    """Something to look at: an operand of the task at the cursor, or any memory."""

    label: str
    operand: Operand
    row: rows.Operand | None = None
    selection: Index = ()
    within: tuple[Inside, View, bool] | None = None
    """For a tensor inside a kernel: the place in the kernel, a view, and whether it is meant as it was read."""
    layout: Layout | None = None
    """The picture that the user says its bytes are."""

    def framings(self, trace: Trace, task: Task | None) -> list[Framing]:
        """Return the pictures that its bytes are known to hold."""
        if self.layout:
            return [Framing.of(self.layout)]
        is_as_recorded = self.row and not self.selection and self.operand.spec.dtype == self.row.dtype == "uint8"
        return pictures.framings_of(trace, task, self.row) if self.row and task and is_as_recorded else []

    def as_type(self, dtype: str) -> "Tensor":
        """Return the same bytes as another element type."""
        spec = self.operand.spec
        item_bytes = NUMPY_TYPES[dtype].itemsize
        row_bytes = (spec.shape[-1] if spec.shape else 1) * spec.item_bytes
        if row_bytes % item_bytes:
            raise NpudbgError(f"The rows of {self.label} have {row_bytes} bytes, which is no whole number of {dtype}.")
        shape = spec.shape if item_bytes == spec.item_bytes else (*spec.shape[:-1], row_bytes // item_bytes)
        return self._replace(operand=self.operand._replace(spec=Spec(dtype, shape, spec.format, spec.constant)))

    def whole(self, trace: Trace, task: Task | None, moment: Moment) -> Values:
        """Return the tensor's values before slicing."""
        if self.within:
            data = self.within[0].values(trace, *self.within[1:])
        elif self.row and task:
            data = values.operand_values(trace, task, self.row)
        else:
            return values.read(trace, self.operand, moment)
        spec = self.operand.spec
        if spec.dtype == data.array.dtype.name:
            return data
        array = np.frombuffer(raw_bytes(data.array), NUMPY_TYPES[spec.dtype]).reshape(spec.shape)
        if data.known is None:
            return replace(data, array=array)
        by_byte = np.repeat(np.ravel(data.known), data.array.itemsize)
        return Values(array, np.asarray(by_byte.reshape(*spec.shape, spec.item_bytes).all(-1)), data.note)

    def extent(self) -> tuple[int, int]:
        """Return the address and size of the range from the first selected element to the last."""
        spec = self.operand.spec
        strides = [int(np.prod(spec.shape[axis + 1 :])) * spec.item_bytes for axis in range(len(spec.shape))]
        if self.operand.strides:
            strides = list(self.operand.strides)
        elif self.operand.pitch:
            strides[:1] = [self.operand.pitch]
        offsets = []  # For each axis, what it adds to the offset of each selected element.
        for axis, stride in enumerate(strides):
            along = (np.arange(spec.shape[axis]) * stride).reshape(-1, *[1] * (len(strides) - axis - 1))
            offsets.append(select(Values(np.broadcast_to(along, spec.shape)), self.selection).array)
        if spec.elements == 0 or any(part.size == 0 for part in offsets):
            raise NpudbgError(f"{self.label} selects no element. Choose another index.")
        low = sum(int(min(part.flat[0], part.flat[-1])) for part in offsets)
        high = sum(int(max(part.flat[0], part.flat[-1])) for part in offsets)
        return (self.operand.address or 0) + low, high - low + spec.item_bytes


def _within(inside: Inside, found: re.Match[str]) -> Tensor:
    views = inside.variables() | inside.views()
    if found[1] not in views:
        raise NpudbgError(f"There is no {found[1]} here. Print an operand such as in0, or {', '.join(views)}.")
    view = views[found[1]]
    operand = Operand(inside.spec(view), inside.opened.program.buffers[view.buffer].space)
    tensor = Tensor(found[0], operand, None, parse_index(found[2] or ""), (inside, view, found[1].startswith("src")))
    return tensor.as_type(dtype_name(found[3])) if found[3] else tensor


def _layout(found: re.Match[str]) -> Layout:
    """Return the layout that words such as `nv12 500x375 512x384` give. With no strides, it has no padding."""
    format = BY_NAME[found[2].upper()]
    if found[3] is None:
        raise NpudbgError(f"Give the picture's size, and then any strides, as in: {found[2]} 500x374 512x384")
    layout = Layout.padded(format, int(found[3]), int(found[4]), format.across, format.down)
    if found[5]:
        layout = layout._replace(width_stride=int(found[5]), height_stride=int(found[6]))
    if layout.flaw:
        raise NpudbgError(f"There is no such picture as {layout}: {layout.flaw}.")
    return layout


def _as_picture(tensor: Tensor, found: re.Match[str]) -> Tensor:
    layout = _layout(found)
    size_bytes = tensor.operand.spec.size_bytes
    if tensor.selection:
        raise NpudbgError("A slice cannot be read as a picture. Use `x` with its address.")
    if layout.size_bytes > size_bytes:
        raise NpudbgError(f"{layout} takes {layout.size_bytes:,} bytes, but {tensor.label} has {size_bytes:,}.")
    return tensor._replace(label=found[0], layout=layout)


def parse_tensor(trace: Trace, task: Task | None, text: str, inside: Inside | None = None) -> Tensor:
    """Parse `in0`, `out0[2, :4]`, `in0[:8] as float16` or `in0 as nv12 64x48`.

    The index applies to the type that is shown.
    """
    if picture := _PICTURE.fullmatch(text.strip()):
        return _as_picture(parse_tensor(trace, task, picture[1], inside), picture)
    found = TENSOR.fullmatch(text.strip())
    is_operand = found and re.fullmatch(r"(in|out)\d+", found[1])
    if found and inside and not is_operand:
        return _within(inside, found)
    if not found or not is_operand:
        raise NpudbgError(f"{text.strip()!r} is no operand. Write it like in0, out0[2, :4] or in0 as float16.")
    if task is None:
        raise NpudbgError("The cursor stands before the first task. Move it with `step` or `goto` first.")
    operands = {row.name: row for row in trace.launch(task.launch_id).operands}
    if found[1] not in operands:
        has = f"It has {', '.join(operands)}" if operands else "It has no operands"
        raise NpudbgError(f"Task {task.id} ({trace.plan_of(task).title}) has no {found[1]}. {has}.")
    row = operands[found[1]]
    tensor = Tensor(text.strip(), operand_of(trace, row), row, parse_index(found[2] or ""))
    return tensor.as_type(dtype_name(found[3])) if found[3] else tensor


def parse_memory(text: str) -> Tensor:
    """Parse `ADDRESS DTYPE COUNT`, where the count may be a shape such as 4x8, or `ADDRESS FORMAT SIZE [STRIDES]`."""
    words = text.split()
    if picture := _PICTURE.fullmatch(text.strip()):
        layout = _layout(picture)
        return Tensor(" ".join(words), Operand(layout.spec, "device", integer(picture[1], "address")), layout=layout)
    if len(words) != 3:
        raise NpudbgError("Usage: x ADDRESS DTYPE COUNT, such as: x 0x12c000000000 float32 16")
    counts = [words[2]] if words[2].startswith("0x") else words[2].split("x")[:16]
    spec = Spec(dtype_name(words[1]), tuple(integer(count, "count") for count in counts))
    if np.prod([count or 1 for count in spec.shape], dtype=float) > 1 << 48:
        raise NpudbgError(f"{words[2]} elements are more than any memory holds. Give a smaller count.")
    address = integer(words[0], "address")
    return Tensor(" ".join(words), Operand(spec, "device", address))


def stream_number(text: str) -> tuple[int, int]:
    """Parse `3`, `stream 3` or `1:3` into a device and a stream number. The last means stream 3 of device 1."""
    device, _, number = text.removeprefix("stream").strip().rpartition(":")
    return integer(device or "0", "device"), integer(number, "stream")
