"""Errors and findings."""

from npudbg.trace.reader.file import TraceFile
from npudbg.trace.rows import Error, Finding, Site, Task


class ProblemLookups(TraceFile):
    def errors(self, limit: int = -1) -> list[Error]:
        """Return device faults, failed allocations and logged faults, in the order in which they happened."""
        return self.all(Error, "SELECT * FROM _error ORDER BY id LIMIT ?", limit)

    def error_count(self) -> int:
        return int(self.value("SELECT coalesce(max(id), 0) FROM _error"))

    def first_fault(self) -> Error | None:
        """Return the first error that belongs to a task."""
        return self.one(Error, "SELECT * FROM _error WHERE task_id NOT NULL ORDER BY id LIMIT 1")

    def error_of(self, task: Task) -> Error | None:
        return self.one(Error, "SELECT * FROM _error WHERE task_id = ?", task.id)

    def findings(self) -> list[Finding]:
        """Return the findings, errors before warnings."""
        return self.all(Finding, "SELECT * FROM _finding WHERE count > 0 ORDER BY severity != 'error', id")

    def sites(self, finding: Finding) -> list[Site]:
        sql = """SELECT role, stack_id, text, task_id, thread_id, time_ns FROM _finding_site
                 WHERE finding_id = ? ORDER BY position"""
        return self.all(Site, sql, finding.id)
