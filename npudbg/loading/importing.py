"""Imports any set of files: with all their tasks, or folded if they are of many ranks."""

import os
from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.formats.archives import unpacked
from npudbg.formats.convert import convert_runs, runs_to_read
from npudbg.formats.files import Progress, Source
from npudbg.formats.workspace import workspace
from npudbg.spreading import Cluster, Workers

MOST_RANKS_WITH_TASKS = 16
"""A job of up to this many ranks, which is the most that one server has, is imported with all its tasks."""


def import_job(
    sources: list[Source], target: Path, title: str, progress: Progress, workers: Workers, all_tasks: bool = False
) -> int:
    """Import the sources, and return how many files were read. The trace appears under its name only when whole."""
    with workspace(target) as folder:
        sources = unpacked(sources, folder, progress)
        runs = runs_to_read(sources)
        if all_tasks or sum(run.has_times for run in runs) <= MOST_RANKS_WITH_TASKS:
            path = convert_runs(sources, runs, folder, title, progress)
        elif isinstance(workers, Cluster) and any(source.archive for source in sources):
            raise NpudbgError("A cluster's workers cannot read inside an archive. Unpack it where they all see it.")
        else:
            from npudbg.loading.folding import fold  # It needs the analyses, which a log or one rank does not.

            path = fold(sources, runs, folder, title, progress, workers)
        os.replace(path, target)
    return sum(len(run.sources) for run in runs)
