"""The `import` command, which converts files from real cards into one trace."""

from pathlib import Path
from shlex import quote

import click

from npudbg.cli.inputs import importing, tell_notes
from npudbg.cli.output import PATH, force_option, note, output_option
from npudbg.errors import NpudbgError
from npudbg.text import counted
from npudbg.trace.queries import imports
from npudbg.trace.reader import Trace
from npudbg.trace.writer import check_output, free_name


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@output_option
@force_option
def command(paths: tuple[Path, ...], output: Path | None, force: bool) -> None:
    """Convert profiles, memory snapshots, logs and dumps into one trace."""
    from npudbg.formats.convert import convert

    with importing(paths) as (sources, title, progress):
        output = output or free_name(title.partition(".")[0] or "import")
        if output.exists() and any(output.samefile(source.path) for source in sources):
            raise NpudbgError(f"{output} is one of the inputs. Choose another name with -o.")
        check_output(output, force)
        convert(sources, output, title, progress)
    for suffix in ("-wal", "-shm"):  # Left by a trace that it replaces.
        output.with_name(output.name + suffix).unlink(missing_ok=True)
    tell_notes(output)
    with Trace(output) as trace:
        counts = {"task": trace.extent[0], "fault": trace.error_count()}
        counts["memory event"] = imports.memory_event_count(trace)
    found = ", ".join(counted(count, noun) for noun, count in counts.items() if count or noun == "task")
    note(f"Imported {counted(len(sources), 'file')}: {found}. Next: npudbg open {quote(str(output))}")
