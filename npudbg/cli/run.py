"""The `run` command, which records a run of a program."""

from contextlib import suppress
from itertools import islice
from pathlib import Path
from shlex import quote

import click

from npudbg.analysis import findings
from npudbg.analysis.caveats import caveats_of, endings_of_processes
from npudbg.cli.output import ProgressLine, note, showing_progress
from npudbg.cli.run_options import PROGRAM_SETTINGS, runs_a_program
from npudbg.runner.run import Run
from npudbg.settings.options import Options
from npudbg.text import counted, duration
from npudbg.trace import stored_results
from npudbg.trace.processes import processes_text
from npudbg.trace.reader import Trace

_MOST_ENDINGS = 4


def _closing_notes(path: Path, options: Options) -> None:
    """Tell what the run recorded, what went wrong in it, and which command shows more."""
    with Trace(path) as trace:
        count, end_ns = trace.extent
        if kernel := trace.meta.get("in_kernel"):
            note(f"That was inside {kernel}.")
        faults = trace.error_count()
        for error in trace.errors(1):
            unseen = "" if error.report_call_id else " No call returned it to the program."
            kind = "Device fault" if error.task_id else "Error"
            owner = trace.owner_of_error(error) if trace.is_a_job else None
            whose = f" in {owner.title}" if owner else ""
            note(f"{kind} {error.code}{whose}: {error.message}.{unseen} Details: npudbg dump {quote(str(path))}")
        for spec in set(options.inject) - set(trace.parse(trace.meta.get("injected", "{}"))):
            note(f"--inject {spec} matched nothing in this run.")
        for name in [name for name, _ in options.models if f"substituted {name}" not in trace.meta]:
            note(f"--model {name} matched no model that the program loaded.")
        if "data_budget" in trace.meta:
            note("The data budget was used up, so some values are not recorded. --max-data raises it.")
        for caveat in islice(endings_of_processes(trace), _MOST_ENDINGS):
            note(caveat.message)
        if not count and any(caveat.kind == "device-unused" for caveat in caveats_of(trace)):
            note("The program never touched the device.")
        severities = [finding.severity for finding in findings.shown(trace)]
        if severities:
            note(f"The checks found {findings.tally(severities)}. Details: npudbg check {quote(str(path))}")
        if modelled := trace.meta.get("modelled"):
            note(modelled)
        joined = [process for process in trace.processes.values() if process.start_ns is not None]
        of_whom = f" of {processes_text(joined)}" if joined and all(one.rank is not None for one in joined) else ""
        extra = f", {counted(faults, 'crash dump')}" if faults else ""
        note(
            f"Recorded {counted(count, 'task')}{of_whom}{extra} in {duration(end_ns)} "
            f"on a simulated {options.chip.name}. Next: npudbg open {quote(str(path))}"
        )


def _store_summary(path: Path) -> None:
    """Work out the profile of a long run now, so that it opens at once. Ctrl-C leaves that for later."""
    with Trace(path) as trace:
        if not stored_results.is_long(trace):
            return
    from npudbg.analysis.profile.profiler import store_summary

    with suppress(KeyboardInterrupt), showing_progress("Ctrl-C skips this."):
        store_summary(path)


@click.command("run", context_settings=PROGRAM_SETTINGS)
@runs_a_program
def command(program: str, arguments: tuple[str, ...], options: Options, output: Path | None, force: bool) -> int:
    """Run a program on the simulated runtime, and record it.

    PROG.py may be any command: a Python or shell script, -m MODULE, an executable, or a name on the search path such
    as torchrun. Options stand before it; what follows it goes to the program. The exit status is the program's.
    """
    run = Run(program, arguments, options, output, force)
    with ProgressLine() as line:
        status = run.wait(lambda: line.show(f"recording {run.path}: {counted(run.writer.task_count, 'task')}"))
    if run.writer.failure:
        note(run.writer.failure)
        return status or 2
    if run.engine_failure:
        note(f"The process that simulated the devices {run.engine_failure}, and the job's processes went with it.")
    if run.child.returncode < 0:
        note(f"The program was ended by signal {-run.child.returncode}.")
    _closing_notes(run.path, options)
    if not run.was_stopped:
        _store_summary(run.path)
    return status
