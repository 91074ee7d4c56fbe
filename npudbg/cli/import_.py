"""The `import` command, which converts files from real cards into one trace."""

from pathlib import Path
from shlex import quote

import click

from npudbg.cli.inputs import STDIN, importing, workers_options
from npudbg.cli.output import PATH, force_option, note, output_option
from npudbg.errors import NpudbgError
from npudbg.loading.opening import notices
from npudbg.spreading import workers_at
from npudbg.text import counted
from npudbg.trace.queries import imports
from npudbg.trace.reader import Trace
from npudbg.trace.writer import check_output, free_name


@click.command("import", short_help="Convert a card's profiles, snapshots and logs into one trace.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@output_option
@force_option
@click.option("--all-tasks", is_flag=True, help="Keep every rank's tasks, even of more than 16 ranks. This is slower.")
@workers_options
def command(
    paths: tuple[Path, ...],
    output: Path | None,
    force: bool,
    all_tasks: bool,
    cluster: str | None,
    worker_count: int | None,
) -> None:
    """Convert profiles, memory snapshots, logs and dumps into one trace."""
    from npudbg.loading.importing import import_job

    with workers_at(cluster, worker_count) as workers, importing(paths, workers) as (sources, title, progress):
        output = output or free_name(title.partition(".")[0] or "import")
        if output.exists() and any(output.samefile(source.path) for source in sources if source.is_read):
            raise NpudbgError(f"{output} is one of the inputs. Choose another name with -o.")
        check_output(output, force)
        file_count = import_job(sources, output, title, progress, workers, all_tasks or STDIN in paths)
    for suffix in ("-wal", "-shm"):  # These may be left from a trace that the new one replaces.
        output.with_name(output.name + suffix).unlink(missing_ok=True)
    with Trace(output) as trace:
        for text in notices(trace):
            note(text)
        counts = {
            "rank": int(trace.meta.get("folded_ranks", 0)),
            "task": trace.extent[0],
            "fault": trace.error_count(),
            "memory event": imports.memory_event_count(trace),
        }
    found = ", ".join(
        counted(count, noun) for noun, count in counts.items() if count or (noun == "task" and not counts["rank"])
    )
    note(f"Imported {counted(file_count, 'file')}: {found}. Next: npudbg open {quote(str(output))}")
