"""Joins the faults that logs tell of to their dumps, and writes them into the trace."""

from npudbg.diagnosis import logged
from npudbg.formats.builder import Builder
from npudbg.formats.logs.fault import Fault
from npudbg.formats.tensor_dump import Dump
from npudbg.trace.importing.records import LoggedFault


def _belong_together(fault: Fault, dump: Dump) -> bool:
    """Return whether the log names the dump's file, or both tell of the same task."""
    if fault.facts.get("dump_file", "").rpartition("/")[2] == dump.source.unpacked_name:
        return True
    is_same_place = dump.stream in (None, fault.stream) and dump.device in (None, fault.device)
    return dump.task is not None and fault.task == dump.task and is_same_place


def join(faults: list[Fault], dumps: list[Dump]) -> list[tuple[Fault, Dump | None]]:
    """Pair each fault with its dump, which learns the fault's kernel and place.

    An exception dump that no log mentions becomes a fault of its own.
    """
    pairs = []
    unclaimed = list(dumps)
    for fault in faults:
        dump = next((dump for dump in unclaimed if _belong_together(fault, dump)), None)
        if dump:
            unclaimed.remove(dump)
            dump.name = fault.kernel or dump.name
            dump.is_exception = True
            dump.device = fault.device
            if dump.stream is None:
                dump.stream = fault.stream
        pairs.append((fault, dump))
    for dump in unclaimed:
        if dump.is_exception:
            file = dump.source.path.name
            fault = Fault(
                0, file, "kernel-fault", device=dump.device, stream=dump.stream, task=dump.task, kernel=dump.name
            )
            pairs.append((fault, dump))
    return pairs


def write_faults(builder: Builder, pairs: list[tuple[Fault, Dump | None]]) -> None:
    for fault, dump in pairs:
        details = fault.details()
        details["dump"] = dump.source.path.name if dump else None
        builder.add_logged_fault(
            LoggedFault(
                code=fault.code,
                message=logged.headline(details),
                details=details,
                device=next(iter(fault.devices), None) if fault.device is None else fault.device,
                stream=fault.stream,
                kernel=fault.kernel,
                task_id=dump.task_id if dump else None,
            )
        )
