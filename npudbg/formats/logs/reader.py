"""Finds faults in plog files and console text.

A fault is told over many lines, and the lines of several processes may alternate. So each process has one open report,
which takes the statements of that process's lines until one of them cannot belong to it.
"""

import re
from dataclasses import dataclass

from npudbg.diagnosis import failures
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.formats.logs import lines, merging, statements
from npudbg.formats.logs.fault import Fault, seconds_of
from npudbg.formats.logs.lines import Line
from npudbg.formats.logs.merging import Report
from npudbg.formats.logs.statements import Statement, Weight
from npudbg.formats.logs.writers import Process, Writers, prefixes_of

_MOST_REPORTS = 50_000
_MOST_REPORTS_OF_A_PROCESS = 1000
_MOST_FRAMES = 60
_LONGEST_PAUSE_S = 60
_LONGEST_PAUSE_IN_LINES = 300
_QUIET_MARKS = ("ascend3", "ascend9", "entry-hcclcomminit")
_MARKS = (*statements.MARKS, 'file "', "traceback (most", "world_size", "world size", "across cluster", "local_rank: ")
_CHIP = re.compile(r"\bAscend(?:[39]10[A-Z]\w{0,9}|910_\d{1,9})")
_JOINING = re.compile(r"Entry-HcclCommInit\w*: ?n?ranks\[(\d{1,6})\], ?rank\[(\d{1,6})\]", re.IGNORECASE)
_WORLD_SIZE = re.compile(
    r"(?<![\w ])\s?world[_ ]size['\"]?[ .]{0,80}[=:]? ?(\d{1,6})\b|\bworld_size=(\d{1,6})", re.IGNORECASE
)
_FRAME = re.compile(r'\s*File "(?P<file>[^"]{1,500})", line (?P<line>\d{1,9}), in (?P<function>\S{1,200})')
_LAUNCHERS_RANK = re.compile(r"rank\s+: (\d{1,6}) \(local_rank")
_LAUNCHERS_PID = re.compile(r"exitcode\s+: -?\d+ \(pid: (\d{1,9})")
_FAILED_STATEMENT = re.compile(r"\s*(acl\w{1,100})\(")


@dataclass
class _Open:
    """A process's open report, and where its last line was."""

    report: Report
    source: Source
    line: int
    seconds: float | None = None

    def is_over(self, source: Source, number: int, seconds: float | None) -> bool:
        if seconds is not None and self.seconds is not None:
            return abs(seconds - self.seconds) > _LONGEST_PAUSE_S
        return source is not self.source or number - self.line > _LONGEST_PAUSE_IN_LINES


def _is_elsewhere(statement: Statement, fault: Fault) -> bool:
    """Return whether a line names another task, allocation or call than the fault has."""
    facts = statement.facts
    if "kernel" in facts and fault.kernel:
        return (statement.task, facts["kernel"]) != ((fault.device, fault.stream, fault.task), fault.kernel) and (
            statement.task is not None or facts["kernel"] != fault.kernel
        )
    if "core" in facts:  # A fault's cores are reported before its kernel, so a core after that starts the next fault.
        return bool(fault.kernel or fault.memory)
    if statement.memory and fault.is_located:
        return (statement.memory.sizes, statement.memory.device) != (fault.memory, fault.device)
    is_refusal = fault.kind in ("bad-argument", "no-kernel")
    return is_refusal and facts.get("operator") not in (None, fault.facts.get("operator", facts.get("operator")))


def _starts_another(statement: Statement, fault: Fault) -> bool:
    """Return whether a line cannot belong to the open fault."""
    if _is_elsewhere(statement, fault):
        return True
    if statement.weight < Weight.CODE or fault.weight < Weight.CODE:
        return False
    is_follower = statement.kind in failures.FOLLOWERS
    if statement.weight == Weight.CODE:
        if set(statement.codes) & set(fault.codes) or statement.kind == fault.kind:
            return not fault.is_located and bool(fault.codes) and fault.code not in statement.codes and not is_follower
        if is_follower != fault.is_follower:
            return is_follower or fault.kind in ("peer-fault", "aborted")
        return not fault.is_located and fault.code not in (None, *failures.VAGUE_CODES)
    if statement.kind == fault.kind:
        return False
    if fault.is_follower:
        is_its_task = statement.kind == "kernel-fault" and fault.kind == "collective-timeout"
        return not is_its_task and (fault.weight == Weight.CAUSE or not is_follower)
    if is_follower:
        return not (fault.may_be_a_stuck_collective or (fault.kind == "failed-call" and fault.weight == Weight.CODE))
    is_of_the_host = fault.kind in ("bad-argument", "no-kernel", "failed-call", "out-of-memory")
    if statement.kind in failures.ON_THE_DEVICE:
        return is_of_the_host
    return bool(statement.memory and fault.codes)


