"""Reads exception and tensor dumps. A dump is the length of a protobuf header, that header, and then the payloads."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from npudbg.formats.builder import Builder
from npudbg.formats.descriptions import item_bytes
from npudbg.formats.files import Source
from npudbg.formats.runs import Run
from npudbg.kernels.tensors import FORMAT_NAMES
from npudbg.trace.importing.records import Tensor, Work

_LENGTH_BYTES = 8
_MOST_DIMENSIONS = 32
_DTYPES = {
    1: "float32",
    2: "float16",
    3: "int8",
    4: "uint8",
    5: "int16",
    6: "uint16",
    7: "int32",
    8: "int64",
    9: "uint32",
    10: "uint64",
    11: "bool",
    12: "float64",
    27: "bfloat16",
}
# Protobuf's ways to store a field.
_NUMBER = 0
_COUNTED_BYTES = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
# The numbers of the header's fields.
_VERSION_FIELD = 1
_TIME_FIELD = 2
_NAME_FIELD = 6
# The numbers of the fields that describe a tensor, and of the one field of its shape.
_DTYPE_FIELD = 1
_FORMAT_FIELD = 2
_SHAPE_FIELD = 3
_SIZES_FIELD = 1

Message = dict[int, list[Any]]
"""A protobuf message: the values of each field, by its number."""


class _Group(NamedTuple):
    """A kind of payload: the header's field that lists them, and the fields of an entry's size and address."""

    name: str
    field: int
    size_field: int
    address_field: int = 0


_GROUPS_IN_FILE_ORDER = (
    _Group("in", field=4, size_field=5, address_field=8),
    _Group("out", field=3, size_field=6, address_field=9),
    _Group("buffer", field=5, size_field=3),
    _Group("workspace", field=8, size_field=3),
)


@dataclass
class Dump:
    """One dump file. `task` is the hardware's id, and `task_id` the id of the task that holds it in the trace."""

    run: Run
    source: Source
    name: str | None
    time_ns: int
    version: str
    tensors: list[Tensor]
    device: int | None
    op_type: str | None = None
    stream: int | None = None
    task: int | None = None
    is_exception: bool = True
    task_id: int | None = None


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number that starts at this position, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number has no end")


def _message(data: bytes) -> Message:
    fields: Message = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _NUMBER:
            value, at = _varint(data, at)
            fields[number].append(value)
            continue
        if wire_type == _COUNTED_BYTES:
            length, at = _varint(data, at)
        else:
            length = _FIXED_WIDTHS[wire_type]
        if at + length > len(data):
            raise ValueError("a field runs past its end")
        fields[number].append(data[at : at + length])
        at += length
    return fields


def _last(message: Message, number: int, kind: type) -> Any:
    """Return the field's last value of this type, or else the type's empty value."""
    return next((value for value in reversed(message[number]) if isinstance(value, kind)), kind())


def _text(message: Message, number: int) -> str:
    return str(_last(message, number, bytes), "utf-8", "replace")


def _shape(entry: Message) -> Iterator[int]:
    """Yield a tensor's sizes, which may be stored one by one or packed together."""
    for value in _message(_last(entry, _SHAPE_FIELD, bytes))[_SIZES_FIELD]:
        if isinstance(value, int):
            yield value
            continue
        at = 0
        while at < len(value):
            size, at = _varint(value, at)
            yield size


def _tensor(builder: Builder, source: Source, group: _Group, entry: Message, data: memoryview) -> Tensor:
    """Describe a payload. One of an unknown type is shown as bytes, and one whose shape does not fit is shown flat."""
    address = _last(entry, group.address_field, int)
    as_bytes = Tensor(
        is_output=group.name != "in",
        dtype="uint8",
        shape=[len(data)],
        format=group.name,
        size_bytes=len(data),
        address=address if 0 < address < 1 << 62 else None,
        data=data,
    )
    if group.name not in ("in", "out"):
        return as_bytes
    as_bytes = as_bytes._replace(format=FORMAT_NAMES.get(entry[_FORMAT_FIELD][-1], "") if entry[_FORMAT_FIELD] else "")
    dtype = _DTYPES.get(_last(entry, _DTYPE_FIELD, int))
    shape = list(_shape(entry))
    if dtype is None:
        return as_bytes
    is_plausible = len(shape) <= _MOST_DIMENSIONS and max(shape, default=0) < 1 << 48
    if is_plausible and prod(shape) * item_bytes(dtype) == len(data):
        return as_bytes._replace(dtype=dtype, shape=shape)
    builder.note(source, "repaired", "tensors whose shape does not fit their size, shown flat", 1)
    count, remainder = divmod(len(data), item_bytes(dtype))
    return as_bytes if remainder else as_bytes._replace(dtype=dtype, shape=[count])


