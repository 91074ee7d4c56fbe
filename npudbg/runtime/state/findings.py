"""The findings of a run. Repeats at the same sites fold into one."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from npudbg._core.engine import Engine
from npudbg.trace import records, rows
from npudbg.trace.recording import Recording
from npudbg.trace.rows import Frame, Site

_MOST_FINDINGS = 2000


def at(stack_id: int | None) -> str:
    """Return a placeholder for a stack's line in a finding's text.

    Which frame of the stack tells most is known only at the end of the run, so `Findings.rendered` fills it in.
    """
    return f"\0{stack_id or 0}\0"


@dataclass(eq=False)
class Finding:
    findings: "Findings"
    id: int
    kind: str
    time_ns: int
    severity: str = "error"
    summary: str = ""
    advice: str = ""
    sites: Sequence[Site] = ()
    """The places that it involves, the main one first."""
    count: int = 1
    processes: set[int] = field(default_factory=set)
    """The ids of the processes in which it has happened."""

    def tell(self, summary: str, advice: str, sites: Sequence[Site], is_error: bool = True) -> None:
        """Give the finding its words, or new ones, and record it."""
        self.summary = summary
        self.advice = advice
        self.sites = sites
        self.severity = "error" if is_error else "warning"
        self.write()

    def write(self) -> None:
        recording = self.findings.recording
        summary = self.findings.rendered(self.summary)
        advice = self.findings.rendered(self.advice)
        stack_id = self.sites[0].stack_id if self.sites else None
        row = rows.Finding(self.id, self.kind, self.severity, summary, advice, self.time_ns, stack_id, self.count)
        recording.write(row)
        for process_id in sorted(self.processes):
            recording.write(records.FindingProcess(self.id, process_id))
        for position, site in enumerate(self.sites):
            rendered = site._replace(text=self.findings.rendered(site.text))
            recording.write(records.FindingSite(self.id, position, *rendered))


class Findings:
    def __init__(self, recording: Recording, engine: Engine, acting: Callable[[], int | None]) -> None:
        self._acting = acting
        self.recording = recording
        self._engine = engine
        self.known: dict[Hashable, Finding] = {}
        """The findings by their kind and key, oldest first."""

    @contextmanager
    def about(self, process_id: int) -> Iterator[None]:
        """Count the block's findings as that process's, whichever is running."""
        acting = self._acting
        self._acting = lambda: process_id
        try:
            yield
        finally:
            self._acting = acting

    def _note_process(self, finding: Finding) -> None:
        if process_id := self._acting():
            finding.processes.add(process_id)

    def first(self, kind: str, *key: Hashable) -> Finding | None:
        """Return a new finding, which the caller must `tell`. A repeat is only counted, and gives None."""
        found = self.known.get((kind, *key))
        if found:
            found.count += 1
            self._note_process(found)
            if found.count.bit_count() == 1:  # The row is brought up to date at each power of two.
                found.write()
            return None
        if len(self.known) >= _MOST_FINDINGS and self.has(kind):
            self.recording.meta("findings_omitted", "yes")
            return None
        found = Finding(self, self.recording.next_id(rows.Finding), kind, self._engine.now_ns)
        self.known[kind, *key] = found
        self._note_process(found)
        return found

    def first_or_graver(self, is_error: bool, kind: str, *key: Hashable) -> Finding | None:
        """Return a finding to `tell` as `first` does, and also when an error repeats what was only a warning."""
        found = self.first(kind, *key)
        known = self.known.get((kind, *key))
        return known if known and is_error and known.severity == "warning" else found

    def has(self, kind: str) -> bool:
        return any(finding.kind == kind for finding in reversed(self.known.values()))

    def retract(self, kind: str, *key: Hashable) -> None:
        """Take back one occurrence, because another finding explains it."""
        found = self.known.get((kind, *key))
        if found and found.count:
            found.count -= 1
            found.write()

    def rendered(self, text: str) -> str:
        """Return the text with a file and line in place of each placeholder from `at`."""
        return re.sub("\0([0-9]{1,18})\0", lambda found: self.recording.telling_site(int(found[1])), text)

    def parting_lines(self, one: int | None, other: int | None) -> tuple[Frame, Frame] | None:
        """Return the two lines of one function at which two stacks part. A fix that orders them goes between."""
        outermost_first = [self.recording.frames(stack_id)[::-1] for stack_id in (one, other)]
        for a, b in zip(*outermost_first, strict=False):
            if a != b:
                return (a, b) if (a.file, a.function) == (b.file, b.function) and a.line else None
        return None

    def write_all(self) -> None:
        for finding in self.known.values():
            finding.write()
