"""The processes of a job, and which of them an error or a finding belongs to."""

from functools import cached_property

from npudbg.trace.reader.facts import FactLookups
from npudbg.trace.rows import Error, Finding, Process


class ProcessLookups(FactLookups):
    @cached_property
    def processes(self) -> dict[int, Process]:
        return {process.id: process for process in self.all(Process, "SELECT * FROM _process ORDER BY id")}

    @property
    def is_a_job(self) -> bool:
        """Whether it is a recorded run of several processes."""
        return len(self.processes) > 1 and not self.is_imported

    def process(self, process_id: int) -> Process:
        if process_id not in self.processes:
            vars(self).pop("processes", None)  # A live run may have a new one.
        return self.processes.get(process_id) or Process(process_id)

    def owner_of_error(self, error: Error) -> Process | None:
        """Return the process whose task or call failed."""
        sql = """SELECT coalesce(
                   (SELECT s.process_id FROM _task t JOIN _stream s ON s.id = t.stream_id WHERE t.id = ?),
                   (SELECT t.process_id FROM _call c JOIN _thread t ON t.id = c.thread_id WHERE c.id = ?))"""
        process_id = self.value(sql, error.task_id, error.report_call_id)
        return None if process_id is None else self.process(process_id)

    def processes_of(self, finding: Finding) -> list[Process]:
        """Return the processes in which a finding has happened, and those whose tasks and threads it names."""
        sql = """SELECT process_id FROM _finding_process WHERE finding_id = ?1
                 UNION SELECT coalesce(s.process_id, h.process_id) FROM _finding_site f
                 LEFT JOIN _task t ON t.id = f.task_id LEFT JOIN _stream s ON s.id = t.stream_id
                 LEFT JOIN _thread h ON h.id = f.thread_id WHERE f.finding_id = ?1 ORDER BY 1"""
        return [self.process(process_id) for (process_id,) in self.rows(sql, [finding.id]) if process_id is not None]