def _header_and_tensors(builder: Builder, source: Source) -> tuple[Message, list[Tensor]]:
    data = memoryview(source.whole())
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    if end > len(data):
        raise ValueError("its header is cut off")
    header = _message(bytes(data[_LENGTH_BYTES:end]))
    tensors = []
    for group in _GROUPS_IN_FILE_ORDER:
        for entry in (_message(raw) for raw in header[group.field] if isinstance(raw, bytes)):
            start = end
            end += _last(entry, group.size_field, int)
            if end > len(data):
                raise ValueError(f"it is cut off: its header promises more than its {len(data):,} bytes")
            tensors.append(_tensor(builder, source, group, entry, data[start:end]))
    return header, tensors


def _device_from_folder(source: Source) -> int | None:
    """Return N for a file in the folder data-dump/N."""
    folder = source.path.absolute().parent
    return int(folder.name) if folder.parent.name == "data-dump" and re.fullmatch("[0-9]{1,6}", folder.name) else None


def _add_facts_from_file_name(dump: Dump) -> None:
    """The names are exception_info.STREAM.TASK.TIME, or TYPE.NAME.TASK[.STREAM].TIME."""
    file_name = dump.source.unpacked_name
    if found := re.fullmatch(r"exception_info\.(\d{1,9})\.(\d{1,9})\.\d+", file_name):
        dump.stream = int(found[1])
        dump.task = int(found[2])
    elif found := re.fullmatch(r"([^.]+)\.(.+?)\.(\d{1,9})(?:\.(\d{1,9}))?\.\d{16,17}", file_name):
        op_type, name, task, stream = found.groups()
        dump.op_type = op_type
        dump.name = dump.name or name
        dump.task = int(task)
        dump.stream = int(stream) if stream else None
        # Ordinary tensor dumps name their stream, and do not lie in the folder for exceptions.
        dump.is_exception = stream is None or dump.device is not None


def read_dump(builder: Builder, run: Run, source: Source) -> Dump:
    try:
        header, tensors = _header_and_tensors(builder, source)
    except ValueError as error:
        raise source.refuse(f"is a damaged dump ({error})") from None
    except LookupError:
        raise source.refuse("is a damaged dump (a bad header)") from None
    builder.note(source, "read", "tensors", len(tensors))
    time_us = _last(header, _TIME_FIELD, int)
    dump = Dump(
        run=run,
        source=source,
        name=_text(header, _NAME_FIELD) or None,
        time_ns=time_us * 1000 if time_us < 1 << 52 else 0,
        version=_text(header, _VERSION_FIELD),
        tensors=tensors,
        device=_device_from_folder(source),
    )
    _add_facts_from_file_name(dump)
    return dump


def write_dumps(builder: Builder, dumps: list[Dump], origin_ns: int) -> None:
    """Write each dump as a task, so that the tensor inspector shows it. Buffers and workspaces follow the outputs."""
    for dump in sorted(dumps, key=lambda dump: dump.time_ns):
        file = dump.source.path.name
        attrs = {"dump": file, "version": dump.version}
        work = Work("kernel", dump.name or file, dump.op_type, attrs, resource="core", units=0, tensors=dump.tensors)
        stream_id = builder.stream(dump.run.process_id, dump.device or 0, dump.stream)
        time_ns = max(dump.time_ns - origin_ns, 0)
        dump.task_id = builder.write_dumped_task(work, stream_id, dump.task, time_ns, has_failed=dump.is_exception)
