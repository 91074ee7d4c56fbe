"""The reasons why a trace's findings may not be all that there is to find.

"Found nothing" may be said only of a run that has none of these: one that was whole, was checked and used the device.
"""

import signal
from collections.abc import Iterator
from typing import NamedTuple

from npudbg.analysis import findings
from npudbg.analysis.workers import Workers, workers_of
from npudbg.text import sentence
from npudbg.trace.processes import FIRST_SIGNAL_STATUS, signal_name
from npudbg.trace.queries.memory import event_count
from npudbg.trace.reader import Trace
from npudbg.trace.rows import FIRST_PROCESS
from npudbg.trace.run_options import options_of
from npudbg.trace.side_files import is_being_written

_TERMINATED_STATUS = FIRST_SIGNAL_STATUS + signal.SIGTERM
"""The status of a worker that its pool has ended. It finishes its checks first."""
_LONGEST_EXCEPTION = 200


class Caveat(NamedTuple):
    kind: str
    severity: str
    """`error` if the run is not whole, which fails a check, and otherwise `warning`."""
    message: str


def exit_code(trace: Trace) -> int | None:
    """Return the program's status as a shell gives it, or None if the trace does not say."""
    text = trace.meta.get("exit_code", "")
    return int(text) if text.isdecimal() and len(text) <= 3 else None


def _exception(trace: Trace, key: str) -> str:
    return trace.meta.get(key, "").partition("\n")[0][:_LONGEST_EXCEPTION].rstrip(".")


def _how_it_failed(trace: Trace) -> str:
    exception = _exception(trace, "exception")
    cause = f": it died of {exception}" if exception else ""
    return f"failed with status {exit_code(trace)}{cause}"


def _bad_ending(trace: Trace) -> Caveat | None:
    status = exit_code(trace)
    if trace.meta.get("status") != "complete":
        if status is not None and status > FIRST_SIGNAL_STATUS:
            how = f"The program was killed by {signal_name(status - FIRST_SIGNAL_STATUS)}"
            if site := _exception(trace, "crash"):
                how += f" at {site}"
        elif is_being_written(trace.path):
            return Caveat("unfinished", "error", "The run is still being recorded, so findings may be missing.")
        else:
            how = "The recording was killed or cut off before the program ended"
        return Caveat("interrupted", "error", f"{how}. The run was interrupted, so findings may be missing.")
    if status and findings.deadlock(trace):
        return Caveat("program-failed", "error", "The program was ended in its deadlock, so the rest of it never ran.")
    if status:
        return Caveat("program-failed", "error", f"The program {_how_it_failed(trace)}.")
    if "drained" not in trace.meta:
        text = "The program ended abruptly, as with os._exit, so its queued tasks and its leaks were not checked."
        return Caveat("abrupt-exit", "warning", text)
    return None


def endings_of_processes(trace: Trace) -> Iterator[Caveat]:
    """Yield the bad endings of the processes that joined a run, the earliest first.

    SIGTERM is no such ending, since that is how a pool ends its workers, and a launcher the ranks after one has failed.
    """
    joined = [one for one in trace.processes.values() if one.id != FIRST_PROCESS and one.ending]
    for process in sorted(joined, key=lambda one: (one.end_ns is None, one.end_ns, one.id)):
        text = sentence(f"{process.title} {process.ending}.")
        if process.exit_code is None or process.exit_code > FIRST_SIGNAL_STATUS:
            if process.exit_code != _TERMINATED_STATUS:
                yield Caveat("process-interrupted", "warning" if process.rank is None else "error", text)
        elif process.exit_code:
            yield Caveat("process-failed", "error", text)


def _used_the_device(trace: Trace) -> bool:
    return bool(trace.extent[0]) or event_count(trace) > 0


def _of_a_run(trace: Trace, workers: Workers) -> Iterator[Caveat]:
    yield from endings_of_processes(trace)
    if ending := _bad_ending(trace):
        yield ending
    for text in workers.unread.values():
        yield Caveat("missing-trace", "error", text)
    for number, other in workers.opened:
        if other.meta.get("status") != "complete":  # This is no error, since a pool ends its idle workers so.
            text = f"Process {number} was killed or died before its end, so its findings may be missing."
            yield Caveat("process-interrupted", "warning", text)
        elif exit_code(other) not in (None, 0, _TERMINATED_STATUS):
            yield Caveat("process-failed", "error", f"Process {number} {_how_it_failed(other)}.")
    traces = [trace, *(worker.trace for worker in workers.opened)]
    for one in traces:
        if exception := _exception(one, "thread_exception"):
            yield Caveat("thread-failed", "warning", f"A thread died of {exception}, so the rest of it never ran.")
    is_all_recorded = not workers.unread and all(one.meta.get("status") == "complete" for one in traces)
    if is_all_recorded and not any(map(_used_the_device, traces)):
        text = (
            "The program never touched the device, so there was nothing to check. "
            "See that it imports acl or torch_npu, and does not fall back to the CPU."
        )
        yield Caveat("device-unused", "warning", text)
    if name := _exception(trace, "unsupported_call"):
        text = f"The program called {name}, which npudbg does not simulate, so that call failed."
        yield Caveat("unsupported-call", "warning", text)
    if gap := _exception(trace, "kernel_gap"):
        yield Caveat("kernel-not-whole", "warning", f"{gap}.")
    if modelled := _exception(trace, "modelled"):
        yield Caveat("modelled-ranks", "warning", f"{modelled}, so no bug between ranks could be found.")
    if not options_of(trace).checks:
        yield Caveat("no-checks", "warning", "The run was made with --no-checks, so only a deadlock could be found.")
    if any("findings_omitted" in one.meta for one in traces):
        yield Caveat("findings-omitted", "warning", "There were too many different findings to keep them all.")


def caveats_of(trace: Trace) -> list[Caveat]:
    """Return the caveats of a trace and of its processes' traces, the gravest first."""
    if trace.is_imported:
        text = "This trace was imported. It has no accesses to check: run the program under `npudbg check`."
        return [Caveat("imported", "warning", text)]
    with workers_of(trace) as workers:
        return sorted(_of_a_run(trace, workers), key=lambda caveat: caveat.severity != "error")


def why_no_all_clear(trace: Trace) -> str | None:
    """Return why an empty list of findings does not clear a recorded run, or None if it does."""
    reasons = [caveat.message for caveat in caveats_of(trace)]
    with workers_of(trace) as workers:
        for number, other in workers.opened:
            if severities := [finding.severity for finding in findings.shown(other)]:
                reasons.append(f"Process {number} has {findings.tally(severities)}: open {other.path}.")
    return " ".join(reasons) or None
