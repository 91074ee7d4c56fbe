"""The `run` command, which records a run of a program."""

from pathlib import Path
from shlex import quote

import click

from npudbg.analysis import findings
from npudbg.analysis.caveats import caveats_of
from npudbg.analysis.workers import workers_of
from npudbg.cli.output import ProgressLine, note
from npudbg.cli.run_options import PROGRAM_SETTINGS, runs_a_program
from npudbg.runner.run import Run
from npudbg.settings.options import Options
from npudbg.text import counted, duration
from npudbg.trace.reader import Trace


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
            note(f"{kind} {error.code}: {error.message}.{unseen} Details: npudbg dump {quote(str(path))}")
        for spec in set(options.inject) - set(trace.parse(trace.meta.get("injected", "{}"))):
            note(f"--inject {spec} matched nothing in this run.")
        for name in [name for name, _ in options.models if f"substituted {name}" not in trace.meta]:
            note(f"--model {name} matched no model that the program loaded.")
        if "data_budget" in trace.meta:
            note("The data budget was used up, so some values are not recorded. --max-data raises it.")
        if others := trace.process_traces():
            note(f"Each process that it started has a trace of its own: {' '.join(quote(str(one)) for one in others)}")
        with workers_of(trace) as workers:
            for number, other in workers.opened:
                for error in other.errors(1):
                    note(f"Process {number}: {error.message}. Details: npudbg dump {quote(str(path))}")
        if not count and any(caveat.kind == "device-unused" for caveat in caveats_of(trace)):
            note("The program never touched the device.")
        severities = [finding.severity for finding in findings.shown(trace)]
        if severities:
            note(f"The checks found {findings.tally(severities)}. Details: npudbg check {quote(str(path))}")
        if modelled := trace.meta.get("modelled"):
            note(modelled)
        extra = f", {counted(faults, 'crash dump')}" if faults else ""
        note(
            f"Recorded {counted(count, 'task')}{extra} in {duration(end_ns)} on a simulated {options.chip.name}. "
            f"Next: npudbg open {quote(str(path))}"
        )


@click.command("run", context_settings=PROGRAM_SETTINGS)
@runs_a_program
def command(program: str, arguments: tuple[str, ...], options: Options, output: Path | None, force: bool) -> int:
    """Run a program on the simulated runtime, and record it.

    PROG.py may be any command: a Python or shell script, -m MODULE, an executable, or a name on the search path such
    as torchrun. Options stand before it; what follows it goes to the program. The exit status is the program's.
    """
    run = Run(program, arguments, options, output, force)
    with ProgressLine() as progress:
        status = run.wait(lambda: progress.show(f"recording {run.path}: {counted(run.writer.task_count, 'task')}"))
    if run.writer.failure:
        note(run.writer.failure)
        return status or 2
    if run.child.returncode < 0:
        note(f"The program was ended by signal {-run.child.returncode}.")
    _closing_notes(run.path, options)
    return status
