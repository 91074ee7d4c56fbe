"""A trace's findings as JSON and as text, and the ways to suppress one."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from npudbg.diagnosis.kinds import KINDS
from npudbg.errors import NpudbgError
from npudbg.text import counted, plain, plain_lines, suggestion
from npudbg.trace.reader import Trace
from npudbg.trace.recording import is_standard_library
from npudbg.trace.rows import Finding, Frame

Found = dict[str, Any]
_COMMENT = re.compile(r"#\s*npudbg:\s*ignore\b(?:\[([^\]]*)\])?")
_MOST_FRAMES_SHOWN = 6


class Suppression(NamedTuple):
    """None matches anything."""

    kind: str | None
    file: str | None
    line: int | None

    def matches(self, kind: str, frames: Sequence[Frame]) -> bool:
        def is_here(frame: Frame) -> bool:
            in_file = self.file is None or f"/{frame.file}".endswith(f"/{self.file.removeprefix('./').lstrip('/')}")
            return in_file and self.line in (None, frame.line)

        return self.kind in (None, kind) and ((self.file, self.line) == (None, None) or any(map(is_here, frames)))


def parse_suppression(text: str) -> Suppression:
    """KIND, KIND:FILE, KIND:LINE or KIND:FILE:LINE. The kind may be `all`."""
    kind, place = (re.split("[:@]", text.strip(), maxsplit=1) + [""])[:2]  # noqa: RUF005
    if kind not in (*KINDS, "all", "*"):
        raise NpudbgError(
            f"Cannot suppress {text!r}: {kind!r} is no kind of finding.{suggestion(kind, KINDS)} "
            f"Write KIND[:FILE][:LINE], where KIND is all, {', '.join(KINDS)}."
        )
    file, _, line = place.rpartition(":")
    if not (line.isdecimal() and len(line) < 10):
        file, line = place, ""
    if ":" in file:
        raise NpudbgError(f"Cannot suppress {text!r}: what follows the file is no line number. Write KIND:FILE:LINE.")
    file = os.path.abspath(file) if ".." in file.split("/") else file
    return Suppression(kind if kind in KINDS else None, file or None, int(line) if line else None)


def is_suppressed(trace: Trace, finding: Finding, rules: Iterable[Suppression] = ()) -> bool:
    """By a rule, or by a comment on any line of any of its stacks."""
    frames = [frame for site in trace.sites(finding) for frame in trace.stack(site.stack_id)]
    for frame in frames:
        comment = _COMMENT.search(trace.code(frame) or "")
        if comment and (comment[1] is None or finding.kind in map(str.strip, comment[1].split(","))):
            return True
    return any(rule.matches(finding.kind, frames) for rule in rules)


def shown(trace: Trace, rules: Sequence[Suppression] = ()) -> list[Finding]:
    return [finding for finding in trace.findings() if not is_suppressed(trace, finding, rules)]


def deadlock(trace: Trace) -> Finding | None:
    return next((f for f in trace.findings() if (f.kind, f.severity) == ("deadlock", "error")), None)


def message(finding: Finding) -> str:
    return finding.summary + ("\n" if "\n" in finding.summary else " ") + finding.advice


def describe(trace: Trace, finding: Finding) -> Found:
    sites = [
        {
            "role": site.role, "stack": trace.stack_json(site.stack_id), "text": site.text, "task_id": site.task_id,
            "thread": site.thread_id, "code": [trace.code(frame) for frame in trace.stack(site.stack_id)],
            "main_frame": trace.telling_depth(site.stack_id),
        }
        for site in trace.sites(finding)
    ]  # fmt: skip
    return {
        "id": finding.id, "kind": finding.kind, "severity": finding.severity, "message": message(finding),
        "summary": finding.summary, "advice": finding.advice, "count": finding.repeats, "sites": sites,
    }  # fmt: skip


def main_frame(site: dict[str, Any]) -> Frame | None:
    return Frame(**site["stack"][site["main_frame"]]) if site["stack"] else None


def tally(severities: Sequence[str]) -> str:
    counts = [counted(severities.count(word), word) for word in ("error", "warning") if word in severities]
    return " and ".join(counts) or "nothing"


def as_text(found: Found) -> str:
    times = f" ({found['count']:,} times)" if found["count"] > 1 and found["kind"] != "leak" else ""
    seed = f" (under --seed {found['seed']})" if "seed" in found else ""
    lines = [f"{found['severity']}: {found['kind']}{times}{seed}"]
    lines += [f"  {line}" for line in plain_lines(found["summary"]).split("\n")]
    for site in found["sites"]:
        lines.append(plain(f"    {site['role']}" + f": {site['text']}" * (found["kind"] != "deadlock")))
        own = [
            pair for pair in zip(site["stack"], site["code"], strict=True) if not is_standard_library(pair[0]["file"])
        ]
        for frame, code in own[:_MOST_FRAMES_SHOWN]:
            lines.append(plain(f"      {Frame(**frame).site} in {frame['function']}" + (f":  {code}" if code else "")))
    return "\n".join([*lines, plain(f"  Fix: {found['advice']}")])
