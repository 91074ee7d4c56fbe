"""Gives a trace for whatever a user names, and the sentences that say what its import did not take in."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from npudbg.formats.files import Progress, Source
from npudbg.spreading import Workers
from npudbg.text import listed
from npudbg.trace.opening import prepare
from npudbg.trace.queries import imports
from npudbg.trace.reader import Trace

_MOST_NOTICES = 8


def title_of(path: Path) -> str:
    """Return the name under which the import of a path is shown."""
    return Path(os.path.abspath(path)).name or "/"


def prepared_trace(
    sources: list[Source], title: str, progress: Progress, may_stay: bool = True, workers: Workers | None = None
) -> tuple[Path, list[str]]:
    """Return the path of a trace for the sources, and all that the user should be told about it.

    An unpacked trace is opened where it is, if it `may_stay` there. Anything else goes through the cache. Files that
    may not stay are not there when a rank is opened, so a job of them is not folded.
    """
    if may_stay and len(sources) == 1 and sources[0].kind == "trace" and not sources[0].compression:
        path = sources[0].path
    else:
        from npudbg.loading.cache import cached_trace

        path = cached_trace(sources, title, progress, workers or Workers(), all_tasks=not may_stay)
    doubts = prepare(path, lambda text: progress(f"migrating, {text}"))
    with Trace(path) as trace:
        return path, doubts + notices(trace)


def notices(trace: Trace) -> list[str]:
    """Return a few sentences on all that an import skipped, repaired, doubts or left out on purpose."""
    if not trace.is_imported:
        return []
    files_by_problem: dict[str, list[str]] = defaultdict(list)
    files_by_reason: dict[str, list[str]] = defaultdict(list)
    parts_left_out: Counter[str] = Counter()
    for file, level, text, amount in imports.notes(trace):
        if level != "left out":
            files_by_problem[f"{level}: {amount:,} {text}" if amount else f"{level}: {text}"].append(file)
        elif amount:
            parts_left_out[text] += amount
        else:
            files_by_reason[text].append(file)
    sentences = [f"{listed(files)}: {problem}." for problem, files in files_by_problem.items()]
    if len(sentences) > _MOST_NOTICES:
        sentences[_MOST_NOTICES:] = [f"The view import_notes has {len(sentences) - _MOST_NOTICES:,} more such notes."]
    sentences += [f"{listed(files)}: left out: {reason}." for reason, files in files_by_reason.items()]
    if parts_left_out:
        sentences.append(
            f"Left out: {listed([f'{amount:,} {text}' for text, amount in parts_left_out.most_common()])}."
        )
    if trace.is_folded:
        ranks = trace.meta["folded_ranks"]
        sentences.append(f"This trace has the summaries and collectives of {ranks} ranks. --rank N loads one's tasks.")
    return sentences
