"""Exception and tensor dumps: a length, a protobuf header, and the payloads end to end."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from npudbg.formats.builder import Builder
from npudbg.formats.descriptions import item_bytes
from npudbg.formats.files import Source, decoded
from npudbg.kernels.tensors import FORMAT_NAMES

_LARGEST_BYTES = 8 << 30
_DTYPES = {
    1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int16", 6: "uint16", 7: "int32", 8: "int64", 9: "uint32",
    10: "uint64", 11: "bool", 12: "float64", 27: "bfloat16",
}  # fmt: skip
# The header's field for each group of payloads, in their order, and the fields of an entry's size and address.
_GROUPS = {"in": (4, 5, 8), "out": (3, 6, 9), "buffer": (5, 3, 0), "workspace": (8, 3, 0)}
Message = dict[int, list[Any]]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 0x7F) << shift, at + 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError("a number has no end")


def _message(data: bytes) -> Message:
    fields, at = defaultdict(list), 0
    while at < len(data):
        tag, at = _varint(data, at)
        value, after = _varint(data, at) if tag & 7 in (0, 2) else ({1: 8, 5: 4}[tag & 7], at)
        at = after + (value if tag & 7 else 0)
        if at > len(data):
            raise ValueError("a field runs past its end")
        fields[tag >> 3].append(data[after:at] if tag & 7 else value)
    return fields


def _last(message: Message, number: int, kind: type) -> Any:
    return next((value for value in reversed(message[number]) if isinstance(value, kind)), kind())


def _shape(message: Message) -> Iterator[int]:
    for value in _message(_last(message, 3, bytes))[1]:
        at = 0
        while isinstance(value, bytes) and at < len(value):
            size, at = _varint(value, at)
            yield size
        yield from [value] * isinstance(value, int)


class Payload(NamedTuple):
    group: str
    dtype: str
    shape: list[int]
    format: str
    address: int | None
    data: memoryview


@dataclass
class Dump:
    source: Source
    op_type: str | None
    name: str | None
    time_ns: int
    version: str
    payloads: list[Payload]
    device: int | None
    stream: int | None = None
    task: int | None = None
    is_exception: bool = True
    task_id: int | None = None


def _payload(builder: Builder, source: Source, group: str, entry: Message, address: int, data: memoryview) -> Payload:
    """What has no type that NumPy knows, or a shape that does not fit, is shown as bytes."""
    is_tensor = group in ("in", "out")
    dtype, shape = _DTYPES.get(_last(entry, 1, int)) if is_tensor else None, list(_shape(entry)) if is_tensor else []
    if dtype and (len(shape) > 32 or max(shape, default=0) >> 48 or prod(shape) * item_bytes(dtype) != len(data)):
        builder.note(source, "repaired", "tensors whose shape does not fit their size, shown flat", 1)
        dtype, shape = (None, []) if len(data) % item_bytes(dtype) else (dtype, [len(data) // item_bytes(dtype)])
    layout = FORMAT_NAMES.get(entry[2][-1], "") if entry[2] and is_tensor else ""
    return Payload(
        group,
        dtype or "uint8",
        shape if dtype else [len(data)],
        layout,
        address if 0 < address < 1 << 62 else None,
        data,
    )


def read_dump(builder: Builder, source: Source) -> Dump:
    data = memoryview(source.whole(_LARGEST_BYTES))
    at, payloads = 8 + int.from_bytes(data[:8], "little"), []
    try:
        if at > len(data):
            raise ValueError("its header is cut off")
        header = _message(bytes(data[8:at]))
        for group, (number, size_field, address_field) in _GROUPS.items():
            for entry in (_message(raw) for raw in header[number] if isinstance(raw, bytes)):
                start, at = at, at + _last(entry, size_field, int)
                if at > len(data):
                    raise ValueError(f"it is cut off: its header promises more than its {len(data):,} bytes")
                payloads.append(
                    _payload(builder, source, group, entry, _last(entry, address_field, int), data[start:at])
                )
    except (ValueError, LookupError) as error:
        raise source.refuse(
            f"is a damaged dump ({error if isinstance(error, ValueError) else 'a bad header'})"
        ) from None
    builder.note(source, "read", "tensors", len(payloads))
    folder, time_us = source.path.absolute().parent, _last(header, 2, int)
    device = int(folder.name) if folder.parent.name == "data-dump" and re.fullmatch("[0-9]{1,6}", folder.name) else None
    name, version = decoded(_last(header, 6, bytes)) or None, decoded(_last(header, 1, bytes))
    dump = Dump(source, None, name, time_us * 1000 if time_us < 1 << 52 else 0, version, payloads, device)
    file_name = source.path.name.removesuffix(".gz")
    if found := re.fullmatch(r"exception_info\.(\d{1,9})\.(\d{1,9})\.\d+", file_name):
        dump.stream, dump.task = int(found[1]), int(found[2])
    elif found := re.fullmatch(r"([^.]+)\.(.+?)\.(\d{1,9})(?:\.(\d{1,9}))?\.\d{16,17}", file_name):
        dump.op_type, dump.name, dump.task = found[1], name or found[2], int(found[3])
        dump.stream, dump.is_exception = int(found[4]) if found[4] else None, found[4] is None or device is not None
    return dump


def write_dumps(builder: Builder, dumps: list[Dump], origin_ns: int, first_id: int) -> None:
    """Each is a task, so that the tensor inspector shows it. Buffers and workspaces follow the outputs."""
    for task_id, dump in enumerate(sorted(dumps, key=lambda dump: dump.time_ns), first_id):
        name, dump.task_id = dump.name or dump.source.path.name, task_id
        plan_id = builder.add(
            "_plan",
            "kernel",
            name,
            dump.op_type,
            json.dumps({"dump": dump.source.path.name, "version": dump.version}),
            "core",
            0,
            0,
            0,
            False,
        )
        launch_id, slots = builder.add("_launch", plan_id, None), [0, 0]
        for one in dump.payloads:
            side = one.group != "in"
            layout = one.format if one.group in ("in", "out") else one.group
            builder.row(
                "_operand",
                launch_id,
                side,
                slots[side],
                one.dtype,
                json.dumps(one.shape),
                layout,
                "dump",
                one.address,
                len(one.data),
                None,
                None,
                None,
            )
            for piece, blob_id in enumerate(builder.pieces(one.data) or ()):
                builder.row("_task_data", task_id, side, slots[side], piece, blob_id)
            slots[side] += 1
        stream_id = builder.once("_stream", dump.device or 0, dump.stream, None, None, False, 0, None, 0, None)
        builder.flush()
        position = builder.db.execute("SELECT count(*) FROM _task WHERE stream_id = ?", (stream_id,)).fetchone()[0]
        time_ns = max(dump.time_ns - origin_ns, 0)
        times = time_ns, None, None, time_ns, 0
        builder.row(
            "_task",
            task_id,
            stream_id,
            launch_id,
            None,
            None,
            position,
            *times,
            int(dump.is_exception),
            None,
            None,
            None,
            dump.task,
            None,
        )
