"""The `logs` command, which prints what the processes of a job printed, each apart."""

from pathlib import Path

import click

from npudbg.cli.inputs import open_trace
from npudbg.cli.output import PATH, json_option, note, say, say_json
from npudbg.errors import NpudbgError
from npudbg.text import plain, plain_lines
from npudbg.trace.processes import processes_text
from npudbg.trace.queries.output import printed_by
from npudbg.trace.rows import Process


def _heading(process: Process) -> str:
    ending = f"; it {process.ending}" if process.ending else ""
    return plain(f"── {process.title}: {process.command}{ending} ──")


@click.command("logs", short_help="Print what each rank or worker of a job printed.")
@click.argument("path", metavar="TRACE", type=PATH)
@click.option("--rank", type=int, help="Only this rank's output, with no heading.")
@click.option("--process", "process_id", type=int, help="Only that of the process with this id, with no heading.")
@json_option
def command(path: Path, rank: int | None, process_id: int | None, as_json: bool) -> None:
    """Print what each rank or worker of a job printed, from its first use of a device on, and how it ended."""
    with open_trace(path) as trace:
        trace.require_recorded("The output")
        joined = [one for one in trace.processes.values() if one.start_ns is not None]
        chosen = [one for one in joined if rank in (None, one.rank) and process_id in (None, one.id)]
        if joined and not chosen:
            raise NpudbgError(f"{trace.name_shown} has no such process. It has the output of {processes_text(joined)}.")
        texts = {one: "".join(piece.text for piece in printed_by(trace, one.id)) for one in chosen}
    if as_json:
        fields = ("rank", "command", "exit_code", "ending")
        rows = [
            {"process": one.id} | {key: getattr(one, key) for key in fields} | {"text": texts[one]} for one in texts
        ]
        say_json({"processes": rows})
        return
    if not joined:
        note("This run had one process. Its output went straight to the terminal, and is not in the trace.")
    for process, text in texts.items():
        if rank is None and process_id is None:
            say(_heading(process))
        if text:
            say(plain_lines(text).removesuffix("\n"))
