"""The `replay` command, which runs a trace again and compares the results."""

from pathlib import Path
from typing import Any

import click

from npudbg.chips.catalog import load_chip
from npudbg.cli.inputs import open_trace
from npudbg.cli.output import PATH, ProgressLine, force_option, json_option, output_option, say, say_json
from npudbg.errors import NpudbgError
from npudbg.text import counted, duration


def _listed(codes: list[int]) -> str:
    return ", ".join(map(str, dict.fromkeys(codes)))


def _add_process(result: dict[str, Any], number: int, own: dict[str, Any]) -> None:
    """Add the replay of a process that the program started to the replay of the program."""
    keys = ("identical", "first_difference", "codes", "tasks")
    result["processes"].append({"process": number} | {key: own[key] for key in keys})
    for key in ("codes", "recorded_codes", "outputs_not_compared"):
        result[key] += own[key]
    result["deadlock"] = result["deadlock"] or own["deadlock"]
    if result["identical"] and (first := own["first_difference"]):
        result["identical"] = False
        result["first_difference"] = first | {"process": number, "message": f"Process {number}: {first['message']}"}


def _verdict(result: dict[str, Any], output: Path | None) -> str:
    """Return the outcome of a replay, or of --minimize, in words."""
    codes = _listed(result["codes"])
    if "still_fails" in result:
        kept = f"{result['tasks']:,} of {counted(result['recorded_tasks'], 'task')}"
        proof = f"still fails with {codes}" if result["still_fails"] else "does not fail the same way"
        return f"Kept {kept} in {output}. A replay of it {proof}."
    lines = [
        f"Replayed {counted(result['tasks'], 'task')} in {duration(result['span_ns'])} "
        f"on a simulated {result['chip']}, seed {result['seed']}."
    ]
    for process in result["processes"]:
        failure = f", which fails with {_listed(process['codes'])}" if process["codes"] else ""
        lines.append(f"Also replayed {counted(process['tasks'], 'task')} of process {process['process']}{failure}.")
    lines += [f"Not replayed in full. {text}" for text in result["unread_traces"]]
    if result["identical"]:
        lines.append(f"Identical in {', '.join(result['compared'])}.")
    else:
        first = result["first_difference"]
        heading = "Cannot tell" if first["kind"] == "data" else "Different"
        lines.append(f"{heading}: {first['message']}")
    if result["deadlock"]:
        lines.append("It ends in a deadlock.")
    if codes:
        lines.append(f"It fails with {codes}.")
    if result["pytorch_note"]:
        lines.append(result["pytorch_note"])
    if result["outputs_not_compared"]:
        skipped = counted(result["outputs_not_compared"], "task")
        lines.append(f"The outputs of {skipped} were not compared, since they could not be computed again.")
    return "\n".join(lines)


@click.command("replay")
@click.argument("path", metavar="TRACE", type=PATH)
@click.option("--seed", type=int, help="Replay under another legal schedule.")
@click.option("--chip", help="Replay on another chip, costed anew.")
@click.option("--until", type=int, metavar="TASK_ID", help="Replay and compare only what came before that task ended.")
@click.option("--minimize", is_flag=True, help="Keep only what the first fault depends on. Needs -o.")
@output_option
@force_option
@json_option
def command(
    path: Path,
    seed: int | None,
    chip: str | None,
    until: int | None,
    minimize: bool,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> int:
    """Run a trace again without its program, and compare.

    The exit status is 1 if the replay differs.
    """
    if minimize and (output is None or seed is not None or chip or until):
        raise click.UsageError("--minimize needs -o, and takes no --seed, --chip or --until.")
    from npudbg.analysis.workers import workers_of
    from npudbg.replay import minimize as minimizing
    from npudbg.replay.replaying import replay

    with open_trace(path) as trace, workers_of(trace) as workers, ProgressLine() as line:
        trace.require_recorded("A replay")

        def progress(done: int, total: int) -> None:
            line.show(f"replaying call {done:,} of {total:,}")

        if minimize and output:
            faulty = [worker.trace.path for worker in workers.opened if worker.trace.first_fault()]
            if faulty and not trace.first_fault():
                raise NpudbgError(f"The fault is in a process that the program started. Minimise {faulty[0]}.")
            result = minimizing.minimize(trace, output, force, progress)
        else:
            other_chip = load_chip(chip) if chip else None
            result = replay(trace, seed, other_chip, output, force, progress, until)
            result |= {"processes": [], "unread_traces": list(workers.unread.values())}
            if until is None:  # A task's id is of one process.
                for number, other in workers.opened:
                    _add_process(result, number, replay(other, seed, other_chip, progress=progress))
    if as_json:
        say_json(result)
    else:
        say(_verdict(result, output))
    return 0 if result["identical"] else 1
