"""A trace's findings as JSON and as text, and the ways to suppress one."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from npudbg.diagnosis.kinds import KINDS
from npudbg.errors import NpudbgError
from npudbg.text import counted, plain, plain_lines, suggestion
from npudbg.trace.processes import processes_text
from npudbg.trace.queries.memory import last_failed_request
from npudbg.trace.reader import Trace
from npudbg.trace.recording import is_standard_library
from npudbg.trace.rows import HOW_TO_GET_LINES, Finding, Frame, Site

Found = dict[str, Any]
"""A finding as `check --json` prints it."""
_IGNORE_COMMENT = re.compile(r"(?:#|//|/\*)\s*npudbg:\s*ignore\b(?:\[(?P<kinds>[^\]]*)\])?")
_MOST_FRAMES_SHOWN = 6
_MOST_LINE_DIGITS = 9


class Suppression(NamedTuple):
    """A rule that hides findings. A field that is None matches anything."""

    kind: str | None
    file: str | None
    line: int | None

    def _names(self, frame: Frame) -> bool:
        if self.line not in (None, frame.line):
            return False
        return self.file is None or f"/{frame.file}".endswith(f"/{self.file.removeprefix('./').lstrip('/')}")

    def matches(self, kind: str, frames: Sequence[Frame]) -> bool:
        is_for_everywhere = self.file is None and self.line is None
        return self.kind in (None, kind) and (is_for_everywhere or any(map(self._names, frames)))


def parse_suppression(text: str) -> Suppression:
    """Read a rule that is written KIND, KIND:FILE, KIND:LINE or KIND:FILE:LINE. The kind may be `all`."""
    kind, *rest = re.split("[:@]", text.strip(), maxsplit=1)
    place = rest[0] if rest else ""
    if kind not in (*KINDS, "all", "*"):
        raise NpudbgError(
            f"Cannot suppress {text!r}: {kind!r} is no kind of finding.{suggestion(kind, KINDS)} "
            f"Write KIND[:FILE][:LINE], where KIND is all, {', '.join(KINDS)}."
        )
    file, _, line = place.rpartition(":")
    if not (line.isdecimal() and len(line) <= _MOST_LINE_DIGITS):
        file, line = place, ""
    if ":" in file:
        raise NpudbgError(f"Cannot suppress {text!r}: what follows the file is no line number. Write KIND:FILE:LINE.")
    if ".." in file.split("/"):
        file = os.path.abspath(file)
    return Suppression(kind if kind in KINDS else None, file or None, int(line) if line else None)


def _is_ignored_by_comment(code: str, kind: str) -> bool:
    comment = _IGNORE_COMMENT.search(code)
    if comment is None:
        return False
    return comment["kinds"] is None or kind in map(str.strip, comment["kinds"].split(","))


def is_suppressed(trace: Trace, finding: Finding, rules: Iterable[Suppression] = ()) -> bool:
    """Return whether a rule hides the finding, or a comment on any line of any of its stacks."""
    frames = [frame for site in trace.sites(finding) for frame in trace.stack(site.stack_id)]
    if any(_is_ignored_by_comment(trace.code(frame) or "", finding.kind) for frame in frames):
        return True
    return any(rule.matches(finding.kind, frames) for rule in rules)


def shown(trace: Trace, rules: Sequence[Suppression] = ()) -> list[Finding]:
    """Return the findings that are not suppressed."""
    return [finding for finding in trace.findings() if not is_suppressed(trace, finding, rules)]


def deadlock(trace: Trace) -> Finding | None:
    """Return the deadlock that ended the run, if one did."""
    for finding in trace.findings():
        if finding.kind == "deadlock" and finding.severity == "error":
            return finding
    return None


def hang(trace: Trace) -> Finding | None:
    """Return what would hang a card, which then times out: a deadlock, or ranks whose collectives do not agree."""
    mismatches = (one for one in trace.findings() if one.kind == "collective-mismatch" and one.severity == "error")
    return (next(mismatches, None) if trace.has_pending() else None) or deadlock(trace)


def message(finding: Finding) -> str:
    """Return the summary and the advice. After a summary of several lines, the advice has a line of its own."""
    return finding.summary + ("\n" if "\n" in finding.summary else " ") + finding.advice


def _describe_site(trace: Trace, site: Site) -> dict[str, Any]:
    return {
        "role": site.role,
        "stack": trace.stack_json(site.stack_id),
        "text": site.text,
        "task_id": site.task_id,
        "thread": site.thread_id,
        "code": [trace.code(frame) for frame in trace.stack(site.stack_id)],
        "main_frame": trace.telling_depth(site.stack_id),
    }


def _with_verdict(trace: Trace, finding: Finding) -> tuple[Finding, str | None]:
    """Add the cause and its advice to an out-of-memory finding, from its latest failure. Return the verdict too."""
    from npudbg.analysis.memory import failures, report  # These import NumPy, which most findings do without.

    error = last_failed_request(trace, finding.stack_id)
    if error is None or trace.parse(error.details).get("injected"):
        return finding, None
    failure, _ = failures.failure_of(trace, error)
    summary = f"{finding.summary} The cause is {failure['cause']}: {failure['arithmetic']}."
    heading, lines = report.blame(failure)
    if lines:
        summary += f" {heading}: {lines[0]}."
    return finding._replace(summary=summary, advice=failure["advice"]), failure["verdict"]


def _whose(trace: Trace, finding: Finding) -> Found:
    """Return the keys that say in which processes of a job a finding has happened."""
    processes = trace.processes_of(finding) if trace.is_a_job else []
    if not processes:
        return {}
    return {
        "process": processes[0].id,
        "processes": [process.id for process in processes],
        "ranks": sorted({process.rank for process in processes if process.rank is not None}),
        "where": processes_text(processes),
    }


def describe(trace: Trace, finding: Finding) -> Found:
    about_memory = {}
    if finding.kind == "out-of-memory":
        finding, about_memory["verdict"] = _with_verdict(trace, finding)
    return {
        "id": finding.id,
        "kind": finding.kind,
        "severity": finding.severity,
        "message": message(finding),
        "summary": finding.summary,
        "advice": finding.advice,
        "count": finding.repeats,
        "sites": [_describe_site(trace, site) for site in trace.sites(finding)],
        **about_memory,
        **_whose(trace, finding),
    }


def main_frame(site: dict[str, Any]) -> Frame | None:
    """Return the frame of a described site that best tells the user where it is."""
    return Frame.from_json(site["stack"][site["main_frame"]]) if site["stack"] else None


def tally(severities: Sequence[str]) -> str:
    """Return a count such as `1 error and 2 warnings`, or `nothing`."""
    counts = [counted(severities.count(word), word) for word in ("error", "warning") if word in severities]
    return " and ".join(counts) or "nothing"


def _stack_lines(site: dict[str, Any]) -> list[str]:
    lines = []
    for fields, code in zip(site["stack"], site["code"], strict=True):
        frame = Frame.from_json(fields)
        if not is_standard_library(frame.file):
            lines.append(f"      {frame.title}" + (f":  {code}" if code else ""))
    return lines[:_MOST_FRAMES_SHOWN]


def as_text(found: Found) -> str:
    heading = f"{found['severity']}: {found['kind']}"
    if "where" in found:
        heading += f" in {found['where']}"
    if found["count"] > 1 and found["kind"] != "leak":  # A leak's summary has its count.
        heading += f" ({found['count']:,} times)"
    if "seed" in found:
        heading += f" (under --seed {found['seed']})"
    lines = [heading]
    lines += [f"  {line}" for line in plain_lines(found["summary"]).split("\n")]
    for site in found["sites"]:
        what = "" if found["kind"] == "deadlock" else f": {site['text']}"  # A deadlock's summary has these texts.
        lines += [f"    {site['role']}{what}", *_stack_lines(site)]
    lines.append(f"  Fix: {found['advice']}")
    if any(site["stack"] and site["stack"][0]["line"] is None for site in found["sites"]):
        lines.append(f"  {HOW_TO_GET_LINES}")
    return "\n".join(map(plain, lines))
