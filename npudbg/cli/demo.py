"""The `demo` command, which records a demo and shows it."""

import sys
import tempfile
from pathlib import Path
from textwrap import fill

import click

from npudbg.cli.output import among, force_option, has_terminal, output_option, say
from npudbg.cli.tables import print_table, screen_width
from npudbg.demos import DEMOS, TOUR
from npudbg.text import counted, duration, size
from npudbg.trace.queries import totals
from npudbg.trace.reader import Trace


def _report(trace: Trace) -> None:
    from npudbg.analysis import dump_text, dumps, findings, summary

    start, end = summary.device_span(trace)
    say(
        f"{counted(trace.extent[0], 'task')} in {duration(end - start)} on a simulated {trace.meta['chip']}, "
        f"with at most {size(totals.peak_memory(trace))} allocated.\n"
    )
    rows = [[row.name, f"{row.runs:,}", duration(row.total_ns)] for row in totals.operator_times(trace)]
    print_table(["operator", "runs", "total"], rows, [False, True, True])
    for dump in dumps.dumps(trace, 1):
        say("\n" + dump_text.as_text(dump))
    for finding in findings.shown(trace):
        if not trace.error_count() or finding.kind in ("stream-race", "use-after-free", "leak"):
            say("\n" + findings.as_text(findings.describe(trace, finding)))


@click.command("demo")
@click.argument("name", default=TOUR, shell_complete=among(lambda: DEMOS))
@click.option("--list", "listing", is_flag=True, help="List the demos.")
@output_option
@force_option
def command(name: str, listing: bool, output: Path | None, force: bool) -> None:
    """Record a demo and open it. Without a terminal, print its report.

    The trace is kept only with -o.
    """
    if listing:
        for demo in DEMOS.values():
            say(fill(f"{demo.name:<24}{demo.summary}", screen_width(), subsequent_indent=" " * 24))
        return
    from npudbg.runner.demo import record_demo

    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
        path, printed = record_demo(name, Path(folder), output, force)
        if not has_terminal():
            say(f"Demo {name}: {DEMOS[name].summary}\n\n{printed}")
            sys.stdout.flush()
            with Trace(path) as trace:
                _report(trace)
            return
        from npudbg.cli.session import drive
        from npudbg.debugger.language import Debugger

        drive(Debugger(Trace(path), interactive=True), batch=False, lines=(), as_json=False)