class LogReader:
    """Collects the faults of any number of logs."""

    def __init__(self, builder: Builder) -> None:
        self.chip: str | None = None
        self._builder = builder
        self._writers = Writers()
        self._job = merging.Job()
        self._open: dict[Process, _Open] = {}
        self._reports: dict[Process, dict[object, Report]] = {}
        self._opened = 0
        self._kept = 0

    def read(self, source: Source) -> None:
        self._writers.begin_file(source.path)
        sieve = lines.new_sieve(_MARKS, _QUIET_MARKS)
        for line in lines.marked_lines(source, sieve):
            self._read_line(source, line)
        self._builder.note(source, "read", "lines", sieve.lines)
        self._builder.note(source, "repeated", f"lines beyond {lines.MOST_COPIES} copies", sieve.copies_dropped)
        what = "lines that differ only in their numbers from very many earlier ones"
        self._builder.note(source, "repeated", what, sieve.alike_dropped)

    def merged(self, recorded: Fault | None) -> list[Fault]:
        """Return the faults with repeats merged, first causes first."""
        for process in list(self._open):
            self._close(process)
        self._writers.settle_ranks()
        self._job.ranks = {process.rank for process in self._writers.processes if process.rank is not None}
        reports = [report for own in self._reports.values() for report in own.values()]
        return merging.merged(sorted(reports, key=lambda report: report.order), self._job, recorded)

    def _read_line(self, source: Source, line: Line) -> None:
        prefixes = prefixes_of(line.text)
        process = self._writers.of(line, prefixes)
        if frame := _FRAME.match(prefixes.body):
            process.traceback.append(frame.groupdict() | {"line": int(frame["line"])})
            del process.traceback[:-_MOST_FRAMES]
            return
        if "Traceback (most" in prefixes.body:
            process.traceback = []
            return
        self._learn_about_the_job(line, prefixes.body, process)
        statement = statements.statement_of(line, prefixes)
        if statement is None:
            return
        if "killed_pid" in statement.facts:
            process = self._writers.identified(int(statement.facts["killed_pid"]), None)
        if "function" in statement.facts and (call := _FAILED_STATEMENT.match(next(line.following(), ""))):
            statement.facts["call"] = call[1]  # llama.cpp prints the statement that failed on a line of its own.
        self._add(statement, process, source, line)

    def _learn_about_the_job(self, line: Line, body: str, process: Process) -> None:
        if self.chip is None and "Ascend" in body and (chip := _CHIP.search(body)):
            self.chip = chip[0]
        if "Entry-" in body and process.rank is None and (joining := _JOINING.search(body)):
            # A process joins the world before any smaller group.
            self._job.world_size = max(self._job.world_size, int(joining[1]))
            process.rank = int(joining[2])
        if "world" in body.lower() and (size := _WORLD_SIZE.search(body)):
            self._job.world_size = max(self._job.world_size, int(size[1] or size[2]))
        if "across cluster]" in body:
            self._job.is_deduplicated = True
        rank = _LAUNCHERS_RANK.search(body) if "(local_rank" in body else None
        if rank and (pid := _LAUNCHERS_PID.search(next(line.following(), ""))):
            named = self._writers.identified(int(pid[1]), None)
            named.rank = int(rank[1]) if named.rank is None else named.rank

    def _add(self, statement: Statement, process: Process, source: Source, line: Line) -> None:
        seconds = seconds_of(statement.time)
        current = self._open.get(process)
        is_over = current is not None and current.is_over(source, line.number, seconds)
        if current and statement.weight and (is_over or _starts_another(statement, current.report.fault)):
            self._close(process)
            current = None
        if current is None:
            self._opened += 1
            report = Report(Fault(line.number, source.path.name), process, self._opened)
            current = self._open[process] = _Open(report, source, line.number)
        fault = current.report.fault
        if fault.weight <= Weight.ERROR_LINE < statement.weight or not fault.weight:
            fault.line = line.number
            fault.file = source.path.name
        if fault.take(statement):
            fault.keep_line(source.path.name, line.number, line.text)
        if statement.is_exception and not fault.stack:
            fault.stack = process.traceback[::-1]
        if statement.weight:
            current.source = source
            current.line = line.number
            current.seconds = current.seconds if seconds is None else seconds

    def _close(self, process: Process) -> None:
        """Keep a process's open report, as one with any earlier report of the same fault."""
        opened = self._open.pop(process)
        report = opened.report
        if not report.fault.weight:
            return
        own = self._reports.setdefault(process, {})
        key = merging.identity(report.fault)
        if key in own:
            own[key].fault.absorb(report.fault)
        elif len(own) < _MOST_REPORTS_OF_A_PROCESS and self._kept < _MOST_REPORTS:
            own[key] = report
            self._kept += 1
        else:
            self._builder.note(opened.source, "skipped", "later faults, since there are too many to keep", 1)
