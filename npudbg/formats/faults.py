"""Joins logged faults to their dumps, and writes both as errors."""

import json

from npudbg.diagnosis import logged
from npudbg.formats.builder import Builder
from npudbg.formats.logged_faults import Fault
from npudbg.formats.tensor_dump import Dump


def _fits(fault: Fault, dump: Dump) -> bool:
    if fault.facts.get("dump_file", "").rpartition("/")[2] == dump.source.path.name.removesuffix(".gz"):
        return True
    is_there = dump.stream in (None, fault.stream) and dump.device in (None, fault.device)
    return dump.task is not None and fault.task == dump.task and is_there


def join(faults: list[Fault], dumps: list[Dump]) -> list[tuple[Fault, Dump | None]]:
    """An exception dump that no log mentions is a fault of its own."""
    pairs, left = [], list(dumps)
    for fault in faults:
        dump = next((dump for dump in left if _fits(fault, dump)), None)
        if dump:
            left.remove(dump)
            dump.name, dump.is_exception = fault.kernel or dump.name, True
            dump.device, dump.stream = fault.device, fault.stream if dump.stream is None else dump.stream
        pairs.append((fault, dump))
    for dump in left:
        if dump.is_exception:
            pairs.append((Fault(0, dump.source.path.name, None, dump.device, dump.stream, dump.task, dump.name), dump))
    return pairs


def write_faults(builder: Builder, pairs: list[tuple[Fault, Dump | None]]) -> None:
    for fault, dump in pairs:
        details = fault.details() | {"dump": dump and dump.source.path.name, "is_consequence": fault.is_consequence}
        device = next(iter(fault.devices), None) if fault.device is None else fault.device
        row = next(iter(fault.codes), None), dump and dump.task_id, logged.headline(details), json.dumps(details)
        builder.row("_logged", builder.add("_error", None, *row, None, device), fault.stream, fault.kernel)
