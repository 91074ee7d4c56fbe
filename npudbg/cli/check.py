"""The `check` command, which finds bugs in a program, or lists the findings of a trace."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from shlex import join
from typing import TYPE_CHECKING, Any

import click

from npudbg.analysis import caveats, findings
from npudbg.analysis.findings import Found, Suppression
from npudbg.analysis.workers import workers_of
from npudbg.cli.inputs import open_trace, workers_options
from npudbg.cli.output import ProgressLine, json_option, note, say, say_json
from npudbg.cli.run_options import PROGRAM_SETTINGS, given_run_options, runs_a_program
from npudbg.errors import NpudbgError
from npudbg.formats.detect import kind_of
from npudbg.formats.files import Source
from npudbg.runner.programs import is_command
from npudbg.settings.options import Options
from npudbg.spreading import Workers, workers_at
from npudbg.text import counted
from npudbg.trace.reader import Trace

if TYPE_CHECKING:
    from npudbg.replay.explore import Attempt

_MOST_SEEDS_SHOWN = 8
_NOT_COMPARED = {"printed": "printed text", "downloads": "downloaded data", "exit_code": "exit status"}


def _is_trace(word: str) -> bool:
    """Return whether the path is a trace or something to import, and not a program. A program may have no suffix."""
    path = Path(word)
    if path.suffix.lower() in (".py", ".ipynb") or is_command(word):
        return False
    if path.suffix or not path.is_file():
        return True
    return kind_of(Source(path, str(path)), is_given=False) is not None


def _record(
    program: str,
    arguments: Sequence[str],
    options: Options,
    path: Path,
    force: bool,
    keeps_stdout: bool,
    explores: bool,
) -> bytes:
    """Record a run of the program. Return what it printed if an exploration will compare that, and else nothing."""
    from npudbg.runner.run import Run

    target = sys.stdout if keeps_stdout else sys.stderr
    with tempfile.TemporaryFile() as printed, ProgressLine() as line:
        run = Run(program, arguments, options, path, force, stdout=printed if explores else target)
        run.wait(lambda: line.show(f"checking {program}: {counted(run.writer.task_count, 'task')}"))
        if run.writer.failure:
            raise NpudbgError(run.writer.failure)
        printed.seek(0)
        output = printed.read()
    target.buffer.write(output)
    target.flush()
    if run.was_stopped and explores:
        raise KeyboardInterrupt
    return output


def _explore(
    trace: Trace,
    printed: bytes | None,
    attempt: "Attempt",
    wanted: int,
    rules: Sequence[Suppression],
    command_for: Callable[[int], str],
    workers: Workers,
) -> tuple[dict[str, Any], list[Found]]:
    """Try other schedules. Return the exploration's result, and the findings that only those schedules have."""
    from npudbg.replay.explore import explore

    with ProgressLine() as line:

        def progress(done: int, changed: int) -> None:
            text = f"exploring seed {done + 1} of {wanted}; {changed} changed the outcome"
            line.show(text)
            if not sys.stderr.isatty() and done % 10 == 0:
                note(text)

        result, new = explore(trace, printed, attempt, wanted, rules, progress, workers)
    for row in result["changed"]:
        row["command"] = command_for(row["seed"])
    return result, new


def _exploration_lines(result: dict[str, Any]) -> Iterator[str]:
    changed = result["changed"]
    yield f"Explored {counted(len(result['seeds']), 'seed')}: {len(changed) or 'none'} changed the outcome."
    yield from (f"  seed {row['seed']} {row['message']}" for row in changed[:_MOST_SEEDS_SHOWN])
    if len(changed) > _MOST_SEEDS_SHOWN:
        yield f"  and seeds {', '.join(str(row['seed']) for row in changed[_MOST_SEEDS_SHOWN:])}"
    if changed:
        yield f"Replay one: {changed[0]['command']}"
    for name in result["not_comparable"]:
        yield f"The {_NOT_COMPARED[name]} differs between two runs under one seed, so it was not compared."


def _print(result: dict[str, Any]) -> None:
    for found in result["findings"]:
        prefix = f"process {found['process']}: " if "process" in found and "where" not in found else ""
        say(f"{prefix}{findings.as_text(found)}\n")
    if result["exploration"]:
        say("\n".join(_exploration_lines(result["exploration"])))
    suppressed = f"; {result['suppressed']:,} suppressed" if result["suppressed"] else ""
    severities = [found["severity"] for found in result["findings"]]
    if severities or not result["caveats"]:
        say(f"Found {findings.tally(severities)}{suppressed}.")
    else:
        say(f"No finding is on record{suppressed}, but that does not clear the program.")
    for caveat in result["caveats"]:
        say(caveat["message"])


def _write_sarif(target: str, result: dict[str, Any]) -> None:
    from npudbg.analysis.sarif import sarif

    try:
        with click.open_file(target, "w", encoding="utf-8") as file:
            file.write(json.dumps(sarif(result["findings"], result["caveats"]), indent=1) + "\n")
    except OSError as error:
        raise NpudbgError(f"Cannot write {target}: {error.strerror}. Give --sarif another name.") from None


def _check_sarif_target(target: str, force: bool) -> None:
    """Refuse to write the report over a program, a trace, or any other file that is not an earlier report."""
    path = Path(target)
    is_precious = path.suffix in (".py", ".db")
    if path.is_file() and not force:
        with path.open("rb") as file:
            start = file.read(200)
        is_precious = is_precious or (start != b"" and b"sarif" not in start.lower())
    if is_precious:
        raise NpudbgError(f"--sarif would overwrite {target}. Give it the name of a report, or - for stdout.")


