"""Gives the trace of one rank of an imported job, with all its tasks."""

from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.folders import scratch_folder
from npudbg.formats.archives import unpacked
from npudbg.formats.files import Progress, Source
from npudbg.formats.workspace import workspace
from npudbg.loading.opening import prepared_trace
from npudbg.text import ranks_text
from npudbg.trace.queries import imports
from npudbg.trace.reader import Trace


def _references(job: Trace, rank: int) -> list[list[str]]:
    if not job.is_imported:
        raise NpudbgError(f"{job.name_shown} is a recorded run, which has all ranks' tasks. Leave --rank out.")
    references = imports.files_of_rank(job, rank)
    if references is None:
        known = imports.ranks(job)
        raise NpudbgError(f"{job.name_shown} has no rank {rank}. It has {ranks_text(known) if known else 'none'}.")
    if not references:
        raise NpudbgError(f"A cluster's analysis has no tasks of rank {rank}. Open that rank's own profile.")
    return references


def _source(kind: str, path: str, name: str) -> Source:
    if not Path(path).is_file():
        raise NpudbgError(f"{path} is gone, and the job's trace has only its summary. Open the rank's folder itself.")
    return Source(Path(path), name, kind)


def trace_of_rank(job: Trace, rank: int, progress: Progress) -> tuple[Path, list[str]]:
    """Import a rank's files, or take them from the cache. Return the trace's path, and the notes on it."""
    references = _references(job, rank)
    title = f"{job.name_shown} rank {rank}"
    archives = {tuple(reference[3:]) for reference in references if reference[3:]}
    sources = [_source(*reference) for reference in references if not reference[3:]]
    with workspace(scratch_folder() / "rank") as folder:
        names = {reference[2] for reference in references}
        inside = unpacked([_source(*archive) for archive in sorted(archives)], folder, progress)
        return prepared_trace(sources + [source for source in inside if source.name in names], title, progress)
