"""The findings of a run. Repeats at the same sites fold into one."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from npudbg._core.engine import Engine
from npudbg.trace.recording import Recording
from npudbg.trace.rows import Frame, Site

_MOST_FINDINGS = 2000


def at(stack_id: int | None) -> str:
    """Stands for a stack's line in a finding's text. Which of its frames tells most is known only at the end."""
    return f"\0{stack_id or 0}\0"


@dataclass(eq=False)
class Finding:
    book: "Findings"
    id: int
    kind: str
    time_ns: int
    severity: str = "error"
    summary: str = ""
    advice: str = ""
    sites: Sequence[Site] = ()
    """The first is the main one."""
    count: int = 1

    def tell(self, summary: str, advice: str, sites: Sequence[Site], is_error: bool = True) -> None:
        self.summary, self.advice, self.sites = summary, advice, sites
        self.severity = "error" if is_error else "warning"
        self.write()

    def write(self) -> None:
        recording, text = self.book.recording, self.book.rendered
        recording.row(
            "_finding", self.id, self.kind, self.severity, text(self.summary), text(self.advice), self.time_ns,
            self.sites[0].stack_id if self.sites else None, self.count,
        )  # fmt: skip
        for position, site in enumerate(self.sites):
            recording.row("_finding_site", self.id, position, *site._replace(text=text(site.text)))


class Findings:
    """With `enabled` false only deadlocks are kept, since they end the run."""

    def __init__(self, recording: Recording, engine: Engine, enabled: bool) -> None:
        self.recording, self._engine, self.enabled = recording, engine, enabled
        self.known: dict[Hashable, Finding] = {}

    def first(self, kind: str, *key: Hashable) -> Finding | None:
        """A new finding, which the caller must `tell`; or None for a repeat, which is only counted."""
        found = self.known.get((kind, *key))
        if found:
            found.count += 1
            if found.count & (found.count - 1) == 0:
                found.write()
        elif len(self.known) >= _MOST_FINDINGS and any(old.kind == kind for old in reversed(self.known.values())):
            self.recording.meta("findings_omitted", "yes")
        elif self.enabled or kind == "deadlock":
            found = self.known[kind, *key] = Finding(self, self.recording.new_id("_finding"), kind, self._engine.now_ns)
            return found
        return None

    def retract(self, kind: str, *key: Hashable) -> None:
        """Take back one occurrence, which another finding explains."""
        if (found := self.known.get((kind, *key))) and found.count:
            found.count -= 1
            found.write()

    def rendered(self, text: str) -> str:
        return re.sub("\0([0-9]{1,18})\0", lambda found: self.recording.telling_site(int(found[1])), text)

    def apart(self, one: int | None, other: int | None) -> tuple[Frame, Frame] | None:
        """The lines at which two stacks part. A fix that orders them goes between those."""
        outermost_first = [self.recording.frames(stack_id)[::-1] for stack_id in (one, other)]
        for a, b in zip(*outermost_first, strict=False):
            if a != b:
                return (a, b) if (a.file, a.function) == (b.file, b.function) else None
        return None

    def write_all(self) -> None:
        for finding in self.known.values():
            finding.write()