@click.command(
    "check",
    context_settings=PROGRAM_SETTINGS,
    short_help="Find races, lifetime bugs and hangs in a program or a trace.",
)
@click.option("--explore", type=click.IntRange(1, 100_000), metavar="N", help="Also try N other legal schedules.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--suppress", metavar="KIND[:FILE][:LINE]", multiple=True, help="Leave these out. May be repeated.")
@click.option("--sarif", metavar="FILE", help="Write the findings as SARIF; - is stdout.")
@workers_options
@json_option
@runs_a_program
def command(program: str, arguments: tuple[str, ...], **given: Any) -> int:
    """Find races, lifetime bugs and hangs in a program, or list those of a trace.

    The exit status is 1 for an error finding, for a seed that changes a result, or if the run is not whole: the
    program failed or was killed, or the trace of one of its processes is missing.
    """
    is_trace = _is_trace(program)
    if is_trace and arguments:
        return _run_with_trailing_options(arguments)
    if is_trace and (unused := given_run_options()):
        raise click.UsageError(f"{unused[0]} is for running a program, and {program} is a trace.")
    return _check(program, arguments, is_trace, **given)


def _run_with_trailing_options(trailing: Sequence[str]) -> int:
    """Parse the command line again and run it. A trace takes no arguments, so the words after it are options."""
    if not trailing[0].startswith("-"):
        raise click.UsageError(f"Got the unexpected argument {trailing[0]} after the trace.")
    words = sys.argv[sys.argv.index("check") + 1 :]
    with command.make_context("check", words, allow_interspersed_args=True) as context:
        if context.params["arguments"]:
            raise click.UsageError(f"Got the unexpected argument {context.params['arguments'][0]} after the trace.")
        return int(command.invoke(context))


def _findings_of_all_processes(trace: Trace, rules: Sequence[Suppression]) -> tuple[list[Found], int]:
    """Return the findings of the run and of the processes that it started, and how many more were suppressed."""
    found = [findings.describe(trace, finding) for finding in findings.shown(trace, rules)]
    total = len(trace.findings())
    with workers_of(trace) as workers:
        for number, other in workers.opened:
            for finding in findings.shown(other, rules):
                found.append(findings.describe(other, finding) | {"process": number})
            total += len(other.findings())
    return found, total - len(found)


def _exit_status(result: dict[str, Any], strict: bool) -> int:
    if any(strict or found["severity"] == "error" for found in result["findings"] + result["caveats"]):
        return 1
    # A schedule that changes only the printed text is reported, but is no failure.
    if result["exploration"] and any(row["changes"] != ["printed"] for row in result["exploration"]["changed"]):
        return 1
    return 0


def _check(
    program: str,
    arguments: tuple[str, ...],
    is_trace: bool,
    options: Options,
    output: Path | None,
    force: bool,
    explore: int | None,
    strict: bool,
    suppress: tuple[str, ...],
    sarif: str | None,
    cluster: str | None,
    worker_count: int | None,
    as_json: bool,
) -> int:
    """Check a program or a trace, print the result, and return the exit status."""
    from npudbg.replay.explore import ReplayTrace, RunProgram

    rules = [findings.parse_suppression(text) for text in suppress]
    if as_json and sarif == "-":
        raise click.UsageError("--json and --sarif - cannot share stdout.")
    if cluster and not explore:
        raise click.UsageError("--cluster goes with --explore.")
    if sarif:
        _check_sarif_target(sarif, force)
    with ExitStack() as stack:
        path = Path(program)
        printed = None
        if not is_trace:
            path = output or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npudbg-")), "check.db")
            keeps_stdout = not as_json and sarif != "-"
            printed = _record(program, arguments, options, path, force, keeps_stdout, explores=bool(explore))
        trace = stack.enter_context(open_trace(path))
        found, suppressed = _findings_of_all_processes(trace, rules)
        exploration = None
        if explore:
            trace.require_recorded("--explore")
            attempt = (
                ReplayTrace(trace.path.absolute()) if is_trace else RunProgram(program, arguments, options, Path.cwd())
            )
            words = ["replay"] if is_trace else ["run", *given_run_options(leave_out=("seed", "output", "force"))]

            def command_for(seed: int) -> str:
                return join(["npudbg", *words, "--seed", str(seed), program, *arguments])

            with workers_at(cluster, worker_count) as workers:
                exploration, found_by_exploring = _explore(
                    trace, printed, attempt, explore, rules, command_for, workers
                )
            found += found_by_exploring
        doubts = caveats.caveats_of(trace)
        result = {
            "findings": found,
            "suppressed": suppressed,
            "source": trace.meta.get("source"),
            "exit_code": caveats.exit_code(trace),
            "caveats": [doubt._asdict() for doubt in doubts],
            "exploration": exploration,
        }
    if as_json or sarif == "-" or not sys.stdout.isatty():  # Whoever watches must see these, wherever the data goes.
        for doubt in doubts:
            note(doubt.message)
    if sarif:
        _write_sarif(sarif, result)
    if as_json:
        say_json(result)
    elif sarif != "-":
        _print(result)
    return _exit_status(result, strict)
